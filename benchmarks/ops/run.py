"""Takes the op rows in turn through one long-lived worker for each contender."""

import math
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..command_line import Settings
from ..contenders import CPU, Contender, are_installed, checking_peer, our_contenders
from ..results import Figures, Results
from ..workers import Failure, Worker, side_by_side, start_all
from .rows import OpRow
from .server import OpServer


def _contenders(settings: Settings, resident_only: bool) -> list[Contender]:
    """The checking peer comes first."""
    others = our_contenders(settings)
    if are_installed(["onnx", "onnxruntime", "onnxruntime_ep_webgpu"], "ORT WebGPU"):
        others.append(Contender("ort-webgpu", "cpu"))
    if not resident_only:
        others += [CPU, *[Contender("ort-cpu", "cpu")] * are_installed(["onnx", "onnxruntime"], "ORT CPU")]
    chosen = [one for one in others if re.search(settings.runners, one.name)]
    return list(dict.fromkeys([checking_peer(), *chosen]))


def _ways(contender: Contender, row: OpRow, resident_only: bool) -> list[str]:
    if not row.in_table:
        return ["resident"] if contender.backend else []
    if contender.name == "ort-cpu" and row.op != "ngram_hash_mapping":
        return []
    return ["resident"] * (not contender.name.endswith("cpu")) + ["round_trip"] * (not resident_only)


def _measure_facts(workers: list[Worker], with_scaling: bool) -> dict[str, float]:
    """Each ceiling is the best that any device reaches."""
    facts: dict[str, float] = {}
    questions = [(worker, "ceilings") for worker in workers if worker.contender.device != "cpu"]
    questions += [
        (worker, "scaling") for worker in workers if with_scaling and worker.contender.name == "dawn"
    ]
    for worker, question in questions:
        try:
            for name, value in worker.call(question, every_core=True).items():
                facts[name] = max(value, facts.get(name, 0))
        except Failure as fault:
            print(f"{worker.contender.name} gave no {question}: {fault}", file=sys.stderr)
    return facts


def _measure_row(
    row: OpRow, ways: dict[Worker, list[str]], facts: dict[str, float], exact: Path, jobs: int
) -> list[Figures]:
    peer, table = next(iter(ways)), "ops" if row.in_table else "dtypes"
    cells = {
        (worker, way): Figures(table, row.name, worker.contender.name, way)
        for worker in ways
        for way in ways[worker]
    }
    floor, no_reference = None, None

    def update(worker: Worker, step: Callable[[Worker, str], None]) -> None:
        for way in ways[worker]:
            if (worker, way) in cells and not cells[worker, way].fault:
                try:
                    step(worker, way)
                except Failure as fault:
                    cells[worker, way] = replace(cells[worker, way], fault=str(fault))

    def prepare(worker: Worker, way: str) -> None:
        variant = worker.call("prepare", row.name, way)
        cells[worker, way] = replace(cells[worker, way], variant=variant or None)
        if variant is None:
            del cells[worker, way]

    def prepare_all(worker: Worker) -> None:
        nonlocal floor, no_reference
        if worker is peer:
            try:
                moved, dtype = peer.call("save_exact", row.name, exact)
                floor = max(
                    moved / facts.get("bytes_per_second", math.inf), row.flops / facts.get(dtype, math.inf)
                )
            except Failure as fault:
                no_reference = f"no reference: {fault}"
        update(worker, prepare)

    def check(worker: Worker, way: str) -> None:
        if no_reference:
            raise Failure(no_reference)
        if not worker.call("check", way, exact):
            if worker.contender.backend:
                raise Failure("the result is wrong")
            cells[worker, way] = replace(cells[worker, way], is_inexact=True)

    def time_alone(worker: Worker, way: str) -> None:
        seconds = worker.call("time", way, every_core=True)
        cells[worker, way] = replace(cells[worker, way], seconds=seconds, floor_seconds=floor)

    side_by_side(prepare_all, ways, jobs)
    side_by_side(lambda worker: update(worker, check), ways, jobs)
    exact.unlink(missing_ok=True)  # Or the system writes it to disk while the row is timed.
    for worker in ways:
        update(worker, time_alone)
    return list(cells.values())


def run(catalog: Callable[[], list[OpRow]], settings: Settings, resident_only: bool = False) -> Results:
    """Each worker makes the rows for itself, so `catalog` must be a function that pickles."""
    rows = [row for row in catalog() if re.search(settings.only, row.name)]
    contenders = _contenders(settings, resident_only)
    if not rows or not any(contender.backend for contender in contenders):
        sys.exit("--only matches no row, or --runners none of our back ends.")
    workers = [Worker(OpServer, contender, catalog, settings.timeout) for contender in contenders]
    start = time.perf_counter()
    try:
        results = Results(start_all(workers, settings))
        # An ORT that cannot start is as good as absent.
        workers = [one for one in workers if one.machine or not one.contender.name.startswith("ort")]
        results.facts = _measure_facts(workers, with_scaling=not settings.only)
        with tempfile.TemporaryDirectory() as folder:
            for index, row in enumerate(rows, 1):
                print(
                    f"{time.perf_counter() - start:4.0f} s [{index}/{len(rows)}] {row.name}", file=sys.stderr
                )
                ways = {worker: _ways(worker.contender, row, resident_only) for worker in workers}
                figures = _measure_row(row, ways, results.facts, Path(folder, "exact.npy"), settings.jobs)
                results.add(figures, settings.json)
    finally:
        for worker in workers:
            worker.stop()
    return results
