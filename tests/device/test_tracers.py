"""Torch's tracers see what runs, on a first call and on a cached one."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = torch.nn.Conv2d(2, 2, 3), torch.nn.Linear(4, 4)
        self.transposed, self.cell = torch.nn.ConvTranspose1d(2, 2, 1), torch.nn.GRUCell(4, 4)

    def forward(self, x):
        x = F.rms_norm(self.linear(F.max_pool2d(self.convolution(x).relu(), 2)), [4]).mT
        x = self.transposed(F.scaled_dot_product_attention(x, x, x, is_causal=True).sum(-1))
        return self.cell(torch.ops.webgpu.add(x, x)[0])


@pytest.mark.each_torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_cached", [False, True], ids=["first", "cached"])
@pytest.mark.parametrize("tool", ["jit", "make_fx", "export"])
def test_a_tracer_sees_what_runs(tool, is_cached, programs_made):
    if tool == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no such tracer")
    model, (x, other) = Mixed().to("webgpu"), torch.randn(2, 1, 2, 10, 10, device="webgpu")
    with torch.no_grad():
        for _ in range(120 * is_cached):  # By then small results are reused too.
            model(x)
        if tool == "jit":
            traced = torch.jit.trace(model, x, check_trace=False)
        else:
            traced = make_fx(model)(x) if tool == "make_fx" else torch.export.export(model, (x,)).module()
        torch.testing.assert_close(traced(other), model(other))
