"""The rows: a file, and a call of `generate()` on it."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..models import architectures
from ..models.rows import ModelRow
from ..models.work import Call, Generate
from ..timing import median_seconds

TABLE = "language"
MODELS = {"Llama-3.2-1B": architectures.LLAMA_1B, "Llama-3.1-8B": architectures.LLAMA_8B}
ENLARGED = {"Llama-3.1-8B": "Llama-3.2-1B"}  # Its file is filled with the other's blocks.
_NEAR_TIE = 5e-2
_SHORT_PROMPT = 16
_BUDGET = 2.0  # Seconds for a row. The host sets the pace, and varies from call to call.


@dataclass(frozen=True)
class Task:
    model: str
    kind: str
    prompt: int = _SHORT_PROMPT
    tokens: int = 256  # With one, it is the prompt that is timed.
    sampling: dict[str, Any] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        """The tokens before those that are timed."""
        return self.prompt if self.tokens > 1 and self.prompt > _SHORT_PROMPT else 0

    @property
    def name(self) -> str:
        work = "decode" if self.tokens > 1 else f"prefill of {self.prompt}"
        work += f" at depth {self.depth:,}" if self.depth else ""
        work += ", top-k {top_k}, top-p {top_p}".format(**self.sampling) if self.sampling else ""
        return f"{self.model} {self.kind}, {work}"

    def path(self, folder: Path) -> Path:
        return folder / f"{self.model}-{self.kind}.gguf"


TASKS = (
    *(Task("Llama-3.2-1B", kind) for kind in ("F16", "Q8_0", "Q4_0", "Q4_K_M")),
    Task("Llama-3.2-1B", "Q4_K_M", prompt=4096),
    Task("Llama-3.2-1B", "Q4_K_M", sampling={"top_k": 50, "top_p": 0.9}),
    *(Task("Llama-3.2-1B", kind, prompt=512, tokens=1) for kind in ("F16", "Q4_K_M")),
    Task("Llama-3.1-8B", "Q4_K_M"),
)


def load_expanded(path: Path, dtype: torch.dtype) -> Any:
    """By transformers alone, on the CPU."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=dtype)


class _FromFile(Generate):
    def __init__(self, task: Task, folder: Path, device: str) -> None:
        prompt = torch.randint(3, 1000, (1, task.prompt))
        if device == "webgpu":
            import torch_webgpu_ops as wg

            model = wg.load_gguf(task.path(folder))
        else:
            model = load_expanded(task.path(folder), torch.float16)
        super().__init__(device, model, prompt, task.tokens, **task.sampling)
        self._task = task

    def time(self, call: Call) -> float:
        seconds = median_seconds(call, _BUDGET)
        if not self._task.depth:
            return seconds / self._task.prompt if self.count == 1 else seconds
        one_token = self._options | {"min_new_tokens": 1, "max_new_tokens": 1}
        prefill = median_seconds(lambda: self._model.generate(self._prompt, **one_token), _BUDGET / 4)
        return (seconds - prefill) * self.count / (self.count - 1)


def catalog(tasks: tuple[Task, ...], folder: Path) -> list[list[ModelRow]]:
    """A worker for each, so that its first call is the first of a process."""
    row = functools.partial(ModelRow, tolerance=_NEAR_TIE, modes=("eager",), table=TABLE)
    return [[row(task.name, functools.partial(_FromFile, task, folder))] for task in tasks]
