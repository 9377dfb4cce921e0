"""An embedding or a head that is larger than the GPU's largest buffer is split by rows."""

import copy
import dataclasses

import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from support import thorough, to_device
from support.language import miniature, prompt

import torch_webgpu_ops as wg
from benchmarks.language.gguf_writer import write_gguf
from torch_webgpu_ops.gpu.context import current_gpu

pytestmark = pytest.mark.filterwarnings("error:generate")
SIZES = {"vocab_size": 2000, "intermediate_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True}


@pytest.fixture
def shrink(monkeypatch):
    def shrink():
        gpu = current_gpu()
        limits = {**gpu.profile.limits, "maxBufferSize": 65536, "maxStorageBufferBindingSize": 65536}
        monkeypatch.setattr(gpu, "profile", dataclasses.replace(gpu.profile, limits=limits))
        monkeypatch.setattr(gpu.pool, "_largest", 65536)

    return shrink


def test_a_tensor_past_the_limit_is_refused_by_its_name(shrink):
    shrink()
    with pytest.raises(torch.OutOfMemoryError, match="maxBufferSize = 65,536"):
        torch.ones(2000, 32).to("webgpu")


def generated(model, batch):
    results = model.generate(
        **to_device(batch), max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    return results.sequences, [own.to(model.dtype) for own in results.logits]


@pytest.mark.parametrize("way", [thorough(None), "q8_0", Kind.F32, thorough(Kind.Q8_0)], ids=str)
def test_a_split_model_generates_saves_and_loads_as_a_whole_one(way, shrink, tmp_path):
    stock, batch = miniature("llama", **SIZES), prompt()
    batch["input_ids"][0, :3] = torch.tensor([1999, 128, 1000])

    def load():
        if isinstance(way, Kind):
            return wg.load_gguf(write_gguf(stock, tmp_path / "model.gguf", way))
        return wg.optimize(copy.deepcopy(stock), way)

    expected, state = (
        generated(whole := load(), batch),
        {name: own.cpu() for name, own in whole.state_dict().items()},
    )
    shrink()
    model = load()
    assert len(model.lm_head.weight.parts) > 1 and model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), state, check_device=False)
    model.load_state_dict({name: torch.zeros_like(own) for name, own in state.items()})
    assert not model.state_dict()["lm_head.weight"].any()
    model.load_state_dict(state)
    torch.testing.assert_close(generated(model, batch), expected)


def test_gradients_pass_a_split_layer_and_bad_indices_are_reported(shrink):
    shrink()
    stock, x = (
        torch.nn.ModuleList([torch.nn.Linear(32, 700), torch.nn.Embedding(700, 32)]),
        torch.randn(2, 32),
    )
    layer, table = wg.optimize(copy.deepcopy(stock))
    results = [
        torch.autograd.grad(own(given).sin().sum(), given)
        for own, given in ((layer, x.to("webgpu").requires_grad_()), (stock[0], x.requires_grad_()))
    ]
    torch.testing.assert_close(*results, check_device=False)
    for index in (-1, 700):
        with pytest.raises(IndexError):
            table(torch.tensor([index], device="webgpu")).cpu()
