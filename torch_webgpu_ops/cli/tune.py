"""Try the choices that the manifests offer for their tunables, and save those that are faster on this GPU.

Later runs use them. Ctrl-C keeps what has been found. To undo it, delete the file that it names.
"""

import argparse
import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from ..compat import register_device
from ..errors import InvalidArgumentError, NoVariantError, unknown
from ..gpu.context import current_gpu
from ..gpu.tuning import save_tunings, tuning_path
from ..planner.fitting import tuned
from ..planner.manifest.catalog import builtin_ops
from ..planner.manifest.model import Manifest
from ..planner.profile import Tuning
from ..runtime.settings import current_settings, options
from .arguments import Report

if TYPE_CHECKING:
    from .search import Trial

_MOST_SUBMITS = 2  # A workload that is more work than so many would take too long on this GPU.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=float, default=120, metavar="N", help="the most to spend; default 120"
    )
    parser.add_argument("--specs", metavar="FOLDER", help="manifests that replace ours")
    parser.add_argument("--only", default="", metavar="OP", help="tune this op alone")


class _Search:
    def __init__(self, seconds: float, pulse: Callable[[float], object]) -> None:
        self._start, self._seconds, self._pulse = time.monotonic(), seconds, pulse
        self.tunings = dict(current_gpu().profile.tunings)
        self.report: dict[str, list[dict[str, object]]] = {"gains": [], "dropped": []}
        self._trials: dict[str, list[Trial]] = {}
        self._tried: set[str] = set()

    def _keep_time(self) -> None:
        self._pulse(min(spent := time.monotonic() - self._start, self._seconds))
        if spent > self._seconds:
            raise TimeoutError

    def _trials_of(self, op: str, manifest: Manifest) -> list["Trial"]:
        from .search import Trial  # These need torch's private names, which other commands can do without.
        from .workloads import workloads

        if op not in self._trials:
            most, trials = _MOST_SUBMITS * current_gpu().stream.budget, []
            for work in sorted((w for w in workloads() if w.op == op), key=lambda work: work.operations):
                self._keep_time()
                with contextlib.suppress(NoVariantError, torch.OutOfMemoryError):
                    trials += [Trial(manifest, work.make(), work.make())] if work.operations <= most else []
            self._trials[op] = trials
        return self._trials[op]

    def improve(self, op: str, manifest: Manifest) -> bool:
        """Makes one round over the manifest's tunables, and returns whether any has changed."""
        from .search import compare

        gpu, found = current_gpu(), len(self.report["gains"])
        best = dict(tuned(manifest, replace(gpu.profile, tunings=self.tunings)))
        self.tunings[manifest.full_name] = Tuning(manifest.digest, best)
        for name, value in ((name, value) for name, values in manifest.choices.items() for value in values):
            candidate, change = best | {name: value}, {"op": op, "tunable": name, "value": value}
            key = json.dumps([op, {**manifest.tunables, **candidate}], sort_keys=True)
            if value == best.get(name, manifest.tunables[name]) or key in self._tried:
                continue
            self._tried.add(key)
            verdict = compare(self._trials_of(op, manifest), best, candidate, self._keep_time)
            if verdict.fault and change | {"reason": verdict.fault} not in self.report["dropped"]:
                self.report["dropped"].append(change | {"reason": verdict.fault})
            elif verdict.calls:
                self.tunings[manifest.full_name] = Tuning(manifest.digest, best := candidate)
                self.report["gains"].append(change | {"gain": verdict.gain, "calls": verdict.calls})
                save_tunings(gpu.adapter, self.tunings)
        return len(self.report["gains"]) > found


def run(args: argparse.Namespace) -> Report:
    if not 0 < args.seconds < 1e6:
        raise InvalidArgumentError(f"--seconds is {args.seconds}; expected a positive number")
    gpu, ending = current_gpu(), "nothing more was gained"
    register_device()
    shape = "{l_bar}{bar}| {n:.0f}/{total:.0f} s"
    with options(specs=args.specs, fallback="error"), torch.no_grad():
        manifests = {op: current_settings().catalog.manifest(op) for op in builtin_ops()}
        ops = [op for op in manifests if manifests[op].choices]
        ops.sort(key=lambda op: not op.endswith("matmul"))  # Products take most of a model's time.
        if args.only and args.only not in ops:
            raise InvalidArgumentError(unknown("op with choices", args.only, ops))
        with tqdm(total=args.seconds, bar_format=shape, disable=None, leave=False) as bar:
            search = _Search(args.seconds, lambda spent: bar.update(spent - bar.n))
            ops = [args.only] if args.only else ops
            save_tunings(gpu.adapter, search.tunings)  # If the file cannot be written, it fails early.
            try:
                while ops := [op for op in ops if search.improve(op, manifests[op])]:
                    pass
            except TimeoutError:
                ending = "the time was up"
            except KeyboardInterrupt:
                ending = "it was interrupted"
    digests = {manifest.full_name: manifest.digest for manifest in manifests.values()}
    current = {name: tuning for name, tuning in search.tunings.items() if digests.get(name) == tuning.digest}
    save_tunings(gpu.adapter, {name: tuning for name, tuning in current.items() if tuning.tunables})
    file = str(tuning_path(gpu.adapter))
    return {"ok": True, "adapter": str(gpu.info), "ending": ending, "file": file, **search.report}


def as_text(report: Report) -> str:
    change = "  {op}: {tunable} = {value}"
    gains = [(change + ": {gain:.2f}x as fast on {calls} calls").format(**row) for row in report["gains"]]
    dropped = [(change + " is dropped: {reason}").format(**row) for row in report["dropped"]]
    ending = f"It ended because {report['ending']}. The tuning is in {report['file']}"
    return "\n".join([report["adapter"], *(gains or ["  No choice was faster."]), *dropped, ending])
