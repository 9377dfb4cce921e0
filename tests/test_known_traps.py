"""Small inputs that GPU back ends get wrong, with their right results, eager and compiled."""

import math

import pytest
import torch
import torch.nn.functional as F
from parity import compare_with_cpu
from support import on_gpu, ops, to_device
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack, to_dlpack

import torch_webgpu_ops as wg


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Calls a function on device copies of its arguments."""
    torch.compiler.reset()
    wrap = torch.compile(backend="webgpu") if request.param == "compiled" else lambda function: function
    return lambda function, *args: wrap(function)(*to_device(args))


def test_lazy_flags_are_kept(run):
    z = torch.tensor([1j, 1 + 2j, 2 + 3j])
    with wg.options(fallback="allow"):
        assert run(lambda z: z * z.conj(), z).tolist() == [1, 5, 13]
        assert run(lambda z: z.conj().imag * 2, z).tolist() == [-2, -4, -6]
        assert run(lambda x: x + 1, z.conj().imag).tolist() == [0, -1, -2]


def test_a_scalar_that_does_not_fit_raises_though_others_have_run(run):
    x = torch.tensor([0, 9, 200], dtype=torch.uint8)
    for most in (100, 101, 255):
        assert run(lambda x, most: x.masked_fill(x > 9, most), x, most).tolist() == [0, 9, most]
    with pytest.raises(RuntimeError, match="without overflow"):
        run(lambda x, most: x.masked_fill(x > 9, most), x, 256)


def test_exact_answers_are_exact(run):
    k = torch.arange(-126.0, 128)
    assert run(lambda k: (2.0**k).log2().long(), k).tolist() == k.tolist()
    assert run(torch.exp2, k).tolist() == [2.0**power for power in k.tolist()]
    assert run(torch.log10, torch.tensor([10.0**power for power in range(-30, 31)])).tolist() == list(
        range(-30, 31)
    )
    assert run(torch.pow, torch.tensor([9.0, 49, 16, 3]), torch.tensor([0.5, 0.5, 0.25, 15])).tolist() == [
        3,
        7,
        2,
        3**15,
    ]


def test_a_product_is_rounded_only_after_its_addend(run):
    addend, x = torch.tensor([-60000.0]).half(), torch.full((1, 2, 2), 200.0).half()
    assert run(torch.baddbmm, addend, x, x).flatten().tolist() == [20000] * 4
    assert run(torch.addmm, addend, x[0], x[0]).flatten().tolist() == [20000] * 4
    assert run(torch.addmv, addend, x[0], x[0, 0]).tolist() == [20000] * 2
    assert run(F.conv1d, x[:, :1], x[:, :1], addend).item() == 20000


def test_statistics_do_not_cancel(run):
    x = torch.full((1, 2, 5000), 1234.567)
    for function in (lambda x: F.layer_norm(x, [5000]), lambda x: F.group_norm(x, 1), torch.var, torch.std):
        assert run(function, x).abs().max().item() == 0


@pytest.mark.parametrize("is_compiled", [False, True])
def test_channels_stay_last_through_a_network(is_compiled):
    def network(x, weight):
        x = F.batch_norm(F.conv2d(x, weight, padding=1), weight[:, 0, 0, 0], weight[:, 0, 0, 1].abs()).relu()
        return F.interpolate(F.pad(x, [1] * 4), scale_factor=2)

    image = torch.randn(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    calls = compare_with_cpu(network, image, torch.randn(4, 3, 3, 3), is_compiled=is_compiled)
    assert all(call.variant for call in calls)


def test_a_cpu_tensor_may_be_assigned_from(run):
    def assign(x):
        x[1:3] = torch.ones(2)
        x[torch.tensor([0])] = torch.tensor(7.0)
        return x * torch.tensor(2.0)

    assert run(assign, torch.zeros(4)).tolist() == [14, 2, 2, 0]


@pytest.mark.parametrize("draw", [lambda v: F.dropout(v, 0.5), lambda v: torch.rand_like(v) * v])
def test_a_checkpoint_sees_the_same_random_numbers_twice(run, draw):
    x = torch.ones(64, device="webgpu", requires_grad=True)
    with wg.options(fallback="allow"):
        y = run(lambda: checkpoint(lambda v: draw(v) * v, x, use_reentrant=False))
        y.sum().backward()
    assert x.grad.tolist() == (2 * y).tolist() and len(set(y.tolist())) > 1


def test_float_algebra_is_not_simplified(run):
    x = torch.tensor([math.inf, math.nan, 1])
    results = run(lambda x: (x - x, x * 0, x / x - 1, x + -x, (x + 1) - x - 1), x)
    torch.testing.assert_close([result.cpu() for result in results], [x - x] * 5, equal_nan=True)
    edges = torch.tensor([0.0, -0.0, -math.inf, math.nan])
    for result in run(lambda x: (x / x, -x / x, x // x, x % x, x.fmod(x), x * x.reciprocal()), edges):
        assert result.isnan().all()
    assert run(lambda x, y: (x + y) - y, torch.ones(1), torch.tensor([1e10])).item() == 0


def test_forward_mode_gradients_have_their_zeros():
    hessian = torch.func.hessian(lambda x: (x * x).sum() * 3)(torch.ones(2, device="webgpu"))
    assert hessian.tolist() == [[6, 0], [0, 6]]


@pytest.mark.parametrize(
    "devices", [("webgpu", "webgpu"), ("cpu", "cpu"), ("cpu", "webgpu"), ("webgpu", "cpu")]
)
def test_explain_names_the_variant_that_a_slice_gets(devices):
    a, b = torch.randn(1, 256, device=devices[0]), torch.randn(256, 260, device=devices[1])
    on_gpu(ops.fused_matmul, a, b[:, 1:257])


def test_a_storage_that_has_no_buffer_is_refused():
    x = torch.arange(8.0, device="webgpu")
    for use in (
        lambda: x.untyped_storage()[4:12].cpu(),
        lambda: x.new_empty(0).set_(x.untyped_storage()[4:12]),
        lambda: from_dlpack(to_dlpack(x)) + 1,
        lambda: from_dlpack(to_dlpack(x)).tolist(),
    ):
        with pytest.raises(wg.WebGPUError, match="slice of another or came through DLPack"):
            use()


PADDED_LABELS = torch.tensor([[3, 0, -1, 1], [-1, 2, 0, 0], [2, 2, 1, -1], [0, 1, 2, 3]])


@pytest.mark.parametrize(
    ("loss", "shape", "labels", "reduction"),
    [
        (F.multilabel_margin_loss, (4, 4), PADDED_LABELS, "none"),
        (F.multilabel_margin_loss, (4, 4), PADDED_LABELS, "mean"),
        (F.multilabel_margin_loss, (4,), PADDED_LABELS[0], "none"),
        (F.multi_margin_loss, (4,), torch.tensor(2), "none"),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_margin_losses_of_padded_or_lone_labels(loss, shape, labels, reduction, is_compiled):
    def stock(x, labels):
        return loss(x, labels, reduction=reduction)

    def results(function, x, labels):
        with torch.inference_mode():
            alone = function(x, labels)
        value = function(x.requires_grad_(), labels)
        return alone, value, torch.autograd.grad(value.sum(), x)

    torch.compiler.reset()
    x, ours = torch.randn(shape), torch.compile(stock, backend="webgpu", disable=not is_compiled)
    actual = results(ours, x.to("webgpu"), labels.to("webgpu"))
    torch.testing.assert_close(actual, results(stock, x, labels), check_device=False)


def test_a_bessel_function_keeps_the_sign_of_a_zero_and_its_phase(run):
    result = run(torch.special.bessel_j1, torch.tensor([-0.0, 0.0])).cpu()
    assert result.tolist() == [0, 0] and result.signbit().tolist() == [True, False]
    far = torch.tensor([-(2.0**31)])
    assert run(torch.special.bessel_j1, far).item() == pytest.approx(
        torch.special.bessel_j1(far.double()), 1e-3
    )


@pytest.mark.parametrize(
    "function",
    [
        torch.copysign,
        torch.heaviside,
        torch.logaddexp2,
        lambda x, y: torch.div(x, y, rounding_mode="floor"),
        lambda x, y: torch.ops.aten.glu_backward(x[:, :2], x, 1),
        lambda x, y: torch.ops.aten.native_dropout_backward(x.int(), y > 0, 2.0),
        lambda x, y: F.binary_cross_entropy(x.sigmoid().expand_as(y), y.sigmoid(), reduction="none"),
    ],
)
def test_results_of_permuted_operands_have_the_cpus_strides(function):
    x, y = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last), torch.randn(2, 4, 3, 5)
    for operands in ((x, y), (y, x), (x[:, :, :1], y)):
        assert compare_with_cpu(function, *operands)


def test_a_lone_value_is_scattered_by_its_mask(run):
    assert run(torch.masked_scatter, torch.tensor(1.0), torch.tensor(True), torch.tensor([2.0])).item() == 2


def test_a_scattered_product_of_complex_numbers_falls_back():
    def product(x, index):
        return x.scatter_reduce(0, index, x, "prod", include_self=False)

    assert compare_with_cpu(product, torch.tensor([1j, 2 + 1j]), torch.tensor([1, 1]))
