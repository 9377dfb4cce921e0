"""Replay, and the ways in which a graph may be awkward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from engram import NGramEmbedding
from support import check_compiled, to_device

import torch_webgpu_ops as wg
from torch_webgpu_ops.compiler import backend
from torch_webgpu_ops.compiler.dynamo import segment
from torch_webgpu_ops.gpu.context import current_gpu

attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="webgpu", **options)


def deep_model():
    return torch.nn.Sequential(
        *(layer for _ in range(24) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
    )


@torch.no_grad()
def test_held_results_survive_and_changed_weights_are_seen():
    model = deep_model()
    moved = copy.deepcopy(model).to("webgpu")
    run, actual, expected = compiled(moved), [], []
    changes = {
        3: lambda m: m[20].weight.mul_(2),
        5: lambda m: setattr(m[22].weight, "data", m[22].weight.t().contiguous()),
        7: lambda m: setattr(m[24].bias, "data", torch.arange(9.0, device=m[0].bias.device)[1:]),
    }
    for call in range(10):
        for each in (model, moved) if call in changes else ():
            changes[call](each)
        x = torch.randn(2, 8)
        actual.append(run(x.to("webgpu")))
        expected.append(model(x))
    torch.testing.assert_close(actual, expected, check_device=False)


@torch.no_grad()
def test_a_replay_builds_nothing_and_reuses_its_temporaries(monkeypatch):
    run, x, gpu = compiled(deep_model().to("webgpu")), torch.ones(2, 8, device="webgpu"), current_gpu()
    torch.webgpu.empty_cache()
    first = run(x).cpu()
    assert [len(bound.scratch) for bound in gpu.kernels.holders if getattr(bound, "scratch", None)] == [2]
    monkeypatch.setattr(gpu.native, "create_bind_group", None)
    assert all(torch.equal(run(x).cpu(), first) for _ in range(4))


def test_an_op_without_a_kernel_runs_between_two_replays():
    with wg.options(fallback="allow"):
        ran = check_compiled(lambda x: ((x * 2).exp().igamma(x) + x).tanh(), torch.rand(9))
    assert ran == ["elementwise", "aten.igamma", "elementwise"]
    with pytest.raises(wg.NoVariantError, match="igamma"):
        check_compiled(lambda x: x.igamma(x) + 1, torch.rand(9))


def test_graph_breaks_and_cpu_tensors_work():
    def function(x):
        y = x * torch.tensor([1.0, 2.0, 3.0]).cos().to(x.device) + torch.tensor(2.0)
        if y.sum() > 0:
            y = y / y.max().item()
        return y.cpu() * 2, y + torch.tensor([1, 2, 3], device=x.device)

    assert "elementwise" in check_compiled(function, torch.rand(3))


def test_new_lengths_make_no_program_and_no_shader(programs_made):
    def function(x, weight):
        hidden = F.layer_norm(x, (8,)) @ weight
        return F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True).mean(1) * x.shape[1]

    run, weight, counts = compiled(function, dynamic=True), torch.randn(8, 8) / 3, []
    for length in range(40, 62):
        args = torch.randn(2, length, 8), weight
        torch.testing.assert_close(run(*to_device(args)).cpu(), function(*args), rtol=1e-4, atol=1e-4)
        counts.append((len(programs_made), current_gpu().kernels.compiled))
    assert counts[-1] == counts[5]


def test_a_long_graph_whose_programs_never_fit_again_runs_eagerly_until_sizes_return(monkeypatch):
    monkeypatch.setattr(segment, "_LONG_GRAPH", 1)
    monkeypatch.setattr(segment, "_MAX_MISSES", 2)
    run, kernels = compiled(lambda q: attend(q, q, q, scale=1.0).relu() - 1, dynamic=True), []
    for depth in (6, 7, 9, 10, 9):  # The shader's text has the depth in it.
        x = torch.ones(1, 1, 1, depth, device="webgpu")
        with wg.trace() as calls:
            assert run(x).flatten().tolist() == [0] * depth
        kernels.append(len(calls))
    assert kernels == [1, 1, 3, 3, 1]


def test_inputs_that_share_memory_give_eager_results():
    def function(a, b):
        doubled = b * 2
        a.add_(1)
        return doubled.flip(0) + a

    run, x, y = compiled(function), torch.arange(8.0), torch.arange(8.0, device="webgpu")
    run(y[:4].clone(), y[4:].clone())
    torch.testing.assert_close((run(y[:4], y[4:]), y), (function(x[:4], x[4:]), x), check_device=False)


def test_gradients_are_right():
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    moved, x = copy.deepcopy(model).to("webgpu"), torch.randn(5, 2, 8)
    model(x).sin().sum().backward()
    compiled(moved)(x.to("webgpu")).sin().sum().backward()
    grads = [[parameter.grad.cpu() for parameter in each.parameters()] for each in (moved, model)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=2e-5)


def test_a_graph_on_the_cpu_runs_unchanged_with_one_warning():
    backend._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="runs unchanged") as caught:
        results = [
            compiled(function)(torch.ones(1)).item() for function in (lambda x: x + 1, lambda x: x * 5)
        ]
    assert results == [2, 5]
    assert sum("runs unchanged" in str(warning.message) for warning in caught) == 1


def test_an_index_out_of_range_raises_at_the_next_read():
    result = compiled(lambda x, i: x[i] + 1)(*to_device((torch.ones(3), torch.tensor([3]))))
    with pytest.raises(IndexError):
        result.cpu()


@torch.inference_mode()
def test_ngram_state_stays_on_the_gpu_while_decoding():
    layer, ids = NGramEmbedding(), torch.randint(256, (2, 6))
    expected, step = layer(ids)[0], compiled(copy.deepcopy(layer).to("webgpu"), fullgraph=True)
    past, outputs = torch.zeros(2, 2, dtype=torch.int64, device="webgpu"), []
    tokens, stream = [token.to("webgpu") for token in ids.split(1, dim=1)], current_gpu().stream
    before = stream.submits
    for token in tokens:
        output, past = step(token, past)
        outputs.append(output)
    assert stream.submits == before + len(tokens)
    assert torch.equal(torch.cat(outputs, 1).cpu(), expected)


def test_control_flow_and_changing_numbers_work():
    def function(x, scale):
        return torch.cond(x.sum() > 0, torch.relu, torch.neg, (x,)) * scale

    run = compiled(function)
    for x, scale in ((torch.ones(3), 2), (-torch.ones(3), 3), (torch.ones(3), 0.5), (torch.ones(3), 0.25)):
        assert torch.equal(run(x.to("webgpu"), scale).cpu(), function(x, scale))


@torch.inference_mode()
def test_attention_stays_whole_in_inference_mode():
    tensors = [torch.randn(1, 2, 5, 8) for _ in "qkv"]
    assert check_compiled(lambda *qkv: F.scaled_dot_product_attention(*qkv), *tensors) == ["attention"]
