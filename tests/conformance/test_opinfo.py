"""Torch's own samples of its ops give on the device what they give on the CPU."""

import itertools
import math
import random
import re

import pytest
import torch
from support import DEVICE_DTYPES
from support.parity import Mismatch, compare_with_cpu, without_signs
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_webgpu_ops.lowering.aten.pointwise.random import KEYED
from torch_webgpu_ops.lowering.table import LOWERINGS

LOWERED = {op.overloadpacket.__name__.strip("_") for op in LOWERINGS if op not in KEYED.values()}
# Torch defines these by lowered ops of other names.
COMPOSED = set(
    """
    conv1d conv2d conv3d contiguous cross_entropy einsum getitem grid_sample group_norm layer_norm
    linear matmul nll_loss normalize batch_norm scaled_dot_product_attention to vector_norm
    argsort msort interpolate upsample_nearest upsample_bilinear
    cholesky cond det eigh eigvalsh householder_product inv lstsq lu_factor lu_solve matrix_exp matrix_power
    matrix_rank pinv qr slogdet solve svd svdvals ctc_loss quantile nanquantile cdist pdist stft istft
    """.split()
)
RANDOM = [
    "dropout",
    "normal",
    "bernoulli",
    "scaled_dot_product_attention",
]  # Other files test their gradients.

SPECTRAL = {
    "linalg.eigh": without_signs,
    "linalg.svd": lambda left, values, right: without_signs(values, left, right),
    "svd": lambda left, values, right: without_signs(values, left, right.mH),
}


def has_kernel(info):
    is_named = {info.name.split(".")[-1].strip("_"), info.name.replace(".", "_")} & (LOWERED | COMPOSED)
    return info.name.startswith("fft.") or (is_named and not info.name.startswith("sparse"))


def halved(cases):
    """Leaves a seeded half to --thorough, and complex factorizations too, which take long to compile."""

    def is_quick(case):
        return random.Random(case.id).random() < 0.5 and not re.search("linalg.*complex", case.id)

    return [
        case if is_quick(case) else pytest.param(*case.values, id=case.id, marks=pytest.mark.thorough)
        for case in cases
    ]


def pytest_generate_tests(metafunc):
    everything, cases = metafunc.config.getoption("--all-opinfo"), []
    if metafunc.function is test_wrong_calls_are_refused:
        infos = [info for info in op_db if has_kernel(info) and info.error_inputs_func]
        metafunc.parametrize("info", infos, ids=lambda info: info.full_name)
        return
    if metafunc.function is test_gradients_match_the_cpus:
        cases = [
            pytest.param(info, dtype, id=f"{info.full_name}-{dtype}")
            for info in op_db
            for dtype in (torch.float32, torch.complex64)
            if has_kernel(info) and dtype in info.supported_backward_dtypes("cpu")
            if not any(word in info.name for word in RANDOM)
        ]
        share = halved(random.Random(0).sample(cases, len(cases) // 10))
        metafunc.parametrize(("info", "dtype"), cases if everything else share)
        return
    for info in filter(has_kernel, op_db):
        if metafunc.function is test_reference_inputs_match_the_cpu and not info.reference_inputs_func:
            continue
        dtypes = [
            dtype for dtype in (*DEVICE_DTYPES, torch.complex64) if dtype in info.supported_dtypes("cpu")
        ]
        for dtype in (
            dtypes if everything else random.Random(info.full_name).sample(dtypes, min(len(dtypes), 1))
        ):
            cases.append(pytest.param(info, dtype, None if everything else 2, id=f"{info.full_name}-{dtype}"))
    metafunc.parametrize(("info", "dtype", "count"), cases if everything else halved(cases))


def comparable(info, op):
    """The op, with what may differ from one device to another taken out of its results."""

    def function(x, *args, **kwargs):
        if "grid_sample" in info.name and x.is_cpu:  # The CPU computes coordinates in half precision.
            return op(x.float(), args[0].float(), *args[1:], **kwargs).to(x.dtype)
        if info.name in ("sort", "argsort"):  # Ours always is stable.
            names = dict(zip(("dim", "descending"), args, strict=False))
            return op(x, **names | kwargs | ({"stable": True} if x.is_cpu else {}))
        if "fractional_max_pool" in info.name:  # The CPU computes its windows in half precision.
            draws = x.new_full((len(x), x.shape[1], int(info.name[-2])), 0.25, dtype=torch.float32)
            draws = draws.to(x.dtype) if x.itemsize > 4 or not x.is_cpu else draws
            results = op(x.to(draws.dtype), *args, **kwargs | {"_random_samples": draws})
            return (results[0].to(x.dtype), results[1]) if isinstance(results, tuple) else results.to(x.dtype)
        is_pole = (x <= 0) & (x == x.double().floor()) if "polygamma" in info.name and x.is_cpu else None
        results = op(x, *args, **kwargs)
        if is_pole is not None and (*args, kwargs.get("n"))[0] != 0:  # At infinity the CPU gives NaN for 0.
            results = results.masked_fill_(x == math.inf, 0)
        if (
            is_pole is not None and (*args, kwargs.get("n"))[0] == 1
        ):  # There the CPU divides by a sine that is not quite zero.
            return results.masked_fill_(is_pole, math.inf)
        if (
            torch.is_tensor(x)
            and torch.is_tensor(results)
            and len(set(x.stride())) < x.dim()
            and 1 not in x.shape
        ):
            results = results.contiguous()  # The input overlaps itself, so its axes have no order.
        if info.name in SPECTRAL and not torch.is_tensor(results):
            return SPECTRAL[info.name](*results)
        if info.name == "mode":  # Any of its places may be chosen.
            dim = args[0] if args else kwargs.get("dim", -1)
            chosen = results[1] if results[1].dim() == x.dim() else results[1].unsqueeze(dim)
            return results[0], x.gather(dim, chosen).contiguous()
        if info.name == "topk":  # Among equal values, any may be chosen.
            return results[0], x.gather(args[1] if len(args) > 1 else kwargs.get("dim", -1), results[1])
        if info.name in ("native_layer_norm", "native_group_norm"):  # As on CUDA, statistics may be float32.
            return results[0], *(statistic.to(x.dtype) for statistic in results[1:])
        return results[0] if info.name in ("native_batch_norm", "_native_batch_norm_legit") else results

    return function


def test_samples_match_the_cpu(info, dtype, count):
    samples = list(itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), 400))
    if count:
        samples = random.Random(0).sample(samples, min(3, len(samples)))[:count]
    check_samples(info, samples, count)


def test_reference_inputs_match_the_cpu(info, dtype, count, request):
    """They have extreme values and odd layouts. Some overlap themselves, so none is written to."""
    samples = list(itertools.islice(info.reference_inputs_func(info, "cpu", dtype, False), 400))
    samples = [sample for sample in samples if torch.is_tensor(sample.input) and sample.input.numel() < 1e5]
    share = request.config.getoption("--references")
    check_samples(info, random.Random(0).sample(samples, min(share, len(samples))), share, writes=False)


def test_wrong_calls_are_refused(info):
    for error in info.error_inputs_func(info, "cpu"):
        sample = error.sample_input
        try:
            compare_with_cpu(info.op, sample.input, *sample.args, **sample.kwargs)
        except Mismatch as fault:
            if "raises" in str(fault):  # Some are wrong only as the very objects that they were made of.
                fault.add_note(error.error_regex)
                raise


def check_samples(info, samples, count, writes=True):
    for index, sample in enumerate(samples):
        in_place = info.inplace_variant if writes and index % 3 == 2 and not sample.broadcasts_input else None
        for each in [sample, sample.noncontiguous()][index % 2 if count else 0 :][: 1 if count else 2]:
            options = {
                "is_pointwise": isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo),
                "signs_zeros": False,
            }
            try:
                compare_with_cpu(
                    comparable(info, in_place or info.op), each.input, *each.args, **options, **each.kwargs
                )
            except Exception as fault:
                fault.add_note(each.summary())
                raise


def test_gradients_match_the_cpus(info, dtype):
    def gradients(args, kwargs):
        args = tree_map_only(torch.Tensor, lambda own: own.detach().requires_grad_(wants.pop(0)), args)
        leaves = [own for own in tree_leaves(args) if getattr(own, "requires_grad", False)]
        results = [
            own
            for own in tree_leaves(comparable(info, info.op)(*args, **kwargs))
            if getattr(own, "requires_grad", False)
        ]
        grads = [
            torch.arange(own.numel(), device=own.device).cos().view(own.shape).to(own) for own in results
        ]
        found = torch.autograd.grad(results, leaves, grads, materialize_grads=True) if results else ()
        return [own.clone(memory_format=torch.contiguous_format) for own in found]

    samples = list(itertools.islice(info.sample_inputs_func(info, "cpu", dtype, True), 60))
    for sample in random.Random(0).sample(samples, min(2, len(samples))):
        args = sample.input, *sample.args
        wants = [own.requires_grad for own in tree_leaves(args) if torch.is_tensor(own)] * 3  # For each run.
        compare_with_cpu(gradients, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, sample.kwargs)))
