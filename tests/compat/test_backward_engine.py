"""Registering the device leaves torch's autograd engine working."""

import sys

import pytest
import torch
from support import STRICT, run_python


def test_the_device_may_be_registered_after_a_backward_pass():
    run_python("""
        torch.ones(2, requires_grad=True).square().sum().backward()
        wg.register_device()
        x = torch.ones(2, device="webgpu", requires_grad=True)
        x.square().sum().backward()
        assert x.grad.tolist() == [2, 2]
    """)


def test_the_displaced_accelerator_gives_the_gradients_of_before():
    """With no CUDA, the CPU takes its part."""
    run_python("""
        import pytest
        from torch.utils.checkpoint import checkpoint
        from torch._dynamo import compiled_autograd
        from torch_webgpu_ops.device.displaced import DISPLACED

        kind = "cuda" if torch.cuda.is_available() else "cpu"

        class Cube(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x**3

            @staticmethod
            def backward(ctx, gradient):
                return 3 * gradient * ctx.saved_tensors[0] ** 2

        def gradients():
            torch.manual_seed(0)
            layer, x = torch.nn.Linear(4, 4).to(kind), torch.randn(2, 4, requires_grad=True)
            hidden = checkpoint(layer, x.to(kind), use_reentrant=False)
            hidden.register_hook(lambda gradient: 2 * gradient)
            loss = Cube.apply(hidden).cpu().sum()
            loss.backward(retain_graph=True)
            loss.backward()
            (slope,) = torch.autograd.grad(x.to(kind).sin().sum(), x, create_graph=True)
            return x.grad, layer.weight.grad, torch.autograd.grad(slope.square().sum(), x)

        expected = gradients()
        wg.register_device()
        if kind == "cpu":
            DISPLACED[:] = [kind]
        torch.testing.assert_close(gradients(), expected)

        def is_rerouted(device):
            x, seen = torch.ones(2, device=device, requires_grad=True), []
            x.register_hook(lambda gradient: seen.append(compiled_autograd.in_compiled_autograd_region))
            (x * 2).sum().backward()
            assert x.grad.tolist() == [2, 2]
            return seen[0]

        assert is_rerouted(kind) and not is_rerouted("webgpu")

        x = torch.ones(2, device=kind, requires_grad=True)
        (x.square().to("webgpu") * 3).sum().backward()
        assert x.grad.tolist() == [6, 6]
        with pytest.raises(NotImplementedError, match="process of its own"):
            checkpoint(torch.sin, x, use_reentrant=True).sum().backward()
    """)


def test_an_exception_anywhere_in_a_backward_pass_reaches_the_caller():
    run_python("""
        import traceback, pytest
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.checkpoint import checkpoint
        wg.register_device()

        def fail(*_):
            raise ZeroDivisionError("mine")

        class Failing(torch.autograd.Function):
            forward, backward = staticmethod(lambda ctx, x: x + 1), staticmethod(fail)

        def hooked(x, register):
            y = x * 2
            register(y)
            return y

        def unpacked(x):
            with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, fail):
                return x * x

        def in_a_module(x):
            layer = torch.nn.Tanh()
            layer.register_full_backward_hook(fail)
            return layer(x)

        def recomputed(x, is_reentrant):
            steps = iter([torch.sin, fail])
            return checkpoint(lambda x: next(steps)(x), x, use_reentrant=is_reentrant)

        def check(forward):
            x = torch.ones(2, device="webgpu", requires_grad=True)
            with pytest.raises(ZeroDivisionError, match="mine") as caught:
                forward(x).sum().backward()
            assert traceback.extract_tb(caught.tb)[-1].name == "fail" and not caught.value.__context__
            x = torch.ones(2, device="webgpu", requires_grad=True)
            assert torch.autograd.grad((x * 3).sum(), x)[0].tolist() == [3, 3]

        for forward in (
            lambda x: hooked(x, lambda y: y.register_hook(fail)),
            lambda x: hooked(x, lambda y: y.grad_fn.register_hook(fail)),
            lambda x: hooked(x, lambda y: y.grad_fn.register_prehook(fail)),
            lambda x: hooked(x, lambda y: x.register_post_accumulate_grad_hook(fail)),
            lambda x: hooked(x.cpu(), lambda y: y.register_hook(fail)),
            lambda x: checkpoint(unpacked, x, use_reentrant=True),
            lambda x: recomputed(x, True),
            lambda x: recomputed(x, False),
            Failing.apply,
            unpacked,
            in_a_module,
        ):
            check(forward)
            ThreadPoolExecutor(1).submit(check, forward).result()
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no interval timer")
def test_ctrl_c_stops_training_at_any_moment_and_a_checkpoint_can_be_saved():
    code = """
        import io, random, signal
        from torch.utils.checkpoint import checkpoint
        wg.register_device()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        assert signal.getsignal(signal.SIGALRM) is signal.default_int_handler
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        model.to("webgpu")[0].weight.register_hook(lambda gradient: gradient * 1)
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(4, 8, device="webgpu")

        def step():
            optimizer.zero_grad()
            loss = (model(x) + checkpoint(model, x, use_reentrant=False)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        first, rng, interrupted = step(), random.Random(0), 0
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0001, 0.01))
                for _ in range(20):
                    step()
            except KeyboardInterrupt:
                interrupted += 1
            finally:
                torch.save(model.state_dict(), io.BytesIO())
            # On any device, it may land as no_grad or checkpoint enters or leaves, and their state stays.
            torch.set_grad_enabled(True)
            while torch._C._autograd._top_saved_tensors_default_hooks(True):
                torch._C._autograd._pop_saved_tensors_default_hooks()
        assert step() < first
        print(interrupted)
    """
    assert int(run_python(code, env=STRICT)) > 270


def test_forward_mode_gradients_have_their_zeros():
    hessian = torch.func.hessian(lambda x: (x * x).sum() * 3)(torch.ones(2, device="webgpu"))
    assert hessian.tolist() == [[6, 0], [0, 6]]
