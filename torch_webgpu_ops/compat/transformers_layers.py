"""Our kernels for the functions that transformers lets a device replace.

Each model's file has its own copy of some, under the same name. Other devices, and calls that need
gradients, pass through.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..device.storage import is_on_device
from ..lowering.aten.nn.delta_rule import gated_delta_rule
from ..lowering.stand_ins import is_transformed
from ..ops.picked_linear import picked_linear
from .table import IN_LAYERS, Theirs, around, replaces, wrapped


def _is_plain(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    if torch.compiler.is_compiling() or needs_gradient or is_transformed():
        return False
    return all(is_on_device(tensor) and tensor.numel() for tensor in given)


@around(
    f"{IN_LAYERS}:torch_chunk_gated_delta_rule",
    f"{IN_LAYERS}:torch_recurrent_gated_delta_rule",
    reason="Without a package for CUDA, Gated DeltaNet is a loop of small ops.",
)
def transformers_delta_rule(theirs: Theirs[object], *tensors: Tensor, **options: Any) -> object:
    decay, rate, past = options.get("g"), options.get("beta"), options.get("initial_state")
    is_known = (
        len(tensors) == 3 and options.get("cu_seqlens") is None and _is_plain(*tensors, decay, rate, past)
    )
    if not is_known or decay is None or rate is None or decay.dim() != 3:
        return theirs(*tensors, **options)
    query, key, value = tensors
    if past is None:
        past = value.new_zeros((value.shape[0], value.shape[2], key.shape[3], value.shape[3]))
    floats = (tensor.float() for tensor in (query, key, value, decay, rate, past))
    result, state = gated_delta_rule(*floats, bool(options.get("use_qk_l2norm_in_kernel")))
    return result.to(query.dtype), state if options.get("output_final_state") else None


@around(
    f"{IN_LAYERS}:causal_conv1d_update",
    reason="For one token, a convolution is a few products, which fuse with their neighbours.",
)
def transformers_short_convolution(
    theirs: Theirs[Tensor], x: Tensor, state: Tensor, weight: Tensor, *args: Any, **options: Any
) -> Tensor:
    given = dict(zip(("bias", "activation"), args, strict=False)) | options
    bias, activation = given.pop("bias", None), given.pop("activation", None)
    is_known = not given and len(args) <= 2 and activation in (None, "silu", "swish")
    if not is_known or not _is_plain(x, state, weight, bias) or x.shape[2:] != (1,):
        return theirs(x, state, weight, *args, **options)
    window = torch.cat([state, x], -1).to(weight.dtype)
    state.copy_(window[..., 1:])
    taps = zip(window[..., -weight.shape[1] :].unbind(-1), weight.unbind(-1), strict=True)
    total = functools.reduce(torch.add, (value.float() * tap for value, tap in taps))
    total = (total if bias is None else total + bias).to(weight.dtype)
    return (torch.nn.functional.silu(total) if activation else total).to(x.dtype).unsqueeze(-1)


def _through_experts(theirs: Theirs[Tensor], experts: Any, *args: Tensor, **options: Tensor) -> Tensor:
    from ..transformers_private import activation_of  # It imports transformers, which this file must not.

    if options or args[0].shape[0] != 1 or not _is_plain(*args, *experts.parameters()):
        return theirs(experts, *args, **options)
    x, picks, shares = args
    if (activation := activation_of(experts)) is None or x.dtype != experts.down_proj.dtype:
        return theirs(experts, *args)
    picks = picks.flatten().long()

    def project(rows: Tensor, name: str) -> Tensor:
        weights = getattr(experts, name)
        product: Tensor = picked_linear(
            rows.to(x.dtype), weights.mT if experts.is_transposed else weights, picks, None
        )
        return product + getattr(experts, f"{name}_bias")[picks] if experts.has_bias else product

    inner = project(x.expand(len(picks), -1), "gate_up_proj" if experts.has_gate else "up_proj")
    outputs = project(activation(inner), "down_proj")
    terms = torch.where(picks[:, None] < experts.down_proj.shape[0], outputs.float() * shares.T, 0)
    return terms.sum(0, keepdim=True).to(x.dtype)


@replaces(
    "transformers.integrations.moe:ExpertsInterface",
    reason="It sorts and counts even one token's picks of experts. Our kernels read them as they are.",
)
def transformers_experts(registry: Any) -> Any:
    for name in {"auto", "grouped_mm", "batched_mm"} & set(registry()):
        registry.register(name, wrapped(_through_experts, registry()[name]))
    return registry
