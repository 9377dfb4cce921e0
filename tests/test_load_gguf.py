"""`wg.load_gguf`, against the model that the file was written from."""

import gc
import random
import re

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from language import miniature, prompt
from oracles import round_trip
from support import to_device

import torch_webgpu_ops as wg
from benchmarks.language.gguf_writer import write_gguf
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
    "kind", [Kind.F16, Kind.BF16, Kind.Q8_0, Kind.Q4_0, Kind.Q5_0], ids=lambda kind: kind.name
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
    model = source(rounded_to=Kind.Q4_1)
    with pytest.warns(UserWarning, match="no kernel reads Q4_1") as caught:
        loaded = wg.load_gguf(write_gguf(model, tmp_path / "model.gguf", Kind.Q4_1))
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
        (lambda writer, _: writer.add_string("general.architecture", "rwkv9"), "architecture is 'rwkv9'"),
        (lambda writer, _: writer.add_expert_count(8), "mixture of experts"),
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
