"""What a program that is written for CUDA does, as a case for each patch of `torch-webgpu run`."""

import importlib.machinery
import importlib.util
import io
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch

from .cases import fails

NO_CUDA = "needs real CUDA|not linked with support for cuda|NVIDIA driver|not compiled with CUDA"
IS_A_CUDA_BUILD = torch.backends.cuda.is_built()


def is_ours(*tensors):
    return all(tensor.device.type == "webgpu" for tensor in tensors)


def ones(*shape):
    return torch.ones(*shape, device="webgpu")


@fails("AssertionError")
def cuda_device_objects():
    device = torch.device("cuda", 0)
    assert ones(1).device == device == torch.device("cuda:0") and isinstance(ones(1).device, torch.device)
    assert pickle.loads(pickle.dumps(device)) == device and isinstance(device, torch.device | str)
    with torch.device("cuda"):
        assert is_ours(torch.nn.Linear(2, 2).weight)
    with torch.device("meta"):
        assert torch.zeros(2).is_meta
    draws = [torch.rand(2, device=device, generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2)]
    assert torch.equal(*draws)


def scripted(x):
    return x + torch.ones(2, device=x.device)


@fails(NO_CUDA)
def cuda_factories():
    assert is_ours(torch.zeros(2, device="cuda"), torch.tensor([1], device="cuda:0"), torch.eye(2, device=0))
    assert is_ours(torch.ones(2).new_full((2,), 3, device="cuda"), torch.fft.fftfreq(4, device="cuda"))
    assert torch.empty(2, pin_memory=True).is_cpu and torch.ones(2).pin_memory().is_cpu
    if hasattr(torch.jit, "script"):
        assert torch.jit.script(scripted)(ones(2)).tolist() == [2, 2]


@fails(NO_CUDA)
def cuda_moves():
    x = torch.ones(2).to("cuda", torch.float16, non_blocking=True)
    assert x.to(device="cuda:0") is x and is_ours(x, torch.nn.Linear(2, 2).to("cuda").weight)
    torch.save(torch.ones(2), file := io.BytesIO())
    for place in ("cuda", {"cpu": "cuda:0"}, torch.device("cuda"), lambda storage, _: storage.cuda()):
        assert is_ours(torch.load(io.BytesIO(file.getvalue()), map_location=place))


@fails(NO_CUDA + "|must be cuda device")
def cuda_method():
    assert is_ours(torch.ones(2).cuda(), torch.ones(2).cuda(0, True), torch.nn.Linear(2, 2).cuda().weight)


@fails("AssertionError")
def cuda_flag():
    assert ones(1).is_cuda and not torch.ones(1).is_cuda


@fails("AssertionError")
def cuda_flag_when_compiled():
    def function(x):
        other = torch.arange(2.0, device=torch.device("cuda")) + torch.ones(2, device="cuda")
        with torch.autocast("cuda", enabled=False):
            return x.cuda().to("cuda") + other * x.is_cuda

    assert torch.compile(function, fullgraph=True, mode="reduce-overhead")(ones(2)).tolist() == [2, 3]


@fails(NO_CUDA + "|not available")
def cuda_tensor_types():
    assert isinstance(x := torch.cuda.LongTensor([1, 2]), torch.cuda.LongTensor) and is_ours(x)
    assert not isinstance(x, torch.cuda.FloatTensor)


@fails(NO_CUDA + "|invalid type|must be a type|not available")
def cuda_type_method():
    for kind in ("torch.cuda.HalfTensor", torch.cuda.HalfTensor, ones(1).half().type()):
        assert is_ours(x := torch.ones(2).type(kind)) and x.dtype == torch.float16


@fails("AssertionError")
def cuda_autocast():
    with warnings.catch_warnings(action="ignore"):
        spellings = torch.autocast("cuda"), torch.amp.autocast(device_type="cuda"), torch.cuda.amp.autocast()
    for casts in spellings:
        with casts:
            assert (ones(2, 2) @ ones(2, 2)).dtype == torch.float16


@fails("AssertionError")
def cuda_autocast_flag():
    with torch.autocast("webgpu"):
        assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")


@fails("AssertionError")
def cuda_autocast_dtype():
    with torch.autocast("webgpu", torch.bfloat16), warnings.catch_warnings(action="ignore"):
        assert torch.get_autocast_gpu_dtype() == torch.bfloat16


@fails("AssertionError")
def cuda_scaler():
    with warnings.catch_warnings(action="ignore"):
        scalers = torch.amp.GradScaler(), torch.GradScaler("cuda"), torch.cuda.amp.GradScaler()
    for scaler in scalers:
        weight = ones(2).requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=1)
        for factor in (torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert weight.tolist() == [0, 0] and scaler.get_scale() == 2**15
        assert scaler._device == "webgpu"


@fails("AssertionError|" + NO_CUDA)
def cuda_module():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info("cuda")[1]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        torch.cuda.manual_seed_all(3)
        states, first = torch.cuda.get_rng_state_all(), torch.rand(2, device="webgpu")
        torch.cuda.set_rng_state_all(states)
        end.record()
    assert torch.rand(2, device="webgpu").equal(first) and start.elapsed_time(end) > 0
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == torch.cuda.memory.memory_allocated() > 0


@fails("NVTX functions not installed", applies=not IS_A_CUDA_BUILD)
def cuda_marks():
    with torch.cuda.nvtx.range("step"):
        torch.cuda.nvtx.mark("half")


@fails("Regex pattern did not match|dummy base class|CUDA")
def cuda_refusals():
    with pytest.raises(RuntimeError, match=r"torch\.cuda\.CUDAGraph needs real CUDA"):
        torch.cuda.CUDAGraph()


@fails("Regex pattern did not match|not compiled with CUDA|DID NOT RAISE")
def cuda_start():
    with pytest.raises(RuntimeError, match=r"the call in can_device_access_peer, .* needs real CUDA"):
        torch.cuda.can_device_access_peer(0, 0)


@fails("AssertionError", applies=IS_A_CUDA_BUILD)
def cuda_version():
    assert torch.version.cuda is None


@fails("AssertionError", applies=IS_A_CUDA_BUILD)
def cuda_libraries():
    assert not torch.backends.cudnn.is_available() and not torch.distributed.is_nccl_available()


@fails("AssertionError")
def cuda_packages():
    Path("flash_attn.py").touch()
    sys.path.append(str(Path.cwd()))
    assert importlib.util.find_spec("flash_attn") is None


@fails("Device should be")
def cuda_lightning():
    from lightning.pytorch.accelerators import CUDAAccelerator

    CUDAAccelerator().setup_device(torch.device("cuda", 0))


@fails("CUDA|_scatter")
def cuda_data_parallel():
    assert is_ours(torch.nn.DataParallel(torch.nn.Linear(2, 2)).cuda()(torch.ones(1, 2)))
