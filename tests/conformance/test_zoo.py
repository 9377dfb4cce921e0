"""Vision, speech, diffusion and mixtures of experts match the CPU, eager and compiled, with no fallback."""

import copy

import pytest
import torch
from support import thorough, to_device, zoo

import torch_webgpu_ops as wg

LIKE_OTHERS = (
    zoo.efficientnet,
    zoo.detr,
    zoo.dpt,
    zoo.sam,
    zoo.vae,
    zoo.llava,
    zoo.encodec,
    zoo.qwen2_vl,
    zoo.segformer,
)


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def results_of(model, arguments):
    return [value.cpu() for value in model(**arguments).to_tuple() if torch.is_tensor(value)]


@pytest.mark.parametrize(
    "make", [thorough(own) if own in LIKE_OTHERS else own for own in zoo.ZOO], ids=lambda make: make.__name__
)
def test_a_model_matches_the_cpu(make):
    model, arguments = make()
    expected, moved = results_of(model.eval(), arguments), copy.deepcopy(model).to("webgpu")
    spreads = [result.std() for result in expected if result.is_floating_point()]
    assert spreads and all(spread > 0 for spread in spreads)
    for run in (moved, torch.compile(moved, backend="webgpu")):
        for ours, theirs in zip(results_of(run, to_device(arguments)), expected, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


def test_a_compiled_resnet_is_one_kernel_for_each_convolution():
    model, arguments = zoo.resnet()
    moved = model.eval().to("webgpu", memory_format=torch.channels_last)
    with wg.trace() as calls:
        torch.compile(moved, backend="webgpu")(**to_device(arguments))
    convolutions = sum(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    assert sum(call.op in ("convolution", "fused_matmul") for call in calls) == convolutions + 1
    assert sum(call.op == "elementwise" for call in calls) == 2  # The image's transposition, and the pool.
