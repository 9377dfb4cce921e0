"""Beam search replays the model's step, and finds the beams that the stock model finds on the CPU."""

import pytest
import torch
from support import thorough, to_device
from support.language import (
    FAST_PATH_ONLY,
    WINDOW,
    check,
    padded_batch,
    prompt,
    python_calls,
    stock_and_optimized,
)

pytestmark = FAST_PATH_ONLY
BEAMS = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 8, "output_scores": True}


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        pytest.param("llama", {}, marks=pytest.mark.each_torch),
        ("mistral", WINDOW),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        thorough("t5", {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
    ],
)
def test_beams_and_their_scores_equal_the_cpus(kind, sizes):
    stock, ours = stock_and_optimized(kind, **sizes)
    expected, actual = check(stock, ours, padded_batch(), **BEAMS)
    assert actual.beam_indices.tolist() == expected.beam_indices.tolist()
    torch.testing.assert_close(actual.sequences_scores.cpu(), expected.sequences_scores, atol=1e-4, rtol=1e-4)


def test_a_second_search_runs_no_python_of_the_model_and_returns_the_cache_in_the_last_order():
    stock, ours = stock_and_optimized()
    # At the longest length all beams tie, and their order is arbitrary. So this search ends before.
    ends = {"eos_token_id": list(range(2, 12)), "early_stopping": True, "max_new_tokens": 40}
    expected, actual = check(stock, ours, prompt(), **BEAMS | ends)
    own, theirs = (output.past_key_values.layers[1].values for output in (actual, expected))
    torch.testing.assert_close(own.cpu(), theirs, atol=1e-4, rtol=1e-4)
    with python_calls(ours.model.norm) as calls:
        ours.generate(**to_device(prompt(9)), **BEAMS)
    assert not calls
