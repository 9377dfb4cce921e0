"""A model larger than the budget gives the same results, and the peak stays within the budget."""

import copy
import gc
import pickle
import re
import warnings

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from support import thorough, to_device
from support.language import EXACTLY_12, check, miniature, prompt

import torch_webgpu_ops as wg
from benchmarks.language.gguf_writer import write_gguf
from torch_webgpu_ops.gpu.context import current_gpu

pytestmark = pytest.mark.filterwarnings("error:.*slower path", "ignore:.*streamed from the host")
MIB = 2**20
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "vocab_size": 400,
    "initializer_range": 0.05,
}


def network(layers=8):
    """Each layer's weight is a quarter of a MiB."""
    return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(layers))).requires_grad_(False)


@pytest.fixture
def uploaded(monkeypatch):
    """The bytes of each large upload."""
    staging, sizes = current_gpu().staging, []
    upload = staging.upload
    monkeypatch.setattr(
        staging,
        "upload",
        lambda data, *at: (sizes.append(data.nbytes * (data.nbytes > 60_000)), upload(data, *at)),
    )
    return sizes


@pytest.mark.dawn
@pytest.mark.each_torch
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_only_what_does_not_fit_is_streamed_and_one_message_says_so(is_compiled, budget, uploaded):
    model, x, total = network(16), torch.randn(3, 256), budget(3 * MIB)
    expected = model(x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        wg.optimize(model)
        run = torch.compile(model, backend="webgpu") if is_compiled else model
        for _ in range(3):
            uploaded.clear()
            torch.testing.assert_close(run(to_device(x)).cpu(), expected)
    (message,) = (str(warning.message) for warning in caught if "streamed" in str(warning.message))
    assert re.search(r"Sequential: at least .* of its 4.0 MiB", message)
    assert MIB <= sum(uploaded) <= 2 * MIB and torch.webgpu.max_memory_reserved() <= total


@pytest.mark.parametrize(
    "options", [{}, thorough({"num_beams": 2}), thorough({"prompt_lookup_num_tokens": 3})], ids=str
)
def test_a_streamed_language_model_stays_on_the_fast_path(options, budget):
    stock, total = miniature("llama", tie_word_embeddings=True, **WIDE), budget(5 * MIB)
    check(stock, wg.optimize(copy.deepcopy(stock)), prompt(), **EXACTLY_12, **options)
    assert torch.webgpu.max_memory_reserved() <= total and stock.get_memory_footprint() > 9 * MIB


@pytest.mark.parametrize("kind", [Kind.Q8_0, thorough(Kind.F16)], ids=str)
def test_a_gguf_file_is_streamed_from_its_mapping(kind, budget, tmp_path):
    path, batch = write_gguf(miniature("llama", **WIDE), tmp_path / "model.gguf", kind), to_device(prompt())
    expected, total = wg.load_gguf(path).generate(**batch, **EXACTLY_12).tolist(), budget(2 * MIB)
    with pytest.warns(UserWarning, match=r"model\.gguf: .* streamed"):
        assert wg.load_gguf(path).generate(**batch, **EXACTLY_12).tolist() == expected
    assert torch.webgpu.max_memory_reserved() <= total


def test_models_take_turns_without_streaming(budget, uploaded):
    class Pipeline:
        def __init__(self):
            self.components = {"first": network(), "second": network(), "scheduler": None}

    pipeline, x = Pipeline(), torch.randn(3, 256, device="webgpu")
    expected, total = pipeline.components["first"](x.cpu()), budget(3 * MIB)
    with warnings.catch_warnings(action="error"):
        first, second, _ = wg.optimize(pipeline).components.values()
        for model in (first, second, first):
            model(x)
            uploaded.clear()
            actual = model(x)
            assert not any(uploaded)
    torch.testing.assert_close(actual.cpu(), expected)
    assert torch.webgpu.max_memory_reserved() <= total


def test_weights_make_way_for_other_tensors_and_come_back(budget, uploaded):
    model, x = network(), torch.randn(3, 256, device="webgpu")
    budget(3 * MIB)
    expected = wg.optimize(model)(x)
    large = torch.ones(2 * MIB, dtype=torch.uint8, device="webgpu")
    assert model(x).equal(expected) and large.all()
    del large
    for _ in range(400):
        uploaded.clear()
        model(x)
        if not any(uploaded):
            break
    assert model(x).equal(expected) and not any(uploaded)


def test_a_streamed_model_does_not_make_its_activations_anew_at_every_pass(budget, monkeypatch):
    """Its activations have many sizes, so the idle buffers take far more than those in use at any time."""
    model, x, native, created = network(32), torch.randn(3, 256), current_gpu().native, []
    expected, total, create = model(x), budget(8 * MIB), native.create_buffer
    wg.optimize(model)
    monkeypatch.setattr(native, "create_buffer", lambda *args: created.append(args) or create(*args))
    for _ in range(16):
        created.clear()
        actual = model(to_device(x)).cpu()
        for rows in (40, 90, 190, 390, 800):
            torch.empty(2, rows, 256, device="webgpu")
    assert not created and torch.webgpu.max_memory_reserved() <= total
    torch.testing.assert_close(actual, expected)


def test_a_streamed_weight_is_a_tensor_like_any_other(budget):
    stock, x = network(), torch.randn(3, 256)
    model = copy.deepcopy(stock)
    earlier, _ = model.state_dict(), budget(1.5 * MIB)
    wg.optimize(model)
    earlier["7.weight"].zero_()  # It shared the memory that the weight had on the CPU.
    for each in (stock, model):
        for index, layer in enumerate(each):
            layer.weight.mul_(1.5) if index % 2 else layer.weight[3:5].copy_(torch.ones(2, 256) / 99)
    torch.testing.assert_close(model(to_device(x)).cpu(), stock(x))
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), check_device=False)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model[2].weight)).cpu(), stock[2].weight)
    torch.testing.assert_close(model.cpu()(x), stock(x))
    gc.collect()
    assert not current_gpu().pager.pages


def test_an_adapter_trains_over_streamed_weights(budget):
    def gradient(model, x):
        return torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)

    stock, x, _ = network(), torch.randn(3, 256), budget(MIB)
    torch.testing.assert_close(
        gradient(wg.optimize(copy.deepcopy(stock)), to_device(x)), gradient(stock, x), check_device=False
    )


def test_the_cache_of_continuous_batching_fits_the_budget(budget):
    stock, ids = miniature("llama"), [[3, 4, 5], [7, 8]]
    expected = [
        stock.generate(torch.tensor([each]), max_new_tokens=3)[0, len(each) :].tolist() for each in ids
    ]
    total, model = budget(64 * MIB), stock.to("webgpu")
    model.generation_config.max_new_tokens = 3
    small = transformers.ContinuousBatchingConfig(max_batch_tokens=32, max_requests_per_batch=2)
    results = model.generate_batch(ids, continuous_batching_config=small, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected
    assert torch.webgpu.max_memory_reserved() <= total
