"""Which kernel an op on the device goes to, the CPU fallback, and gradients."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import (
    OPS,
    REFERENCE_MANIFESTS,
    check_compiled,
    check_on_device,
    needs_reference_manifests,
    ops,
    oracles,
    samples,
    to_device,
)
from torch.utils._pytree import tree_leaves, tree_map

import torch_webgpu_ops as wg
from torch_webgpu_ops.planner.templates.sandbox import Sandbox
from torch_webgpu_ops.runtime import fallback


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("specs", [None, pytest.param(REFERENCE_MANIFESTS, marks=needs_reference_manifests)])
def test_the_ops_take_device_tensors(op, specs):
    checked = 0
    with wg.options(specs=specs):
        for args, kwargs in list(getattr(samples, op)())[::5]:
            if variant := wg.explain(op, *args, **kwargs).variant:
                with wg.trace() as calls:
                    result = getattr(ops, op)(*to_device(args), **to_device(kwargs))
                assert [call.variant for call in calls if call.op == op] == [variant]
                getattr(oracles, f"check_{op}")(tree_map(torch.Tensor.cpu, result), *args, **kwargs)
                checked += 1
    assert checked


def test_a_result_lives_where_the_first_tensor_does():
    x, weight = torch.randn(3, 4), torch.randn(4, 5)
    for first, second in ((x, weight.to("webgpu")), (x.to("webgpu"), weight)):
        result = ops.fused_matmul(first, second)
        assert result.device == first.device
        torch.testing.assert_close(result.cpu(), x @ weight)


def test_vocab_sizes_on_the_device_are_checked_too():
    (ids, multipliers, sizes), attrs = to_device(samples.ngram_arguments(torch.int64, 1, 3, 2, 1))
    with pytest.raises(wg.WebGPUError, match="vocab_sizes"):
        ops.ngram_hash_mapping(ids, multipliers, sizes * 0, **attrs)[0].cpu()


@pytest.mark.parametrize(
    ("function", "shapes", "op"),
    [
        (F.linear, [(2, 3, 8), (5, 8), (5,)], "fused_matmul"),
        (lambda a, b: a.mT @ b.mT, [(2, 8, 3), (2, 5, 8)], "fused_matmul"),
        (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), [(3, 1), (3, 8), (8, 5)], "fused_matmul"),
        (torch.add, [(3, 4), (4,)], "add"),
        (
            lambda x, grid: F.grid_sample(x, grid, align_corners=True),
            [(1, 2, 4, 4), (1, 3, 3, 2)],
            "grid_sample",
        ),
        (lambda x, w: F.layer_norm(x, (9,), w, w), [(3, 9), (9,)], "reduce"),
        (lambda x, w: F.rms_norm(x, (9,), w), [(3, 9), (9,)], "reduce"),
        (F.scaled_dot_product_attention, [(2, 5, 8)] * 3, "attention"),
        (lambda *parts: torch.cat(parts, 1), [(2, 3), (2, 4), (2, 1)], "elementwise"),
        (lambda x: x.mul_(2), [(5,)], "elementwise"),
        (F.hardswish, [(5,)], "elementwise"),
        (lambda x: F.interpolate(x, scale_factor=2), [(1, 2, 3, 4)], "elementwise"),
    ],
)
def test_an_op_is_one_kernel(function, shapes, op):
    check_on_device(function, *map(torch.randn, shapes), kernels=[op])


@pytest.mark.parametrize(
    ("mode", "rank"),
    [("nearest", 3), ("nearest-exact", 4), ("linear", 3), ("bilinear", 4), ("bicubic", 4), ("trilinear", 5)],
)
@pytest.mark.parametrize("check", [check_on_device, check_compiled])
def test_eager_mode_upsamples_on_the_gpu_as_the_compiler_does(check, mode, rank):
    check(lambda x: F.interpolate(x, scale_factor=1.7, mode=mode), torch.randn([2, 2, 3, 4, 3][:rank]))


def test_shifts_go_to_their_op():
    check_on_device(
        lambda x, y: (x << y, x >> y), torch.arange(-4, 4), torch.tensor([2]), kernels=["bitshift"] * 2
    )


def test_an_op_without_a_kernel_falls_back_openly(monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    x = torch.randn(3, 9)
    with pytest.raises(wg.NoVariantError, match=r"aten\.histogram"):
        x.to("webgpu").histogram(4)
    with wg.options(fallback="warn"), wg.trace() as calls, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [tuple(x.to("webgpu").histogram(4)) for _ in range(2)]
    torch.testing.assert_close(results[1], to_device(tuple(x.histogram(4))))
    assert [(call.op, call.variant) for call in calls] == [("aten.histogram", None)] * 2
    assert sum("aten.histogram falls back" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[1, ::2].igamma_(x[0, ::2]), x),
        lambda x: x.unique(dim=1),
        lambda x: x.double().erf().sum(),
        lambda x: torch.fft.ifft(x.double()).conj().clone(),
        lambda x: torch.complex(x, -x).conj().imag.igamma(x),
        lambda x: torch.geqrf(x.double(), out=(x.double().new_empty(0), x.double().new_empty(0)))[:],
    ],
)
def test_the_fallback_gives_what_the_cpu_does(function):
    x = torch.rand(3, 5)
    with wg.options(fallback="allow"), wg.trace() as calls:
        actual = function(x.to("webgpu"))
    torch.testing.assert_close(actual, function(x), check_device=False)
    assert None in [call.variant for call in calls]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu"), (5, 2, 8)),
        (
            lambda: torch.nn.Sequential(
                torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.MaxPool2d(2)
            ),
            (2, 2, 6, 6),
        ),
        (
            lambda: torch.nn.Sequential(torch.nn.RMSNorm(4), torch.nn.ConvTranspose1d(2, 2, 2)),
            (3, 2, 4),
        ),
        (
            lambda: torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Upsample(9, mode="bilinear")),
            (1, 2, 3, 4),
        ),
        (lambda: torch.nn.LSTM(4, 3), (3, 2, 4)),
        (lambda: torch.nn.GRU(4, 3), (3, 2, 4)),
    ],
)
def test_a_training_step_matches_the_cpu(make, shape):
    def step(model, x):
        output = model(x)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9).step()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    model, x = make(), torch.randn(shape)
    actual = step(copy.deepcopy(model).to("webgpu"), x.to("webgpu"))
    torch.testing.assert_close(actual, step(model, x), check_device=False, rtol=1e-4, atol=2e-5)
    assert {tensor.device.type for tensor in tree_leaves(actual)} == {"webgpu"}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_torchs_own_encoder_stays_on_the_gpu_in_inference():
    model = torch.nn.TransformerEncoder(
        torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    padding = torch.arange(5) >= torch.tensor([[3], [5]])

    def encode(x, padding):
        return model.to(x.device)(x, src_key_padding_mask=padding)[:, :3]

    check_on_device(encode, torch.randn(2, 5, 8), padding)


def test_a_new_length_renders_no_template(monkeypatch):
    def layer(length):
        x = torch.ones(2, length, 8, device="webgpu")
        hidden = F.layer_norm(x, (8,)) @ x[0, :8]
        return F.scaled_dot_product_attention(hidden, x, x).cumsum(1).exp() + x

    layer(41)
    monkeypatch.setattr(Sandbox, "get_template", None)
    assert layer(43).shape == (2, 43, 8)


@pytest.mark.parametrize(("shape", "variant"), [((20_000,), "stretch_scan"), ((16_000,), "line_scan")])
def test_a_long_line_is_scanned_in_stretches(shape, variant):
    check_on_device(lambda x: x.cumsum(-1), torch.randint(-(2**40), 2**40, shape), kernels=[variant])


@wg.options(fallback="allow")
def test_a_draw_that_falls_back_follows_the_devices_seed():
    def drawn(seed):
        torch.webgpu.manual_seed(seed)
        return torch.empty(5, dtype=torch.float64, device="webgpu").exponential_().tolist()

    assert drawn(1) == drawn(1) != drawn(2)
