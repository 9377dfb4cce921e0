"""Runs the model rows in waves: all of a wave's workers prepare at once, and then each is timed alone."""

import re
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from ..command_line import Settings
from ..contenders import CPU, UNDER_BUDGET, Contender, are_installed, checking_peer, our_contenders
from ..results import Figures, Results
from ..workers import Failure, Worker, side_by_side, start_all
from .rows import ModelRow
from .server import ModelServer

Catalog = Callable[[], list[list[ModelRow]]]


def _modes(contender: Contender, row: ModelRow, runners: str) -> list[str]:
    """A runner's name is its contender's and then "compiled" or "eager"."""
    modes = [mode for mode in row.modes if contender.backend or mode != "compiled"]
    if contender == checking_peer():
        return modes
    if (contender == CPU and not row.on_cpu) or contender.budget not in (None, row.budget):
        return []
    name = contender.name.removesuffix(UNDER_BUDGET)
    names = {mode: f"{name} {'compiled' if mode == 'compiled' else 'eager'}" for mode in modes}
    return [mode for mode in modes if re.search(runners, names[mode])]


class _Team:
    """The workers for one group of rows. The first is the peer that checks the others."""

    def __init__(
        self, rows: list[ModelRow], contenders: list[Contender], catalog: Catalog, settings: Settings
    ):
        self.rows, self._runners = rows, settings.runners
        ours = [one for one in contenders if one.backend and re.search(settings.runners, f"{one.name} eager")]
        budgets = dict.fromkeys(row.budget for row in rows if row.budget)
        self.workers = [
            Worker(ModelServer, contender, catalog, settings.timeout)
            for contender in (*contenders, *(one.under(budget) for one in ours[:1] for budget in budgets))
            if any(_modes(contender, row, settings.runners) for row in rows)
        ]
        self._prepared: dict[tuple[Worker, str, str], Figures] = {}

    def prepare(self, worker: Worker) -> None:
        for row in self.rows:
            for mode in _modes(worker.contender, row, self._runners):
                try:
                    worker.call("load", row.name)
                    # Torch compiles again when the number of threads changes.
                    figures = worker.call("prepare", row.name, mode, every_core=mode == "compiled")
                except Failure as fault:
                    figures = Figures(row.table, row.name, worker.contender.name, mode, fault=str(fault))
                self._prepared[worker, row.name, mode] = figures

    def measure(self, row: ModelRow) -> list[Figures]:
        peer, measured = self.workers[0], []
        for worker in self.workers:
            for mode in _modes(worker.contender, row, self._runners):
                figures = self._prepared[worker, row.name, mode]
                try:
                    if figures.fault:
                        raise Failure(figures.fault)
                    if worker is peer and not row.times_peer:
                        continue
                    seconds, result = worker.call("time", row.name, mode, every_core=True)
                    error = peer.call("error", row.name, mode, result, every_core=True)
                    wrong = None if error < row.tolerance else f"error {error:.2g}, over {row.tolerance:g}"
                    measured.append(replace(figures, seconds=seconds, error=error, fault=wrong))
                except Failure as fault:
                    measured.append(replace(figures, fault=str(fault)))
        return measured


def _choose_groups(catalog: Catalog, ours: list[Contender], settings: Settings) -> list[list[ModelRow]]:
    def is_wanted(row: ModelRow) -> bool:
        return (
            bool(re.search(settings.only, row.name))
            and any(_modes(contender, row, settings.runners) for contender in ours)
            and are_installed(list(row.libraries), row.name)
        )

    return [rows for group in catalog() if (rows := list(filter(is_wanted, group)))]


def run(catalog: Catalog, settings: Settings) -> Results:
    """Each worker makes the rows for itself, so `catalog` must be a function that pickles."""
    ours = our_contenders(settings)
    contenders = list(dict.fromkeys([checking_peer(), *ours, CPU]))
    teams = [_Team(rows, contenders, catalog, settings) for rows in _choose_groups(catalog, ours, settings)]
    if not teams:
        sys.exit("--only matches no row, or --runners none of our back ends.")
    on_gpu = max(sum(worker.contender != CPU for worker in team.workers) for team in teams)
    size, results, start = max(settings.jobs // on_gpu, 1), Results(), time.perf_counter()

    def announce(text: str) -> None:
        print(f"{time.perf_counter() - start:4.0f} s {text}", file=sys.stderr, flush=True)

    for first in range(0, len(teams), size):
        wave = teams[first : first + size]
        team_of = {worker: team for team in wave for worker in team.workers}
        workers = sorted(team_of, key=lambda worker: not worker.contender.backend)  # Ours take longest.
        try:
            announce(f"starting {len(workers)} workers")
            results.machine = start_all(workers, settings)
            announce("preparing")
            side_by_side(
                lambda worker, team_of=team_of: team_of[worker].prepare(worker), workers, settings.jobs
            )
            for team in wave:
                for row in team.rows:
                    announce(f"timing {row.name}")
                    results.add(team.measure(row), settings.json)
        finally:
            side_by_side(Worker.stop, workers, len(workers))
    announce("done")
    return results
