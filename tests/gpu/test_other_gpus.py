"""What differs on GPUs that are not here, with this one made to pass for them."""

import dataclasses
import itertools
import re
import time
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, check_on_device, ops, run_python, to_device

import torch_webgpu_ops as wg
from torch_webgpu_ops.cli import main
from torch_webgpu_ops.cli.probes import with_gradients
from torch_webgpu_ops.gpu import adapter, backends, context, timing, tuning
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.gpu.native import Dispatch


@pytest.fixture
def pretend(monkeypatch):
    gpu = current_gpu()
    return lambda **changes: monkeypatch.setattr(gpu, "profile", dataclasses.replace(gpu.profile, **changes))


@pytest.fixture
def submits(monkeypatch):
    """The workgroups of each."""
    found, submit = [], current_gpu().native.submit

    def counting(commands):
        found.append(sum(own.x * own.y * own.z for own in commands if isinstance(own, Dispatch)))
        submit(commands)

    wg.synchronize()
    monkeypatch.setattr(current_gpu().native, "submit", counting)
    return found


@pytest.mark.kernels
@pytest.mark.parametrize(
    "function", [torch.mm, torch.compile(lambda a, b: (a @ b).relu(), backend="webgpu"), ops.fused_matmul]
)
@pytest.mark.dawn
def test_a_product_past_the_budget_is_cut_over_several_submits(function, submits, monkeypatch):
    a, b = torch.randn(300, 200), torch.randn(200, 310)
    monkeypatch.setattr(current_gpu().stream, "budget", 2 * 300 * 200 * 310 / 5)
    moved = (a, b) if function is ops.fused_matmul else to_device((a, b))
    with wg.trace() as calls:
        result = function(*moved).cpu()
    torch.testing.assert_close(result.relu(), (a @ b).relu(), rtol=1e-4, atol=1e-4)
    assert len(calls) == 1 and max(submits) <= sum(submits) / 4


def test_queued_calls_go_out_before_they_pass_the_budget(submits, monkeypatch):
    x = torch.ones(64, 64, device="webgpu")
    monkeypatch.setattr(current_gpu().stream, "budget", 3e6)
    for _ in range(12):
        x = x @ x / 64
    assert x.mean().item() == 1 and max(submits) <= sum(submits) / 4


@pytest.mark.parametrize("rate", [2e10, 5e13])
@pytest.mark.parametrize(("delay", "share_stamped"), [(1e-4, 1), (0.01, 1), (1e-4, 0), (0.01, 0)])
def test_the_budget_follows_a_gpu_that_is_busy_or_stamps_no_time(rate, delay, share_stamped, monkeypatch):
    runs = []

    def seconds(dispatches):
        runs.append(dispatches[0].x * dispatches[0].y * timing._OPERATIONS / rate)
        return runs[-1] * share_stamped

    monkeypatch.setattr(current_gpu().timer, "seconds", seconds)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(runs) + delay * len(runs)))
    assert 0.0125 < current_gpu().timer.measure_budget() / rate <= 0.05
    assert max(runs) <= (0.016 if share_stamped else 0.2)


@pytest.mark.kernels
@pytest.mark.dawn
def test_a_timed_trace_tells_which_kernel_is_slow():
    x, small = to_device((torch.randn(256, 256), torch.randn(4)))
    (x @ x).sum().item(), small.exp().cpu()
    start = time.perf_counter()
    with wg.trace(timed=True) as calls:
        small.exp(), x @ x, ops.fused_matmul(x.cpu(), x.cpu())
    assert 0 < sum(call.gpu_seconds for call in calls) < time.perf_counter() - start
    assert re.match(
        r"kernel +calls +GPU ms +share\nfused_matmul \w+ +2 +[\d.]+ +\d+%\nelementwise", str(calls)
    )
    with wg.trace() as calls:
        small.exp()
    assert calls[0].gpu_seconds is None


def test_every_float16_survives_a_device_without_shader_f16(pretend):
    pretend(features=frozenset())
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    check_on_device(lambda x: (x.float(), x[1:-2] * 3, ops.add(x, x)), x, rtol=0, atol=0)
    check_on_device(F.linear, *torch.randint(-3, 4, (2, 9, 7)).half(), rtol=0, atol=0)
    assert "f16;" not in wg.explain(ops.add, x, x).shaders[0]


def test_a_users_kernel_never_gets_words_for_float16(pretend, tmp_path):
    pretend(features=frozenset())
    for source in (ROOT / "examples" / "reverse").iterdir():
        (tmp_path / source.name).write_text(
            source.read_text().replace("float32", "float16").replace("Reverse", "Halves")
        )
    with pytest.raises(wg.NoVariantError, match="shader-f16"):
        wg.load_kernel(tmp_path / "reverse.json")(torch.ones(4).half())


@pytest.mark.parametrize("depth", [128, 300])
def test_amds_wider_teams_are_right(depth, pretend):
    pretend(vendor="amd")
    tensors = torch.randn(4, 1, 1, 70, depth)

    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=True)

    check_on_device(
        lambda *own: (attend(*own[1:]), with_gradients(attend, *own)), *tensors, rtol=1e-4, atol=1e-4
    )


def test_unsigned_words_round_to_nearest():
    x = torch.tensor([2**24 + 1, 2**24 + 3, 2**31 + 129, 2**31 + 128, 2**32 - 1, 2**62 + 2**38 + 1])
    check_on_device(lambda x, y: (x.float(), y.float()), x, x[:5].to(torch.uint32), rtol=0, atol=0)


def test_a_back_end_that_does_not_load_is_passed_over_or_named(monkeypatch):
    def broken(self, checked):
        raise OSError("libdawn is missing")

    monkeypatch.setattr(backends.Dawn, "__init__", broken)
    monkeypatch.delenv("TORCH_WEBGPU_BACKEND", raising=False)
    assert {own.info.backend for own in adapter.list_adapters()} == {"wgpu"}
    monkeypatch.setenv("TORCH_WEBGPU_BACKEND", "dawn")
    with pytest.raises(wg.WebGPUError, match="dawn did not load: libdawn is missing"):
        adapter.list_adapters()


@pytest.mark.parametrize(("kind", "needed"), [("DiscreteGPU", ["dawn"]), ("IntegratedGPU", ["dawn", "wgpu"])])
def test_wgpu_is_loaded_only_if_it_may_do_better_or_dawn_does_not_start(kind, needed, monkeypatch):
    info, loaded = current_gpu().info, []

    def adapters_of(name):
        loaded.append(name)
        handle = SimpleNamespace(info={"adapter_type": kind, "vendor_id": 0, "device_id": 0})
        return [adapter.Adapter(SimpleNamespace(name=name), handle, dataclasses.replace(info, backend=name))]

    monkeypatch.setattr(adapter, "_backend_names", lambda: ["dawn", "wgpu"])
    monkeypatch.setattr(adapter, "_adapters_of", adapters_of)
    monkeypatch.delenv("TORCH_WEBGPU_ADAPTER", raising=False)
    tried = adapter.adapters_to_try()
    assert next(tried).info.backend == "dawn" and loaded == needed
    assert [other.info.backend for other in tried] == ["wgpu"] and loaded == ["dawn", "wgpu"]


@pytest.fixture
def windows(monkeypatch):
    """Two cards of one model, and an integrated GPU, each through two APIs; and a software adapter."""
    real, found = current_gpu().adapter, []
    for api in ("D3D12", "Vulkan"):
        for model, kind in ((1, "DiscreteGPU"), (1, "DiscreteGPU"), (2, "IntegratedGPU"), (3, "CPU")):
            info = {"backend_type": api, "adapter_type": kind, "vendor_id": 0, "device_id": model}
            own = dataclasses.replace(real.info, name=f"GPU {model}", api=api, is_software=kind == "CPU")
            found.append(adapter.Adapter(real.backend, type("Handle", (), {"info": info})(), own))
    monkeypatch.setattr(adapter, "_find_adapters", lambda: sorted(found, key=adapter._rank))


@pytest.mark.usefixtures("windows")
def test_each_gpu_is_listed_once():
    listed = [(own.info.name, own.info.api) for own in adapter.list_adapters()]
    assert listed == [(f"GPU {model}", "Vulkan") for model in (1, 1, 2, 3)]


@pytest.mark.usefixtures("windows")
def test_an_adapter_that_does_not_start_gives_way_unless_it_was_named(monkeypatch):
    def start(own):
        if own.info.api == "Vulkan":
            raise wg.errors.NoAdapterError("it did not start")
        return own

    monkeypatch.setattr(context, "Gpu", start)
    with pytest.warns(UserWarning, match=r"did not start; GPU 1 \(D3D12"):
        context._first_that_starts()
    monkeypatch.setenv("TORCH_WEBGPU_ADAPTER", "0")
    with pytest.raises(wg.WebGPUError, match="did not start"):
        context._first_that_starts()


@pytest.mark.kernels
@pytest.mark.dawn
def test_dawn_finds_its_shaders_on_disk_and_ignores_damaged_ones(tmp_path):
    if wg.adapter_info().backend != "dawn":
        pytest.skip("wgpu keeps no shaders")
    code = """
        from torch_webgpu_ops.gpu.dawn_chains import ShaderCache
        store, stored = ShaderCache._store, []
        ShaderCache._store = lambda *args: stored.append(store(*args))
        print(ops.add(torch.ones(1), torch.ones(1)).item(), len(stored) > 0)
    """
    env = {"TORCH_WEBGPU_CACHE": str(tmp_path)}
    assert [run_python(code, env=env) for _ in range(2)] == ["2.0 True\n", "2.0 False\n"]
    for path in (tmp_path / "shaders").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert run_python(code, env=env) == "2.0 True\n"


# What is known to break on the way to HLSL or MSL, though Vulkan takes it.
def unportable(source):
    code = re.sub(r"//.*", "", source)
    aliases = re.findall(r"\balias (\w+) = (?!subgroup_matrix)", code)  # Only Dawn sees matrix units.
    yield from (
        f"the zero value of the alias {name}" for name in aliases if re.search(rf"\b{name}\(\)", code)
    )
    yield from re.findall(r"\bbitcast<f32>\(0x[7f]f[89a-f]\w{5}u\)", code)  # A constant that is not finite.
    yield from re.findall(r"\b(?:i64|u64|f64)\b|atomic<f32>", code)


def test_no_template_has_a_construct_that_breaks_hlsl_or_msl():
    assert (
        len(list(unportable("alias A = vec2u; let a = A(); let b = bitcast<f32>(0x7f800000u); var c: u64;")))
        == 3
    )
    sources = {
        path.name: re.sub(r"{[%#].*?[%#]}|\"\w+\"", "", path.read_text(), flags=re.S)
        for path in (ROOT / "wgsl").rglob("*.jinja")
    }
    assert list(unportable("\n".join(sources.values()))) == []


@pytest.mark.parametrize(
    "op", ["ngram_hash_mapping", "sort", "attention_gradient", "grid_sample_gradient", "reduce"]
)
def test_other_kernels_are_right_in_pieces(op, monkeypatch):
    monkeypatch.setattr(current_gpu().stream, "budget", 1)
    assert main(["selftest", "--quick", "--only", f"{op}."]) == 0


def test_the_first_process_waits_for_an_idle_gpu_to_wake_and_later_ones_keep_its_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "tuning_path", lambda adapter: tmp_path / "gpu.json")
    waking = itertools.chain([20], itertools.repeat(128))
    assert tuning.steady_cores(None, 20, waking.__next__) == 128
    assert [tuning.steady_cores(None, measured, None) for measured in (20, 160, 20)] == [128, 160, 160]


@pytest.mark.parametrize("teraflops", [43, 47])
def test_a_gpu_of_132_cores_is_not_taken_for_a_larger_one(teraflops):
    """These are the least and the most that an H200 has shown at its full clock."""
    assert timing.cores_for(teraflops * 1e12 * timing._SECONDS_AT_PEAK) == 128
