"""The lowerings of torchvision's ops, by name, since the ops exist only once torchvision is imported."""

from ..table import Lowering
from . import deformable, regions, suppression

BY_NAME: dict[str, Lowering] = {
    "roi_align": regions.align,
    "_roi_align_backward": regions.align_gradient,
    "roi_pool": regions.pool,
    "_roi_pool_backward": regions.pool_gradient,
    "deform_conv2d": deformable.convolve,
    "_deform_conv2d_backward": deformable.gradients,
}
