"""`torch-webgpu chat`, against the stock model given the whole conversation anew at each turn."""

import io
import re

import pytest
import torch
import transformers
from gguf import TokenType
from support.language import miniature
from tokenizers.pre_tokenizers import ByteLevel

import torch_webgpu_ops as wg
from benchmarks.language.gguf_writer import write_gguf
from torch_webgpu_ops.cli import main

pytestmark = pytest.mark.filterwarnings("error:.*slower path")
WORDS = ["<pad>", "<s>", "</s>", *(letter for letter in sorted(ByteLevel.alphabet()) if letter < "~")]
KEEPS_TURNS = "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }};{% endfor %}a:"
DROPS_REPLIES = "{% for turn in messages if turn.role != 'assistant' %}{{ turn.content }};{% endfor %}a:"


def chatty(folder, template):
    def edit(writer, _):
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(WORDS)
        writer.add_token_types([TokenType.CONTROL] * 3 + [TokenType.NORMAL] * 93)
        writer.add_bos_token_id(1)
        writer.add_chat_template(template)

    model = miniature("llama", max_position_embeddings=64)
    model.lm_head.weight.data[:3] = 0  # So a reply is plain text, which encodes as it was generated.
    return model, write_gguf(model, folder / "a.gguf", edit=edit)


@pytest.fixture
def chat(capsys, monkeypatch):
    def run(typed, *arguments, status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["chat", "--max-tokens", "5", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def stock_replies(model, path, turns, lengths):
    tokenizer, messages = wg.load_gguf_tokenizer(path), [{"role": "system", "content": "Hm"}]
    for turn, length in zip(turns, lengths, strict=True):
        messages.append({"role": "user", "content": turn})
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
        reply = tokenizer.decode(model.generate(ids, max_new_tokens=length)[0, ids.shape[1] :])
        messages.append({"role": "assistant", "content": reply})
        yield reply


@pytest.mark.parametrize(("template", "read"), [(KEEPS_TURNS, [12, 10]), (DROPS_REPLIES, [8, 6])])
@pytest.mark.each_torch
def test_a_second_turn_reads_only_what_is_new(template, read, chat, tmp_path):
    model, path = chatty(tmp_path, template)
    out, err = chat("Hi\n\nBye\n", path, "--system", "Hm")
    assert out.splitlines() == list(stock_replies(model, path, ["Hi", "Bye"], [5, 5]))
    assert [*map(int, re.findall(r"\[5 tokens, [\d.]+ tokens/s; (\d+) read", err))] == read


def test_ctrl_c_ends_a_reply_and_not_the_chat(chat, tmp_path, monkeypatch):
    model, path = chatty(tmp_path, KEEPS_TURNS)
    put, calls = transformers.TextStreamer.put, iter(range(100))

    def interrupted(streamer, value):
        put(streamer, value)
        if next(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(transformers.TextStreamer, "put", interrupted)
    out, _ = chat("Hi\nBye\n", path, "--system", "Hm")
    assert out.splitlines() == list(stock_replies(model, path, ["Hi", "Bye"], [2, 5]))


def test_a_folder_samples_by_its_seed_and_outlives_a_message_too_long(chat, tmp_path):
    model, path = chatty(tmp_path, KEEPS_TURNS)
    model.save_pretrained(tmp_path)
    wg.load_gguf_tokenizer(path).save_pretrained(tmp_path)
    runs = [chat("x" * 70 + "\nHi\n", tmp_path, "--temperature", 3, "--seed", seed) for seed in (1, 1, 2)]
    assert runs[0].out == runs[1].out != runs[2].out
    assert "error: that makes 75 tokens, and the model's context is 64" in runs[0].err


def test_what_cannot_chat_is_refused(chat, tmp_path):
    _, path = chatty(tmp_path, "")
    assert "has no chat template" in chat("Hi", path, status=1).err
    assert "No such file" in chat("Hi", tmp_path / "b.gguf", status=1).err
    assert "leave --quantize out" in chat("Hi", path, "--quantize", "q8_0", status=2).err
    assert str(tmp_path) in chat("Hi", tmp_path, status=1).err
    with pytest.raises(SystemExit):
        chat("Hi", path, "--top-p", "nan")
