"""`torch.autocast("webgpu")` casts the ops that it casts on CUDA, and to the same dtypes."""

import functools
from collections.abc import Iterator

import torch

from ..errors import InvalidArgumentError
from ..lowering.table import aten, by_name
from ..ops.autocast import RULES, autocast_kernel, in_float32, in_half, in_widest, is_cast, uncast
from ..runtime.opaque import OpaqueWhenCalled
from ..torch_private import OpOverload, has_kernel, has_kernel_for_key, schema_of
from .storage import NAME

KEY = "AutocastPrivateUse1"
_IN_HALF = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul mm mv
    _thnn_fused_gru_cell _thnn_fused_lstm_cell gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell prelu
    _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
_IN_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 logsumexp pow reciprocal rsqrt sinh softplus tan
    group_norm layer_norm native_layer_norm rms_norm frobenius_norm nuclear_norm renorm
    cdist cosine_similarity dist pdist
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d poisson_nll_loss
    smooth_l1_loss soft_margin_loss triplet_margin_loss
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""
_NEWER_IN_FLOAT32 = "linalg_matrix_sqrth"  # Torch 2.14 casts it, outside the lists in its header.
_TO_FLOAT32 = "cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum"
_IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"


def _to_float32(op: OpOverload, /, *args: object, **kwargs: object) -> object:
    """Runs the op on its input as it is, and asks for float32 unless the caller names a dtype."""
    if is_cast(args[0], NAME) and by_name(op, args, kwargs).get("dtype") is None:
        place = [argument.name for argument in schema_of(op).arguments].index("dtype")
        args, kwargs = args[:place], kwargs | {"dtype": torch.float32}
    return uncast(op, NAME, *args, **kwargs)


def _norm(op: OpOverload, x: torch.Tensor, order: float | None = 2, *where: object) -> torch.Tensor:
    """Spells out the order and `keepdim`, since the overloads that take a dtype have no defaults."""
    dtype = torch.float32 if is_cast(x, NAME) else x.dtype
    return uncast(aten.norm, NAME, x, order, *(*where, False)[:2] if where else (), dtype=dtype)


def _refuse(op: OpOverload, /, *args: object, **kwargs: object) -> None:
    raise InvalidArgumentError(
        "binary_cross_entropy and BCELoss are unsafe to autocast; "
        "give the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss"
    )


def _cast_on_cuda(names: str) -> Iterator[OpOverload]:
    """Yields those overloads of the named ops that this version of torch casts on CUDA."""
    for packet in (getattr(aten, name) for name in names.split() if hasattr(aten, name)):
        for op in map(functools.partial(getattr, packet), packet.overloads()):
            if has_kernel(op.name()) and has_kernel_for_key(op.name(), "AutocastCUDA"):
                yield op


_CASTING = {in_half: _IN_HALF, in_float32: _IN_FLOAT32 + _NEWER_IN_FLOAT32, in_widest: _IN_WIDEST}
_RULES = {op: rule for rule, names in _CASTING.items() for op in _cast_on_cuda(names)} | RULES
KERNELS = {op: OpaqueWhenCalled(autocast_kernel, op, rule, NAME) for op, rule in _RULES.items()}
for _kernel, _names in (_to_float32, _TO_FLOAT32), (_norm, "norm"), (_refuse, "binary_cross_entropy"):
    KERNELS |= {op: OpaqueWhenCalled(_kernel, op) for op in _cast_on_cuda(_names)}
