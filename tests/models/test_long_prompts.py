"""A long prompt runs in chunks, which change no token, and keep its activations from growing with it."""

import copy

import pytest
import torch
import transformers
from support import to_device
from support.language import (
    FAST_PATH_ONLY,
    WINDOW,
    WITH_LOGITS,
    check,
    miniature,
    padded_batch,
    passes,
    prompt,
    stock_and_optimized,
)

import torch_webgpu_ops as wg
from torch_webgpu_ops.models.engine import stepping

pytestmark = FAST_PATH_ONLY
EXACTLY_3 = {"min_new_tokens": 3, "max_new_tokens": 3}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(stepping, "PROMPT_CHUNK", 16)


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("mistral", WINDOW)])
@pytest.mark.parametrize("make_batch", [prompt, padded_batch])
def test_chunks_give_the_cpus_logits(kind, sizes, make_batch):
    stock, ours = stock_and_optimized(kind, **sizes)
    for length, chunks in ((37, 3), (33, 3), (64, 4)):
        with wg.trace() as calls:
            check(stock, ours, make_batch(length), **EXACTLY_3)
        assert passes(calls) == chunks + 2


@pytest.mark.each_torch
@pytest.mark.parametrize("repeats_the_past", [True, False])
def test_a_long_turn_continues_from_a_cache(repeats_the_past):
    (stock, ours), first, more = stock_and_optimized(), prompt(20)["input_ids"], prompt(40)["input_ids"]

    def chat(model):
        cache = transformers.DynamicCache(config=model.config)
        text = model.generate(first.to(model.device), past_key_values=cache, **EXACTLY_3)
        ids = torch.cat([text, more.to(model.device)], 1)
        given = ids if repeats_the_past else ids[:, cache.get_seq_length() :]
        options = {"attention_mask": torch.ones_like(ids), "past_key_values": cache}
        return model.generate(given, **options, **EXACTLY_3, **WITH_LOGITS).logits

    torch.testing.assert_close(chat(ours), chat(stock), check_device=False, atol=1e-4, rtol=1e-4)


def test_peak_memory_grows_by_little_more_than_the_cache():
    ours, peaks = wg.optimize(miniature("llama", intermediate_size=2048)), []
    for length in (64, 320):
        batch = to_device(prompt(length))
        torch.webgpu.empty_cache()
        torch.webgpu.reset_peak_memory_stats()
        ours.generate(**batch, max_new_tokens=1)
        peaks.append(torch.webgpu.max_memory_allocated())
    cache_bytes = 256 * 2 * 2 * 16 * 4  # One activation of the MLP would take 32 times as many.
    assert peaks[1] - peaks[0] < 2 * cache_bytes


class RunningSum(torch.nn.Module):
    """It adds the sum of all embeddings so far, and takes a step of several tokens for a new text."""

    def __init__(self, words):
        super().__init__()
        self.words, self.total = words, None

    def forward(self, ids):
        sums = self.words(ids).cumsum(1) + (0 if ids.shape[1] > 1 else self.total)
        self.total = sums[:, -1:].clone()
        return sums


@pytest.mark.parametrize("kind", ["stateful", "bidirectional"])
def test_a_model_that_chunks_would_change_gets_its_prompt_whole(kind):
    stock = miniature("llama", **({"is_causal": False} if kind == "bidirectional" else {}))
    if kind == "stateful":
        stock.model.embed_tokens = RunningSum(stock.model.embed_tokens)
    check(stock, wg.optimize(copy.deepcopy(stock)), prompt(37), **EXACTLY_3)
