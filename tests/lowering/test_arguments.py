"""Unusual arguments give what they give on the CPU, errors included."""

import pytest
import torch
import torch.nn.functional as F
from support import check_compiled, check_on_device

import torch_webgpu_ops as wg


def test_a_scalar_that_does_not_fit_raises_though_others_have_run(run):
    x = torch.tensor([0, 9, 200], dtype=torch.uint8)
    for most in (100, 101, 255):
        assert run(lambda x, most: x.masked_fill(x > 9, most), x, most).tolist() == [0, 9, most]
    with pytest.raises(RuntimeError, match="without overflow"):
        run(lambda x, most: x.masked_fill(x > 9, most), x, 256)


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


@pytest.mark.parametrize("check", [check_on_device, check_compiled])
@pytest.mark.parametrize(
    ("mode", "factors"),
    [
        ("linear", (1.2,)),
        ("bilinear", (1.2, 1.2)),
        ("bilinear", (1.2, 2.2)),
        ("trilinear", (2.2, 1.2, 1.7)),
        ("nearest", (1.2, 2.2)),
        ("nearest", (2.2, 1.2, 1.7)),
    ],
)
def test_a_scale_factor_counts_only_where_it_does_on_the_cpu(mode, factors, check):
    check(lambda x: F.interpolate(x, scale_factor=factors, mode=mode), torch.randn(1, 2, *[4] * len(factors)))


def test_an_output_padding_past_the_stride_is_refused():
    x = torch.ones(1, 1, 3, device="webgpu")
    with pytest.raises(RuntimeError, match="output padding must be smaller"):
        F.conv_transpose1d(x, x, stride=2, output_padding=2)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@wg.options(fallback="allow")
def test_an_fft_takes_float16():
    spectrum = torch.fft.rfft((x := torch.randn(2, 16).half()).to("webgpu"))
    assert spectrum.dtype == torch.complex32
    torch.testing.assert_close(
        spectrum.abs().cpu(), torch.fft.rfft(x.float()).abs().half(), atol=1e-2, rtol=1e-2
    )
    torch.testing.assert_close(torch.fft.irfft(spectrum).cpu(), x, atol=1e-2, rtol=1e-2)
