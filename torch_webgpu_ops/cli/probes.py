"""Calls that between them fit every variant of every manifest, on awkward sizes and edge values."""

import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..lowering.aten.nn.delta_rule import gated_delta_rule
from ..lowering.aten.nn.recurrence import recurrence
from ..lowering.table import aten
from ..lowering.vision.suppression import survivors
from ..ops.expand_blocks import expand_blocks
from ..ops.gguf_blocks import FORMATS
from ..ops.grouped_quantized_matmul import grouped_quantized_matmul
from ..ops.picked_linear import picked_linear
from ..runtime.custom_ops import Results
from ..runtime.settings import options
from ..runtime.tensors import dtype_name
from ..torch_private import tree_leaves, tree_map_only

FLOATS = SINGLE, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16
_GROUP_ENDS = torch.tensor([3, 3, 40, 45], dtype=torch.int32)
_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 1e-20, 6e4, -1e20, math.inf, -math.inf, math.nan]
_SHAPE_PAIRS = ((33, 32), (33, 32)), ((33, 32), ()), ((1,), (33, 32)), ((4, 3), (4, 3)), ((5, 1, 12), (3, 1))


class Probe(NamedTuple):
    """A function of torch's or ours, with arguments on the CPU."""

    function: Callable[..., object]
    args: tuple[object, ...]
    is_pointwise: bool = False  # Each result must be right for its own size, and not only for the others'.

    def __str__(self) -> str:
        tensors = (arg for arg in self.args if torch.is_tensor(arg))
        return ", ".join(f"{dtype_name(tensor.dtype)} {list(tensor.shape)}" for tensor in tensors)

    def on_device(self) -> Callable[[], list[torch.Tensor]]:
        moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to("webgpu"), self.args)
        return lambda: tree_leaves(self.function(*moved))

    def in_float64(self) -> list[torch.Tensor]:
        """Computes the expected results on the CPU, where our own ops fall back in that dtype."""
        wide = [
            arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in self.args
        ]
        with options(fallback="allow"):
            return tree_leaves(self.function(*wide))

    def disagreement(self, actual: list[torch.Tensor], expected: list[torch.Tensor]) -> str | None:
        for ours, theirs in zip(actual, expected, strict=True):
            ours, theirs = ours.cpu(), theirs.to(ours.dtype)
            rtol = max(4 * torch.finfo(ours.dtype).eps, 1e-4) if ours.is_floating_point() else 0
            sample = theirs.flatten()[:4096]
            size = 1e-30 if self.is_pointwise else sample.float().nan_to_num(0, 0, 0).abs().max()
            is_close = torch.isclose(ours, theirs, rtol, rtol * float(size), equal_nan=True)
            if not is_close.all():
                at = (~is_close).nonzero()[0].tolist()
                return f"for {self} it gives {ours[*at].item()} at {at}, not {theirs[*at].item()}"
        return None


def floats(dtype: torch.dtype, *shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


def blocks(format: str, rows: int, width: int) -> torch.Tensor:
    """Returns random blocks, of those whose largest weight is near 1."""
    block, wanted, found = FORMATS[format], rows * width // FORMATS[format].weights, list[torch.Tensor]()
    while sum(map(len, found)) < wanted:
        drawn = torch.randint(256, (4 * wanted, block.nbytes), dtype=torch.uint8)
        found.append(drawn[block.expand(drawn).abs().amax(1).log2().abs() < 2])
    return torch.cat(found)[:wanted].view(rows, -1)


def _add() -> Iterator[Probe]:
    for dtype in (HALF, torch.int64, torch.int8):
        for shapes in _SHAPE_PAIRS:
            yield Probe(
                torch.ops.webgpu.add, tuple((x * 40).to(dtype) for x in floats(SINGLE, *shapes)), True
            )


def _bitshift() -> Iterator[Probe]:
    for dtype, direction in ((torch.int64, "LEFT"), (torch.int8, "RIGHT")):
        for shapes in _SHAPE_PAIRS:
            x, y = (torch.randint(-5, 70, shape).to(dtype) for shape in shapes)
            yield Probe(torch.ops.webgpu.bitshift, (x, y, direction))


def _ngram_hash_mapping() -> Iterator[Probe]:
    function = functools.partial(
        torch.ops.webgpu.ngram_hash_mapping, max_ngram_size=4, n_head_per_ngram=3, pad_id=2
    )
    for dtype in (torch.int64, torch.int32):
        ids, factors, sizes = (torch.randint(1, 2**30, size, dtype=dtype) for size in ((3, 1100), (4,), (9,)))
        yield Probe(function, (ids, factors, sizes))
        yield Probe(function, (ids, factors, sizes, ids[:, 5:8].clone()))


def _fused_matmul() -> Iterator[Probe]:
    batch_transposed = functools.partial(torch.ops.webgpu.fused_matmul, trans_batch_a=True)
    for dtype in FLOATS:
        yield Probe(torch.ops.webgpu.fused_matmul, floats(dtype, (1, 67), (67, 132)))
        yield Probe(F.linear, floats(dtype, (3, 2056), (9, 2056), (9,)))
        yield Probe(torch.ops.webgpu.fused_matmul, floats(dtype, (65, 129), (129, 67)))
        yield Probe(batch_transposed, floats(dtype, (17, 2, 72), (2, 72, 24)))
    yield Probe(F.linear, floats(SINGLE, (1100, 19), (2050, 19)))  # It fills the large tiles.


def _quantized_matmul() -> Iterator[Probe]:
    cases = zip(FORMATS, itertools.cycle(FLOATS), itertools.cycle((1, 35, 3, 35)))
    for format, dtype, rows in (*cases, ("q4_k", HALF, 1), ("q8_0", BFLOAT, 1)):
        yield Probe(
            torch.ops.webgpu.quantized_matmul, (*floats(dtype, (rows, 512)), blocks(format, 37, 512), format)
        )


def _expand_blocks() -> Iterator[Probe]:
    for format in FORMATS:
        yield Probe(expand_blocks, (blocks(format, 3, 256), format, SINGLE))


def _by_groups(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    if a.is_cpu:  # Torch's kernel takes no float64.
        return torch.cat(list(map(torch.mm, a.tensor_split(ends[:-1].long()), b)))
    return aten._grouped_mm(a, b, ends)


def _by_stretches(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    if a.is_cpu:
        left, right = (operand.tensor_split(ends[:-1].long()) for operand in (a, b))
        return torch.stack([first.T @ second for first, second in zip(left, right, strict=True)])
    return aten._grouped_mm(a.T, b, ends)


def _groups(is_packed: bool) -> Iterator[Probe]:
    ends, weights = _GROUP_ENDS, blocks("q8_0", 40, 64).view(4, 10, -1)
    for dtype in FLOATS:
        a, b = floats(dtype, (45, 64), (4, 64, 40))
        if is_packed:
            yield Probe(grouped_quantized_matmul, (a, weights, ends, "q8_0", True))
        else:
            yield Probe(_by_groups, (a, b, ends))
    yield Probe(
        picked_linear,
        (a[:3], weights if is_packed else b.mT, torch.tensor([3, 0, 2]), "q8_0" if is_packed else None),
    )


def _convolution() -> Iterator[Probe]:
    for dtype, groups in zip((*FLOATS, HALF), (2, 1, 2, 16), strict=True):
        image, *weights = floats(dtype, (2, 16, 9, 7), (16, 16 // groups, 3, 2), (16,))
        last = image.contiguous(memory_format=torch.channels_last)
        yield Probe(F.conv2d, (last if dtype == HALF else image, *weights, (1, 2), 1, (2, 1), groups))


def with_gradients(function: Callable[..., torch.Tensor], grad: torch.Tensor, *args: torch.Tensor) -> Results:
    leaves = [arg.detach().requires_grad_() for arg in args]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def _grid_sample(has_gradient: bool) -> Iterator[Probe]:
    choices = ("bicubic", "reflection", False), ("bilinear", "zeros", True), ("nearest", "border", False)
    for dtype, modes, axes in zip(FLOATS, choices, (2, 3, 2), strict=True):
        grad, *pair = floats(dtype, (2, 5, *[3] * axes), (2, 5, *[7] * axes), (2, *[3] * axes, axes))
        if has_gradient:
            for of in ("x", "grid"):
                yield Probe(torch.ops.webgpu._grid_sample_gradient, (grad, *pair, of, *modes))
        else:
            yield Probe(torch.ops.webgpu.grid_sample, (*pair, *modes))


def _attention(has_gradient: bool) -> Iterator[Probe]:
    for dtype, queries, keys, depth in ((SINGLE, 67, 70, 6), (HALF, 67, 130, 40), (BFLOAT, 1, 300, 16)):
        mask = torch.rand(queries, keys) < 0.8
        args = floats(dtype, *[(1, 4, queries, depth)] * 2, *[(1, 2, keys, depth)] * 2)

        def attend(*tensors: torch.Tensor, mask: torch.Tensor = mask) -> torch.Tensor:
            return aten.scaled_dot_product_attention(*tensors, mask.to(tensors[0].device), enable_gqa=True)

        if has_gradient:
            yield Probe(functools.partial(with_gradients, attend), args)
        else:
            yield Probe(attend, args[1:])


def _attention_dropout() -> Iterator[Probe]:
    tensors, seed = floats(SINGLE, *[(1, 2, 67, 6)] * 3), torch.tensor([5, 7], dtype=torch.int32)
    yield Probe(torch.ops.webgpu_private.attention, (*tensors, None, seed, True, 0.4, 0.25))


def _converted_bits(x: torch.Tensor) -> Results:
    return x.float().view(torch.int32).where(x == x, 0), (x * 1).half().view(torch.int16).where(x == x, 0)


def _elementwise() -> Iterator[Probe]:
    edges, whole = torch.tensor(_EDGES), torch.randint(-(2**62), 2**62, (64,))
    yield Probe(lambda x: (x.log(), x.sin(), x.tanh(), x.sqrt(), x.isnan(), x.half().float()), (edges,), True)
    yield Probe(lambda a, b: (a / b, a - b, a.maximum(b), a < b), (edges[:, None].half(), edges.half()), True)
    yield Probe(lambda a, b: (a * a, a // b, a.float().long()), (whole, whole % 1000 + 1))
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(HALF)
    yield Probe(_converted_bits, (halves,))
    yield Probe(lambda x: (x.double() / 3 + 1e9).sin().float(), (edges.clamp(-9e4, 9e4),), True)
    index, terms = torch.randint(5, (200,)), torch.randint(-1, 2, (200,)).to(BFLOAT)
    yield Probe(lambda index, terms: terms[:5].index_add(0, index, terms), (index, terms))


def _reduce() -> Iterator[Probe]:
    yield Probe(lambda x: (x.amax(1), x.argmin(1), x.sum(1)), (torch.tensor(_EDGES).view(3, 4),), True)
    yield Probe(lambda x: (x.softmax(-1), x.sum(0)), floats(HALF, (3, 5004)))
    # The spread is lost if a compiler reorders the sums.
    yield Probe(lambda x: x.var(1), (torch.randn(7, 301) + 3000,))


def _in_parts(function: Callable[..., object], *args: torch.Tensor) -> list[torch.Tensor]:
    """Takes and gives complex tensors as their parts, since probes are compared in reals."""
    results = tree_leaves(function(*map(torch.view_as_complex, args)))
    return [torch.view_as_real(it.resolve_conj()) if it.is_complex() else it for it in results]


def _on_matrices(function: Callable[..., object], *shapes: tuple[int, int]) -> Iterator[Probe]:
    """The larger of the usual two shapes does not fit a small workgroup memory."""
    for shape in shapes or ((9, 9), (63, 63)):
        yield Probe(function, floats(SINGLE, (3, *shape)))
        yield Probe(functools.partial(_in_parts, function), floats(SINGLE, (3, *shape, 2)))


def _positive(a: torch.Tensor) -> torch.Tensor:
    return a @ a.mH / a.shape[-1] + torch.eye(a.shape[-1], device=a.device)


def _fft() -> Iterator[Probe]:
    yield Probe(functools.partial(_in_parts, torch.fft.fft2), floats(SINGLE, (3, 35, 96, 2)))
    yield Probe(lambda x: torch.fft.rfft(x).imag, floats(SINGLE, (13, 400)))
    yield Probe(functools.partial(_in_parts, torch.fft.irfft), floats(SINGLE, (5, 1145, 2)))


def _recurrence(has_gradient: bool) -> Iterator[Probe]:
    for cell, gates, rows in (("lstm", 4, 11), ("gru", 3, 1)):
        grad, *args = floats(SINGLE, (5, rows, 19, 2), (5, rows, 4, 19), (gates, 19, 19), (rows, 19, 2))
        run = functools.partial(_run_layer, cell, torch.rand(5, rows) < 0.8)
        yield Probe(with_gradients, (run, grad, *args)) if has_gradient else Probe(run, tuple(args))


def _run_layer(
    cell: str, live: torch.Tensor, inputs: torch.Tensor, weights: torch.Tensor, first: torch.Tensor
) -> torch.Tensor:
    return recurrence(inputs, weights / 4, live.to(inputs.device), first, cell)


def _ctc() -> Iterator[Probe]:
    def loss(scores: torch.Tensor) -> torch.Tensor:
        labels = torch.arange(80, device=scores.device).view(2, 40) % 7 // 2 + 1
        return aten.ctc_loss(scores.log_softmax(2), labels, [90, 31], [40, 3], 0, 0)

    yield Probe(with_gradients, (loss, *floats(SINGLE, (2,), (90, 2, 5))))


def _draws_are_unbiased(means: torch.Tensor) -> list[torch.Tensor]:
    """Each draw has the given mean, and a variance of at most that."""
    draws = aten._standard_gamma(means), torch.poisson(means), torch.binomial(4 * means, means * 0 + 0.25)
    return [((each - means) / (means * len(means)).sqrt()).sum().abs() < 5 for each in draws]


def _quantile_slope() -> Iterator[Probe]:
    """The CPU's own are rough, so these are shapes whose quantiles have a closed form."""

    def of_beta(x: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        return -x * x.log() / (a * (1 - x)) if x.is_cpu else aten._dirichlet_grad(x, a, a + 1)

    yield Probe(of_beta, (torch.rand(70) * 0.98 + 0.01, torch.rand(70) * 9 + 0.1), True)


def _suppression() -> Iterator[Probe]:
    yield Probe(survivors, (torch.randint(1, 40, (150, 2, 2)).cumsum(1).flatten(1).float(), 0.31))


def _regions(name: str, has_gradient: bool = False) -> Iterator[Probe]:
    if not importlib.util.find_spec("torchvision"):
        return
    pool = getattr(importlib.import_module("torchvision.ops"), name)
    corners = (torch.randint(-2, 9, (7, 2, 2)).abs().cumsum(1).flatten(1) - 2).float()
    rois = torch.cat([torch.arange(7.0).unsqueeze(1) % 2, corners], 1)

    def pooled(x: torch.Tensor) -> torch.Tensor:
        return pool(x, rois.to(x), (4, 2))

    for dtype in (SINGLE, HALF):
        grad, x = floats(dtype, (7, 3, 4, 2), (2, 3, 9, 11))
        yield Probe(with_gradients, (pooled, grad, x)) if has_gradient else Probe(pooled, (x,))


def _gated_delta_rule() -> Iterator[Probe]:
    shapes = *[(2, 11, 2, 20)] * 2, (2, 11, 4, 24), *[(2, 11, 4)] * 2, (2, 4, 20, 24)
    *vectors, decay, rate, past = floats(SINGLE, *shapes)
    yield Probe(gated_delta_rule, (*vectors, -decay.abs(), rate.sigmoid(), past, True))


PROBES: dict[str, Callable[[], Iterable[Probe]]] = {
    "add": _add,
    "attention": lambda: _attention(False),
    "attention_dropout": _attention_dropout,
    "attention_gradient": lambda: _attention(True),
    "attention_statistics": lambda: _attention(True),
    "bitshift": _bitshift,
    "convolution": _convolution,
    "cumsum": lambda: [
        Probe(torch.cumsum, ((torch.randn(2, 4200, 3) * 9).round().to(dtype), 1))
        for dtype in (SINGLE, torch.int64)
    ],
    "elementwise": _elementwise,
    "expand_blocks": _expand_blocks,
    "fused_matmul": _fused_matmul,
    "gated_delta_rule": _gated_delta_rule,
    "grid_sample": lambda: _grid_sample(False),
    "grid_sample_gradient": lambda: _grid_sample(True),
    "grouped_matmul": lambda: _groups(False),
    "grouped_matmul_gradient": lambda: [
        Probe(_by_stretches, (*floats(dtype, (45, 64), (45, 40)), _GROUP_ENDS)) for dtype in FLOATS
    ],
    "grouped_quantized_matmul": lambda: _groups(True),
    "ngram_hash_mapping": _ngram_hash_mapping,
    "quantized_matmul": _quantized_matmul,
    "reduce": _reduce,
    "sort": lambda: [Probe(lambda x: x.sort(stable=True), (torch.tensor(_EDGES * 25).half(),), True)],
    "triangular_solve": lambda: _on_matrices(
        lambda a: torch.linalg.solve_triangular(_positive(a), a, upper=False), (9, 9)
    ),
    "lu": lambda: _on_matrices(torch.linalg.lu_factor, (9, 11), (1100, 9)),
    "pivot_order": lambda: _on_matrices(lambda a: torch.linalg.lu(a)[0], (9, 7)),
    "cholesky": lambda: _on_matrices(lambda a: torch.linalg.cholesky(_positive(a))),
    "householder": lambda: _on_matrices(torch.geqrf, (11, 9), (1100, 9)),
    "jacobi": lambda: _on_matrices(lambda a: (torch.linalg.eigvalsh(a), torch.linalg.svdvals(a))),
    "fft": _fft,
    "recurrence": lambda: _recurrence(False),
    "recurrence_gradient": lambda: _recurrence(True),
    "ctc": _ctc,
    "rejection": lambda: [Probe(_draws_are_unbiased, (torch.randint(1, 30, (4001,)).float(),))],
    "quantile_slope": _quantile_slope,
    "suppression": _suppression,
    "roi_align": lambda: _regions("roi_align"),
    "roi_align_gradient": lambda: _regions("roi_align", has_gradient=True),
    "roi_pool": lambda: _regions("roi_pool"),
}
