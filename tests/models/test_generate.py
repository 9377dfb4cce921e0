"""`generate()` of an optimized model gives what the stock model gives on the CPU."""

import copy

import pytest
import torch
import transformers
from support import thorough, to_device
from support.language import (
    EXACTLY_12,
    FAST_PATH_ONLY,
    WINDOW,
    WITH_LOGITS,
    Collector,
    NGrams,
    check,
    miniature,
    padded_batch,
    prompt,
    python_calls,
    slower,
    stock_and_optimized,
)
from tokenizers import Tokenizer, models, pre_tokenizers

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu

pytestmark = FAST_PATH_ONLY


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        thorough("mistral", WINDOW),
        ("gemma3_text", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
        thorough("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 10}),
        ("mamba", {"state_size": 4}),
        ("t5", {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
    ],
)
def test_greedy_tokens_equal_the_cpus(kind, sizes):
    stock, ours = stock_and_optimized(kind, **sizes)
    for batch in (prompt(), padded_batch()):
        check(stock, ours, batch, **EXACTLY_12)


def test_rotary_frequencies_rescale_when_the_text_outgrows_them():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock, ours = stock_and_optimized(max_position_embeddings=9, rope_parameters=rope)
    with slower("looks at a value"):
        check(stock, ours, prompt(), **EXACTLY_12)


def test_a_new_prompt_or_a_longer_text_runs_no_python_of_the_model_and_compiles_nothing():
    stock, ours = stock_and_optimized()
    ours.generate(**to_device(prompt(5)), **EXACTLY_12)
    pipelines = current_gpu().kernels.compiled
    for length, count in ((6, 3), (37, 300)):
        options = {"min_new_tokens": count, "max_new_tokens": count}
        batch = prompt(length)
        expected = stock.generate(**batch, **options)
        with python_calls(ours.model.norm) as calls:
            assert ours.generate(**to_device(batch), **options).tolist() == expected.tolist()
        assert not calls
    assert current_gpu().kernels.compiled == pipelines


@pytest.mark.parametrize(("kind", "kernels"), [("llama", 5), ("qwen3", 6)])
def test_a_layer_is_few_kernels(kind, kernels):
    _, ours = stock_and_optimized(kind, num_hidden_layers=3, head_dim=8)
    with wg.trace() as calls:
        ours.generate(**to_device(prompt()), min_new_tokens=2, max_new_tokens=2)
    *_, first, second, _ = (place for place, call in enumerate(calls) if call.op == "attention")
    assert second - first == kernels


def test_the_next_step_is_queued_before_a_token_is_streamed():
    _, ours = stock_and_optimized()
    ours.generate(**to_device(prompt()), **EXACTLY_12)
    passes = []
    with wg.trace() as calls:
        streamer = Collector(lambda: passes.append(sum(call.op == "attention" for call in calls) // 2))
        ours.generate(**to_device(prompt()), min_new_tokens=4, max_new_tokens=4, streamer=streamer)
    assert passes == [0, 2, 3, 4, 4]


@pytest.mark.parametrize("make_batch", [prompt, padded_batch])
def test_rows_stop_and_stream_as_on_the_cpu(make_batch):
    (stock, ours), batch = stock_and_optimized(), make_batch()
    start = batch["input_ids"].shape[1]
    text = stock.generate(**batch, **EXACTLY_12)[:, start:]
    options = {"max_new_tokens": 12, "eos_token_id": [int(text[0, 3]), int(text[-1, 6])]}
    expected, actual = check(stock, ours, batch, **options)
    assert actual.sequences.shape[1] < start + 12
    assert actual.past_key_values.get_seq_length() == expected.past_key_values.get_seq_length()
    streamers = Collector(), Collector()
    stock.generate(**batch, **options, streamer=streamers[0])
    ours.generate(**to_device(batch), **options, streamer=streamers[1])
    assert streamers[0].calls == streamers[1].calls


@pytest.mark.parametrize(
    ("kind", "sizes"), [("llama", {}), ("mistral", WINDOW), ("mamba", {"state_size": 4})]
)
@pytest.mark.each_torch
def test_a_later_turn_continues_from_the_cache_of_one_that_a_criterion_stopped(kind, sizes):
    stock, ours = stock_and_optimized(kind, **sizes)
    name = "cache_params" if kind == "mamba" else "past_key_values"
    first, more = prompt()["input_ids"], prompt(0 if kind == "mamba" else 3)["input_ids"]
    stop = transformers.StoppingCriteriaList([lambda ids, scores: ids.shape[1] == 12])

    def chat(model):
        turn = model.generate(first.to(model.device), stopping_criteria=stop, **EXACTLY_12, **WITH_LOGITS)
        ids = torch.cat([turn.sequences, more.to(model.device)], 1)
        cache = {name: turn.past_key_values}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **cache, **EXACTLY_12, **WITH_LOGITS)

    torch.testing.assert_close(
        chat(ours).logits, chat(stock).logits, check_device=False, atol=1e-4, rtol=1e-4
    )


def test_an_interrupted_call_leaves_the_callers_cache_usable():
    (stock, ours), batch = stock_and_optimized(), prompt()
    expected, cache = stock.generate(**batch, **EXACTLY_12), transformers.DynamicCache(config=ours.config)

    def interrupt():
        if len(streamer.calls) == 5:
            raise KeyboardInterrupt

    streamer = Collector(interrupt)
    with pytest.raises(KeyboardInterrupt):
        ours.generate(**to_device(batch), **EXACTLY_12, past_key_values=cache, streamer=streamer)
    assert cache.get_seq_length() == 8
    rest = ours.generate(
        expected[:, :9].to("webgpu"), past_key_values=cache, min_new_tokens=8, max_new_tokens=8
    )
    assert rest.tolist() == expected.tolist()


def test_a_step_past_the_last_position_is_forgotten_if_the_text_ends_before():
    (stock, ours), batch = stock_and_optimized("gpt2", max_position_embeddings=8), prompt()
    stop = transformers.StoppingCriteriaList([lambda ids, scores: ids.shape[1] == 9])
    check(stock, ours, batch, stopping_criteria=stop, **EXACTLY_12)
    with pytest.raises(IndexError):
        ours.generate(**to_device(batch), **EXACTLY_12)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cache_implementation": "static"}, None),
        ({"use_cache": False}, None),
        ({"prefill_chunk_size": 3}, None),
        ({"repetition_penalty": 1.7, "suppress_tokens": [5, 9], "output_scores": True}, None),
        ({"forced_eos_token_id": 7, "begin_suppress_tokens": list(range(40))}, None),
        ({"no_repeat_ngram_size": 2, "bad_words_ids": [[4], [5, 6]]}, None),
        ({"prefix_allowed_tokens_fn": lambda row, ids: [3 + int(ids.sum()) % 50]}, "runs in Python"),
        ({"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], -1)]}, "runs in Python"),
        ({"num_beams": 2}, None),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_options_give_the_cpus_tokens(options, reason):
    stock, ours = stock_and_optimized()
    with slower(reason), wg.options(fallback="allow" if reason else "error"):
        check(stock, ours, padded_batch(), **EXACTLY_12, **options)


def test_a_number_among_the_keywords_may_change_between_calls():
    stock, ours = stock_and_optimized(num_hidden_layers=1)
    for kept in (1, 2):
        check(stock, ours, prompt(), max_new_tokens=2, logits_to_keep=kept)


def test_a_slower_path_warns_once():
    _, ours = stock_and_optimized()
    with slower("runs in Python") as caught:
        for _ in range(2):
            ours.generate(
                **to_device(prompt()), max_new_tokens=3, logits_processor=[lambda _, scores: scores]
            )
    assert sum("slower path" in str(one.message) for one in caught) == 1


def test_changes_to_the_model_between_calls_are_seen():
    (stock, ours), batch = stock_and_optimized(), prompt()

    def in_place(model):
        model.lm_head.weight.data.neg_()

    def new_weight(model):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.roll(1, 0))

    def attribute(model):
        model.model.layers[1].self_attn.scaling = 3.0

    def module(model):
        model.model.layers[0].mlp.act_fn = torch.nn.Tanh()

    for change in (lambda model: None, in_place, new_weight, attribute, module):
        change(stock)
        change(ours)
        check(stock, ours, batch, min_new_tokens=3, max_new_tokens=3)


def test_a_forward_hook_runs_at_every_step():
    (_, ours), seen = stock_and_optimized(), []
    ours.generate(**to_device(prompt()), **EXACTLY_12)
    ours.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output.shape[1]))
    with slower("forward hook"):
        ours.generate(**to_device(prompt()), **EXACTLY_12)
    assert seen == [5] + [1] * 11


def test_a_prompt_may_be_embeddings_or_stay_on_the_cpu():
    (stock, ours), batch = stock_and_optimized(), padded_batch()
    embedded = {"inputs_embeds": torch.randn(2, 7, 32), "attention_mask": batch["attention_mask"]}
    check(stock, ours, embedded, **EXACTLY_12)
    assert ours.generate(**batch, **EXACTLY_12).equal(stock.generate(**batch, **EXACTLY_12))


@pytest.fixture
def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(96)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


@pytest.mark.parametrize("beams", [1, 2])
def test_a_tokenizer_keeps_the_fast_path(beams, tokenizer):
    check(*stock_and_optimized(), prompt(), tokenizer=tokenizer, num_beams=beams, **EXACTLY_12)


def test_a_pipeline_leaves_the_model_on_the_gpu(tokenizer):
    stock, ours = stock_and_optimized()
    texts = [
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, **where)(
            "w5 w6 w7", do_sample=False, **EXACTLY_12
        )
        for model, where in ((stock, {"device": "cpu"}), (ours, {}))
    ]
    assert texts[0] == texts[1] and ours.device.type == "webgpu"


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 20, "top_p": 0.9, "temperature": 0.7},
        {"top_k": 0, "top_p": 0.8},
        {"top_k": 0, "min_p": 0.1, "repetition_penalty": 1.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_samples_follow_the_cpus_distribution_and_a_seed_repeats_them(options):
    stock, ours = stock_and_optimized(vocab_size=300)
    options = options | {"do_sample": True, "return_dict_in_generate": True, "output_scores": True}
    batch, texts = prompt(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        texts.append(ours.generate(**to_device(batch), **EXACTLY_12, **options).sequences.tolist())
    assert texts[0] == texts[1] != texts[2]

    expected = stock.generate(**batch, max_new_tokens=1, **options).scores[0][0]
    many = ours.generate(**to_device(batch), max_new_tokens=1, num_return_sequences=1000, **options)
    torch.testing.assert_close(many.scores[0][0].cpu(), expected, atol=1e-4, rtol=1e-4)
    counts, chances = many.sequences[:, -1].cpu().bincount(minlength=300), expected.softmax(-1)
    assert bool(((counts - 1000 * chances).abs() <= 5 * (1000 * chances).sqrt()).all())


def test_an_engram_model_keeps_its_state_on_the_gpu():
    stock, batch = miniature("llama"), prompt()
    stock.model.embed_tokens = NGrams(stock.model.embed_tokens)
    ours = wg.optimize(copy.deepcopy(stock))
    stop = transformers.StoppingCriteriaList([lambda ids, scores: ids.shape[1] == 14])
    for _ in range(2):
        check(stock, ours, batch, stopping_criteria=stop, **EXACTLY_12)
        past = ours.model.embed_tokens.past
        assert past.device.type == "webgpu" and past.tolist() == stock.model.embed_tokens.past.tolist()


@pytest.mark.filterwarnings("error:.*slower path")
def test_all_tokens_that_tie_with_the_kth_can_be_drawn():
    model = miniature("llama", vocab_size=300, num_hidden_layers=1, eos_token_id=None)
    model.lm_head.weight.data.zero_()
    ids = torch.ones(64, 2, dtype=torch.int64, device="webgpu")
    drawn = wg.optimize(model).generate(ids, do_sample=True, top_k=50, max_new_tokens=30)[:, 2:]
    assert drawn.shape == (64, 30) and drawn.min() >= 0 and len(drawn.unique()) > 290


@pytest.mark.parametrize(
    "options",
    [
        {"guidance_scale": 2},
        {"watermarking_config": transformers.WatermarkingConfig(bias=5.0)},
        {"num_beams": 2, "prefix_allowed_tokens_fn": lambda row, ids: [3 + int(ids.sum()) % 50, 60, 61]},
        {"output_hidden_states": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_generate_take_a_prompt_on_the_cpu(options):
    inputs = prompt() | options | {"max_new_tokens": 4}
    stock, ours = stock_and_optimized(num_hidden_layers=1)
    with slower(None if "num_beams" in options else "Python"):
        assert ours.generate(**inputs).equal(stock.generate(**inputs))


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}], ids=["plain", "drafts"])
def test_a_criterion_sees_the_cache_without_the_steps_that_ran_ahead(options):
    (_, ours), seen = stock_and_optimized(), []
    cache, ids = transformers.DynamicCache(config=ours.config), torch.arange(3, 96)[None].to("webgpu")

    def criterion(ids, scores):
        seen.append((ids.shape[1] - cache.get_seq_length(), ids.shape[1] - cache.layers[1].keys.shape[2]))
        return False

    ours.generate(ids, past_key_values=cache, stopping_criteria=[criterion], **EXACTLY_12, **options)
    assert seen == [(1, 1)] * 12


def test_batch_sizes_that_suit_the_same_kernels_run_no_python():
    stock, ours = stock_and_optimized("llama")
    ids, options = torch.randint(3, 96, (12, 5)), {"min_new_tokens": 2, "max_new_tokens": 2}
    for size in (9, 10):
        ours.generate(ids[:size].to("webgpu"), **options)
    for size in (11, 12):
        with python_calls(ours.model.norm) as calls:
            actual = ours.generate(ids[:size].to("webgpu"), **options)
        assert not calls
        assert actual.cpu().equal(stock.generate(ids[:size], **options))
