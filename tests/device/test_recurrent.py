"""LSTMs and GRUs are one dispatch for each step, and match the CPU. So do CTC's loss and its gradient."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import to_device
from support.parity import compare_with_cpu
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves

CLOSE = {"check_device": False, "atol": 2e-5, "rtol": 1e-4}


def results_and_gradients(model, x, first=None, lengths=None):
    leaves = [leaf.requires_grad_() for leaf in tree_leaves((x, first)) if leaf is not None]
    given = (
        x
        if lengths is None
        else rnn.pack_padded_sequence(x, lengths, model.batch_first, enforce_sorted=False)
    )
    outputs, last = model(given, first)
    results = [outputs if lengths is None else outputs.data, *tree_leaves(last)]
    loss = sum(result.sin().sum() for result in results)
    return results, torch.autograd.grad(loss, [*leaves, *model.parameters()])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("lengths", [None, [3, 70, 1, 66]], ids=["padded", "packed"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(3, 7, 2, bidirectional=True),
        lambda: torch.nn.LSTM(3, 7, 2, bias=False, proj_size=5, bidirectional=True, batch_first=True),
        lambda: torch.nn.GRU(3, 7, 2, bidirectional=True, batch_first=True),
        pytest.param(lambda: torch.nn.GRU(3, 7, bias=False), marks=pytest.mark.each_torch),
    ],
)
def test_a_network_matches_the_cpu(make, lengths):
    model = make()
    x, count = (
        torch.randn(70, 4, 3).transpose(0, int(model.batch_first)),
        model.num_layers * (1 + model.bidirectional),
    )
    first = torch.randn(count, 4, model.proj_size or 7)
    first = (first, torch.randn(count, 4, 7)) if isinstance(model, torch.nn.LSTM) else first
    actual = results_and_gradients(copy.deepcopy(model).to("webgpu"), *to_device((x, first)), lengths)
    torch.testing.assert_close(actual, results_and_gradients(model, x, first, lengths), **CLOSE)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_step_is_one_dispatch_each_way_and_a_length_no_new_program(kind, programs_made, between_guards):
    model = kind(3, 5).to("webgpu")
    for steps in (64, 128, 192, 256):
        programs_made.clear()
        results_and_gradients(model, torch.randn(steps, 2, 3, device="webgpu"))
    launches = [launch.shader.name for launch in between_guards]
    assert launches.count("recurrence/step.wgsl.jinja") == (64 + 65) * 10
    assert len(launches) < 1.5 * (64 + 65) * 10
    assert not any("recurrence" in step.op for graph in programs_made for step in graph.steps)


def test_half_precision_keeps_its_state_in_float32():
    model, x = torch.nn.LSTM(3, 5).half().float(), torch.randn(40, 2, 3).half()
    expected, moved = model(x.float())[0].half(), copy.deepcopy(model).to("webgpu")
    with torch.autocast("webgpu"):
        mixed = moved(to_device(x.float()))[0]
    for actual in (mixed, moved.half()(to_device(x))[0]):
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=0)


def test_a_gradient_has_a_gradient():
    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_())[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    model, x = torch.nn.GRU(3, 4), torch.randn(3, 2, 3)
    torch.testing.assert_close(
        penalty(copy.deepcopy(model).to("webgpu"), to_device(x)), penalty(model, x), **CLOSE
    )


def test_dropout_falls_between_the_layers():
    model, x = torch.nn.LSTM(3, 4, 2, dropout=0.5).to("webgpu"), torch.randn(5, 2, 3, device="webgpu")
    (_, (trained, _)), (_, (plain, _)) = model(x), model.eval()(x)
    assert trained[0].equal(plain[0]) and not trained[1].equal(plain[1])


@pytest.mark.each_torch
@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("is_flat", [False, True])
def test_ctc_matches_the_cpu_on_empty_and_impossible_texts(is_flat, zero_infinity):
    def loss_and_gradient(scores, labels):
        chances = scores.requires_grad_().log_softmax(2)
        losses = F.ctc_loss(chances, labels, [20, 7, 3, 12], counts, 5, "none", zero_infinity)
        return losses, *torch.autograd.grad(losses, scores, torch.ones_like(losses).cumsum(0))

    counts, labels = [6, 0, 5, 4], torch.randint(3, (4, 7))
    labels = (
        torch.cat([row[:count] for row, count in zip(labels, counts, strict=True)]) if is_flat else labels
    )
    actual = loss_and_gradient(*to_device((scores := torch.randn(20, 4, 6), labels)))
    torch.testing.assert_close(actual, loss_and_gradient(scores, labels), equal_nan=True, **CLOSE)


@pytest.mark.parametrize(
    ("frames", "counts", "blank"), [([9], [2], 0), ([5], [4], 0), ([5], [2], 3), ([5], [-1], 0)]
)
def test_ctc_refuses_what_the_cpu_does(frames, counts, blank):
    arguments = torch.randn(5, 1, 3), torch.ones(1, 3, dtype=torch.int64), frames, counts, blank
    assert compare_with_cpu(F.ctc_loss, *arguments) is None
