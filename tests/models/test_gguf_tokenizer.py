"""`wg.load_gguf_tokenizer`, on vocabularies that are small enough to work out by hand."""

import gguf
import pytest
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

import torch_webgpu_ops as wg
from benchmarks.language.gguf_writer import finish

TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}</s>{% endfor %}"
CONTROLS = ["<unk>", "<s>", "</s>"]


def tokenizer_of(folder, kind, words, edit=lambda writer: None):
    writer = gguf.GGUFWriter(folder / "a.gguf", "llama")
    writer.add_tokenizer_model(kind)
    writer.add_token_list(CONTROLS + words)
    writer.add_token_types([TokenType.CONTROL] * 3 + [TokenType.NORMAL] * len(words))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)
    edit(writer)
    return wg.load_gguf_tokenizer(finish(writer, folder / "a.gguf"))


def byte_level(folder, pre):
    def edit(writer):
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges(["a b", "1 2", "12 3", "3 4"])

    return tokenizer_of(folder, "gpt2", [*sorted(ByteLevel.alphabet()), "ab", "abc", "12", "123", "34"], edit)


def pieces(tokenizer, text):
    return tokenizer.convert_ids_to_tokens(tokenizer(text).input_ids)


@pytest.mark.parametrize(
    ("pre", "expected"),
    [("llama-bpe", "<s> abc </s> 123 4"), ("qwen2", "ab c </s> 1 2 3 4"), ("gpt-2", "ab c </s> 123 4")],
)
def test_the_pre_tokenizer_decides_on_digits_whole_words_and_the_first_mark(pre, expected, tmp_path):
    assert pieces(byte_level(tmp_path, pre), "abc</s>1234") == expected.split()


@pytest.mark.each_torch
def test_any_text_comes_back_and_the_chat_template_is_the_files(tmp_path):
    tokenizer, text = byte_level(tmp_path, "llama-bpe"), "  Größe ,\tCửa 🙂 's\n\n"
    assert tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True) == text
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}])["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "ab", "</s>"]


def test_scores_order_the_merges_and_unknown_letters_become_bytes(tmp_path):
    scores = {"▁": 0, "a": 0, "b": 0, "c": 0, "ab": -2, "bc": -1, "▁a": -3, "<0xC3>": 0, "<0xA9>": 0}
    tokenizer = tokenizer_of(
        tmp_path,
        "llama",
        list(scores),
        lambda it: it.add_token_scores([0.0] * 3 + [*map(float, scores.values())]),
    )
    assert pieces(tokenizer, "abc é") == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer(" abc é").input_ids[1:]) == " abc é"


def test_a_vocabulary_that_cannot_be_followed_is_refused_by_name(tmp_path):
    with pytest.raises(wg.WebGPUError, match=r"pre-tokenizer is 'runic'; expected one of .*llama-bpe"):
        byte_level(tmp_path, "runic")
    with pytest.raises(wg.WebGPUError, match="tokenizer is 'bert'"):
        tokenizer_of(tmp_path, "bert", ["a"])
    with pytest.raises(wg.WebGPUError, match="damaged"):
        tokenizer_of(tmp_path, "gpt2", ["a"], lambda writer: writer.add_token_merges(["a z"]))
