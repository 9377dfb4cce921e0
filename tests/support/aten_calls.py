"""Calls of the ATen ops that have kernels, collected from torch's own samples and their gradients."""

import collections
import contextlib
import functools
import itertools
import random
import warnings

import torch
from support import DEVICE_DTYPES, FLOATS, to_device
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torch_webgpu_ops.lowering.stand_ins import STAND_INS
from torch_webgpu_ops.lowering.table import LOWERINGS, aten, by_name, out_names, variants

WITH_KERNELS = {op for op in LOWERINGS if op.namespace == "aten"} | set(STAND_INS)
WITH_KERNELS |= {other for op in WITH_KERNELS for other in variants(op) if not out_names(other)}
_LARGEST = 2000
_SAME_ARGUMENTS = {
    **dict.fromkeys(["lshift", "ilshift", "rshift", "irshift"], "bitwise_left_shift"),
    **dict.fromkeys(["index_put_impl", "unsafe_index_put"], "index_put"),
    **{"unsafe_index": "index", "clamp_max": "clamp_min", "lift_fresh_copy": "clone"},
}


class _Collector(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        is_plain = all(t.layout == torch.strided and t.is_cpu and t.numel() <= _LARGEST for t in tensors)
        if (
            op in WITH_KERNELS
            and is_plain
            and not by_name(op, args, kwargs or {}).get("dropout_p")  # Its draws are not the CPU's.
            and not any(t.dtype in (torch.float64, torch.complex128) for t in tensors)
        ):
            self.calls[op].append(to_device(by_name(op, args, kwargs or {}), "cpu"))
        return op(*args, **kwargs or {})


def _run(info, sample, rng):
    function = info.inplace_variant if info.inplace_variant and rng.random() < 0.25 else info.op
    # Without autograd, the ops that we keep whole arrive whole.
    with torch.inference_mode(not sample.input.requires_grad if torch.is_tensor(sample.input) else False):
        results = function(sample.input, *sample.args, **sample.kwargs)
    for result in tree_leaves(results):
        if getattr(result, "requires_grad", False):
            result.backward(torch.randn_like(result), retain_graph=True)


def _add_by_hand(calls):
    with torch.inference_mode(), _Collector(calls):
        for dtype, is_causal in itertools.product(FLOATS, (False, True)):
            x, mask = torch.randn(2, 3, 5, 8, dtype=dtype), torch.randn(5, 5, dtype=dtype)
            aten.scaled_dot_product_attention(x, x + 1, x * 2, None if is_causal else mask, 0.0, is_causal)
            aten.norm.ScalarOpt_dtype(x, 2, dtype=dtype)
            aten.norm.ScalarOpt_dim_dtype(x, 1, [1], True, dtype=dtype)
            aten.sigmoid_backward(x, x.sigmoid())
            aten.gelu_backward(x, x + 1)
            aten.leaky_relu_backward(x, x + 1, 0.1, False)
            aten.masked_scatter_backward(x, x > 0, [2 * x.numel()])
            aten.softshrink_backward(x, x + 1, 0.5)
            aten.huber_loss_backward(x, x + 1, x * 2, 0, 1.0)
            aten._prelu_kernel(x, mask[:3, :1, None])
            aten._prelu_kernel_backward(x + 1, x, mask[:3, :1, None])
            aten._upsample_nearest_exact3d(x[None], [4, 7, 3])
            aten.slice_scatter(x, x[:, 1:] * 2, 1, 1)
            aten._upsample_nearest_exact1d(x[0], [11])
            aten._grouped_mm(x[0, 0], x[1].repeat(1, 2, 1)[:, :8], torch.tensor([2, 2, 5], dtype=torch.int32))
            lengths = aten._weight_norm_interface(x, x[:, :1, :1, :1].contiguous())[1]
            aten._weight_norm_interface_backward(x * 2, x, x[:, :1, :1, :1].contiguous(), lengths, 0)
            aten._logcumsumexp(x, 1)
            for options in ((), (is_causal,), (is_causal, 5.5)):
                aten.kaiser_window(9, *options, dtype=dtype, device="cpu")
            volume, window = x.float(), [2, 2, 3]
            pooled = aten.avg_pool3d(volume, window)
            aten.avg_pool3d_backward(pooled, volume, window, window, [0] * 3, False, True, None)
            pooled, chosen = aten.fractional_max_pool3d(volume, window, [1, 2, 3], torch.rand(1, 2, 3))
            aten.fractional_max_pool3d_backward(pooled, volume, window, [1, 2, 3], chosen)
            pooled, chosen = aten.max_pool3d_with_indices(volume, window)
            aten.max_pool3d_with_indices_backward(
                pooled, volume, window, window, [0] * 3, [1] * 3, False, chosen
            )
            pooled, chosen = aten.adaptive_max_pool3d(volume, window)
            aten.adaptive_max_pool3d_backward(pooled, volume, chosen)
            aten.col2im(x[0].mT.contiguous(), [2, 6], [2, 2], [1, 1], [0, 0], [1, 1])
            aten.upsample_nearest2d(x, [7, 3])
            aten.multilabel_margin_loss_forward(mask[:1].float(), torch.tensor([[3, 0, -1, 1, 2]]), 1)
            aten._cdist_forward(x.float(), x[:, :, 1:].float(), 1.5, None)
            apart = aten._pdist_forward(mask.float())
            aten._pdist_backward(apart.cos(), mask.float(), 2.0, apart)
            apart = aten._cdist_forward(volume, others := volume[:, :, 1:] + 1, 1.5, None)
            aten._cdist_backward(apart.cos(), volume, others, 1.5, apart)
            aten._linalg_slogdet(square := mask.float() + 9 * torch.eye(5))
            aten._linalg_eigh(square)
            aten._cholesky_solve_helper(square.cos(), square, is_causal)
            aten._embedding_bag_forward_only(
                mask, torch.tensor([3, 0, 3, 1]), torch.tensor([0, 0, 3]), False, 2 * is_causal
            )
            aten._conj_physical(torch.complex(volume, volume + 1).conj_physical_())
            for mode in ("bilinear", "bicubic", "lanczos"):
                if dtype == torch.float32 and hasattr(aten, name := f"_upsample_{mode}2d_aa"):
                    getattr(aten, f"{name}_backward")(
                        getattr(aten, name)(x, [7, 3], False), [7, 3], x.shape, False
                    )
            for name, axes in itertools.product(("reflection", "replication"), (1, 2, 3)):
                given, edges = x[0] if axes == 1 else x, [2, 1, 0, 3, 1, 2][: 2 * axes]
                padded = getattr(aten, f"{name}_pad{axes}d")(given, edges)
                getattr(aten, f"{name}_pad{axes}d_backward")(padded, given, edges)
            aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5)
            aten._native_batch_norm_legit_functional(x, *mask[:3, :3], mask[3, :3].abs(), True, 0.1, 1e-5)
            aten._native_batch_norm_legit_no_training(
                x, None, None, mask[0, :3], mask[1, :3].abs(), 0.1, 1e-5
            )


def _family(op):
    name = op.overloadpacket.__name__.strip("_")
    return _SAME_ARGUMENTS.get(name, name)


def _adapted(op, sibling, named):
    """The sibling's arguments, with numbers for tensors or tensors for numbers where `op` takes those."""
    adapted = {}
    for own, theirs in itertools.zip_longest(op._schema.arguments, sibling._schema.arguments):
        if own and theirs and theirs.name in named and own.kwarg_only == theirs.kwarg_only:
            value = named[theirs.name]
            if str(own.type) == "number" and torch.is_tensor(value):
                value = value.flatten()[0].item() if value.numel() else 2
            elif str(own.type) == "Tensor" and not torch.is_tensor(value):
                value = torch.tensor(value) if isinstance(value, int | float) else None
            adapted[own.name] = value
        elif own and not own.has_default_value():
            adapted[own.name] = None
    with contextlib.suppress(RuntimeError, TypeError, IndexError):
        args, kwargs = arguments_of(op, to_device(adapted, "cpu"))
        op(*args, **kwargs)
        return adapted


def arguments_of(op, named):
    """Positional as far as they can be, since `self` cannot be a keyword."""
    leading = itertools.takewhile(lambda own: own.name in named and not own.kwarg_only, op._schema.arguments)
    names = [own.name for own in leading]
    return [named[name] for name in names], {name: named[name] for name in named if name not in names}


@functools.cache
def collected(samples_each):
    """For each op, its calls, as arguments by name."""
    calls, rng = collections.defaultdict(list), random.Random(0)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        for info in op_db:
            if info.name.startswith(("sparse", "signal", "jiterator", "_refs", "masked.")):
                continue
            for dtype in (dtype for dtype in DEVICE_DTYPES if dtype in info.supported_dtypes("cpu")):
                wants_gradient = dtype.is_floating_point and info.supports_autograd and rng.random() < 0.5
                # `sample_inputs` would inspect the stack at each call, which takes minutes in all.
                samples = list(
                    itertools.islice(info.sample_inputs_func(info, "cpu", dtype, wants_gradient), 30)
                )
                for sample in rng.sample(samples, min(samples_each, len(samples))):
                    with contextlib.suppress(RuntimeError, TypeError), _Collector(calls):
                        _run(info, sample, rng)
    _add_by_hand(calls)
    for op in sorted(WITH_KERNELS - set(calls), key=str):
        siblings = [other for other in sorted(calls, key=str) if _family(other) == _family(op)]
        adapted = (_adapted(op, other, named) for other in siblings for named in calls[other])
        calls[op] = list(filter(None, adapted))
    return calls
