"""Finds the model's steps in the trace of a call of `generate()`."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class ModelStep:
    gpu_seconds: float  # It is 0 unless the trace is timed.
    tokens: int = 1  # Those that were chosen from its logits.


class StepLog:
    """A logits processor. A token belongs to the last step if no attention has run since the one before."""

    def __init__(self, calls: list[Any]) -> None:
        self._calls, self._seen = calls, 0
        self.steps: list[ModelStep] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        fresh, self._seen = self._calls[self._seen :], len(self._calls)
        if any("attention" in call.op for call in fresh):
            self.steps.append(ModelStep(sum(call.gpu_seconds or 0 for call in fresh)))
        else:
            self.steps[-1].tokens += 1
        return scores
