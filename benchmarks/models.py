"""Times whole models on the "webgpu" device, eager and compiled, beside torch CPU and CUDA.

The weights are random, at the real models' sizes. Every result is checked against the CPU's.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_webgpu_ops as wg

from .contenders import Ours
from .ops import OURS, Report, describe_machine, require_hardware
from .report import table
from .timing import median_seconds

PROMPT, NEW_TOKENS, CACHE_LENGTH = 16, 32, 256
TIMED_SECONDS = 1.5  # The same work is done again until this much is timed.
MODELS: dict[str, Callable[[], Any]] = {
    "SmolLM2-135M": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )
    ),
    "GPT-2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config()),
    "MiniLM-L6": lambda: transformers.BertModel(
        transformers.BertConfig(
            hidden_size=384, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=12
        )
    ),
}


@dataclass(frozen=True)
class Runner:
    name: str
    device: str
    wrap: Callable[[Any], Any] = lambda function: function
    ours: Ours | None = None

    @contextlib.contextmanager
    def holding(self, model: Any, dtype: torch.dtype = torch.float32) -> Iterator[Any]:
        with self.ours.in_use() if self.ours else contextlib.nullcontext(), torch.no_grad():
            yield copy.deepcopy(model).to(self.device, dtype)

    @property
    def module(self) -> Any:
        return getattr(torch, self.device)


def cuda_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function must have run before, as capture requires."""
    graph, held = torch.cuda.CUDAGraph(), []

    def replay(*args: Any) -> Any:
        if not held:
            held.append(args[-1].clone())
            with torch.cuda.graph(graph):
                held.append(function(*args[:-1], held[0]))
        held[0].copy_(args[-1])
        graph.replay()
        return held[1]

    return replay


def find_runners() -> list[Runner]:
    ours = {}
    for name in OURS:
        with contextlib.suppress(wg.WebGPUError):
            ours[name] = Ours(name)
    compiled = functools.partial(torch.compile, backend="webgpu", dynamic=False)
    runners = [Runner("torch CPU", "cpu")]
    # Compiled ones come first, so that the first token pays for every shader.
    runners += [Runner(f"{name} compiled", "webgpu", compiled, one) for name, one in ours.items()]
    runners += [Runner(f"{name} eager", "webgpu", ours=one) for name, one in ours.items()]
    if torch.cuda.is_available():
        runners += [Runner("CUDA eager", "cuda"), Runner("CUDA graphs", "cuda", cuda_graph)]
    return runners


def _encode(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids).last_hidden_state


def _prefill(model: Any, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, logits_to_keep=1).logits


def _next_token(model: Any, cache: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = model(ids, past_key_values=cache, use_cache=True).logits[:, -1]
    return logits.argmax(-1, keepdim=True), logits


def time_forward(runner: Runner, model: Any, forward: Any, ids: torch.Tensor, dtype: torch.dtype) -> Report:
    with runner.holding(model, dtype) as model:
        ids, run = ids.to(runner.device), runner.wrap(forward)
        memory = {}
        if runner.device != "cpu" and runner.name.endswith("eager"):
            runner.module.empty_cache()
            runner.module.reset_peak_memory_stats()
            forward(model, ids)
            memory = {
                "peak_bytes": runner.module.max_memory_allocated(),
                "reserved_bytes": runner.module.memory_reserved(),
            }
        seconds = median_seconds(lambda: (run(model, ids), runner.module.synchronize()), TIMED_SECONDS)
        return {"seconds": seconds, "result": run(model, ids).cpu().float(), **memory}


def time_decoding(runner: Runner, model: Any, prompt: torch.Tensor) -> Report:
    """Greedy, with a static cache, and each token read by the host before the next."""
    with runner.holding(model) as model:
        cache = transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
        step, times, gaps = runner.wrap(_next_token), [time.perf_counter()], []
        while sum(gaps) < TIMED_SECONDS:
            cache.reset()
            token, tokens = _next_token(model, cache, prompt.to(runner.device))[0], []
            for _ in range(NEW_TOKENS):
                token, logits = step(model, cache, token)
                tokens.append(token.item())
                times.append(time.perf_counter())
            gaps += [b - a for a, b in itertools.pairwise(times[-NEW_TOKENS:])]
        report = {"result": logits.cpu(), "tokens": tokens, "first_token": times[1] - times[0]}
        report["seconds"] = statistics.median(gaps)
        if runner.ours:
            submits = runner.ours.gpu.stream.submits
            with wg.trace() as calls:
                step(model, cache, token)
            report |= {"kernels": len(calls), "submits": runner.ours.gpu.stream.submits - submits}
        return report


def time_queued_op(runner: Runner) -> Report:
    """The host's time for `a + b`, its share of the submits included."""
    with runner.holding(torch.nn.Identity()):
        a = torch.arange(1024.0, device=runner.device)

        def burst() -> None:
            for _ in range(1000):
                a + a

        return {"seconds": median_seconds(burst, TIMED_SECONDS) / 1000, "result": (a + a).cpu()}


def measure(
    name: str, runners: list[Runner], timer: Callable[[Runner], Report], tolerance: float = 1e-4
) -> Report:
    row: Report = {}
    for runner in runners:
        print(f"{name}: {runner.name}", file=sys.stderr, flush=True)
        row[runner.name] = figures = timer(runner)
        result, tokens = figures.pop("result"), figures.pop("tokens", None)
        if runner.device == "cpu":
            expected = result, tokens
        figures["error"] = float(torch.dist(result, expected[0]) / expected[0].norm())
        figures["is_right"] = figures["error"] < tolerance and tokens == expected[1]
    return row


def rows(runners: list[Runner]) -> Iterator[tuple[str, Report]]:
    torch.manual_seed(0)
    eager = [runner for runner in runners if runner.name.endswith(("CPU", "eager"))]
    ours = [runner for runner in runners if runner.name != "CUDA graphs"]

    def row(name: str, *args: Any) -> tuple[str, Report]:
        return name, measure(name, *args)

    for name in ("SmolLM2-135M", "GPT-2"):
        model, prompt = MODELS[name]().eval(), torch.randint(1000, (1, PROMPT))
        yield row(f"{name}, one token", runners, functools.partial(time_decoding, model=model, prompt=prompt))
        if name == "SmolLM2-135M":
            ids = torch.randint(1000, (1, 1024))
            timer = functools.partial(
                time_forward, model=model, forward=_prefill, ids=ids, dtype=torch.float32
            )
            yield row(f"{name}, prefill of 1,024", eager, timer)
    model, ids = MODELS["MiniLM-L6"]().eval(), torch.randint(1000, (64, 128))
    yield row(
        "MiniLM-L6, 64x128", ours, lambda runner: time_forward(runner, model, _encode, ids, torch.float32)
    )

    def in_half(runner: Runner) -> Report:
        return time_forward(
            runner, model, _encode, ids, torch.float32 if runner.device == "cpu" else torch.float16
        )

    yield row("MiniLM-L6, 64x128, float16 (CPU: float32)", ours, in_half, 5e-3)
    yield row("host time of one queued add", eager, time_queued_op)


def _notes(figures: Report) -> str:
    parts = [] if figures["is_right"] else ["WRONG"]
    if "kernels" in figures:
        parts += ["{kernels} kernels, submits: {submits}; first token {first_token:.1f} s".format(**figures)]
    if "peak_bytes" in figures:
        parts += [f"peak {figures['peak_bytes'] >> 20} MiB, {figures['reserved_bytes'] >> 20} reserved"]
    return "; ".join(parts)


def markdown(report: Report) -> str:
    lines = []
    for name, row in report["rows"].items():
        for index, (runner, figures) in enumerate(row.items()):
            peers = (row.get(peer) for peer in ("torch CPU", "CUDA eager"))
            ratios = [f"{peer['seconds'] / figures['seconds']:.2f}" if peer else "" for peer in peers]
            lines.append(
                ["" if index else name, runner, f"{figures['seconds'] * 1e3:.3g}", *ratios, _notes(figures)]
            )
    header = ["Work", "Run by", "ms", "vs torch CPU", "vs CUDA eager", "Notes"]
    return f"{report['gpu']}; {report['cpu']}; torch {report['torch']}.\n\n{table(header, lines)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures here, after each row")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_float32_matmul_precision("highest")
    wg.register_device()
    runners = find_runners()
    report = describe_machine(require_hardware([runner.ours for runner in runners if runner.ours])) | {
        "rows": {}
    }
    for name, row in rows(runners):
        report["rows"][name] = row
        if args.json:
            args.json.write_text(json.dumps(report, indent=1))
    print(markdown(report))
    if not all(figures["is_right"] for row in report["rows"].values() for figures in row.values()):
        sys.exit("Some results are wrong.")


if __name__ == "__main__":
    main()
