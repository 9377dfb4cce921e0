"""Compiles the shaders of `selftest` and `tune` for the AMD chip that scripts/stand-ins sets up. None runs.

Exits with 1 if one spills registers, or leaves an integrated chip fewer than two waves a SIMD.
"""

import contextlib
import functools
import os
import re
import sys
import tempfile
from unittest import mock

import torch.nn.functional as F

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu import context, staging, timing
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest
from torch_webgpu_ops.runtime import executor

wg.register_device()
from torch_webgpu_ops.cli.probes import HALF, PROBES, Probe, floats, with_gradients  # noqa: E402
from torch_webgpu_ops.cli.workloads import workloads  # noqa: E402

# These chips have no dot product of four bytes. Its emulation spills, and `tune` leaves the variant off.
_NOT_FOR = {"tiled_integer": ("renoir", "polaris10")}


def collect_shaders() -> dict:
    shaders = {}

    def note(gpu, call, *_, **__):
        shaders.update(dict.fromkeys(call.program.shaders, f"{probe}"))
        return call.program.kernels

    attend = F.scaled_dot_product_attention
    calls = [(None, work.make()) for work in workloads()]
    for depth in (64, 128, 256, 512):
        tensors = floats(HALF, *[(1, 2, 256, depth)] * 4)
        calls += [(None, Probe(with_gradients, (attend, *tensors)))]
        calls += [(None, Probe(attend, (tensors[0][:, :, :rows], *tensors[1:3]))) for rows in (1, 8, 100)]
    for op, make in PROBES.items():
        calls += [
            (variant.id, probe)
            for variant in builtin_manifest(op).variants
            if os.environ["AMDGPU_GPU_ID"] not in _NOT_FOR.get(variant.id, ())
            for probe in list(make())[:3]
        ]
    with mock.patch.object(executor, "run", note):
        for variant, probe in calls:
            with contextlib.suppress(wg.NoVariantError), wg.options(variant=variant, fallback="error"):
                probe.on_device()()
    return shaders


def statistics(compile) -> dict[str, int]:
    """The driver prints them while it compiles."""
    with tempfile.TemporaryFile("w+") as log:
        kept = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            compile()
        finally:
            os.dup2(kept, 2)
            os.close(kept)
        log.seek(0)
        return {
            name: int(number) for name, number in re.findall(r"^([\w ]+): (\d+)$", log.read(), re.MULTILINE)
        }


if __name__ == "__main__":
    timing.Timer.measure_budget = lambda _: 1.6e12  # A large GPU's plans have the most kinds of tile.
    staging.Staging.upload = lambda *_: None
    staging.Staging.start_download = lambda _, reads: lambda: [tensor.zero_() for _, _, tensor in reads]
    statistics(context.current_gpu)
    gpu, faults = context.current_gpu(), 0
    least_waves = 2 if gpu.adapter.handle.info["adapter_type"] == "IntegratedGPU" else 1
    found = {
        shader: (call, statistics(functools.partial(gpu.kernels.pipeline, shader)))
        for shader, call in collect_shaders().items()
    }
    for shader, (call, own) in found.items():
        if own and (own["Spilled VGPRs"] or own["Subgroups per SIMD"] < least_waves):
            faults += 1
            print(
                f"  {shader.name} for {call}:",
                *(f"{key} {own[key]}," for key in ("VGPRs", "Spilled VGPRs", "Subgroups per SIMD")),
            )
    compiled = sum(bool(own) for _, own in found.values())  # The driver is silent about one that it has met.
    print(f"{gpu.info}: {compiled} shaders, {faults} with spills or too few waves")
    sys.exit(faults > 0 or not compiled)
