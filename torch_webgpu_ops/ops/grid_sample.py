"""Samples an image or a volume at the coordinates in a grid, as `F.grid_sample` does."""

import itertools

import torch
import torch.nn.functional as F

from ..errors import InvalidArgumentError
from ..ir.splitting import Cut
from ..runtime.custom_ops import Attrs, Op, OutputShapes, Request, Shapes, pulled_back
from ..runtime.tensors import dtype_name
from .batching import join_batch
from .checks import choose, require_one_dtype, require_shape, shape_of
from .registry import AutogradContext, register, register_gradient

_MODES = dict.fromkeys(["bilinear", "linear", "trilinear"], "linear")
_MODES |= {"nearest": "nearest", "bicubic": "cubic", "cubic": "cubic"}
_TORCH_MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}
_PADDINGS = {name: name for name in ("zeros", "border", "reflection")}
_CUBIC_A = -0.75
_FAR_OUTSIDE = 5.0  # A coordinate whose every tap is past the edge.
_Choices = tuple[str, str, bool]  # The mode, the padding mode and whether corners are aligned.


def validate(
    input: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Request:
    require_one_dtype(input=input, grid=grid)
    if not input.is_floating_point():
        raise InvalidArgumentError(f"input is {dtype_name(input.dtype)}; expected a floating-point dtype")
    if input.dim() not in (4, 5):
        raise InvalidArgumentError(f"input is {shape_of(input)}; expected [N, C, H, W] or [N, C, D, H, W]")
    if any(size == 0 for size in input.shape[2:]):
        raise InvalidArgumentError(f"input is {shape_of(input)}; expected no empty spatial axis")
    if grid.dim() != input.dim():
        raise InvalidArgumentError(f"grid is {shape_of(grid)}; expected rank {input.dim()}, as input has")
    points = shape_of(grid)[1:-1]
    expected = [input.shape[0], *points, len(points)]
    require_shape("grid", grid, expected, "input's batch, and a coordinate an axis")
    attrs = {
        "mode": choose("mode", mode, _MODES),
        "padding_mode": choose("padding_mode", padding_mode, _PADDINGS),
        "align_corners": int(align_corners),
    }
    return Request("grid_sample", (input, grid), attrs, [shape_of(input)[:2] + points], _cuts)


def _cuts(inputs: Shapes, outputs: OutputShapes, attrs: Attrs) -> list[Cut]:
    """The op can be cut along the images, the channels and the points."""
    points = [Cut([None, axis - 1], [axis]) for axis in range(2, len(outputs[0]))]
    return [Cut([0, 0], [0]), Cut([1, None], [1]), *points]


def reference(
    input: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> torch.Tensor:
    mode, padding = _MODES[mode.lower()], padding_mode.lower()
    wide = torch.float64 if input.dtype == torch.float64 else torch.float32
    values, grid = input.to(wide), grid.to(wide)
    sizes = torch.stack([grid.new_full((), size) for size in reversed(input.shape[2:])])
    # Torch has no rule for coordinates that are not finite, so they become ones that give our result.
    finite = (grid * sizes).isfinite()
    if padding == "reflection":
        stand_in = -torch.ones_like(sizes) if align_corners else 1 / sizes - 1
    else:
        stand_in = torch.where(grid > 0, _FAR_OUTSIDE, -_FAR_OUTSIDE)
    grid = torch.where(finite, grid, stand_in)
    if mode == "cubic" and input.dim() == 5:
        result = _tricubic(values, grid, sizes, padding, align_corners)
    else:
        result = F.grid_sample(values, grid, _TORCH_MODES[mode], padding, align_corners)
    if padding == "zeros":
        result = torch.where(finite.all(-1).unsqueeze(1), result, 0)
    return result.to(input.dtype)


def _cubic_weight(distance: torch.Tensor, is_near: bool) -> torch.Tensor:
    if is_near:
        return ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance * distance + 1
    return _CUBIC_A * (((distance - 5) * distance + 8) * distance - 4)


def _tricubic(
    volume: torch.Tensor, grid: torch.Tensor, sizes: torch.Tensor, padding: str, align_corners: bool
) -> torch.Tensor:
    """Torch lacks this mode. Each of the 64 taps is a nearest-neighbour sample, which does the padding."""
    position = (grid + 1) * (sizes - 1) / 2 if align_corners else ((grid + 1) * sizes - 1) / 2
    corner = position.detach().floor()
    fraction = position - corner
    taps = []
    for step in (-1, 0, 1, 2):
        weight = _cubic_weight(step - fraction if step > 0 else fraction - step, is_near=step in (0, 1))
        index = corner + step
        if padding == "reflection":
            span, edge = ((sizes - 1).clamp(min=1), 0.0) if align_corners else (sizes, 0.5)
            index = span - ((index + edge) % (2 * span) - span).abs() - edge
        taps.append((weight, (2 * index + 1) / sizes - 1))
    outside = "zeros" if padding == "zeros" else "border"
    total = volume.new_zeros(())
    for x, y, z in itertools.product(taps, repeat=3):
        where = torch.stack([x[1][..., 0], y[1][..., 1], z[1][..., 2]], dim=-1)
        weight = x[0][..., 0] * y[0][..., 1] * z[0][..., 2]
        total = total + F.grid_sample(volume, where, "nearest", outside, False) * weight.unsqueeze(1)
    return total


def _fold(
    size: int, mapped: list[bool], input: torch.Tensor, grid: torch.Tensor, *rest: object
) -> list[object]:
    return [join_batch(size, mapped[0], input), join_batch(size, mapped[1], grid), *rest]


def _save(
    ctx: AutogradContext, inputs: tuple[torch.Tensor, torch.Tensor, *_Choices], output: torch.Tensor
) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.non_tensors = inputs[2:]


def _validate_gradient(
    grad: torch.Tensor, input: torch.Tensor, grid: torch.Tensor, of: str, *choices: *_Choices
) -> Request:
    forward = validate(input, grid, *choices)
    require_one_dtype(grad=grad, input=input)
    require_shape("grad", grad, list(forward.output_shapes[0]), "that of the result")
    attrs = {**forward.attrs, "of": of, "repeatable": torch.are_deterministic_algorithms_enabled()}
    shape = shape_of(input if of == "x" else grid)
    return Request("grid_sample_gradient", (grad, input, grid), attrs, [shape], _gradient_cuts)


def _gradient_cuts(inputs: Shapes, outputs: OutputShapes, attrs: Attrs) -> list[Cut]:
    """A gradient can be cut along the images, and the channels or points that it does not sum over."""
    points = [Cut([axis, None, axis - 1], [axis - 1]) for axis in range(2, len(outputs[0]))]
    return [Cut([0, 0, 0], [0]), *([Cut([1, 1, None], [1])] if attrs["of"] == "x" else points)]


def _reference_gradient(
    grad: torch.Tensor, input: torch.Tensor, grid: torch.Tensor, of: str, *choices: *_Choices
) -> torch.Tensor:
    return pulled_back(lambda x, at: reference(x, at, *choices), (input, grid), grad)[of == "grid"]


def _backward(ctx: AutogradContext, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (input, grid), choices = ctx.saved_tensors, ctx.non_tensors
    if torch.is_grad_enabled():  # The gradient must have a gradient, which only the reference's has.
        pull_back = torch.func.vjp(lambda *pair: reference(*pair, *choices), input.cpu(), grid.cpu())[1]
        grad_input, grad_grid = pull_back(grad.cpu())
        return grad_input.to(input.device), grad_grid.to(grid.device), None, None, None
    grads = (
        torch.ops.webgpu._grid_sample_gradient(grad, input, grid, of, *choices).to(tensor.device)
        if is_needed
        else None
        for of, tensor, is_needed in zip(("x", "grid"), (input, grid), ctx.needs_input_grad, strict=False)
    )
    return *grads, None, None, None


register(
    Op("_grid_sample_gradient", _validate_gradient, _reference_gradient),
    "(Tensor grad, Tensor input, Tensor grid, str of, str mode, str padding_mode, "
    "bool align_corners) -> Tensor",
)
register(
    Op("grid_sample", validate, reference, fold=_fold),
    '(Tensor input, Tensor grid, str mode="bilinear", str padding_mode="zeros", '
    "bool align_corners=False) -> Tensor",
)
register_gradient("grid_sample", _save, _backward)
