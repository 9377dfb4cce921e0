"""Fourier transforms of any length are about as exact as the CPU's."""

import pytest
import torch
from support import check_compiled, check_on_device, thorough, to_device
from support.parity import compare_with_cpu

import torch_webgpu_ops as wg

fft = torch.fft


@pytest.mark.parametrize("length", [1, 2, 400, 1001, 97, 2 * 23, 8192, thorough(6000), thorough(10_007)])
def test_the_error_is_near_the_cpus(length):
    x = torch.randn(3, length, dtype=torch.complex64)
    for transform in (
        fft.fft,
        fft.ifft,
        lambda x: fft.rfft(x.real),
        lambda x: fft.irfft(x, length, norm="ortho"),
    ):
        exact = transform(x.to(torch.complex128))
        ours, theirs = (torch.dist(transform(given).cpu().to(exact), exact) for given in (to_device(x), x))
        assert ours <= 2.5 * theirs + 3e-8 * exact.norm()


def test_an_image_is_one_dispatch_for_each_axis():
    check_on_device(lambda x: fft.irfft2(fft.rfft2(x)), torch.randn(3, 64, 64), kernels=["stockham"] * 4)


def test_a_loud_line_leaves_a_silent_one_alone():
    x = torch.zeros(4, 400)
    x[0], x[2, 5] = 1e6 * torch.randn(400), torch.nan
    assert not fft.rfft(to_device(x))[1::2].any()


@pytest.mark.parametrize("length", [400, 97, 46])
def test_the_ends_of_a_real_lines_spectrum_are_real(length):
    ends = [0] if length % 2 else [0, -1]
    assert not fft.rfft(torch.randn(5, length, device="webgpu")).imag[:, ends].any()


def spectrogram_and_back(x):
    options = {"n_fft": 64, "hop_length": 16, "window": torch.hann_window(64, device=x.device)}
    spectrum = torch.stft(x, **options, return_complex=True)
    return spectrum.abs().square().add(1).log(), torch.istft(spectrum * 1j**0.5, **options, length=x.shape[1])


def test_short_time_transforms_have_gradients():
    def gradient(x):
        return torch.autograd.grad(sum(it.sin().sum() for it in spectrogram_and_back(x.requires_grad_())), x)

    check_on_device(spectrogram_and_back, x := torch.randn(2, 500), atol=1e-5, rtol=1e-5)
    check_on_device(gradient, x, atol=1e-4, rtol=1e-4)


def test_compiled_work_rides_on_the_transforms():
    calls = check_compiled(lambda x, window: fft.irfft(fft.rfft(x * window)) + 1, *torch.randn(2, 5, 64))
    assert calls == ["fft", "fft"]


def test_a_batch_past_one_binding_is_cut(small_bindings):
    check_on_device(fft.rfft2, torch.randn(3, 64, 64), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "wrong", [lambda x: fft.fft(x, 0), lambda x: fft.fftn(x, dim=(0, 0)), lambda x: fft.rfft(x * 1j)]
)
def test_a_wrong_call_raises(wrong):
    assert compare_with_cpu(wrong, torch.randn(3, 4)) is None


def test_windows_and_frequencies_stay_on_the_gpu():
    with wg.trace() as calls:
        for make in (
            torch.hann_window,
            torch.kaiser_window,
            torch.signal.windows.cosine,
            fft.fftfreq,
            fft.rfftfreq,
        ):
            torch.testing.assert_close(make(11, device="webgpu").cpu(), make(11))
    assert calls
