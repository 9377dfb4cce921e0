"""Show the adapters, the variants that the chosen one can run, the patches, and a self-test.

Exits with 1 if there is no adapter or the self-test fails.
"""

import argparse
from dataclasses import asdict
from importlib.metadata import version

import torch

from ..compat import patches
from ..errors import WebGPUError
from ..gpu.adapter import AdapterInfo, list_adapters
from ..gpu.budget import VARIABLE
from ..gpu.context import current_gpu
from ..planner.manifest.catalog import builtin_manifest, builtin_ops
from ..planner.selection import missing_requirement
from ..runtime.custom_ops import OPS
from ..runtime.settings import options
from .arguments import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _self_test() -> dict[str, str]:
    image, ids = torch.randn(1, 4, 40, 40), torch.randint(-1000, 1000, (2, 9))
    hashing = {"max_ngram_size": 2, "n_head_per_ngram": 1, "pad_id": 0}
    blocks = torch.randint(32, (9, 18), dtype=torch.uint8)
    calls: dict[str, tuple[tuple[object, ...], dict[str, int]]] = {
        "add": ((image, image[0, 0]), {}),
        "bitshift": ((ids, ids.abs() % 70, "LEFT"), {}),
        "fused_matmul": ((image, image), {}),
        "grid_sample": ((image, torch.randn(1, 5, 5, 2)), {}),
        "ngram_hash_mapping": ((ids, torch.tensor([2**45 + 1, 3]), torch.tensor([768])), hashing),
        "quantized_matmul": ((image[0, 0, :, :32], blocks, "q4_0"), {}),
    }
    outcomes = {}
    for name, (args, kwargs) in calls.items():
        try:
            with options(fallback="error"):
                result = getattr(torch.ops.webgpu, name)(*args, **kwargs)
            torch.testing.assert_close(result, OPS[name].in_torch(*args, **kwargs), rtol=0, atol=1e-4)
            outcomes[name] = "ok"
        except (WebGPUError, AssertionError) as fault:
            outcomes[name] = f"FAILED: {fault}"
    return outcomes


def _variant_states(op: str) -> dict[str, str]:
    profile = current_gpu().profile
    return {v.id: missing_requirement(v.requires, profile) or "ok" for v in builtin_manifest(op).variants}


def adapter_as_data(info: AdapterInfo) -> dict[str, object]:
    return asdict(info) | {"features": sorted(info.features), "summary": str(info)}


def versions() -> dict[str, str]:
    packages = "torch-webgpu-ops", "torch", "wgpu", current_gpu().adapter.backend.package
    return {package: version(package) for package in packages}


def run(args: argparse.Namespace) -> Report:
    gpu, outcomes = current_gpu(), _self_test()
    return {
        "ok": set(outcomes.values()) == {"ok"},
        "versions": versions(),
        "adapters": [adapter_as_data(adapter.info) for adapter in list_adapters()],
        "chosen": adapter_as_data(gpu.info),
        "variants": {op: _variant_states(op) for op in builtin_ops()},
        "patches": [
            {"name": p.name, "targets": p.targets, "reason": p.reason} for p in patches() if not p.is_for_run
        ],
        "self_test": outcomes,
    }


def as_text(report: Report) -> str:
    lines = [", ".join(f"{name} {number}" for name, number in report["versions"].items()), "", "Adapters:"]
    for index, adapter in enumerate(report["adapters"]):
        lines.append(f"  {index}: {adapter['summary']}" + "  <- chosen" * (adapter == report["chosen"]))
    if report["chosen"]["is_software"]:
        lines.append("  A software adapter is correct but slow. If there is a GPU, install its driver.")
    budget = report["chosen"]["budget"]
    memory = f"{budget / 2**20:,.0f} MiB" if budget else "unknown"
    lines += ["", f"Memory budget: {memory} ({VARIABLE} sets it)"]
    lines += ["", f"Features: {', '.join(report['chosen']['features']) or 'none'}", "", "Variants:"]
    for op, variants in report["variants"].items():
        lines.append(f"  {op}: {', '.join(name for name, state in variants.items() if state == 'ok')}")
        lines += [f"    not {name}: {state}" for name, state in variants.items() if state != "ok"]
    lines += ["", "Patches that register_device() makes:"]
    for patch in report["patches"]:
        lines.append(f"  {patch['targets'][0].replace(':', '.')}: {patch['reason']}")
    lines += ["", "Self-test:", *(f"  {op}: {state}" for op, state in report["self_test"].items())]
    return "\n".join(lines)
