"""Drives llama.cpp's programs: one makes the quantized files, and two are the peer."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
from pathlib import Path

from ..results import Figures
from .rows import TABLE, Task

NAME, WITHOUT_UNITS = "llama.cpp", "llama.cpp-no-units"
_VARIABLES = {NAME: {}, WITHOUT_UNITS: {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}}
_RUNS, _RUNS_OF_A_BATCH = 5, 3


def quantize(tools: Path, source: Path, target: Path, kind: str) -> None:
    subprocess.run([tools / "llama-quantize", source, target, kind], check=True, capture_output=True)


def _run(program: Path, options: dict[str, object], peer: str) -> str:
    command = [program, *(str(word) for pair in options.items() for word in pair)]
    variables = os.environ | _VARIABLES[peer]
    return subprocess.run(command, check=True, capture_output=True, text=True, env=variables).stdout


@functools.cache
def _has_gpu(tools: Path) -> bool:
    devices = subprocess.run([tools / "llama-bench", "--list-devices"], capture_output=True, text=True)
    return "Vulkan0" in devices.stdout


def _single_rates(tools: Path, path: Path, task: Task, peer: str, runs: int = _RUNS) -> list[float]:
    prompt, tokens = (task.prompt, 0) if task.tokens == 1 else (0, task.tokens)
    options = {"-m": path, "-p": prompt, "-n": tokens, "-d": task.depth, "-fa": 1, "-r": runs, "-o": "json"}
    return json.loads(_run(tools / "llama-bench", options, peer))[0]["samples_ts"]


def _batch_rates(tools: Path, path: Path, task: Task, peer: str, runs: int = _RUNS_OF_A_BATCH) -> list[float]:
    """Returns the tokens a second of all rows together, without the prompt's time."""
    options = {"-m": path, "-npp": task.prompt, "-ntg": task.tokens, "-fa": "on", "-ngl": "all"}
    options["-npl"] = ",".join([str(task.batch)] * runs)
    options["-c"] = task.batch * (task.prompt + task.tokens)
    lines = _run(tools / "llama-batched-bench", options | {"--output-format": "jsonl"}, peer).splitlines()
    return [json.loads(line)["speed_tg"] for line in lines if line.startswith("{")]


def _rates(tools: Path, folder: Path, task: Task, peer: str, **options: int) -> list[float]:
    return (_batch_rates if task.batch > 1 else _single_rates)(
        tools, task.path(folder), task, peer, **options
    )


def warm_up(tools: Path, folder: Path, task: Task, peer: str = NAME) -> None:
    """Leaves its shaders on disk. A process that has some to compile stays slow for most of its runs."""
    if _has_gpu(tools):
        with contextlib.suppress(subprocess.CalledProcessError):  # Measuring will report it.
            _rates(tools, folder, task, peer, runs=1)


def measure(tools: Path, folder: Path, task: Task, peer: str = NAME) -> Figures:
    """Returns the median of its runs. It samples nothing.

    Its slowest shaders may have missed the disk while others warmed up, so those rows take the better of two.
    """
    figures = functools.partial(Figures, TABLE, task.name, peer, "eager")
    if not _has_gpu(tools):
        return figures(fault="it found no Vulkan GPU")
    try:
        processes = [_rates(tools, folder, task, peer) for _ in range(1 + task.has_many_rows)]
    except subprocess.CalledProcessError as failure:
        return figures(fault=" ".join(failure.stderr.split())[-200:] or "it failed")
    if not all(processes):
        return figures(fault="it printed no rate")
    return figures(1 / max(map(statistics.median, processes)))
