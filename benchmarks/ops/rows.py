"""The rows of the op benchmark, each with its inputs and the means to check a result."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..tensors import dtype_name, random_tensor, relative_error

Tensors = list[torch.Tensor]
SINGLE, HALF = torch.float32, torch.float16
_LARGE = 256 << 20


@dataclass(frozen=True)
class Onnx:
    op: str
    attrs: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    outputs: int = 1


@dataclass(frozen=True)
class OpRow:
    name: str
    op: str
    make: Callable[[], Tensors]
    kwargs: dict[str, Any]
    in_torch: Callable[..., torch.Tensor]
    exact: Callable[..., torch.Tensor]
    onnx: Onnx
    flops: int = 0
    in_table: bool = True  # The others only complete the sweep over dtypes.


def is_right(result: torch.Tensor, exact: torch.Tensor) -> bool:
    if not result.is_floating_point():
        return np.array_equal(result.numpy(), exact.numpy())
    return relative_error(result, exact) < max(torch.finfo(result.dtype).eps, 1e-4)


def matmul(m: int, k: int, n: int, dtype: torch.dtype, trans_b: bool = False, batch: int = 0) -> OpRow:
    lead = (batch,) if batch else ()

    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ (b.mT if trans_b else b)

    return OpRow(
        name=f"matmul {f'{batch} of ' if batch else ''}{m}x{k}x{n} {dtype_name(dtype)}{' trans_b' * trans_b}",
        op="fused_matmul",
        make=lambda: [
            random_tensor((*lead, m, k), dtype),
            random_tensor((*lead, n, k) if trans_b else (*lead, k, n), dtype),
        ],
        kwargs={"trans_b": trans_b},
        in_torch=product,
        exact=lambda a, b: product(a.double(), b.double()),
        onnx=Onnx("Gemm", {"transB": 1}) if trans_b else Onnx("MatMul"),
        flops=2 * m * k * n * max(batch, 1),
    )


def _large_pair(dtype: torch.dtype, broadcast: bool) -> Tensors:
    shape = (_LARGE // dtype.itemsize // 4096, 4096)
    return [random_tensor(shape, dtype), random_tensor(shape[1:] if broadcast else shape, dtype, bound=8)]


def _exact_sum(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.float() + b.float() if a.is_floating_point() else torch.from_numpy(a.numpy() + b.numpy())


def add(dtype: torch.dtype, broadcast: bool, in_table: bool) -> OpRow:
    name = f"add 256 MB {dtype_name(dtype)}{' broadcast' * broadcast}"
    make = functools.partial(_large_pair, dtype, broadcast)
    return OpRow(name, "add", make, {}, torch.add, _exact_sum, Onnx("Add"), in_table=in_table)


def bitshift(dtype: torch.dtype, broadcast: bool, in_table: bool) -> OpRow:
    return OpRow(
        name=f"bitshift 256 MB {dtype_name(dtype)}{' broadcast' * broadcast}",
        op="bitshift",
        make=functools.partial(_large_pair, dtype, broadcast),
        kwargs={"direction": "LEFT"},
        in_torch=torch.bitwise_left_shift,
        exact=lambda x, y: torch.from_numpy(x.numpy() << y.numpy()),
        onnx=Onnx("BitShift", {"direction": "LEFT"}),
        in_table=in_table,
    )


def grid_sample(shape: tuple[int, ...], mode: str, dtype: torch.dtype = SINGLE) -> OpRow:
    def make() -> Tensors:
        turn = torch.eye(len(shape) - 2, len(shape) - 1)
        turn[:2, :2] = torch.tensor([[0.9, 0.2], [-0.2, 0.9]])
        grid = F.affine_grid(turn.expand(shape[0], -1, -1), list(shape), align_corners=False)
        return [random_tensor(shape, dtype), grid.to(dtype)]

    sample = functools.partial(F.grid_sample, mode=mode, align_corners=False)
    return OpRow(
        name=f"grid_sample {'x'.join(map(str, shape))} {mode} {dtype_name(dtype)}",
        op="grid_sample",
        make=make,
        kwargs={"mode": mode},
        in_torch=sample,
        exact=lambda image, grid: sample(image.double(), grid.double()),
        onnx=Onnx("GridSample", {"mode": mode}),
    )


def ngram(batch: int, length: int, order: int = 4, heads: int = 8) -> OpRow:
    def make() -> Tensors:
        multipliers = torch.randint(2**45, (order,)) * 2 + 1
        sizes = torch.randint(646_400, 16_000_000, ((order - 1) * heads,))
        return [
            torch.randint(130_000, (batch, length)),
            multipliers,
            sizes,
            torch.randint(9, (batch, order - 1)),
        ]

    def hashes(
        ids: torch.Tensor, multipliers: torch.Tensor, sizes: torch.Tensor, past: torch.Tensor
    ) -> torch.Tensor:
        products = torch.cat([past, ids], 1).unfold(1, order, 1).flip(-1) * multipliers
        mixes = [products[..., 0]]
        for back in range(1, order):
            mixes.append(mixes[-1] ^ products[..., back])
        return (torch.stack(mixes[1:], -1)[..., None] % sizes.view(-1, heads)).flatten(2)

    attrs = {"max_ngram_size": order, "n_head_per_ngram": heads, "pad_id": 2}
    onnx = Onnx("NGramHashMapping", attrs, "com.microsoft", outputs=2)
    return OpRow(f"ngram {batch}x{length} int64", "ngram_hash_mapping", make, attrs, hashes, hashes, onnx)


TINY_ADD = OpRow(
    "add 16 float32",
    "add",
    lambda: [torch.randn(16), torch.randn(16)],
    {},
    torch.add,
    _exact_sum,
    Onnx("Add"),
)
_SHIFTED = [torch.uint8, torch.int32, torch.uint32, torch.int8, torch.int16, torch.int64]
_ROWS = [
    *(matmul(4096, 4096, 4096, dtype, trans_b) for dtype in (SINGLE, HALF) for trans_b in (False, True)),
    matmul(512, 4096, 4096, SINGLE),
    matmul(512, 4096, 4096, HALF),
    matmul(1024, 1024, 1024, SINGLE),
    matmul(1000, 1001, 1003, SINGLE),
    matmul(1000, 1001, 1003, HALF),
    matmul(2048, 2048, 2048, torch.bfloat16, True),
    matmul(8192, 384, 1536, SINGLE, True),  # MiniLM's feed-forward layer
    matmul(1024, 1536, 576, SINGLE, True),  # SmolLM2's, in prefill
    matmul(4, 4096, 4096, SINGLE, True),
    matmul(16, 4096, 4096, HALF, True),
    matmul(64, 4096, 4096, SINGLE, True),
    matmul(64, 65536, 64, SINGLE),
    matmul(128, 32, 128, SINGLE, batch=768),  # MiniLM's attention scores
    matmul(8, 8, 8, SINGLE, batch=65535),
    *(matmul(1, 8192, 8192, dtype, trans_b) for dtype in (SINGLE, HALF) for trans_b in (False, True)),
    TINY_ADD,
    *(
        add(dtype, broadcast, in_table=dtype == SINGLE or (dtype in (HALF, torch.int8) and not broadcast))
        for dtype in (SINGLE, HALF, torch.bfloat16, *_SHIFTED)
        for broadcast in (False, True)
    ),
    *(
        bitshift(dtype, broadcast, in_table=(dtype, broadcast) in ((torch.uint8, False), (torch.int32, True)))
        for dtype in _SHIFTED
        for broadcast in (False, True)
    ),
    grid_sample((4, 32, 256, 256), "bilinear"),
    grid_sample((8, 3, 1024, 1024), "bilinear"),
    grid_sample((4, 32, 256, 256), "bicubic"),
    grid_sample((2, 8, 64, 96, 96), "bilinear"),
    ngram(64, 4096),
    ngram(1, 1),
]


def all_rows() -> list[OpRow]:
    return _ROWS
