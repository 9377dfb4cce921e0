"""Times a process's first token from a loaded GGUF file, and how much of that went to compiling shaders.

Run it twice with TORCH_WEBGPU_CACHE naming an empty folder: the second process finds Dawn's shaders there.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu

from ..timing import clock


def _noting_spans(function: Callable[..., Any], spans: list[tuple[float, float]]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        start, result = time.perf_counter(), function(*args)
        spans.append((start, time.perf_counter()))
        return result

    return timed


def _covered(spans: list[tuple[float, float]]) -> float:
    """Shaders compile side by side."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(end, reached)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language.start_up", description=__doc__)
    parser.add_argument("file", type=Path)
    model, spans = wg.load_gguf(parser.parse_args().file), list[tuple[float, float]]()
    native, prompt = current_gpu().native, torch.randint(3, 1000, (1, 16)).to("webgpu")
    native.create_pipeline = _noting_spans(native.create_pipeline, spans)
    wg.synchronize()
    print(wg.adapter_info())
    for count, name in ((1, "the first token"), (2, "then a call of two")):
        spans.clear()
        seconds = clock(lambda n=count: model.generate(prompt, min_new_tokens=n, max_new_tokens=n).tolist())
        print(f"{name}: {seconds:.2f} s, with {_covered(spans):.2f} s for {len(spans)} shaders")


if __name__ == "__main__":
    main()
