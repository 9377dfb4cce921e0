"""Drives llama.cpp's programs: one makes the quantized files, and one is the peer."""

import json
import statistics
import subprocess
from pathlib import Path

from ..results import Figures
from .rows import TABLE, Task

NAME = "llama.cpp"
_RUNS = 9


def quantize(tools: Path, source: Path, target: Path, kind: str) -> None:
    subprocess.run([tools / "llama-quantize", source, target, kind], check=True, capture_output=True)


def measure(tools: Path, folder: Path, task: Task) -> Figures:
    """The median of its second process. It samples nothing.

    A process that has shaders to compile stays slow for most of its runs, on a prompt by three or four times.
    """
    prompt, tokens = (task.prompt, 0) if task.tokens == 1 else (0, task.tokens)
    options = {"-m": task.path(folder), "-p": prompt, "-n": tokens, "-d": task.depth}
    options |= {"-fa": 1, "-r": _RUNS, "-o": "json"}
    command = [tools / "llama-bench", *(str(word) for pair in options.items() for word in pair)]
    subprocess.run(command, capture_output=True)
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return Figures(TABLE, task.name, NAME, "eager", fault=done.stderr.strip()[-200:] or "it failed")
    (run,) = json.loads(done.stdout)
    fault = "it found no Vulkan GPU" if not ("Vulkan" in run["backends"] and run["gpu_info"]) else None
    return Figures(TABLE, task.name, NAME, "eager", 1 / statistics.median(run["samples_ts"]), fault=fault)
