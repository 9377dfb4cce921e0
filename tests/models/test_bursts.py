"""Steps are queued several at a time, and those too many leave no trace."""

import copy

import pytest
import torch
import transformers
from support import to_device
from support.language import (
    EXACTLY_12,
    FAST_PATH_ONLY,
    WINDOW,
    Collector,
    NGrams,
    check,
    miniature,
    padded_batch,
    prompt,
    stock_and_optimized,
)

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.models.engine import bursts

pytestmark = FAST_PATH_ONLY
UNWATCHED = {"output_logits": False}


@pytest.fixture(autouse=True)
def accepted(monkeypatch):
    """Makes bursts long from the start, on any adapter, and collects the tokens that each run gave."""
    counts, accept = [], bursts.Stepper.accept
    monkeypatch.setattr(bursts, "_RAMP", 0.25)
    monkeypatch.setattr(bursts, "_SHARE_OF_BUDGET", 1e9)
    monkeypatch.setattr(bursts.Stepper, "accept", lambda *args: counts.append(args[-1]) or accept(*args))
    return counts


@pytest.mark.each_torch
def test_four_tokens_share_a_submit(monkeypatch):
    (_, ours), batch, submits = stock_and_optimized(), to_device(prompt()), []
    monkeypatch.setattr(current_gpu().stream, "budget", 1e12)
    for count in (9, 9, 29):
        before = current_gpu().stream.submits
        ours.generate(**batch, max_new_tokens=count, eos_token_id=None)
        submits.append(current_gpu().stream.submits - before)
    assert submits[2] - submits[1] == 5


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("mistral", WINDOW)])
def test_a_text_may_end_anywhere_in_a_burst(kind, sizes, accepted):
    (stock, ours), batch = stock_and_optimized(kind, **sizes), prompt()
    ends = []
    options = {"max_new_tokens": 16, "repetition_penalty": 9.0, "eos_token_id": 95}  # No token comes twice.
    for last in ours.generate(**batch, **options)[0, 9:13].tolist():
        accepted.clear()
        results = check(stock, ours, batch, **options | {"eos_token_id": last}, **UNWATCHED)
        ends.append(accepted[-1])
        expected, actual = (result.past_key_values.layers[1].values.cpu() for result in results)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert ends == [4, 5, 6, 7]


def test_rows_that_end_in_a_burst_are_padded_and_it_goes_on(accepted):
    (stock, ours), batch = stock_and_optimized(), padded_batch()
    options = {"max_new_tokens": 12, "repetition_penalty": 9.0}  # No token comes twice.
    first, second = stock.generate(**batch, **options, eos_token_id=None)[:, 7:].tolist()
    last = next(token for token in first[3:] if token not in second)
    expected, _ = check(stock, ours, batch, **options, eos_token_id=last, **UNWATCHED)
    assert expected.sequences[0, -1] == 0 and max(accepted) >= 10


def test_a_row_that_a_stock_criterion_ends_is_padded_too(accepted):
    class AtLength(transformers.StoppingCriteria):
        __module__ = transformers.StoppingCriteria.__module__

        def __call__(self, ids, scores):
            return torch.tensor([ids.shape[1] == 12, False])

    options = EXACTLY_12 | UNWATCHED | {"stopping_criteria": [AtLength()]}
    expected, _ = check(*stock_and_optimized(), padded_batch(), **options)
    assert not expected.sequences[0, 12:].any() and len(accepted) >= 2


def test_a_step_past_the_last_position_is_a_fault_only_if_the_text_gets_there(accepted):
    (stock, ours), batch = stock_and_optimized("gpt2", max_position_embeddings=12), prompt()
    ends = {"eos_token_id": 95, "min_new_tokens": 7, "sequence_bias": [[[95], 1e4]], "max_new_tokens": 20}
    assert check(stock, ours, batch, **ends, **UNWATCHED)[0].sequences.shape[1] == 13 and accepted
    with pytest.raises(IndexError):
        ours.generate(**to_device(batch), max_new_tokens=20, eos_token_id=None)


def test_a_seed_gives_the_same_text_and_later_draws_with_and_without_bursts(accepted):
    (_, ours), batch, runs = stock_and_optimized(vocab_size=300), to_device(prompt()), []
    for options in ({"streamer": Collector()}, {}):
        torch.manual_seed(0)
        text = ours.generate(**batch, do_sample=True, top_k=20, **EXACTLY_12, **options)
        runs.append((text.tolist(), torch.rand(2, device="webgpu").tolist()))
    assert runs[0] == runs[1] and accepted


def test_too_many_ties_in_a_burst_are_chosen_among_again(accepted):
    model = wg.optimize(miniature("llama", vocab_size=300, num_hidden_layers=1, eos_token_id=299))
    model.lm_head.weight.data.zero_()
    # Until the text may end, so few tokens are left that all of them are candidates.
    few = {"min_new_tokens": 6, "eos_token_id": list(range(60, 300)), "max_new_tokens": 12}
    drawn = model.generate(torch.ones(64, 2, dtype=torch.int64), do_sample=True, top_k=50, **few)
    assert accepted and drawn[:, 2:8].max() < 60 and drawn.min() >= 0 and drawn[:, 8].max() > 200


def test_a_users_processor_is_not_asked_again_when_too_many_tie():
    def level(input_ids, scores):
        lengths.append(input_ids.shape[1])
        return torch.zeros_like(scores).index_fill(1, torch.arange(20), -torch.inf)

    model, lengths = wg.optimize(miniature("llama", vocab_size=300, num_hidden_layers=1, eos_token_id=5)), []
    options = {"do_sample": True, "top_k": 50, "max_new_tokens": 3, "logits_processor": [level]}
    with pytest.warns(UserWarning, match="runs in Python"):
        drawn = model.generate(torch.ones(64, 2, dtype=torch.int64), **options)[:, 2:]
    assert lengths == [2, 3, 4] and drawn.min() >= 20 and drawn[:, 0].max() > 200


def test_state_in_the_model_is_that_of_the_last_token(accepted):
    stock, batch = miniature("llama"), prompt()
    stock.model.embed_tokens = NGrams(stock.model.embed_tokens)
    ours, last = (
        wg.optimize(copy.deepcopy(stock)),
        copy.deepcopy(stock).generate(**batch, **EXACTLY_12)[0, 11],
    )
    check(stock, ours, batch, max_new_tokens=16, eos_token_id=int(last), **UNWATCHED)
    assert ours.model.embed_tokens.past.tolist() == stock.model.embed_tokens.past.tolist() and accepted


def test_recurrent_state_never_runs_ahead_of_a_step_that_may_be_run_again():
    def text_of(model):
        def change():
            model.backbone.norm_f.variance_epsilon += 1e-9 * (len(streamer.calls) == 4)

        streamer = Collector(change)
        return model.generate(**batch, **EXACTLY_12, streamer=streamer).tolist()

    (stock, ours), batch = stock_and_optimized("mamba", state_size=4), prompt()
    assert text_of(ours) == text_of(stock)
