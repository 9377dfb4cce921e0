"""Tensors on the device behave as tensors do."""

import copy
import io
import pickle
import random

import pytest
import safetensors.torch
import torch
from support import (
    DEVICE_DTYPES,
    check_on_device,
    random_tensor,
    run_python,
    scramble,
)
from torch.utils.dlpack import from_dlpack, to_dlpack

import torch_webgpu_ops as wg

DEVICE = torch.device("webgpu", 0)


@pytest.mark.parametrize("dtype", [*DEVICE_DTYPES, torch.int16, torch.float64], ids=str)
def test_every_layout_makes_the_round_trip(dtype):
    rng = random.Random(0)
    for shape in ((), (0, 3), (5,), (3, 7, 2), (300, 301)):
        tensor = scramble(random_tensor(shape, dtype), rng)
        moved = tensor.to("webgpu")
        assert (moved.device, moved.dtype) == (DEVICE, dtype)
        assert torch.equal(moved.cpu(), tensor)
    assert torch.equal(moved[1:, 3].cpu(), tensor[1:, 3])
    moved[2, 1:4] = tensor[2, 1:4] = tensor[5, :3].clone()
    assert torch.equal(moved.cpu(), tensor)


@pytest.mark.parametrize("source", DEVICE_DTYPES, ids=str)
def test_casts_match_the_cpu(source):
    values = torch.tensor([0, 1, 2.75, 100, 127, 0.25, 3, 64]).to(source)
    check_on_device(lambda x: [x.to(dtype).clone() for dtype in DEVICE_DTYPES], values, rtol=0, atol=0)


def test_numbers_and_text_come_back_without_a_fallback():
    tensor = torch.tensor([[1.5, -2.0], [1e9, 4.0]], device="webgpu")
    assert (tensor[0, 1].item(), tensor[1].tolist(), bool(tensor[0, 0] > 1)) == (-2.0, [1e9, 4.0], True)
    assert repr(tensor) == repr(tensor.cpu())[:-1] + ", device='webgpu:0')"


def test_factories_make_their_tensors_on_the_device():
    def make(like):
        at = {"device": like.device}
        return [
            torch.zeros(3, **at), torch.ones(2, 2, dtype=torch.int8, **at), torch.full((3,), 2**40, **at),
            torch.arange(5, -7, -3, **at), torch.eye(3, **at), torch.linspace(-1, 2, 7, **at),
            like.new_ones(2),
        ]  # fmt: skip

    check_on_device(make, torch.ones(1))
    with torch.device("webgpu"):
        assert (torch.ones(2) * 2).sum().device == DEVICE


@pytest.mark.parametrize("device", ["cpu", "meta", "cuda"][: 2 + torch.cuda.is_available()])
def test_a_result_goes_to_the_device_that_the_call_names(device):
    x = torch.ones(2, 3, device="webgpu")
    made = [torch.zeros_like(x, device=device), x.new_full((2, 3), 2, device=device), x.to(device)]
    made += [torch.randn_like(x, device=device), torch.empty_like(x, device=device)]
    assert [(tensor.device.type, tensor.shape) for tensor in made] == [(device, (2, 3))] * 5
    if device != "meta":
        assert [tensor.sum().item() for tensor in made[:3]] == [0, 12, 6]
        assert torch.ones_like(made[0], device="webgpu").copy_(made[1]).sum().item() == 12


def test_a_tensor_without_memory_is_never_read():
    x = torch.ones(2, device="webgpu")
    assert x.copy_(torch._efficientzerotensor(2)).tolist() == [0, 0]
    with pytest.raises((RuntimeError, NotImplementedError)):
        x.copy_(torch.ones(2, device="meta"))


def test_views_alias():
    def write_through_views(x):
        x[1].zero_()
        x.t()[2] += 1
        x.view(-1)[::5] = 7
        x.diagonal().mul_(2)
        return x

    check_on_device(write_through_views, torch.randn(4, 6))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(x),
        lambda x: x[:, 0].copy_(x[:, 1]),
        lambda x: x[:2].mul_(x[2:]),
        lambda x: x[::2].sub_(x[1::2]),
        lambda x: torch.add(x, 1, out=x),
        lambda x: torch.mm(x[:2], x.clone(), out=x[2:]),
        lambda x: torch.cumsum(x, 0, out=x),
        lambda x: x.index_copy_(0, torch.tensor([3, 0], device=x.device), x[1:3].clone()),
        lambda x: x.masked_fill_(x > 0, 2).tril_(),
    ],
)
def test_an_operand_may_overlap_the_output(write):
    check_on_device(lambda x: (write(x), x), torch.randn(4, 4))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x.add_(x.t()),
        lambda x: x[0].expand(2, 4).add_(1),
        lambda x: torch.neg(x[:-1], out=x[1:]),
        lambda x: x.long().add_(0.5),
        lambda x: x[0].add_(x),
        lambda x: x + x[:, :3],
        lambda x: x @ x.long(),
        lambda x: x.char().fill_(300),
        lambda x: (x > 0) - (x > 1),
        lambda x: x & x,
    ],
)
def test_what_the_cpu_refuses_is_refused(write):
    for device in ("cpu", "webgpu"):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            write(torch.ones(4, 4, device=device))
        assert not isinstance(caught.value, wg.NoVariantError)


def test_out_is_resized_and_cast():
    check_on_device(lambda x: torch.mul(x, x, out=x.new_empty(0, dtype=torch.float16)), torch.randn(3, 5))


def test_cpu_scalars_and_indices_mix_in_but_other_cpu_tensors_do_not():
    check_on_device(
        lambda x: x[torch.tensor([2, 0])] * torch.tensor(2.5, dtype=torch.float64), torch.randn(3)
    )
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="webgpu") + torch.ones(2)
    with pytest.raises(RuntimeError, match="there is no webgpu:1"):
        torch.ones(2, device="webgpu:1")


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5))
    model[1].weight = model[0].weight
    return model


def test_a_module_keeps_its_weights_tied_there_and_back():
    model = tied_model()
    state = copy.deepcopy(model.state_dict())
    for moved, device in (
        (lambda: model.to("webgpu"), "webgpu"),
        (lambda: copy.deepcopy(model), "webgpu"),
        (model.cpu, "cpu"),
    ):
        result = moved()
        assert result[0].weight is result[1].weight
        assert result[0].weight.device.type == device
        torch.testing.assert_close(result.state_dict(), state, check_device=False)


def test_a_deep_copy_has_its_own_memory_and_keeps_views():
    base = torch.arange(6.0, device="webgpu")
    whole, part = copy.deepcopy(copy.deepcopy((base, base[2:])))
    part.zero_()
    assert (base.tolist(), whole.tolist()) == ([0, 1, 2, 3, 4, 5], [0, 1, 0, 0, 0, 0])


def test_storages_can_be_made_and_moved():
    storage = torch.UntypedStorage([1, 2, 3, 4]).to(device=DEVICE)
    storage.byteswap(torch.int16)
    assert (storage.device, storage.clone().tolist(), storage.new().nbytes()) == (DEVICE, [2, 1, 4, 3], 0)


def test_saving_and_loading(tmp_path):
    state, file = (
        {"a": torch.randn(3, 4).bfloat16().to("webgpu"), "b": torch.arange(5, device="webgpu")},
        io.BytesIO(),
    )
    torch.save(state, file)
    safetensors.torch.save_file(state, tmp_path / "state.safetensors")
    for device in ("cpu", "webgpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=device)
        torch.testing.assert_close(loaded, {name: tensor.to(device) for name, tensor in state.items()})
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), state)
    torch.testing.assert_close(pickle.loads(pickle.dumps(state)), state)
    loaded = safetensors.torch.load_file(tmp_path / "state.safetensors")
    torch.testing.assert_close({name: tensor.to("webgpu") for name, tensor in loaded.items()}, state)


def test_importing_changes_nothing_and_registering_breaks_nothing():
    run_python("""
        assert not hasattr(torch, "webgpu") and torch._C._get_privateuse1_backend_name() == "privateuseone"
        wg.register_device()
        wg.register_device()
        for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
            data, layer = torch.ones(4, 2), torch.nn.Linear(2, 3).to(device)
            batches = torch.utils.data.DataLoader(data, batch_size=2, pin_memory=True, num_workers=1)
            assert [layer(batch.to(device)).shape for batch in batches] == [(2, 3)] * 2
        if torch.cuda.is_available():
            assert torch.ones(2).pin_memory().to("webgpu").cuda().tolist() == [1, 1]
        torch.manual_seed(0)
        weight = torch.ones(2, requires_grad=True)
        weight.square().sum().backward()
        torch.optim.AdamW([weight]).step()
        assert weight.grad.tolist() == [2, 2] and weight[0] < 1
    """)


def test_lazy_flags_are_kept(run):
    z = torch.tensor([1j, 1 + 2j, 2 + 3j])
    with wg.options(fallback="allow"):
        assert run(lambda z: z * z.conj(), z).tolist() == [1, 5, 13]
        assert run(lambda z: z.conj().imag * 2, z).tolist() == [-2, -4, -6]
        assert run(lambda x: x + 1, z.conj().imag).tolist() == [0, -1, -2]


def test_a_cpu_tensor_may_be_assigned_from(run):
    def assign(x):
        x[1:3] = torch.ones(2)
        x[torch.tensor([0])] = torch.tensor(7.0)
        return x * torch.tensor(2.0)

    assert run(assign, torch.zeros(4)).tolist() == [14, 2, 2, 0]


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


def test_views_follow_a_tensor_that_grows():
    def grow(a):
        views, doubled = (
            [a[:2]],
            torch.compile(lambda x: x * 2, backend="webgpu" if not a.is_cpu else "eager"),
        )
        seen = [doubled(views[0])]
        for size, value in ((6, 1), (800, 2), (90_000, 3)):
            a.resize_(size)
            seen.append(a[:4].clone())
            views.append(a.fill_(value)[1:5])
            seen += [doubled(views[0]), *(view.clone() for view in views)]
        views[0].zero_()
        return seen, a[:4]

    torch.testing.assert_close(
        grow(torch.arange(4.0).to("webgpu")), grow(torch.arange(4.0)), check_device=False
    )
