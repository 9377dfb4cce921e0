"""Registering the device leaves torch's autograd engine working."""

from support import run_python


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
        from torch_webgpu_ops.device.backward import adapt_engine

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
            adapt_engine(kind)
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
