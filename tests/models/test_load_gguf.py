"""`wg.load_gguf`, against the model that the file was written from."""

import gc
import math
import os
import random
import re
import sys

import huggingface_hub
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFEndian, GGUFWriter, TokenType
from support import to_device
from support.language import miniature, prompt
from support.oracles import round_trip

import torch_webgpu_ops as wg
from benchmarks.language.gguf_writer import finish, write_gguf
from torch_webgpu_ops.gpu.context import current_gpu

pytestmark = pytest.mark.filterwarnings("error:.*slower path")
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


@torch.no_grad()
def source(kind="llama", rounded_to=Kind.F32, **sizes):
    """Its norms and biases are random too, and its matrices are such that the file holds them exactly."""
    model = miniature(kind, **{"intermediate_size": 64} | sizes)
    for weight in model.parameters():
        if weight.dim() == 1:
            weight += 0.3 * torch.randn_like(weight)
        else:
            weight.copy_(round_trip(weight, rounded_to.name))
    return model


def error_of(loaded, model):
    batch = prompt(14)
    with torch.no_grad():
        actual, expected = loaded(**to_device(batch)).logits.cpu(), model(**batch).logits
    return torch.dist(actual, expected) / expected.norm()


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True}),
        ("mistral", {"head_dim": 16}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16}),
        (
            "gemma3_text",
            {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
            | {"num_hidden_layers": 6, "rope_parameters": GEMMA_ROPE},
        ),
    ],
)
@pytest.mark.each_torch
def test_each_family_gives_the_logits_and_tokens_of_its_source(kind, sizes, tmp_path):
    model, batch = source(kind, **sizes), prompt()
    loaded = wg.load_gguf(write_gguf(model, tmp_path / "model.gguf"))
    assert error_of(loaded, model) < 1e-5
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == model.config.tie_word_embeddings
    expected = model.generate(**batch, max_new_tokens=6)
    assert loaded.generate(**to_device(batch), max_new_tokens=6).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "kind", [Kind.F16, Kind.BF16, Kind.Q8_0, Kind.Q4_0, Kind.Q5_1, Kind.MXFP4], ids=lambda kind: kind.name
)
def test_weights_keep_their_size(kind, tmp_path, capsys):
    model = source(rounded_to=kind, hidden_size=256, intermediate_size=512, initializer_range=0.05)
    path = write_gguf(model, tmp_path / "größe 1.gguf", kind)
    gc.collect()
    before = torch.webgpu.memory_allocated()
    loaded = wg.load_gguf(str(path))
    assert torch.webgpu.memory_allocated() - before < 1.15 * path.stat().st_size
    assert "größe 1.gguf: 100%" in capsys.readouterr().err
    assert error_of(loaded, model) < 4 * torch.finfo(loaded.dtype).eps


def test_other_blocks_are_expanded_with_one_warning(tmp_path):
    model = source(rounded_to=Kind.TQ2_0, hidden_size=256, intermediate_size=256, initializer_range=0.02)
    with pytest.warns(UserWarning, match="no kernel reads TQ2_0") as caught:
        loaded = wg.load_gguf(write_gguf(model, tmp_path / "model.gguf", Kind.TQ2_0))
    assert [one.filename for one in caught] == [__file__]
    assert error_of(loaded, model) < 4 * torch.finfo(loaded.dtype).eps


def test_a_chat_ends_at_the_end_of_a_turn(tmp_path):
    words = [f"w{index}" for index in range(95)] + ["<|im_end|>"]
    path = write_gguf(source(), tmp_path / "model.gguf", edit=lambda writer, _: writer.add_token_list(words))
    assert wg.load_gguf(path).generation_config.eos_token_id == [2, 95]


def refused(path, cause):
    with pytest.raises(wg.WebGPUError, match=f"^{re.escape(str(path))}: .*{cause}"):
        wg.load_gguf(path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda writer, _: writer.add_string("general.architecture", "rwkv9"), "is 'rwkv9'.*qwen35"),
        (lambda writer, _: writer.add_expert_count(8), "expert_count is 8"),
        (lambda writer, _: writer.add_head_count(0), "head_count is 0"),
        (lambda writer, _: writer.add_block_count(2**31), "lacks"),
        (lambda writer, _: writer.add_feed_forward_length(2**20), "its metadata calls for"),
        (lambda _, tensors: tensors.pop("blk.1.ffn_up.weight"), "lacks the tensor blk.1.ffn_up.weight"),
        (lambda _, tensors: tensors.update(extra=tensors["output.weight"]), "tensor extra"),
    ],
)
def test_a_file_that_describes_no_known_model_is_refused(edit, cause, tmp_path):
    refused(write_gguf(source(), tmp_path / "model.gguf", edit=edit), cause)


def test_a_missing_foreign_or_cut_file_is_refused(tmp_path):
    path = tmp_path / "model.gguf"
    refused(path, "No such file")
    refused(tmp_path, "directory|denied")
    for text in (b"", b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(text)
        refused(path, "does not begin with GGUF")
    whole = write_gguf(source(), path, Kind.Q8_0).read_bytes()
    for length in (4, 20, 200, 1500, len(whole) // 2, len(whole) - 33):
        (cut := tmp_path / f"{length}.gguf").write_bytes(whole[:length])
        refused(cut, "cut short")


def test_a_damaged_header_loads_or_is_refused(tmp_path):
    whole, rng = write_gguf(source(), tmp_path / "model.gguf", Kind.Q8_0).read_bytes(), random.Random(0)
    faults = []
    for attempt in range(150):
        damaged = bytearray(whole)
        damaged[rng.randrange(4, 1800)] = rng.choice([0, 1, 9, 127, 255])
        (path := tmp_path / f"{attempt}.gguf").write_bytes(damaged)
        try:
            wg.load_gguf(path)
        except wg.WebGPUError as fault:
            faults.append(str(fault).startswith(str(path)))
    assert faults and all(faults)


def test_a_model_too_large_says_so_and_frees_what_it_took(tmp_path, monkeypatch):
    path = write_gguf(source(hidden_size=256, vocab_size=1000), tmp_path / "model.gguf", Kind.Q8_0)
    gc.collect()
    torch.webgpu.empty_cache()
    native, before = current_gpu().native, torch.webgpu.memory_reserved()
    create = native.create_buffer

    def small_gpu(*args, **kwargs):
        if torch.webgpu.memory_reserved() > before + 400_000:
            raise torch.OutOfMemoryError("the GPU is full")
        return create(*args, **kwargs)

    monkeypatch.setattr(native, "create_buffer", small_gpu)
    with pytest.raises(wg.WebGPUError, match=r"model.gguf: .* too large for this GPU") as caught:
        wg.load_gguf(path)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    assert torch.webgpu.memory_reserved() <= before


@pytest.mark.parametrize("kind", [Kind.Q8_0, Kind.F16], ids=lambda kind: kind.name)
@pytest.mark.parametrize("writer", ["mlp.down_proj", "self_attn.o_proj"])
@torch.no_grad()
def test_the_residual_stream_may_pass_float16s_range(writer, kind, tmp_path):
    model, inputs = source(rounded_to=kind), prompt() | {"min_new_tokens": 6, "max_new_tokens": 6}
    model.model.layers[0].get_submodule(writer).weight *= 2**16
    model.model.layers[1].mlp.down_proj.weight *= 2**15
    assert model(inputs["input_ids"], output_hidden_states=True).hidden_states[1].abs().max() > 140_000
    loaded = wg.load_gguf(write_gguf(model, tmp_path / "model.gguf", kind), dtype=torch.float16)
    assert error_of(loaded, model) < 8 * torch.finfo(torch.float16).eps
    assert loaded.generate(**to_device(inputs)).tolist() == model.generate(**inputs).tolist()


def test_gradients_pass_the_float32_stream(tmp_path):
    model = source(rounded_to=Kind.Q8_0)
    loaded, ids = wg.load_gguf(write_gguf(model, tmp_path / "model.gguf", Kind.Q8_0)), prompt()["input_ids"]
    gradients = []
    for each in (loaded, model):
        each(moved := ids.to(each.device), labels=moved).loss.backward()
        gradients.append(each.model.layers[0].input_layernorm.weight.grad.float().cpu())
    assert torch.dist(*gradients) < 0.02 * gradients[1].norm()


@torch.no_grad()
def test_no_dtype_rounds_the_rotary_frequencies(tmp_path):
    model = source(rounded_to=Kind.Q8_0)
    path = write_gguf(model, tmp_path / "model.gguf", Kind.Q8_0)
    ids, positions = prompt(8)["input_ids"], torch.arange(0, 32768, 4096)[None]
    expected = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
    for loaded in (wg.load_gguf(path, dtype=torch.bfloat16), wg.load_gguf(path).to(torch.bfloat16)):
        assert loaded.dtype == torch.bfloat16
        assert loaded.model.rotary_emb.inv_freq.cpu().equal(model.model.rotary_emb.inv_freq)
        actual = loaded(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
        assert torch.dist(actual.float(), expected) < 0.04 * expected.norm()
    assert torch.dist(loaded.cpu().float()(ids).logits, model(ids).logits) < 0.04 * expected.norm()
    assert loaded.model.rotary_emb.inv_freq.is_cpu
    with pytest.raises(ValueError, match="dtype is 'half'"):
        wg.load_gguf(path, dtype="half")


def with_yarn(**keys):
    def edit(writer, _):
        writer.add_string("llama.rope.scaling.type", "yarn")
        writer.add_uint32("llama.rope.scaling.original_context_length", 512)
        for key, value in ({"factor": 4.0} | keys).items():
            writer.add_float32(f"llama.rope.scaling.{key}", value)

    return edit


def test_yarn_follows_its_attention_factor(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
    model = source(rope_parameters=rope | {"attention_factor": 1.5 * (1 + 0.1 * math.log(4))})
    path = write_gguf(model, tmp_path / "model.gguf", edit=with_yarn(attn_factor=1.5, yarn_beta_fast=32))
    assert error_of(wg.load_gguf(path), model) < 1e-5


@pytest.mark.parametrize(
    ("edit", "key"),
    [
        *((with_yarn(**{key: 2.5}), key) for key in ("yarn_beta_fast", "yarn_beta_slow", "yarn_attn_factor")),
        (lambda writer, _: writer.add_rope_scaling_attn_factors(2.0), "rope.scaling.attn_factor"),
        (lambda writer, _: writer.add_causal_attention(False), "attention.causal"),
        (lambda writer, _: writer.add_rope_dimension_count(4), "rope.dimension_count"),
        (lambda writer, _: writer.add_head_count_kv([2, 1]), "attention.head_count_kv"),
        (lambda writer, _: writer.add_uint32("prism.hadamard.version", 1), "prism.hadamard.version"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused_by_its_key(edit, key, tmp_path):
    refused(write_gguf(source(), tmp_path / "model.gguf", edit=edit), key)


@pytest.mark.parametrize(
    ("words", "kind", "count"),
    [
        ("<|endoftext|> <|end_of_text|> <eos> <|end|> <|fim_pad|> <|file_sep|>", TokenType.CONTROL, 6),
        ("<|return|> <|call|> <|end|>", TokenType.CONTROL, 2),
        ("</s>", TokenType.CONTROL, 1),
        ("</s>", TokenType.NORMAL, 0),
    ],
)
def test_a_text_ends_at_each_token_that_ends_one(words, kind, count, tmp_path):
    def edit(writer, _):
        writer.add_token_list([*(f"w{index}" for index in range(90)), *words.split()])
        writer.add_token_types([TokenType.NORMAL] * 90 + [kind] * len(words.split()))

    ends = wg.load_gguf(
        write_gguf(source(), tmp_path / "model.gguf", edit=edit)
    ).generation_config.eos_token_id
    assert torch.tensor(ends).flatten().tolist() == [2, *range(90, 90 + count)]


def test_a_file_is_refused_at_once_for_what_it_is(tmp_path):
    def written(name, **options):
        writer = GGUFWriter(path := tmp_path / name, "llama", **options)
        writer.add_token_list(["a", "b"])
        for key in "xy":
            writer.add_tensor(key, torch.ones(64).numpy())
        return finish(writer, path)

    refused(written("big.gguf", endianess=GGUFEndian.BIG), "big-endian")
    whole = (path := written("whole.gguf")).read_bytes()
    count, offset = whole.index(b"tokens") + 14, whole.index(b"\x01" + bytes(7) + b"y") + 25
    for at, number, cause in (
        (count, 2**40, "list of"),
        (8, 2**40, "entries"),
        (offset, 1, "offset"),
        (offset, 2**64 - 32, "offset"),
    ):
        path.write_bytes(whole[:at] + number.to_bytes(8, "little") + whole[at + 8 :])
        refused(path, cause)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a sparse file")
def test_a_file_may_be_larger_than_the_hosts_memory(tmp_path):
    path = write_gguf(model := source(), tmp_path / "model.gguf")
    os.truncate(path, 4 * psutil.virtual_memory().total)
    assert error_of(wg.load_gguf(path), model) < 1e-5


def in_parts(writer, _):
    writer.split_max_tensors = 8


def test_a_split_file_opens_from_any_part_here_or_on_the_hub(tmp_path, monkeypatch):
    write_gguf(model := source(), tmp_path / "a.gguf", edit=in_parts)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    assert error_of(wg.load_gguf(parts[1]), model) < 1e-5
    hub = {("owner/repo", f"Q4/{part.name}"): part for part in parts}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: hub.pop(name))
    assert error_of(wg.load_gguf(f"owner/repo/Q4/{parts[0].name}"), model) < 1e-5
    parts[2].unlink()
    with pytest.raises(wg.WebGPUError, match=f"{parts[2].name}.*No such file"):
        wg.load_gguf(parts[0])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"temp": 0.5, "top_p": 0.75}, {"do_sample": True, "temperature": 0.5, "top_p": 0.75}),
        ({"temp": 0.0, "top_p": 0.75}, {"do_sample": None, "top_p": None}),
    ],
)
def test_the_files_sampling_is_the_default(keys, expected, tmp_path):
    def edit(writer, _):
        for key, value in keys.items():
            writer.add_float32(f"general.sampling.{key}", value)

    config = wg.load_gguf(write_gguf(source(), tmp_path / "a.gguf", edit=edit)).generation_config
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(("kind", "dropped"), [("llama", "attn_output.bias"), ("qwen2", ".bias")])
@torch.no_grad()
def test_any_biases_any_width_and_any_pad_id_are_taken(kind, dropped, tmp_path):
    def edit(writer, tensors):
        writer.add_pad_token_id(10_000)
        for name in [name for name in tensors if name.endswith(dropped)]:
            tensors.pop(name).zero_()

    model = source(kind, attention_bias=True, **{"hidden_size": 34, "head_dim": 8} if kind == "qwen2" else {})
    assert error_of(wg.load_gguf(write_gguf(model, tmp_path / "a.gguf", edit=edit)), model) < 1e-5


@pytest.mark.parametrize(("trained", "kind"), [(8192, "llama3"), (16, "longrope")])
@torch.no_grad()
def test_a_saved_model_keeps_the_files_rotary_divisors(trained, kind, tmp_path):
    rope = LLAMA_3_ROPE | {"rope_theta": 5e5, "original_max_position_embeddings": trained}
    model = source(rounded_to=Kind.Q8_0, rope_parameters=rope, max_position_embeddings=16384)
    loaded = wg.load_gguf(write_gguf(model, tmp_path / "a.gguf", Kind.Q8_0), dtype=torch.float32)
    loaded.dequantize().save_pretrained(tmp_path)
    again, ids = type(model).from_pretrained(tmp_path), prompt()["input_ids"]
    assert again.config.rope_parameters["rope_type"] == kind
    torch.testing.assert_close(
        again.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq, atol=0, rtol=1e-5
    )
    torch.testing.assert_close(again(ids).logits, model(ids).logits)
