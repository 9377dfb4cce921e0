"""Nothing that the package does reaches another thread, another model, or a program that stays on the CPU."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed.checkpoint
import torch.nn.functional as F
import transformers
from support import to_device
from support.language import miniature, prompt, stock_and_optimized
from torch.utils.checkpoint import checkpoint
from transformers.utils import is_tracing

import torch_webgpu_ops as wg
from torch_webgpu_ops.cache import Cache
from torch_webgpu_ops.compiler.replay import tracer
from torch_webgpu_ops.runtime import program_cache

pytestmark = pytest.mark.filterwarnings("error:.*slower path")
FOUR = {"min_new_tokens": 4, "max_new_tokens": 4}


def process_state():
    flags = torch.compiler.is_compiling(), torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    owners = (
        transformers.GenerationMixin,
        transformers.masking_utils,
        transformers.integrations.sdpa_attention,
    )
    return flags, is_tracing(), torch.get_default_dtype(), [dict(vars(owner)) for owner in owners]


def test_another_thread_notices_nothing_of_a_trace(monkeypatch):
    plain, ids, seen = miniature("llama"), prompt()["input_ids"], []
    before, call = process_state(), tracer.Tracer._call

    def look():
        return process_state(), len(plain(ids, output_hidden_states=True).hidden_states)

    def call_and_look(*args):
        if not seen:
            seen.append(ThreadPoolExecutor(1).submit(look).result())
        return call(*args)

    monkeypatch.setattr(program_cache, "CACHE", Cache(4096))
    monkeypatch.setattr(tracer.Tracer, "_call", call_and_look)
    wg.optimize(miniature("llama")).generate(ids.to("webgpu"), **FOUR)
    assert seen == [(before, 3)] and process_state() == before


@pytest.mark.parametrize("is_shared", [False, True], ids=["two models", "one model"])
def test_threads_make_their_first_calls_at_once(is_shared, monkeypatch):
    stock, before = miniature("llama", num_hidden_layers=1), process_state()
    prompts, together = [prompt(5), prompt(6)], threading.Barrier(2)
    expected = [stock.generate(**inputs, **FOUR).tolist() for inputs in prompts]

    @wg.options(fallback="error")
    def generate(model, inputs):
        together.wait()
        return model.generate(**to_device(inputs), **FOUR).tolist()

    for _ in range(4):
        monkeypatch.setattr(program_cache, "CACHE", Cache(4096))
        first, second = (wg.optimize(copy.deepcopy(stock)) for _ in range(2))
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(generate, [first, first if is_shared else second], prompts)) == expected
        assert process_state() == before


def test_an_optimized_model_passes_for_its_class_and_can_be_copied(tmp_path):
    stock, ours = stock_and_optimized(num_hidden_layers=1)
    ours.save_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["LlamaForCausalLM"]
    inputs = prompt() | FOUR
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert isinstance(twin, type(stock)) and type(twin) is type(ours)
        assert twin.generate(**to_device(inputs)).tolist() == stock.generate(**inputs).tolist()


def test_a_private_name_that_transformers_lacks_costs_only_speed(monkeypatch):
    prefill, stock, inputs = transformers.GenerationMixin._prefill, miniature("llama"), prompt() | FOUR
    monkeypatch.setattr(transformers.GenerationMixin, "_prefill", lambda *args, **kw: prefill(*args, **kw))
    with pytest.warns(UserWarning, match="slower path: transformers .* has no _prefill") as caught:
        ours = wg.optimize(wg.optimize(copy.deepcopy(stock)))
    assert len(caught) == 1
    assert ours.generate(**to_device(inputs)).tolist() == stock.generate(**inputs).tolist()


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_data_parallel_runs_a_model_where_it_is(device):
    if torch.cuda.is_available():
        pytest.skip("it means CUDA")
    model, x = torch.nn.Linear(2, 2).to(device), torch.ones(3, 2, device=device)
    assert torch.nn.DataParallel(model)(x).equal(model(x)) and model.weight.device.type == device


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_cpu_tensors_is_saved(tmp_path):
    torch.distributed.checkpoint.save({"x": torch.arange(3.0)}, checkpoint_id=tmp_path)
    torch.distributed.checkpoint.load(state := {"x": torch.zeros(3)}, checkpoint_id=tmp_path)
    assert state["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.rand_like(x),
        lambda x: F.dropout(x, 0.5),
        lambda x: torch.randperm(99, device=x.device),
        lambda x: torch.poisson(x * 9),  # It falls back, as do the next two.
        lambda x: torch.rand_like(x.double()),
        lambda x: F.dropout(x.double(), 0.5),
    ],
)
def test_the_devices_seed_and_draws_leave_the_cpus_generator_alone(draw):
    x, before, draws = torch.ones(99, device="webgpu"), torch.get_rng_state(), []
    for seed in (7, 7, 8):
        torch.webgpu.manual_seed(seed)
        with wg.options(fallback="allow"):
            draws.append(draw(x).tolist())
    assert draws[0] == draws[1] != draws[2] and torch.get_rng_state().equal(before)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout(is_reentrant):
    x = torch.ones(99, device="webgpu", requires_grad=True)
    result = checkpoint(F.dropout, x, use_reentrant=is_reentrant)
    result.sum().backward()
    assert x.grad.equal(result)
