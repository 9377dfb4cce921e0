"""Queueing, memory, and errors that arrive with the next read."""

import gc
import types

import pytest
import torch
import torch.nn.functional as F
from support import run_python

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.gpu.native import OutOfMemoryError
from torch_webgpu_ops.gpu.pool import Pool
from torch_webgpu_ops.gpu.stream import CommandStream


def test_work_goes_out_in_batches():
    x = torch.zeros(8, device="webgpu")
    wg.synchronize()
    before = current_gpu().stream.submits
    for _ in range(500):
        x = x + 1
    assert x.tolist() == [500] * 8
    assert current_gpu().stream.submits - before < 10


def test_the_start_of_a_long_program_goes_out_before_the_rest_is_encoded():
    sent = []
    native = types.SimpleNamespace(submit=lambda commands: (sent.append(commands.copy()), commands.clear()))
    stream = CommandStream(native, types.SimpleNamespace(flush=lambda: None))
    stream.enqueue(range(300), nbytes=1 << 31)
    stream.flush()
    assert [len(part) for part in sent] == [16, 64, 220] and [*sent[0], *sent[1], *sent[2]] == list(
        range(300)
    )


def test_a_reused_buffer_does_not_disturb_queued_work():
    results = [torch.full((64,), float(index)).to("webgpu") * 2 for index in range(40)]
    assert [result[0].item() for result in results] == list(range(0, 80, 2))


def test_memory_follows_the_tensors():
    gc.collect()
    torch.webgpu.empty_cache()
    before = torch.webgpu.memory_allocated()
    view = torch.ones(1 << 18, device="webgpu")[5:]
    assert torch.webgpu.memory_allocated() == before + (1 << 20)
    del view
    assert (torch.webgpu.memory_allocated(), torch.webgpu.memory_reserved()) == (before, before + (1 << 20))
    torch.webgpu.empty_cache()
    assert torch.webgpu.memory_reserved() == before


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_memory_is_flat_over_1000_forward_passes(compiled):
    layers = [torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16), torch.nn.Softmax(-1)]
    model, x = torch.nn.Sequential(*layers).to("webgpu"), torch.ones(3, 8, device="webgpu")
    model = torch.compile(model, backend="webgpu") if compiled else model
    reserved = []
    for passes in (200, 1000):  # A result gets its spares once it has come up 100 times.
        for _ in range(passes):
            model(x)
        gc.collect()
        reserved.append(torch.webgpu.memory_reserved())
    assert reserved[1] <= reserved[0]


def test_out_of_memory_frees_the_pool_and_tries_again(monkeypatch):
    gpu = current_gpu()
    torch.webgpu.empty_cache()
    create, room = gpu.native.create_buffer, gpu.pool.reserved_bytes + (3 << 20)

    def create_within_room(size, usage):
        if gpu.pool.reserved_bytes + size > room:
            raise OutOfMemoryError("no room")
        return create(size, usage)

    monkeypatch.setattr(gpu.native, "create_buffer", create_within_room)
    torch.empty(2 << 20, dtype=torch.uint8, device="webgpu")  # Goes back to the pool.
    held = torch.empty(5 << 19, dtype=torch.uint8, device="webgpu")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty_like(held)


@pytest.mark.parametrize("bad", [4, -5, 2**32, -(2**63)])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: F.embedding(i, x),
        lambda x, i: x[i],
        lambda x, i: x.index_select(1, i),
        lambda x, i: x.gather(0, i[None]),
        lambda x, i: x.index_fill_(0, i, 9),
        lambda x, i: x.scatter_(1, i[None], 9),
        lambda x, i: x.index_put_((i,), x[0, 0] + 9, accumulate=True),
    ],
)
def test_an_index_out_of_range_touches_nothing_and_raises_at_the_next_read(use, bad):
    store = torch.zeros(12, 4, device="webgpu")
    result = use(store[4:8], torch.tensor([bad], device="webgpu"))
    with pytest.raises(IndexError, match="index out of range"):
        result.cpu()
    assert not store.cpu().any()


def test_integer_division_by_zero_raises_at_the_next_read():
    torch.ones(3, dtype=torch.int64, device="webgpu") // torch.arange(3, device="webgpu")
    with pytest.raises(wg.WebGPUError, match="division by zero"):
        wg.synchronize()


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y,
        lambda y: y[1:].view(1, -1),
        torch.Tensor.detach,
        torch.Tensor.untyped_storage,
        lambda y: (y * torch.ones(4, device="webgpu", requires_grad=True)).grad_fn,
    ],
)
def test_a_result_is_not_reused_while_anything_holds_its_storage(hold):
    x, held, addresses = torch.ones(4, device="webgpu"), [], []
    assert len({(x + x).data_ptr() for _ in range(300)}) < 200  # Reuse has set in.
    for _ in range(12):
        x + x  # Its storage is free at once.
        result = x + x
        addresses.append(result.data_ptr())
        held.append(hold(result))
        del result
    assert len(set(addresses)) == 12


def test_a_reused_result_is_a_fresh_tensor():
    x = torch.ones(4, device="webgpu")
    for call in range(150):
        with torch.inference_mode(call % 3 == 2):
            result = x + x
            assert (result.shape, result.requires_grad, result._base) == ((4,), False, None)
            assert result.is_inference() if call % 3 == 2 else result._version == 0
            assert result.tolist() == [2] * 4
            result.mul_(3).unsqueeze_(0).requires_grad_()
            del result


def test_a_process_may_end_while_the_driver_still_compiles():
    code = """
        wg.register_device()
        layer = torch.nn.TransformerEncoderLayer(64, 2, device="webgpu")
        torch.compile(layer.eval(), backend="webgpu")(torch.randn(8, 64, device="webgpu"))
        print("queued")
    """
    assert run_python(code, env={"MESA_SHADER_CACHE_DISABLE": "true"}) == "queued\n"


def test_a_loop_whose_phases_need_other_sizes_keeps_its_buffers():
    created = []
    native = types.SimpleNamespace(
        create_buffer=lambda size, usage: created.append(size), release_dropped=lambda: None, footprint=int
    )
    staging = types.SimpleNamespace(wait_idle=lambda: None)
    pool = Pool(native, staging, 1 << 30, budget=1 << 40, idle_limit=0, let_go=lambda: None)

    def phase(count, size):
        return [pool.acquire(size) for _ in range(count)]

    for _ in range(4):
        created.clear()
        phase(16, 1 << 20)
        phase(2, 2 << 20)
        phase(2, 1 << 19)
    assert not created
    for size in range(3, 16):  # Sizes that never return are not hoarded.
        phase(1, size << 20)
    assert pool.reserved_bytes <= 1.5 * pool.peak_bytes + (15 << 20)
