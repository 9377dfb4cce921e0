"""A signal may land anywhere. Its exception is never lost, and the process works as before."""

import contextlib
import signal
import sys
import time
import weakref

import pytest
import torch
from support import STRICT, run_python, to_device
from support.language import prompt, stock_and_optimized

import torch_webgpu_ops as wg
from torch_webgpu_ops.cache import Cache
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.templates.shader import Binding
from torch_webgpu_ops.planner.templates.syntax import parse
from torch_webgpu_ops.runtime import program_cache
from torch_webgpu_ops.runtime.settings import current_settings

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no alarms")


class Alarm(Exception):
    """Unlike KeyboardInterrupt, an `except Exception` would swallow it."""


@pytest.fixture(autouse=True)
def _alarms_raise():
    def ring(*_):
        raise Alarm

    before = signal.signal(signal.SIGALRM, ring)
    yield
    signal.signal(signal.SIGALRM, before)


@contextlib.contextmanager
def alarm_on_entering(function, skipped=0):
    """Rings as a function of this qualified name starts, and expects the exception in the block."""
    calls = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == function:
            calls.append(function)
            if len(calls) > skipped:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGALRM)

    with pytest.raises(Alarm):  # noqa: PT012
        sys.setprofile(watch)
        try:
            yield
        finally:
            sys.setprofile(None)
        assert len(calls) > skipped, f"{function} did not run"
        for _ in range(1000):  # A postponed signal comes from another thread.
            time.sleep(0.005)


def assert_unharmed():
    assert torch._C._len_torch_dispatch_stack() == 0 and torch.is_autocast_cache_enabled()
    assert not current_settings().traces and torch.autograd.is_multithreading_enabled() is False
    x = torch.ones(2, requires_grad=True)
    assert (x.to("webgpu") + 1).sum().requires_grad and (x + 1).tolist() == [2, 2]
    assert (x.detach().to("webgpu") * 3).tolist() == [3, 3]


@pytest.mark.dawn
@pytest.mark.parametrize(
    ("function", "skipped"),
    [
        *((f"_WholeBlock.{edge}", skipped) for edge in ("__enter__", "__exit__") for skipped in range(3)),
        *(("active", skipped) for skipped in range(2)),  # It starts, and it resumes.
        ("using", 1),
        ("_Recorder._infer", 0),
        ("Program.__init__", 0),
        ("evaluate", 0),
        ("AbortTrap.__exit__", 0),
        ("Native._answer", 0),
    ],
)
def test_in_the_first_call_of_an_op(function, skipped, monkeypatch):
    if function.startswith("AbortTrap") and current_gpu().info.backend != "wgpu":
        pytest.skip("only wgpu aborts")
    monkeypatch.setattr(program_cache, "CACHE", Cache(4096))
    x = torch.ones(3, 4, device="webgpu")
    with alarm_on_entering(function, skipped), wg.trace():
        (x.softmax(1) * 2.5).tolist()
    assert_unharmed()
    assert (x.softmax(1) * 2.5).tolist() == [[0.625] * 4] * 3


@pytest.mark.dawn
@pytest.mark.parametrize("function", ["ShaderCache._load", "ShaderCache._store"])
def test_in_the_cache_of_shaders(function):
    if current_gpu().info.backend != "dawn":
        pytest.skip("only Dawn has one")
    source = f"@compute @workgroup_size(1) fn main() {{ word = {len(function)}u; }}"
    with alarm_on_entering(function), current_gpu().lock:
        current_gpu().native.create_pipeline(parse(source, (Binding("word", "Storage", "u32"),)))
    assert_unharmed()


@pytest.mark.filterwarnings("error:.*slower path")
@pytest.mark.parametrize(
    ("function", "skipped"),
    [("LlamaMLP.forward", 0), ("LlamaMLP.forward", 1), ("Tracer.running", 1), ("_restored", 1)],
)
def test_while_a_model_is_traced(function, skipped, monkeypatch):
    monkeypatch.setattr(program_cache, "CACHE", Cache(4096))
    (stock, ours), inputs = stock_and_optimized(num_hidden_layers=1), prompt() | {"max_new_tokens": 3}
    with alarm_on_entering(function, skipped):
        ours.generate(**to_device(inputs))
    assert_unharmed()
    assert ours.generate(**to_device(inputs)).tolist() == stock.generate(**inputs).tolist()


def test_in_a_finalizer(monkeypatch):
    def finalize(fault=None):
        if fault:
            raise fault

    class Garbage: ...

    monkeypatch.setattr(sys, "unraisablehook", (reported := []).append)
    with alarm_on_entering(finalize.__qualname__):
        weakref.finalize(Garbage(), finalize)
    weakref.finalize(Garbage(), finalize, KeyError())
    assert [report.exc_type for report in reported] == [KeyError]


@pytest.mark.dawn
def test_ctrl_c_is_never_lost_while_shaders_compile():
    code = """
        import random, signal, time
        wg.register_device()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        torch.ones(2, device="webgpu", requires_grad=True).square().sum().backward()
        rng, functions = random.Random(0), [torch.sin, torch.tanh, torch.erf, torch.exp, torch.sigmoid]
        for _ in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.003, 0.011))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    x = torch.ones([2] * rng.randint(1, 4), device="webgpu", requires_grad=True)
                    rng.choice(functions)(x.transpose(0, -1)).sum(0).mean().backward()
                for _ in range(2000):
                    time.sleep(0.005)
                print("lost")
            except KeyboardInterrupt:
                pass
        assert (torch.ones(2, device="webgpu") + 1).tolist() == [2, 2]
    """
    assert run_python(code, env=STRICT) == ""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timer")
def test_calls_go_on_after_ctrl_c_at_any_moment():
    code = """
        import random, signal
        wg.register_device()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x, rng = torch.randn(100, 100), random.Random(0)

        def work():
            return ops.fused_matmul(x, x), (x.to("webgpu") @ x.to("webgpu")).cpu(), ops.add(big, big)[:300]

        big = torch.ones(300_000)
        expected, interrupted = work(), 0
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0005, 0.03))
                for _ in range(100):
                    work()
            except KeyboardInterrupt:
                interrupted += 1
            torch.testing.assert_close(work(), expected, rtol=0, atol=0)
        print(interrupted)
    """
    assert int(run_python(code, env=STRICT)) > 90
