"""`roi_align` and `roi_pool`. The edges of the bins are worked out here, in float32 whatever the dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...errors import BAD_INDEX, NoVariantError
from ...ir.splitting import Cut
from ..emit import checked, launch
from ..table import Tensors

_BY_CHANNEL = Cut([1, None], [1])


def _images(rois: Tensor, image: Sequence[int], pooled: Tensor) -> Tensor:
    """Returns each region's image, as a column."""
    if (
        rois.shape[1:] != (5,)
        or len(image) != 4
        or 0 in image
        or rois.dtype != pooled.dtype
        or not rois.is_floating_point()
    ):
        raise NoVariantError("the kernels take floating-point images, and regions of five numbers")
    images = rois[:, :1].float().trunc()
    return checked(images, (images >= 0) & (images < image[0]), BAD_INDEX)


def _as_regions(images: Tensor, axes: Sequence[Tensors]) -> Tensor:
    return torch.cat(
        [torch.stack(torch.broadcast_tensors(*pair), -1) for pair in [(images, images), *axes]], 1
    )


def _aligned_bins(
    rois: Tensor, image: Sequence[int], pooled: Tensor, scale: float, is_aligned: bool
) -> Tensor:
    images, corners, axes = _images(rois, image, pooled), rois.float() * scale - 0.5 * is_aligned, []
    for first, count in zip((2, 1), pooled.shape[2:], strict=True):
        start, extent = corners[:, first, None], corners[:, first + 2, None] - corners[:, first, None]
        length = (extent if is_aligned else extent.clamp(min=1)) / count
        axes.append((start + torch.arange(count, device=rois.device) * length, length))
    return _as_regions(images, axes)


def align(
    out: Tensor, x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int, is_aligned: bool
) -> None:
    if out.numel():
        regions = _aligned_bins(rois, x.shape, out, scale, is_aligned)
        attrs = {"rows": rows, "ratio": max(ratio, 0)}
        launch("roi_align", [x, regions], [out], attrs, [Cut([None, 0], [0]), _BY_CHANNEL])


def align_gradient(out: Tensor, grad: Tensor, rois: Tensor, scale: float, *options: int) -> None:
    if not grad.numel():
        out.zero_()
        return
    *_, ratio, is_aligned = options
    attrs = {"ratio": max(ratio, 0), "repeatable": torch.are_deterministic_algorithms_enabled()}
    regions = _aligned_bins(rois, out.shape, grad, scale, bool(is_aligned))
    launch("roi_align_gradient", [grad, regions], [out], attrs | {"image": list(out.shape)}, [_BY_CHANNEL])


def pool(outs: Tensors, x: Tensor, rois: Tensor, scale: float, rows: int, columns: int) -> None:
    if not outs[0].numel():
        return
    images, corners, axes = _images(rois, x.shape, outs[0]), rois.float() * scale, []
    corners = (corners.double() + corners.sign() * 0.5).trunc()  # Ties round away from zero.
    for first, count in zip((2, 1), (rows, columns), strict=True):
        start, places = corners[:, first, None], torch.arange(count, device=rois.device)
        # A GPU's own quotient may be off in its last digit, which would move an edge by a pixel.
        length = ((corners[:, first + 2, None] - start + 1).clamp(min=1) / count).float()
        edges = (places * length).floor(), ((places + 1) * length).ceil()
        axes.append([(edge + start.float()).clamp(min=0) for edge in edges])
    cuts = [Cut([None, 0], [0, 0]), Cut([1, None], [1, 1])]
    launch("roi_pool", [x, _as_regions(images, axes)], outs, {"rows": rows}, cuts)


def pool_gradient(out: Tensor, grad: Tensor, rois: Tensor, places: Tensor, *options: object) -> None:
    out.zero_()
    if grad.numel():
        images, channels = (
            _images(rois, out.shape, grad).long(),
            torch.arange(out.shape[1], device=out.device),
        )
        where = images[..., None], channels[:, None], places.flatten(2).clamp(min=0)
        out.flatten(2).index_put_(where, grad.where(places >= 0, 0).flatten(2), accumulate=True)
