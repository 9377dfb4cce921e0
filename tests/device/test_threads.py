"""Threads share the GPU, and keep their elements and their errors apart."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ops

import torch_webgpu_ops as wg

pytestmark = pytest.mark.kernels


def test_eight_threads_share_the_gpu():
    @wg.options(fallback="error")
    def work(thread):
        for call in range(40):
            x = torch.full((thread + 1, call % 5 + 1), float(call))
            assert torch.equal(ops.add(x, x), x + x)
            assert torch.equal((x.to("webgpu") * thread).sum(1).cpu(), (x * thread).sum(1))
        return thread

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(work, range(8))) == 28


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex128], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_fallback_writes_only_its_own_elements(dtype, axis):
    table = torch.zeros(3, 3, dtype=dtype).to("webgpu")
    first, second, _ = table.unbind(axis)

    @wg.options(fallback="allow")
    def repeat(work):
        with wg.trace() as calls:
            for _ in range(100):
                work()
        return {call.variant for call in calls}

    without_kernel = second.tanh_ if dtype.is_complex else lambda: second.igamma_(second)
    with ThreadPoolExecutor(2) as pool:
        _, variants = pool.map(repeat, [lambda: first.add_(1), without_kernel])
    assert variants == {None}
    assert table.cpu().select(axis, 0).tolist() == [100] * 3


def bad_lookup():
    return torch.ones(3, device="webgpu")[torch.tensor([7], device="webgpu")]


def test_an_index_error_goes_to_the_thread_that_caused_it():
    good = torch.ones(2, device="webgpu")
    with ThreadPoolExecutor(1, "culprit") as pool:
        pool.submit(bad_lookup).result()
        with pytest.warns(UserWarning, match="index out of range in an op of culprit"):
            assert good.tolist() == [1, 1]
        with warnings.catch_warnings(action="error"):
            assert good.tolist() == [1, 1]
        with pytest.raises(IndexError):
            pool.submit(good.cpu).result()
        assert pool.submit(good.tolist).result() == [1, 1]


def test_the_error_of_a_thread_that_has_ended_goes_to_the_next_reader():
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(bad_lookup).result()
    with pytest.raises(IndexError):
        result.cpu()
    wg.synchronize()
