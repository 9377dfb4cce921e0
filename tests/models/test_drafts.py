"""Drafted tokens change how many steps a text takes, and nothing else."""

import copy

import pytest
import torch
import transformers
from support import to_device
from support.language import (
    FAST_PATH_ONLY,
    WINDOW,
    Collector,
    NGrams,
    check,
    miniature,
    passes,
    prompt,
    python_calls,
    slower,
    stock_and_optimized,
)

import torch_webgpu_ops as wg

pytestmark = FAST_PATH_ONLY
LENGTH = {"min_new_tokens": 30, "max_new_tokens": 30}
LOOKUP = {"prompt_lookup_num_tokens": 3}


def check_drafts(stock, ours, batch, drafts, **options):
    """Compares with the stock model's text and cache without drafts, and returns both outputs."""
    expected, actual = check(stock, ours, batch, drafts, **LENGTH | options)
    for own, theirs in zip(actual.past_key_values.layers, expected.past_key_values.layers, strict=True):
        if torch.is_tensor(getattr(theirs, "keys", None)):
            torch.testing.assert_close(own.keys.cpu(), theirs.keys, atol=1e-4, rtol=1e-4)
    return expected, actual


def few_tokens(count):
    """With so few to choose from, a text repeats itself, though not always."""
    return {"suppress_tokens": list(range(3 + count, 96))}


def similar(model, noise):
    assistant = copy.deepcopy(model)
    assistant.lm_head.weight.data += noise * torch.randn_like(assistant.lm_head.weight)
    return {"assistant_model": wg.optimize(assistant)}


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("mistral", WINDOW)])
@pytest.mark.each_torch
def test_lookup_gives_the_stock_text_in_fewer_steps_with_no_python_of_the_model(kind, sizes):
    (stock, ours), batch = stock_and_optimized(kind, **sizes), prompt()
    check_drafts(stock, ours, batch, LOOKUP, **few_tokens(3))
    with python_calls(ours.model.norm) as python, wg.trace() as calls:
        ours.generate(**to_device(batch), **LENGTH, **LOOKUP, suppress_tokens=[0, 1, *range(4, 96)])
    assert not python
    assert passes(calls) <= 14


@pytest.mark.parametrize(("kind", "sizes"), [("llama", {}), ("mistral", WINDOW)])
def test_an_assistant_that_is_often_wrong_changes_no_token(kind, sizes):
    stock, ours = stock_and_optimized(kind, **sizes)
    check_drafts(stock, ours, prompt(), similar(stock, 0.08))


def test_an_assistant_that_is_right_saves_steps_and_one_that_is_wrong_is_seldom_asked():
    (stock, ours), batch = stock_and_optimized(), prompt()
    long = {"min_new_tokens": 60, "max_new_tokens": 60}
    right = copy.deepcopy(stock)
    right.set_attn_implementation("eager")  # So its steps have no attention kernel, and are not counted.
    counts = []
    for assistant in (right, miniature("llama")):
        with wg.trace() as calls:
            check_drafts(stock, ours, batch, {"assistant_model": wg.optimize(assistant)}, **long)
        counts.append(passes(calls))
    assert counts[0] <= 20 and 60 < counts[1] <= 90


@pytest.mark.parametrize("name", ["lookup", "assistant"])
def test_a_seed_gives_the_same_samples_with_drafts_as_without(name):
    (stock, ours), batch = stock_and_optimized(), to_device(prompt())
    options, texts = LENGTH | few_tokens(3) | {"do_sample": True, "temperature": 0.5}, []
    for drafts in ({}, LOOKUP if name == "lookup" else similar(stock, 0)):
        torch.manual_seed(3)
        texts.append(ours.generate(**batch, **options, **drafts).tolist())
    assert texts[0] == texts[1]


def test_a_text_ends_and_streams_in_the_middle_of_right_guesses():
    (stock, ours), batch = stock_and_optimized(), prompt()
    batch["attention_mask"][0, 0] = 0
    end = transformers.StoppingCriteriaList([lambda ids, scores: ids.shape[1] == 15])
    streamer = Collector()
    expected, _ = check_drafts(
        stock, ours, batch, similar(stock, 0) | {"streamer": streamer}, stopping_criteria=end
    )
    assert streamer.calls[1:] == [*([token] for token in expected.sequences[0, 5:].tolist()), "end"]


def test_a_processor_that_keeps_state_meets_each_token_once_and_no_guess():
    (_, ours), lengths = stock_and_optimized(), []
    options = {"logits_processor": [lambda ids, scores: lengths.append(ids.shape[1]) or scores]}
    with slower("runs in Python"):
        ours.generate(**prompt(), **LENGTH, **LOOKUP, **few_tokens(2), **options)
    assert lengths == list(range(5, 35))


def test_the_past_of_an_ngram_layer_is_taken_back_with_wrong_guesses():
    stock = miniature("llama")
    stock.model.embed_tokens = NGrams(stock.model.embed_tokens)
    ours = wg.optimize(copy.deepcopy(stock))
    for end in (20, 22):
        stop = transformers.StoppingCriteriaList([lambda ids, scores, end=end: ids.shape[1] == end])
        check_drafts(stock, ours, prompt(), LOOKUP, stopping_criteria=stop, **few_tokens(2))
        assert ours.model.embed_tokens.past.tolist() == stock.model.embed_tokens.past.tolist()


def test_no_guess_goes_past_the_last_position():
    stock, ours = stock_and_optimized("gpt2", max_position_embeddings=16)
    stop = transformers.StoppingCriteriaList([lambda ids, scores: ids.shape[1] == 17])
    check_drafts(stock, ours, prompt(), LOOKUP, stopping_criteria=stop, **few_tokens(1))


def test_a_model_with_recurrent_state_decodes_without_drafts():
    stock, ours = stock_and_optimized("lfm2", layer_types=["conv", "full_attention"])
    with slower("cannot take tokens back"):
        check_drafts(stock, ours, prompt(), LOOKUP, **few_tokens(2))


def test_an_assistant_that_is_not_optimized_takes_the_stock_loop_which_needs_the_prompt_on_the_device():
    (stock, ours), batch = stock_and_optimized(num_hidden_layers=1), prompt()
    options = {"assistant_model": miniature("llama", num_hidden_layers=1), "max_new_tokens": 3}
    with pytest.raises(ValueError, match="needs the prompt on the device"):
        ours.generate(**batch, **options)
    with slower("wg.optimize"), wg.options(fallback="allow"):
        assert (
            ours.generate(**to_device(batch), **options).tolist()
            == stock.generate(**batch, **options).tolist()
        )
