"""Forks, workers and exits neither abort nor hang. Each test has its own process."""

import sys

import pytest
import torch
from support import STRICT, run_command, run_python

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(("method", "on_gpu"), [("fork", False), ("spawn", True)])
def test_dataloader_workers_use_the_gpu_if_spawned_and_fall_back_if_forked(method, on_gpu, tmp_path):
    (tmp_path / "load.py").write_text(f"""
import torch, torch_webgpu_ops as wg

def collate(rows):
    with wg.trace() as calls:
        return torch.ops.webgpu.add(rows[0], rows[0]).item(), calls[0].variant is not None

if __name__ == "__main__":
    wg.register_device()
    queued = torch.ones(3, device="webgpu") + 1
    loader = torch.utils.data.DataLoader(
        torch.arange(2.0), collate_fn=collate, num_workers=1, multiprocessing_context={method!r}
    )
    print(list(loader), queued.tolist())
""")
    assert run_command(tmp_path / "load.py") == f"{[(0.0, on_gpu), (2.0, on_gpu)]} [2.0, 2.0, 2.0]\n"


def test_a_failed_allocation_raises_and_loses_nothing():
    code = """
        wg.register_device()
        queued = torch.ones(2, device="webgpu") + 1
        for size in (2**50, wg.adapter_info().limits["maxBufferSize"] + 1):
            try:
                torch.empty(size, dtype=torch.uint8, device="webgpu")
            except torch.OutOfMemoryError as error:
                print(isinstance(error, wg.WebGPUError))
        print(queued.tolist())
    """
    assert run_python(code, env=STRICT).split("\n") == ["True", "True", "[2.0, 2.0]", ""]


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="torch refuses it")
def test_a_forked_child_may_run_backward_passes_on_the_cpu():
    code = """
        import multiprocessing
        wg.register_device()

        def backward():
            torch.ones(2, requires_grad=True).sum().backward()

        backward()
        child = multiprocessing.get_context("fork").Process(target=backward)
        child.start()
        child.join()
        print(child.exitcode)
    """
    assert run_python(code) == "0\n"


def test_exit_with_work_queued():
    code = """
        wg.register_device()
        x = torch.ones(256, 256, device="webgpu", requires_grad=True)
        (x * x).sum().backward()
        for _ in range(40):
            x = x @ x
        print("done")
    """
    assert run_python(code, env=STRICT) == "done\n"
