"""Stock transformers models, eager and compiled, with no fallback."""

import copy

import pytest
import torch
import transformers
from support import FLOATS, thorough, to_device
from support.language import miniature, padded_batch

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu

GREEDY = {"max_new_tokens": 6, "do_sample": False}


def make(kind, dtype=torch.float32, **sizes):
    model = miniature(kind, dtype, **sizes)
    return model, copy.deepcopy(model).to("webgpu")


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", [torch.float32, thorough(torch.float16), torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [thorough("bert"), thorough("gpt2"), "llama"])
def test_a_forward_pass_matches_the_cpu_eager_and_compiled(kind, dtype):
    (model, moved), batch = make(kind, dtype), padded_batch()
    on_cpu = model(**batch)[0]
    exact = model.double()(**batch)[0]
    for run in (moved, torch.compile(moved, backend="webgpu", fullgraph=True)):
        actual = run(**to_device(batch))[0].cpu()
        assert actual.dtype == dtype
        assert torch.dist(actual, exact) < 3 * torch.dist(on_cpu, exact)  # Rounding, as the CPU's own.


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", [thorough("gpt2"), "llama"])
def test_greedy_generation_matches_the_cpu(kind, dtype):
    (model, moved), batch = make(kind, dtype), padded_batch()
    actual = moved.generate(**to_device(batch), **GREEDY).cpu()
    if dtype == torch.float32:
        assert torch.equal(actual, model.generate(**batch, **GREEDY))
    # Rounding may break a near tie either way, so each token must be the CPU's best or as good as tied.
    mask = torch.cat([batch["attention_mask"], torch.ones_like(actual[:, 7:])], 1)
    logits = model(actual, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[
        :, 6:-1
    ]
    regret = logits.amax(-1) - logits.gather(-1, actual[:, 7:, None])[..., 0]
    assert regret[actual[:, 7:] != 0].max() <= 4 * torch.finfo(dtype).eps * logits.max()


@pytest.mark.parametrize(
    ("kind", "cache"),
    [thorough("gpt2", "static"), ("llama", "static"), ("llama", "dynamic")],
)
def test_compiled_generation_gives_the_same_tokens(kind, cache):
    (model, moved), batch = make(kind), padded_batch()
    moved.forward = torch.compile(moved.forward, backend="webgpu")
    actual = moved.generate(**to_device(batch), **GREEDY, cache_implementation=cache)
    assert torch.equal(actual.cpu(), model.generate(**batch, **GREEDY))


def test_a_decoding_step_is_eleven_kernels_a_layer_in_one_submit():
    _, moved = make("llama", num_hidden_layers=4)
    cache, token = (
        transformers.StaticCache(moved.config, max_cache_len=16),
        torch.tensor([[5]], device="webgpu"),
    )
    moved(token, past_key_values=cache)
    step = torch.compile(moved, backend="webgpu")
    step(token, past_key_values=cache)
    before = current_gpu().stream.submits
    with wg.trace() as calls:
        step(token, past_key_values=cache)
    assert current_gpu().stream.submits == before + 1
    assert len(calls) <= 11 * 4 + 8


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt_neox", "opt", "bloom"])
def test_other_architectures_need_no_fallback(kind):
    (model, moved), batch = (
        make(kind, head_dim=8) if kind in ("qwen3", "gemma2") else make(kind),
        padded_batch(),
    )
    assert torch.equal(moved.generate(**to_device(batch), **GREEDY).cpu(), model.generate(**batch, **GREEDY))


def test_gradients_match_the_cpu():
    (model, moved), batch = make("llama"), padded_batch()
    with torch.enable_grad():
        for each, inputs in ((model, batch), (moved, to_device(batch))):
            each(**inputs, labels=inputs["input_ids"]).loss.backward()
    grads = [[parameter.grad.cpu() for parameter in each.parameters()] for each in (moved, model)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.mark.pretrained
@pytest.mark.thorough
def test_pretrained_gpt2_runs_though_its_embedding_may_be_past_one_binding():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    ids = torch.tensor([[464, 3139, 286, 4881, 318, 50000]])
    expected = model(ids).logits
    torch.testing.assert_close(
        model.to("webgpu")(ids.to("webgpu")).logits.cpu(), expected, rtol=1e-5, atol=1e-3
    )
