"""Miniature language models, and what the tests of their generation share."""

import contextlib
import copy
import sys

import pytest
import torch
import transformers
from transformers.generation import BaseStreamer

import torch_webgpu_ops as wg

from . import to_device

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXACTLY_12 = {"min_new_tokens": 12, "max_new_tokens": 12}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
WINDOW = {"sliding_window": 10, "head_dim": 8}  # It fills in the middle of the text.
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
FAST_PATH_ONLY = pytest.mark.filterwarnings("error:.*slower path", "ignore:.*Use `cache` instead")


def miniature(kind, dtype=torch.float32, **sizes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    maker = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    return (transformers.AutoModel if kind == "bert" else maker).from_config(config).to(dtype).eval()


def stock_and_optimized(kind="llama", **sizes):
    model = miniature(kind, **sizes)
    return model, wg.optimize(copy.deepcopy(model))


def prompt(length=5):
    ids = torch.randint(3, 96, (1, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def padded_batch(length=7):
    ids = torch.randint(3, 96, (2, length))
    ids[0, :2] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def slower(reason):
    return pytest.warns(UserWarning, match=f"slower path.*{reason}") if reason else contextlib.nullcontext()


def check(stock, ours, batch, ours_alone=None, **options):
    """Compares the two models' texts and returns both outputs. The stock one gets no `ours_alone` options."""
    options = WITH_LOGITS | options
    expected = stock.generate(**batch, **options)
    actual = ours.generate(**to_device(batch), **options, **ours_alone or {})
    assert actual.sequences.device.type == "webgpu"
    assert actual.sequences.tolist() == expected.sequences.tolist()
    for field in ("logits", "scores"):
        torch.testing.assert_close(
            actual.get(field), expected.get(field), check_device=False, atol=1e-4, rtol=1e-4
        )
    return expected, actual


class Collector(BaseStreamer):
    def __init__(self, on_put=lambda: None):
        self.calls, self.on_put = [], on_put

    def put(self, value):
        self.calls.append(value.tolist())
        self.on_put()

    def end(self):
        self.calls.append("end")


class NGrams(torch.nn.Module):
    """An embedding that adds one of hashed n-grams, and keeps the last tokens between calls."""

    def __init__(self, words):
        super().__init__()
        self.words, self.table, self.past = words, torch.nn.Embedding(101 + 103, 16), None
        self.register_buffer("numbers", torch.tensor([[7_001, 90_007], [101, 103], [0, 101]]))

    def forward(self, ids):
        multipliers, sizes, offsets = self.numbers
        rows, self.past = torch.ops.webgpu.ngram_hash_mapping(
            ids, multipliers, sizes, self.past, offsets, max_ngram_size=2, n_head_per_ngram=2, pad_id=0
        )
        return self.words(ids) + self.table(rows).flatten(2)


@contextlib.contextmanager
def python_calls(module):
    """Collects the times that the Python of such a module's `forward` runs, which a replay leaves out."""
    calls, code = [], type(module).forward.__code__
    sys.setprofile(lambda frame, event, _: frame.f_code is code and event == "call" and calls.append(1))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def passes(calls, layers=2):
    """Counts the steps among the traced calls."""
    return sum(call.op == "attention" for call in calls) // layers
