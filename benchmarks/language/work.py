"""What is timed of a model from a GGUF file. The peer that checks it has the weights in floats."""

import functools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from ..models.work import Call, Generate, Work
from ..timing import clock, has_settled, median_seconds
from . import start_up
from .random_blocks import read_back
from .steps import StepLog

_BUDGET = 1.0  # Seconds for a row. The host sets the pace, and varies from call to call.
_STEPS, _CALLS = 8, 25  # How many of each a median is taken over.
_REPEATED = 3  # The token that a text is made of when every guess is to be right.


@functools.lru_cache(1)
def _expanded(path: Path, device: str) -> Any:
    model = read_back(path, torch.float16, device)
    torch.cuda.empty_cache()  # Many workers share the GPU.
    return model


def _load(device: str, path: Path) -> Any:
    if device != "webgpu":
        return _expanded(path, device)
    import torch_webgpu_ops as wg

    return wg.load_gguf(path)


class Decode(Generate):
    """It gives the time of a token, with all of the call counted."""

    def __init__(self, device: str, path: Path, prompt: torch.Tensor, tokens: int, **options: Any) -> None:
        super().__init__(device, _load(device, path), prompt, tokens, **options)
        self._path, self._is_ours = path, device == "webgpu"

    def start(self, mode: str) -> Call:
        """The peer only scores our tokens, so its own result need only have the prompt and the length."""
        if self._is_ours:
            return super().start(mode)
        return lambda: torch.nn.functional.pad(self._prompt, (0, self._options["max_new_tokens"]))

    def time(self, call: Call) -> float:
        return median_seconds(call, _BUDGET)


class Prefill(Decode):
    """It gives the time of a token of the prompt."""

    def is_warm(self, times: list[float], mode: str) -> bool:
        return has_settled(times)

    def time(self, call: Call) -> float:
        return super().time(call) / self._prompt.shape[1]


class AtDepth(Decode):
    """It takes off the time of the prompt."""

    def time(self, call: Call) -> float:
        options = self._options | {"min_new_tokens": 1, "max_new_tokens": 1}
        prefill = median_seconds(lambda: self._model.generate(self._prompt, **options), _BUDGET / 4)
        return (super().time(call) - prefill) * self.count / (self.count - 1)


class HostShare(Prefill):
    """It takes off the waits for the GPU, and what transformers does before it calls a decoding loop."""

    def time(self, call: Call) -> float:
        from torch_webgpu_ops.gpu.context import current_gpu

        def without_waits(**options: Any) -> float:
            native = current_gpu().native
            before = native.waited
            seconds = clock(lambda: self._model.generate(self._prompt, **self._options, **options))
            return seconds - (native.waited - before)

        def no_loop(model: Any, input_ids: torch.Tensor, **_: Any) -> torch.Tensor:
            return input_ids

        return statistics.median(
            without_waits() - without_waits(custom_generate=no_loop) for _ in range(_CALLS)
        )


class NewProcess(Decode):
    """Each call is a process. The one that warms up leaves the shaders on disk."""

    def start(self, mode: str) -> Call:
        return self._run_process if self._is_ours else super().start(mode)

    def _run_process(self) -> torch.Tensor:
        checkout = Path(sys.modules["torch_webgpu_ops"].__file__).parents[1]
        ids = map(str, self._prompt[0].tolist())
        command = [sys.executable, "-P", start_up.__file__, self._path, "--prompt", *ids]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(checkout), *sys.path])}
        process = subprocess.run(command, capture_output=True, text=True, env=variables)
        if process.returncode:
            raise RuntimeError(f"the new process failed: {process.stderr.strip().splitlines()[-1:]}")
        report = json.loads(process.stdout)
        self._seconds = report["after the imports"]
        return torch.tensor(report["tokens"])

    def time(self, call: Call) -> float:
        call()
        return self._seconds


class Steps(Work):
    """It gives the sum of the times of a step's kernels, and its logits are checked.

    One token is forced again and again, so that every guess is right. That happens on the CPU, where the
    prompt is, which leaves the GPU nothing but the steps.
    """

    def __init__(self, device: str, path: Path, prompt: int, size: int) -> None:
        self._model, self._size, self._is_ours = _load(device, path), size, device == "webgpu"
        self._prompt = torch.full((1, prompt), _REPEATED, device="cpu" if self._is_ours else device)
        self._lookup = size - 1 if self._is_ours and size > 1 else None

    def start(self, mode: str) -> Call:
        return self._generate

    def is_warm(self, times: list[float], mode: str) -> bool:
        return True

    def _generate(self, *processors: StepLog) -> torch.Tensor:
        outputs = self._model.generate(
            self._prompt,
            max_new_tokens=(_STEPS + 2) * self._size + 2,
            prompt_lookup_num_tokens=self._lookup,
            prefix_allowed_tokens_fn=lambda *_: [_REPEATED],
            logits_processor=list(processors),
            return_dict_in_generate=True,
            output_logits=True,
        )
        return torch.cat(outputs.logits)

    def time(self, call: Call) -> float:
        import torch_webgpu_ops as wg

        with wg.trace(timed=True) as calls:
            self._generate(log := StepLog(calls))
        times = [step.gpu_seconds for step in log.steps[1:] if step.tokens == self._size]
        if len(times) < _STEPS:
            raise RuntimeError(f"only {len(times)} steps gave {self._size} tokens")
        return statistics.median(times)
