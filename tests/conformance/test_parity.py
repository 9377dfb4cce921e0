"""Every op that has a kernel, on awkward arguments, does all that it does on the CPU and nothing else."""

import random

import pytest
import torch
from support import to_device
from support.aten_calls import WITH_KERNELS, arguments_of, collected
from support.parity import Mismatch, compare_with_cpu, without_signs
from support.twists import (
    TWISTS,
    channels_last,
    conjugate_bit,
    edge_scalar,
    extreme_integers,
    negative_bit,
    overflowing_parts,
    permuted,
    same_twice,
    small_spread,
    special_values,
    zero_tensor,
)

# Their other results are for their gradients, and are as on CUDA.
WITH_STATISTICS = """
    native_layer_norm native_batch_norm native_batch_norm_legit native_batch_norm_legit_functional
    native_batch_norm_legit_no_training log_sigmoid_forward embedding_bag embedding_bag_forward_only
""".split()
# Which of two zeros these give depends on the CPU's vectors, or on torch's decomposition.
ANY_ZERO = """
    maximum minimum clamp.Tensor clamp_min.Tensor clamp_max.Tensor softshrink lerp native_dropout_backward
""".split()
# How far an infinity or a NaN spreads depends on the order of their arithmetic. docs/device.md lists them.
FINITE_ONLY = """
    scaled_dot_product_attention grid_sampler_2d grid_sampler_3d native_group_norm native_batch_norm
    native_batch_norm_legit_no_training native_layer_norm_backward softmax_backward_data var_mean std_mean
    nll_loss_backward multi_margin_loss multilabel_margin_loss_forward
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bilinear2d_aa upsample_bicubic2d_aa
    upsample_lanczos2d_aa upsample_bilinear2d_aa_backward upsample_bicubic2d_aa_backward
    upsample_lanczos2d_aa_backward native_batch_norm_legit native_batch_norm_legit_functional
    convolution convolution_backward nll_loss2d_backward hardswish_backward special_zeta
    softshrink_backward hardshrink_backward native_batch_norm_backward
    fractional_max_pool2d fractional_max_pool3d grid_sampler_2d_backward grid_sampler_3d_backward
    fft_c2c fft_c2r fft_r2c cdist_backward pdist_backward embedding_bag embedding_bag_forward_only mode
""".split()
FACTORIZATIONS = """
    linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_solve_ex linalg_inv_ex linalg_det linalg_slogdet
    linalg_cholesky_ex cholesky_solve cholesky_solve_helper cholesky_inverse linalg_qr geqrf ormqr
    linalg_householder_product linalg_eigh linalg_svd linalg_polar
"""
FINITE_ONLY += FACTORIZATIONS.split()
# They take what only their own forward pass gives, or the CPU's are too rough to compare with.
TESTED_AS_GRADIENTS = """
    embedding_bag_backward embedding_bag_dense_backward embedding_bag_per_sample_weights_backward
    standard_gamma_grad dirichlet_grad
""".split()
# The CPU refuses or misreads other layouts, which its callers never give it.
DENSE_ONLY = """
    native_group_norm native_group_norm_backward grouped_mm pdist_forward pdist_backward weight_norm_interface
    weight_norm_interface_backward nll_loss2d_backward adaptive_max_pool3d_backward
    fractional_max_pool2d_backward fractional_max_pool3d_backward
"""
UNTRACEABLE = [torch.ops.aten._grouped_mm.default]  # Torch traces it only in bfloat16, on any device.
LEFT_OUT = {
    # The CPU rounds a scattered sum after each term, so that its parts may overflow.
    # A fractional pool's draws lie under 1. Where a norm's gradient overflows, the CPU's terms cancel to 0.
    overflowing_parts: """
        scatter_add index_add index_put index_put_impl unsafe_index_put put fractional_max_pool2d
        fractional_max_pool3d
        native_layer_norm_backward
    """,
    # The CPU misses the poles there, loses the phase, and gives NaN for a sum that is zero.
    extreme_integers: """
        polygamma special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_zeta
    """,
    negative_bit: "frexp",  # Its samples are subnormal, and a negation may flush them.
    # At a NaN the CPU's vectors and its scalars differ, and its polygamma of infinity is NaN.
    **dict.fromkeys([special_values, same_twice], "elu_backward hardtanh_backward polygamma"),
    # Their terms cancel in another order, and the factors of a singular matrix are not unique.
    small_spread: f"softmax_backward_data native_batch_norm_backward {FACTORIZATIONS}",
    **dict.fromkeys([permuted, channels_last], DENSE_ONLY),
    zero_tensor: f"{DENSE_ONLY} {FACTORIZATIONS} fft_r2c",
    conjugate_bit: "cholesky_inverse mode",  # A factor's diagonal is real, and complex numbers have no order.
    edge_scalar: "linalg_vector_norm norm xlogy",  # An order or a factor of 1e38 overflows on the way.
}


def name_of(op):
    return op.overloadpacket.__name__.strip("_")


def check(op, named, is_compiled=False):
    name, (args, kwargs), dim = name_of(op), arguments_of(op, named), named.get("dim", -1)

    def function(*args, **kwargs):
        results = op(*args, **kwargs)
        if name == "topk":  # Among equal values, any may be chosen.
            return results[0], args[0].gather(dim, results[1])
        if name in ("kthvalue", "median", "nanmedian", "mode") and isinstance(results, tuple):
            chosen = results[1] if named.get("keepdim") or not args[0].dim() else results[1].unsqueeze(dim)
            return results[0], args[0].gather(dim, chosen).contiguous()
        if name == "linalg_eigh":
            return without_signs(*results)
        if name == "linalg_svd":
            return without_signs(results[1], results[0], results[2])
        if name == "linalg_cholesky_ex":  # What is left of a failure is open.
            return results[0].masked_fill(results[1][..., None, None] != 0, 0), results[1]
        if name == "convolution" and results.dim() == 5 and len(results) == 1:
            return results.contiguous()  # The CPU keeps channels last in a batch of volumes, but not in one.
        if name == "scaled_dot_product_attention":  # The CPU's layout depends on which kernel it picks.
            return results.contiguous()
        return results[0] if name in WITH_STATISTICS else results

    options = {"is_pointwise": torch.Tag.pointwise in op.tags, "is_compiled": is_compiled}
    options["signs_zeros"] = name not in ANY_ZERO and f"{name}.{op._overloadname}" not in ANY_ZERO
    return compare_with_cpu(function, *args, **options, **kwargs)


def applies(twist, op):
    if twist in (special_values, same_twice) and name_of(op) in FINITE_ONLY:
        return False
    return name_of(op) not in LEFT_OUT.get(twist, "").split()


def cases(op, rounds, seed=0):
    """Each twist that applies, on that many of the op's calls."""
    rng, calls = random.Random(f"{op}{seed}"), collected(4)[op]
    for twist in [twist for twist in TWISTS if applies(twist, op)] * rounds:
        for named in rng.sample(calls, min(len(calls), 12)):
            named = to_device(named, "cpu")
            torch.manual_seed(rng.getrandbits(32))
            if twist(op, named, rng):
                yield twist.__name__, named
                break


OPS = sorted((op for op in WITH_KERNELS if name_of(op) not in TESTED_AS_GRADIENTS), key=str)


@pytest.mark.parametrize("op", OPS, ids=lambda op: str(op).removeprefix("aten."))
def test_an_op_does_as_on_the_cpu(op, request):
    rounds, rng = request.config.getoption("--twists"), random.Random(str(op))
    every = list(cases(op, rounds or 1))
    assert every, "there is no call of it"
    count = 2 if request.config.getoption("--thorough") else 1
    for twist, named in every if rounds else rng.sample(every, min(len(every), 3))[:count]:
        try:
            is_refused = check(op, named) is None
            # Torch rewrites an in-place op for every compiler, and some refusals go with that.
            if rng.random() < 0.1 and not (is_refused and op._schema.is_mutable) and op not in UNTRACEABLE:
                check(op, named, is_compiled=True)
        except Mismatch as fault:
            fault.add_note(f"{twist}: {named}")
            raise


@pytest.mark.parametrize(
    ("ours", "difference"),
    [
        (lambda x: x * 1.001, "value"),
        (lambda x: x.abs(), "value"),  # The sign of a zero.
        (lambda x: x.half(), "dtype"),
        (lambda x: x.cpu(), "a result is on cpu"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: x, "aliases"),
        (lambda x: (x.clone(), x.add_(1))[0], "value of 1"),
        (lambda x: x.view(3), "only the device raises"),
    ],
)
def test_the_comparison_notices(ours, difference):
    x = torch.tensor([[1.5, -0.0], [2.0, 3.0]])
    with pytest.raises(Mismatch, match=difference):
        compare_with_cpu(lambda x: x.clone() if x.is_cpu else ours(x), x, is_pointwise=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: torch.ops.aten.embedding_dense_backward(x, at[:, 0], 3, -1, False),
        lambda x, at: x.scatter(0, at, x, reduce="multiply"),
        lambda x, at: torch.nn.functional.mse_loss(x, x.conj()),
    ],
)
def test_no_imaginary_part_is_lost_or_taken_for_real(function):
    compare_with_cpu(
        function, torch.randn(3, 2, dtype=torch.complex64), torch.tensor([[0, 1], [0, 2], [2, 2]])
    )
