"""`wg.optimize(quantize=...)`, against the same model with its weights rounded by `gguf` on the CPU."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model, save_file, save_model
from support import run_python, to_device
from support.language import miniature, padded_batch
from support.oracles import blocks_of, round_trip
from transformers.pytorch_utils import Conv1D

import torch_webgpu_ops as wg
from torch_webgpu_ops.models.weights.packed import Packed

pytestmark = pytest.mark.filterwarnings("error:.*slower path")
GREEDY = {"min_new_tokens": 4, "max_new_tokens": 4}


@torch.no_grad()
def rounded(model, format):
    model = copy.deepcopy(model)
    matrices = {
        m.weight: m for m in model.modules() if isinstance(m, torch.nn.Linear | torch.nn.Embedding | Conv1D)
    }
    for weight, module in matrices.items():
        rows = weight.t() if isinstance(module, Conv1D) else weight
        if rows.shape[1] % 32 == 0:
            rows.copy_(round_trip(rows, format))
    return model


def logits(model, batch):
    return model(**to_device(batch)).logits.detach().cpu()


@pytest.mark.parametrize(("kind", "format"), [("llama", "q4_0"), ("gpt2", "q8_0")])
def test_a_packed_model_computes_with_its_rounded_weights(kind, format):
    model, batch = miniature(kind), padded_batch()
    expected = rounded(model, format)
    assert wg.optimize(model, quantize=format) is model
    with wg.trace() as calls:
        torch.testing.assert_close(logits(model, batch), expected(**batch).logits, atol=1e-4, rtol=1e-4)
    assert sum(call.op == "expand_blocks" for call in calls) == {"llama": 1, "gpt2": 2}[kind]  # The lookups.
    assert (
        model.generate(**to_device(batch), **GREEDY).tolist() == expected.generate(**batch, **GREEDY).tolist()
    )


def test_ties_stay_and_a_width_that_fits_no_block_stays_in_floats():
    model = wg.optimize(miniature("llama", tie_word_embeddings=True), quantize="q4_0")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    state = model.state_dict()
    assert state["model.layers.0.mlp.up_proj.weight"].dtype == torch.uint8
    assert state["model.layers.0.mlp.down_proj.weight"].dtype == torch.float32
    assert (model.dtype, model.device.type) == (torch.float32, "webgpu")


def test_blocks_take_no_more_memory_than_their_bytes():
    before = torch.webgpu.memory_allocated()
    layer = wg.optimize(torch.nn.Linear(1024, 488, bias=False), quantize="q8_0")
    assert torch.webgpu.memory_allocated() - before < layer.weight.parts[0].nbytes + 512


def test_the_float_model_is_never_on_the_gpu():
    model = miniature(
        "llama", hidden_size=256, intermediate_size=1024, vocab_size=4096, tie_word_embeddings=True
    )
    weights = sum(weight.numel() for weight in model.parameters())
    before = torch.webgpu.memory_allocated()
    torch.webgpu.reset_peak_memory_stats()
    wg.optimize(model, quantize="q4_0")
    assert torch.webgpu.max_memory_allocated() - before < 1.15 * weights * 18 / 32


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_state_dict_holds_ggufs_blocks_and_loads_back(kind, tmp_path):
    model, batch = miniature(kind), padded_batch()
    head = blocks_of(model.lm_head.weight, "q8_0")
    expected = logits(wg.optimize(model, quantize="q8_0"), batch)
    assert model.state_dict()["lm_head.weight"].tolist() == head.tolist()

    def through_torch(other):
        torch.save(model.state_dict(), tmp_path / "state")
        other.load_state_dict(torch.load(tmp_path / "state"))

    def through_a_file(other):
        save_file({name: value.clone() for name, value in model.state_dict().items()}, tmp_path / "file")
        other.load_state_dict(load_file(tmp_path / "file"))

    def through_the_model(other):
        save_model(model, tmp_path / "model")
        load_model(other, tmp_path / "model")

    def assigned(other):
        other.load_state_dict(model.state_dict(), assign=True)

    for transfer in (through_torch, through_a_file, through_the_model, assigned):
        other = wg.optimize(miniature(kind), quantize="q8_0")
        transfer(other)
        assert logits(other, batch).equal(expected)


def test_float_weights_are_packed_as_they_load_and_other_blocks_are_refused():
    source, model, batch = (
        miniature("llama"),
        wg.optimize(miniature("llama"), quantize="q4_0"),
        padded_batch(),
    )
    model.load_state_dict(source.state_dict())
    torch.testing.assert_close(
        logits(model, batch), rounded(source, "q4_0")(**batch).logits, atol=1e-4, rtol=1e-4
    )
    with pytest.raises(wg.WebGPUError, match=r"embed_tokens.weight has blocks of \[96, 34\].*q4_0"):
        model.load_state_dict(wg.optimize(source, quantize="q8_0").state_dict())


def test_a_folder_of_a_packed_model_loads_back(tmp_path):
    model, batch = wg.optimize(miniature("llama"), quantize="q8_0"), padded_batch()
    model.save_pretrained(tmp_path)
    assert logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), batch).equal(
        logits(model, batch)
    )
    other = wg.optimize(miniature("llama"), quantize="q8_0")
    load_model(other, tmp_path / "model.safetensors")
    assert logits(other, batch).equal(logits(model, batch))


def test_a_packed_model_can_be_copied_converted_and_moved():
    source, batch = miniature("llama", tie_word_embeddings=True), padded_batch()
    expected = rounded(source, "q8_0")(**batch).logits
    model = copy.deepcopy(wg.optimize(source, quantize="q8_0"))
    torch.testing.assert_close(model.cpu()(**batch).logits, expected, atol=1e-4, rtol=1e-4)
    half = logits(model.to("webgpu", torch.float16), batch)
    assert half.dtype == torch.float16 and torch.dist(half, expected) < 0.01 * expected.norm()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.state_dict()["lm_head.weight"].dtype == torch.uint8


def test_gradients_pass_through_packed_layers_eager_and_compiled():
    layer = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    x = torch.randn(3, 64, requires_grad=True)
    reference = rounded(layer, "q4_0")
    expected = torch.autograd.grad(reference(x).square().sum(), [x, reference[0].bias])
    wg.optimize(layer, quantize="q4_0")
    for run in (layer, torch.compile(layer, backend="webgpu", fullgraph=True)):
        moved = x.detach().to("webgpu").requires_grad_()
        with wg.trace() as calls:
            actual = torch.autograd.grad(run(moved).square().sum(), [moved, layer[0].bias])
        torch.testing.assert_close(actual, expected, check_device=False)
        assert sum(call.op == "quantized_matmul" for call in calls) == 4


def test_wrong_arguments_are_named():
    with pytest.raises(wg.WebGPUError, match="quantize is 'int4'"):
        wg.optimize(torch.nn.Linear(32, 2), quantize="int4")
    with pytest.raises(wg.WebGPUError, match="model is a str"):
        wg.optimize("gpt2")
    with pytest.raises(wg.WebGPUError, match="weight is on the meta device"):
        wg.optimize(torch.nn.Linear(32, 2, device="meta"))
    with pytest.raises(wg.WebGPUError, match="cannot be changed in place"):
        wg.optimize(torch.nn.Linear(32, 2), quantize="q8_0").weight.t().mul_(2)


def test_the_core_needs_no_extra_and_a_missing_one_names_itself():
    output = run_python("""
        import sys
        assert not {"transformers", "gguf"} & set(sys.modules)
        sys.modules["transformers"] = None
        try:
            wg.optimize(torch.nn.Linear(2, 2))
        except wg.WebGPUError as fault:
            print(fault)
    """)
    assert "needs transformers; install torch-webgpu-ops[models]" in output


@pytest.mark.parametrize("is_frozen", [False, True], ids=["training", "inference"])
def test_adapters_and_saved_modules_are_never_packed(is_frozen, tmp_path):
    config = peft.LoraConfig(r=32, target_modules=["q_proj"], modules_to_save=["lm_head"])
    tuned = peft.get_peft_model(miniature("llama"), config)
    expected = copy.deepcopy(peft.get_peft_model_state_dict(tuned))
    wg.optimize(tuned.requires_grad_(False) if is_frozen else tuned, quantize="q8_0")
    assert isinstance(tuned.base_model.model.model.layers[0].self_attn.k_proj.weight, Packed)
    torch.testing.assert_close(peft.get_peft_model_state_dict(tuned), expected, check_device=False)
    assert sum(weight.requires_grad for weight in tuned.parameters()) == (0 if is_frozen else len(expected))


def test_what_trains_in_a_frozen_model_is_not_packed():
    model = miniature("llama").requires_grad_(False)
    model.model.layers[0].self_attn.q_proj.requires_grad_()
    weight = wg.optimize(model, quantize="q8_0").model.layers[0].self_attn.q_proj.weight
    assert weight.requires_grad and isinstance(model.lm_head.weight, Packed)


def test_a_packed_model_is_not_packed_otherwise():
    model = wg.optimize(wg.optimize(miniature("llama"), quantize="q8_0"), quantize="Q8_0")
    with pytest.raises(ValueError, match="packed as q8_0 already"):
        wg.optimize(model, quantize="q4_0")
