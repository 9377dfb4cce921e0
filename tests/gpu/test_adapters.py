"""Adapters that get results wrong are left alone."""

import sys

import pytest
from support import run_python

pytestmark = pytest.mark.kernels


def test_an_opengl_adapter_is_not_used():
    output = run_python(
        """
        import types, wgpu
        info = {"backend_type": "OpenGL", "adapter_type": "DiscreteGPU", "device": "GL"}
        wgpu.backends.wgpu_native = __import__("wgpu.backends.wgpu_native", fromlist=["_api"])
        wgpu.gpu.enumerate_adapters_sync = lambda: [types.SimpleNamespace(info=info)]
        with wg.trace() as calls:
            print(ops.add(torch.ones(1), torch.ones(1)).item(), calls[0].reason)
        """,
        env={"TORCH_WEBGPU_BACKEND": "wgpu"},
    )
    assert output.startswith("2.0 no WebGPU adapter was found (OpenGL is not used)")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_opengl_is_not_even_loaded():
    """Its LLVM would clash with Triton's."""
    code = "wg.adapter_info(); print(open('/proc/self/maps').read())"
    assert "libEGL_mesa" not in run_python(code, env={"TORCH_WEBGPU_BACKEND": "wgpu"})
