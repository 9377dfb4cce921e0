"""The process keeps to a budget of memory, and tells what is left of it."""

import dataclasses
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import run_command

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.budget import memory_budget
from torch_webgpu_ops.gpu.context import current_gpu

MIB = 2**20


def budget_of(kind, heap):
    backend = SimpleNamespace(largest_heap=lambda adapter: heap)
    return memory_budget(backend, SimpleNamespace(info={"adapter_type": kind}))


def test_the_adapter_gives_the_default(monkeypatch):
    monkeypatch.delenv("TORCH_WEBGPU_MEMORY", raising=False)
    assert budget_of("DiscreteGPU", 8000) == 7600
    assert budget_of("DiscreteGPU", 0) is None
    assert budget_of("IntegratedGPU", 512 * MIB) == psutil.virtual_memory().total // 2


@pytest.mark.dawn
def test_dawn_tells_its_heaps():
    adapter = current_gpu().adapter
    assert (adapter.backend.largest_heap(adapter.handle) > 0) == (adapter.backend.name == "dawn")


@pytest.mark.parametrize(
    ("text", "nbytes"), [("8GB", 8 * 10**9), (" 96 MiB", 96 * MIB), ("1.5gib", 1536 * MIB)]
)
def test_the_variable_sets_it(text, nbytes, monkeypatch):
    monkeypatch.setenv("TORCH_WEBGPU_MEMORY", text)
    assert budget_of("DiscreteGPU", 0) == budget_of("IntegratedGPU", 0) == nbytes


@pytest.mark.parametrize("text", ["8", "0GB", "-1GB", "lots", "1e99GB", "nanGB"])
def test_a_bad_value_is_refused_by_name(text, monkeypatch):
    monkeypatch.setenv("TORCH_WEBGPU_MEMORY", text)
    with pytest.raises(wg.WebGPUError, match=r"TORCH_WEBGPU_MEMORY is .*; expected a size"):
        budget_of("DiscreteGPU", 8000)


def test_info_shows_it():
    output = run_command("-m", "torch_webgpu_ops", "info", env={"TORCH_WEBGPU_MEMORY": "96MiB"})
    assert "Memory budget: 96 MiB" in output


@pytest.mark.parametrize(
    "ask",
    [torch.webgpu.mem_get_info, torch.accelerator.get_memory_info, lambda: wg.adapter_info().total_memory],
)
def test_an_unknown_figure_is_not_made_up(ask, monkeypatch):
    monkeypatch.setattr(current_gpu(), "info", dataclasses.replace(current_gpu().info, budget=None))
    with pytest.raises(wg.WebGPUError, match="set TORCH_WEBGPU_MEMORY"):
        ask()


def test_idle_buffers_count_and_a_refusal_loses_nothing(budget):
    total, kept = budget(16 * MIB), torch.ones(MIB, device="webgpu")
    assert torch.webgpu.mem_get_info() == (12 * MIB, torch.webgpu.get_device_properties().total_memory)
    for size in (1, 2, 5, 11, 3, 12, 7):
        torch.empty(size * MIB, dtype=torch.uint8, device="webgpu").zero_()
    with pytest.raises(torch.OutOfMemoryError, match="budget"):
        kept.repeat(4)
    assert torch.webgpu.max_memory_reserved() <= total and kept.sum().item() == MIB


@pytest.mark.dawn
def test_the_driver_has_the_memory_back_when_the_cache_is_emptied():
    if not wg.adapter_info().is_software or wg.adapter_info().backend != "dawn":
        pytest.skip("only a software adapter's memory shows in the process's, and wgpu keeps shared blocks")
    tensors = [torch.ones(10 * MIB, device="webgpu") for _ in range(8)]
    torch.webgpu.synchronize()
    before = psutil.Process().memory_info().rss
    del tensors
    torch.webgpu.empty_cache()
    assert before - psutil.Process().memory_info().rss > 250 * MIB


@pytest.mark.dawn
def test_small_buffers_count_as_large_as_the_driver_makes_them(budget):
    total, kept = budget(16 * MIB), []
    with pytest.raises(torch.OutOfMemoryError, match="budget"):
        kept.extend(torch.empty(9 * MIB // 4, dtype=torch.uint8, device="webgpu") for _ in range(8))
    assert len(kept) == {"dawn": 4, "wgpu": 7}[wg.adapter_info().backend]
    assert torch.webgpu.mem_get_info()[0] == total - torch.webgpu.memory_reserved() < MIB
    kept.clear()
    torch.webgpu.empty_cache()
    assert torch.webgpu.memory_reserved() < MIB
