"""Whole training steps follow the CPU's with no fallback, in bounded memory."""

import copy
import gc

import diffusers
import peft
import pytest
import torch
import torch.nn.functional as F
from support import STRICT, run_command, thorough, to_device, zoo
from support.language import miniature
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.gpu.native import OutOfMemoryError
from torch_webgpu_ops.models.weights.packed import Packed


def text(length=9):
    ids = torch.randint(3, 96, (2, length))
    return {"input_ids": ids, "labels": ids.masked_fill(ids < 15, -100)}


def transformer():
    return miniature("llama", num_hidden_layers=1), text(), lambda model, batch: model(**batch).loss


def resnet():
    def loss(model, batch):
        return F.cross_entropy(model(batch["pixel_values"]).logits, batch["labels"], label_smoothing=0.1)

    return zoo.resnet()[0], zoo.pixels(16, batch=4) | {"labels": torch.tensor([0, 1, 1, 0])}, loss


def unet():
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model = diffusers.UNet2DModel(block_out_channels=[8, 8], layers_per_block=1, norm_num_groups=2, **blocks)
    batch = torch.randn(2, 3, 8, 8), torch.tensor([3, 500]), torch.randn(2, 3, 8, 8)
    return model, batch, lambda model, batch: F.mse_loss(model(*batch[:2]).sample, batch[2])


def losses_of(model, batch, loss_of, steps=20, dtype=None, lr=2e-3):
    device, losses = next(model.parameters()).device.type, []
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], lr, eps=1e-4)
    scaler = torch.amp.GradScaler(device, 1024, enabled=dtype == torch.float16)
    batch = to_device(batch, device)
    for _ in range(steps):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = loss_of(model.train(), batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def on_device(model, is_compiled=False):
    torch.compiler.reset()
    moved = copy.deepcopy(model).to("webgpu")
    return torch.compile(moved, backend="webgpu") if is_compiled else moved


@pytest.mark.parametrize("make", [transformer, resnet, thorough(unet)], ids=lambda make: make.__name__)
def test_the_losses_follow_the_cpus(make):
    model, *task = make()
    ours = [losses_of(on_device(model, is_compiled), *task) for is_compiled in (False, True)]
    expected = losses_of(model, *task)
    assert expected[-1] < 0.8 * expected[0]
    assert ours == [pytest.approx(expected, rel=2e-3)] * 2


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_mixed_precision_follows_float32(dtype):
    model, *task = transformer()
    actual = losses_of(on_device(model), *task, steps=4, dtype=dtype)
    assert actual == pytest.approx(losses_of(model, *task, steps=4), rel=4 * torch.finfo(dtype).eps)


def test_an_embeddings_gradient_may_be_scaled_by_frequency():
    layer = nn.Embedding(4, 1, padding_idx=3, scale_grad_by_freq=True, device="webgpu")
    layer(torch.tensor([[0, 2], [0, 3]]).to("webgpu")).flatten().backward(torch.arange(1.0, 5).to("webgpu"))
    assert layer.weight.grad.flatten().tolist() == [2, 0, 2, 0]


def peak_of(work):
    gc.collect()
    torch.webgpu.reset_peak_memory_stats()
    before = torch.webgpu.memory_allocated()
    work()
    return torch.webgpu.max_memory_allocated() - before


@pytest.mark.parametrize("is_compiled", [thorough(False), True])
def test_activations_make_room_for_gradients_and_checkpoints_keep_few(is_compiled):
    """Activations and gradients are as large as each other, so to hold both would take twice the room."""
    blocks = nn.Sequential(*(nn.Sequential(*[nn.Linear(64, 64), nn.Tanh()] * 3) for _ in range(12))).to(
        "webgpu"
    )
    x, size = torch.randn(64, 64, device="webgpu"), 64 * 64 * 4

    def in_checkpoints(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def step(function, x):
        function(x).sum().backward()
        grads = [own.grad.cpu() for own in blocks.parameters()]
        blocks.zero_grad()
        return grads

    wrap = torch.compile(backend="webgpu", dynamic=False) if is_compiled else lambda function: function
    plain, saving = wrap(lambda x: blocks(x)), wrap(in_checkpoints)
    torch.testing.assert_close(step(saving, x), step(plain, x))
    peaks = [peak_of(lambda function=function: step(function, x)) / size for function in (plain, saving)]
    assert peaks[1] < 36 <= peaks[0] < 48, peaks


def test_memory_is_level_over_a_thousand_steps():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1)).to("webgpu"), torch.ones(4, 4)
    optimizer, levels = torch.optim.AdamW(model.parameters()), []
    for step in range(1, 1001):
        optimizer.param_groups[0]["lr"] = 1 / (1000 + step)
        model(x.to("webgpu")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 250 == 0:
            levels.append((torch.webgpu.memory_allocated(), current_gpu().kernels.compiled))
    assert len(set(levels)) == 1


@pytest.mark.parametrize("is_compiled", [False, True])
def test_after_running_out_of_memory_a_smaller_step_runs(is_compiled, monkeypatch):
    model, native = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)), current_gpu().native
    moved, create, x = on_device(model, is_compiled), native.create_buffer, torch.randn(4096, 8)
    loss = moved(x.to("webgpu")).square().sum()

    def stingy(size, usage):
        if size == 4096 * 64 * 4:
            raise OutOfMemoryError("no room")
        return create(size, usage)

    torch.webgpu.empty_cache()
    monkeypatch.setattr(native, "create_buffer", stingy)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()
    moved.zero_grad()
    task = x[:16], lambda model, x: model(x).square().sum()
    assert losses_of(moved, *task, steps=2) == pytest.approx(losses_of(model, *task, steps=2), rel=1e-4)


@pytest.mark.filterwarnings("error:generate")
@pytest.mark.parametrize("checkpoints", [False, True])
def test_lora_trains_over_packed_weights_and_then_generates(checkpoints):
    packed = wg.optimize(miniature("llama", intermediate_size=64, num_hidden_layers=1), quantize="q4_0")
    stock, batch = miniature("llama", intermediate_size=64, num_hidden_layers=1), text()
    stock.load_state_dict({name: own.cpu() * 1 for name, own in packed.named_parameters()})
    results = []
    for model in (packed, stock):
        if checkpoints:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        )
        losses = losses_of(model, batch, lambda model, batch: model(**batch).loss, steps=6, lr=0.02)
        prompt = batch["input_ids"][:1, :3].to(model.device)
        results.append((losses, model.eval().generate(prompt, max_new_tokens=5, do_sample=False).tolist()))
    assert isinstance(packed.model.layers[0].mlp.up_proj.base_layer.weight, Packed)
    assert results[0] == (pytest.approx(results[1][0], rel=1e-3), results[1][1])
    assert results[0][0][-1] < 0.7 * results[0][0][0]


@pytest.mark.usefixtures("small_bindings")
def test_a_gradient_passes_a_packed_weight_that_is_larger_than_a_binding():
    layer, x = wg.optimize(nn.Linear(64, 700), "q8_0"), torch.ones(2, 64, device="webgpu", requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0].cpu(), (layer.weight * 1).cpu().sum(0))


def test_two_processes_under_torchrun_train_as_one():
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    output = run_command(
        *launch,
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "tests/support/data_parallel.py",
        env=STRICT,
    )
    assert output.count("as one process") == 2
