"""`cache_implementation="quantized"` keeps keys and values in 8 bits, on the fast path."""

import pytest
import torch
import transformers
from support import to_device
from support.language import (
    EXACTLY_12,
    FAST_PATH_ONLY,
    WINDOW,
    WITH_LOGITS,
    miniature,
    padded_batch,
    prompt,
    python_calls,
    stock_and_optimized,
)

import torch_webgpu_ops as wg
from torch_webgpu_ops.models.engine.kv_layers import PackedLayer

pytestmark = FAST_PATH_ONLY
PACKED = {"cache_implementation": "quantized"}


class RoundingCache(transformers.DynamicCache):
    """A stock cache of numbers that have been rounded to 255 levels in blocks of 32."""

    def update(self, keys, values, *args, **kwargs):
        def rounded(states):
            blocks = states.reshape(-1, 32)
            step = blocks.abs().amax(1, keepdim=True) / 127
            return ((blocks / step).round().nan_to_num() * step).view(states.shape)

        return super().update(rounded(keys), rounded(values), *args, **kwargs)


@pytest.mark.parametrize(
    ("kind", "sizes", "options"),
    [
        pytest.param("llama", {}, {}, marks=pytest.mark.each_torch),
        ("mistral", WINDOW, {}),
        ("llama", {}, {"num_beams": 2}),
    ],
)
def test_tokens_are_those_of_a_cache_that_rounds_alike(kind, sizes, options):
    (stock, ours), batch = stock_and_optimized(kind, **sizes | {"head_dim": 64}), padded_batch()
    options = options | EXACTLY_12 | WITH_LOGITS
    expected = stock.generate(**batch, **options, past_key_values=RoundingCache(config=stock.config))
    actual = ours.generate(**to_device(batch), **options, **PACKED)
    assert actual.sequences.tolist() == expected.sequences.tolist()

    def distance(one, other):
        return (one.logits[0].cpu() - other.logits[0]).abs().mean()

    # A number that lies between two levels may round either way, so the logits are not quite equal.
    assert distance(actual, expected) < 0.2 * distance(stock.generate(**batch, **options), expected)
    assert actual.past_key_values.get_seq_length() == expected.past_key_values.get_seq_length()


def test_it_takes_under_55_percent_of_the_bytes_and_another_length_runs_no_python():
    ours, held = wg.optimize(miniature("llama", torch.float16, head_dim=64, num_hidden_layers=1)), []
    for options in ({}, PACKED):
        ours.generate(**to_device(prompt()), max_new_tokens=2, **options)
        sizes = []
        for length in (60, 252):  # With the new tokens, these fill the pool's sizes of buffers.
            batch = to_device(prompt(length))
            note = [lambda ids, scores, sizes=sizes: sizes.append(torch.webgpu.memory_allocated()) or True]
            torch.webgpu.empty_cache()
            with python_calls(ours.model.norm) as calls:
                ours.generate(**batch, max_new_tokens=1, stopping_criteria=note, **options)
            assert not calls
        held.append(sizes[1] - sizes[0] - 3 * 8 * 192)  # Three rows of int64, such as the ids, grew too.
    assert 0.5 * held[0] < held[1] <= 0.55 * held[0]


@pytest.mark.parametrize("size", [0, 1e-4, 1, 65504])
def test_float16_of_any_size_comes_back_within_half_a_level(size):
    states = (torch.rand(1, 2, 3, 64) * 2 - 1).mul(size).half()
    layer = PackedLayer(transformers.DynamicLayer())
    back = layer.decode(layer.encode(states.to("webgpu"))).cpu()
    assert (back.float() - states.float()).abs().max() <= size * (0.5 / 127 + 2**-10)
