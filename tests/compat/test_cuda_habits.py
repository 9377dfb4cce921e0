"""What a script written for CUDA asks of torch works with "webgpu" in its place."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support import NO_DRIVER, run_python
from torch.utils.data import DataLoader

import torch_webgpu_ops as wg


def test_it_is_available_where_there_is_an_adapter():
    assert torch.webgpu.is_available() and torch.accelerator.is_available()
    assert (
        torch.webgpu.get_device_name(0)
        == torch.webgpu.get_device_properties(0).name
        == wg.adapter_info().name
    )
    assert torch.webgpu.is_bf16_supported()
    code = "wg.register_device(); print(torch.webgpu.is_available(), torch.accelerator.is_available())"
    assert run_python(code, env=NO_DRIVER) == "False False\n"


@pytest.mark.parametrize("module", [torch.webgpu, torch.accelerator], ids=["webgpu", "accelerator"])
def test_memory_is_counted_and_given_back(module):
    module.empty_cache()
    module.reset_peak_memory_stats()
    before, x = module.memory_allocated(), torch.ones(1 << 18, device="webgpu")
    assert module.memory_allocated() == before + x.nbytes <= module.memory_reserved()
    del x
    module.synchronize()
    module.empty_cache()
    assert module.memory_reserved() <= before < module.max_memory_allocated() <= module.max_memory_reserved()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_pins_gives_its_batches(workers):
    data = torch.arange(6.0)
    batches = [
        own.to("webgpu", non_blocking=True)
        for own in DataLoader(data, 4, pin_memory=True, num_workers=workers)
    ]
    assert torch.equal(torch.cat(batches).cpu(), data.pin_memory())


def test_a_generator_repeats_its_draws_and_leaves_the_global_seed_alone():
    generator, state = torch.Generator("webgpu").manual_seed(3), torch.get_rng_state()
    twin = copy.deepcopy(generator)
    draws = [torch.randn(5, device="webgpu", generator=own).tolist() for own in (generator, twin, generator)]
    assert draws[0] == draws[1] != draws[2]
    assert (generator.device.type, twin.device.type, twin.initial_seed()) == ("webgpu", "webgpu", 3)
    assert torch.equal(state, torch.get_rng_state())
    assert type(torch.Generator()) is type(torch.default_generator)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)


def test_the_modules_seed_repeats_draws():
    draws = [(torch.webgpu.manual_seed(seed), torch.rand(4, device="webgpu").tolist()) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("make", [functools.partial(torch.Event, "webgpu"), torch.webgpu.Event])
def test_events_wait_and_tell_the_time(make):
    start, end, side = make(enable_timing=True), make(enable_timing=True), torch.webgpu.Stream()
    start.record()
    with torch.webgpu.stream(side):
        torch.ones(3, device="webgpu")[torch.tensor([5])]
    torch.webgpu.current_stream().wait_stream(side)
    with pytest.raises(IndexError):
        end.record()
    with pytest.raises(wg.WebGPUError, match="recorded"):
        start.elapsed_time(end)
    end.record()
    assert isinstance(end, torch.Event) and end.query() and start.elapsed_time(end) > 0
    assert isinstance(torch.Event(), torch.webgpu.Event) != torch.cuda.is_available()


@pytest.mark.parametrize("options", [{}, {"mode": "reduce-overhead"}])
def test_the_default_compiler_fuses_on_the_device(options):
    torch.compiler.reset()
    with wg.trace() as calls:
        result = torch.compile(lambda x: (x * 2).relu() + 1, **options)(torch.tensor([-1.0, 2]).to("webgpu"))
    assert (result.tolist(), len(calls)) == ([1, 5], 1)


def test_a_graph_on_the_cpu_still_goes_to_inductor(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, **__: lambda x: (x - 7,))
    assert torch.compile(lambda x: x + 1)(torch.ones(())) == -6


def test_a_tensor_records_a_stream():
    for stream in (torch.webgpu.current_stream(), torch.webgpu.Stream()):
        assert torch.ones(1, device="webgpu").record_stream(stream) is None
        assert stream.device.type == "webgpu"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda x: F.embedding(x.long()[0], x.requires_grad_(), sparse=True).sum().backward(),
            "sparse=False",
        ),
        (lambda x: x.to_sparse(), "only dense tensors"),
        (lambda x: x.cpu().to_sparse().to("webgpu"), "only dense tensors"),
        (lambda x: x.untyped_storage().resize_(0), "cannot be resized"),
    ],
)
@wg.options(fallback="allow")
def test_what_the_device_lacks_is_refused_by_name(call, cause):
    with pytest.raises(wg.WebGPUError, match=cause):
        call(torch.ones(2, 2, device="webgpu"))


def test_statistics_have_cudas_names():
    held, statistics = torch.ones(2**20, device="webgpu"), torch.webgpu.memory_stats()
    assert held.nbytes <= statistics["allocated_bytes.all.current"] <= statistics["reserved_bytes.all.peak"]
    assert f"{torch.webgpu.memory_allocated() / 2**20:,.1f} MiB" in torch.webgpu.memory_summary()


def test_a_fraction_of_the_budget_holds(budget):
    budget(2**22)
    torch.webgpu.set_per_process_memory_fraction(0.5)
    with pytest.raises(torch.webgpu.OutOfMemoryError):
        torch.ones(3 * 2**20, dtype=torch.uint8, device="webgpu")


def test_mixed_precision_in_the_old_spelling():
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.webgpu.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(context, x):
            return x @ x

    x = torch.ones(2, 2, device="webgpu")
    with torch.webgpu.amp.autocast():
        assert (half := x @ x).dtype == torch.float16 and Product.apply(half).dtype == torch.float32
    assert torch.webgpu.amp.GradScaler(init_scale=4).scale(x).sum().item() == 16
