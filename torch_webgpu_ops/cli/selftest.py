"""Run every variant that this adapter can, on awkward sizes and edge values, against the CPU.

Exits with 1 if any is wrong, and then says how to turn it off.
"""

import argparse
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from ..compat import register_device
from ..errors import InvalidArgumentError, NoVariantError, WebGPUError
from ..gpu.context import current_gpu
from ..planner.manifest.catalog import builtin_manifest, builtin_ops
from ..planner.manifest.model import Variant
from ..planner.selection import missing_requirement
from ..runtime.settings import options, trace
from .arguments import Report
from .info import adapter_as_data, versions

if TYPE_CHECKING:
    from .probes import Probe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", dest="file", type=Path, metavar="FILE", help="write a report for a bug tracker"
    )
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="of `op.variant`, such as fused_matmul.gemv"
    )
    parser.add_argument("--quick", action="store_true", help="one call for each variant")
    parser.add_argument("--specs", metavar="FOLDER", help="manifests that replace ours")


def _outcomes(op: str, variant: str, probes: list["Probe"]) -> Iterator[str | None]:
    """Yields what is wrong, or None, for each call that the variant takes."""
    for probe in probes:
        try:
            with options(variant=variant, fallback="error"), trace() as calls:
                actual = probe.on_device()()
            if (op, variant) in [(call.op, call.variant) for call in calls]:
                yield probe.disagreement(actual, probe.in_float64())
        except NoVariantError:
            continue
        except WebGPUError as fault:
            yield f"for {probe} it raises: {fault}"


def _test(op: str, variant: Variant, probes: list["Probe"], is_quick: bool) -> dict[str, str]:
    profile, count = current_gpu().profile, 0
    if f"{op}.{variant.id}" in profile.disabled:
        return {"outcome": "skipped", "detail": "TORCH_WEBGPU_DISABLE turns it off"}
    if missing := missing_requirement(variant.requires, profile):
        return {"outcome": "skipped", "detail": missing}
    for fault in _outcomes(op, variant.id, probes):
        if fault:
            return {"outcome": "wrong", "detail": fault}
        if (count := count + 1) and is_quick:
            break
    if not count:
        return {"outcome": "skipped", "detail": "it takes none of the calls on this device"}
    return {"outcome": "right", "detail": f"{count} calls"}


def _wrong_variants(results: dict[str, dict[str, dict[str, str]]]) -> dict[str, str]:
    """What is wrong with each variant that failed, by `op.variant`."""
    tests = ((f"{op}.{name}", test) for op in results for name, test in results[op].items())
    return {name: test["detail"] for name, test in tests if test["outcome"] == "wrong"}


def run(args: argparse.Namespace) -> Report:
    every = [(op, variant) for op in builtin_ops() for variant in builtin_manifest(op).variants]
    if not (chosen := [(op, variant) for op, variant in every if args.only in f"{op}.{variant.id}"]):
        raise InvalidArgumentError(
            f"--only is {args.only!r}, which is part of no `op.variant`; `info` lists them"
        )
    gpu, results = current_gpu(), dict[str, dict[str, dict[str, str]]]()
    register_device()
    from .probes import PROBES  # It needs torch's private names, which the other commands can do without.

    with options(specs=args.specs):
        for op, variant in tqdm(chosen, unit="variant", disable=None, leave=False):
            torch.manual_seed(0)
            results.setdefault(op, {})[variant.id] = _test(op, variant, list(PROBES[op]()), args.quick)
    wrong = _wrong_variants(results)
    report = {
        "ok": not wrong,
        "versions": versions() | {"python": platform.python_version(), "system": platform.platform()},
        "adapter": adapter_as_data(gpu.info) | {"driver": gpu.adapter.driver},
        "tuning": {name: dict(tuning.tunables) for name, tuning in gpu.profile.tunings.items()},
        "variants": results,
        "disable": ",".join([*sorted(gpu.profile.disabled), *wrong]),
    }
    if args.file:
        args.file.write_text(json.dumps(report, indent=2))
    return report


def as_text(report: Report) -> str:
    lines = [report["adapter"]["summary"], "", f"{'op':<26}right  wrong  skipped"]
    for op, variants in report["variants"].items():
        outcomes = [test["outcome"] for test in variants.values()]
        lines.append("{:<26}{:5}{:7}{:9}".format(op, *map(outcomes.count, ("right", "wrong", "skipped"))))
    if report["ok"]:
        return "\n".join([*lines, "", "All that ran are right."])
    faults = [f"{name}: {detail}" for name, detail in _wrong_variants(report["variants"]).items()]
    advice = "To turn these off, so that other variants or the CPU take their place, set"
    return "\n".join([*lines, "", *faults, "", advice, f"  TORCH_WEBGPU_DISABLE={report['disable']}"])
