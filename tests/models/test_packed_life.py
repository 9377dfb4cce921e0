"""A packed model is loaded, saved, tuned, merged and turned back into floats."""

import copy
import json

import gguf
import peft
import pytest
import torch
from support import to_device
from support.language import miniature, prompt
from transformers import AutoModel, AutoModelForCausalLM

import torch_webgpu_ops as wg
from torch_webgpu_ops.models.weights.encoders import pack

pytestmark = pytest.mark.filterwarnings("error:.*slower path")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def logits(model, batch):
    return model(**{name: value.to(model.device) for name, value in batch.items()}).logits.detach().cpu()


def decoded(rows, format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    return torch.from_numpy(gguf.dequantize(pack(rows, format).numpy(), kind))


@pytest.mark.parametrize(("format", "error"), [("q4_k", 0.072), ("q5_k", 0.0365), ("q6_k", 0.018)])
def test_an_encoder_loses_no_more_than_llama_cpps(format, error):
    """The bounds are llama-quantize's errors on normal weights, rounded up."""
    rows = torch.randn(64, 512)
    assert torch.dist(decoded(rows, format), rows) < error * rows.norm()
    rows[0], rows[1], rows[2], rows[3], rows[4, 32:] = 0, 3, -3, rows[3].abs() + 5, 0
    errors = (decoded(rows, format) - rows).norm(dim=1)
    assert (errors <= 1.3 * error * rows.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {"intermediate_size": 256, "tie_word_embeddings": True}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("gpt2", {}),
    ],
)
@pytest.mark.each_torch
def test_packing_while_loading_is_packing_afterwards_and_survives_a_folder(kind, sizes, tmp_path):
    (source := miniature(kind, **sizes)).save_pretrained(tmp_path / "floats")
    options = {"quantization_config": wg.PackedConfig("q4_k"), "device_map": "webgpu"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "floats", **options)
    model.save_pretrained(tmp_path / "packed")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    floats, expected = source.get_memory_footprint(), wg.optimize(source, quantize="q4_k").state_dict()
    for each in (model, again):
        torch.testing.assert_close(each.state_dict(), expected, atol=0, rtol=0)
        assert (each.lm_head.weight is each.get_input_embeddings().weight) == each.config.tie_word_embeddings
        assert each.get_memory_footprint() == source.get_memory_footprint() < 0.4 * floats
    assert AutoModel.from_pretrained(tmp_path / "packed").get_input_embeddings().weight.format == "q5_0"
    if kind == "llama":
        assert again.model.layers[0].mlp.down_proj.weight.format == "q4_k"
        assert logits(again, batch := prompt()).equal(logits(source, batch))


def test_a_wrong_format_is_named(tmp_path):
    with pytest.raises(wg.WebGPUError, match=r"format is 'q3'; expected one of .*q4_k"):
        wg.PackedConfig("q3")
    wg.optimize(miniature("llama"), quantize="q8_0").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["weights"]["lm_head.weight"]["format"] = "q4_0"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(wg.WebGPUError, match=r"lm_head.weight has blocks of \[96, 34\].* q4_0"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(("safe_merge", "use_dora"), [(False, False), (True, False), (False, True)])
def test_a_fine_tune_merges_exactly_and_goes_back_to_floats(safe_merge, use_dora, tmp_path):
    model, batch = wg.optimize(miniature("llama", torch.float16), quantize="q4_0"), prompt()
    model = peft.prepare_model_for_kbit_training(model)
    assert (model.lm_head.weight.dtype, model.lm_head.weight.format) == (torch.float32, "q4_0")
    base, before = copy.deepcopy(model), logits(model, batch)
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"], use_dora=use_dora)
    tuned, ids = peft.get_peft_model(model, config), batch["input_ids"].to("webgpu")
    tuned(ids, labels=ids).loss.backward()
    torch.optim.SGD([weight for weight in tuned.parameters() if weight.requires_grad], lr=0.05).step()
    expected = logits(tuned, batch)
    assert torch.dist(expected, before) > 0.01 * before.norm()
    tuned.save_pretrained(tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload(
        safe_merge=safe_merge
    )
    torch.testing.assert_close(logits(merged, batch), expected, **CLOSE)
    assert merged.model.layers[0].self_attn.q_proj.weight.format == "q4_0"
    merged.save_pretrained(tmp_path / "mixed")
    merged.dequantize(torch.float32).save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in (tmp_path / "floats" / "config.json").read_text()
    for folder in ("mixed", "floats"):
        again = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(logits(again, batch), expected, **CLOSE)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_vocabulary_grows(is_tied):
    model, batch = wg.optimize(miniature("llama", tie_word_embeddings=is_tied), quantize="q8_0"), prompt()
    before = logits(model, batch)
    model.resize_token_embeddings(100, mean_resizing=False)
    torch.testing.assert_close(logits(model, batch)[..., :96], before, **CLOSE)
    assert logits(model, {"input_ids": torch.tensor([[99]])}).shape == (1, 1, 100)


def test_decoding_sees_a_write_to_a_packed_weight():
    model, inputs = wg.optimize(miniature("llama"), quantize="q8_0"), prompt() | {"max_new_tokens": 3}
    model.generate(**to_device(inputs))
    stock = copy.deepcopy(model).dequantize().cpu()
    for each in (model, stock):
        each.model.layers[0].mlp.up_proj.weight.data *= -2
        each.lm_head.weight.data[:48] = 0
    assert model.generate(**to_device(inputs)).tolist() == stock.generate(**inputs).tolist()


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight[3].zero_(),
        lambda weight: weight.data[2:5, 1].mul_(2),
        lambda weight: torch.nn.init.ones_(weight.view(-1)[40:50]),
        lambda weight: weight.chunk(2, 1)[1].copy_(weight.chunk(2, 1)[0]),
        lambda weight: torch.neg(weight[0], out=weight[1]),
        lambda weight: weight[1].__setitem__(slice(3), 7),
    ],
)
def test_a_write_through_a_view_reaches_a_packed_weight(write):
    weight = wg.optimize(miniature("llama"), quantize="q8_0").lm_head.weight
    expected, earlier = weight.cpu() + 0, weight[:6]
    write(weight), write(expected)
    assert (weight + 0).tolist() == expected.tolist()
    assert earlier.tolist() == copy.deepcopy(earlier).tolist() == expected[:6].tolist()
