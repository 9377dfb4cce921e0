"""`torch.autocast("webgpu")`: products run in half precision, and long sums and losses in float32."""

from ..lowering.table import aten
from ..ops.autocast import RULES, autocast_kernel, in_float32, in_half
from ..runtime.opaque import OpaqueWhenCalled
from .storage import NAME

KEY = "AutocastPrivateUse1"
_IN_HALF = "addmm baddbmm bmm conv1d conv2d conv3d einsum linear matmul mm mv scaled_dot_product_attention"
_IN_FLOAT32 = "cross_entropy_loss cumsum grid_sampler group_norm layer_norm mse_loss nll_loss"
_RULES = {
    **{getattr(aten, name).default: in_half for name in _IN_HALF.split()},
    **{getattr(aten, name).default: in_float32 for name in _IN_FLOAT32.split()},
    aten.softmax.int: in_float32,
    aten.log_softmax.int: in_float32,
    **RULES,
}
KERNELS = {op: OpaqueWhenCalled(autocast_kernel, op, rule, NAME) for op, rule in _RULES.items()}
