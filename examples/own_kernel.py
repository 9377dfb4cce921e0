"""Loads the kernel in scale/, and calls it on CPU tensors, on the device and in a compiled function."""

from pathlib import Path

import torch
from _report import report

import torch_webgpu_ops as wg

scale = wg.load_kernel(Path(__file__).parent / "scale" / "scale.json")
wg.register_device()
x = torch.randn(1000)


@torch.compile(backend="webgpu")
def twice_plus_one(x: torch.Tensor) -> torch.Tensor:
    return scale(x, factor=2.0) + 1


with wg.trace() as calls:
    pairs = [
        (scale(x, factor=2.0), x * 2),
        (torch.ops.webgpu.scale(x[:7].to("webgpu"), factor=-1.0), -x[:7]),
        (twice_plus_one(x.to("webgpu")), x * 2 + 1),
    ]
report(calls, max(float((ours.cpu() - exact).abs().max()) for ours, exact in pairs))
print(f"\n{wg.explain(scale, x[:7])}")
