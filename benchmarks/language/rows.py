"""The rows: a file, and a call of `generate()` on it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..models import architectures
from ..models.rows import ModelRow, smollm2_decoding
from ..models.work import Work
from . import work

TABLE, COSTS = "language", "costs"
MODELS = {"Llama-3.2-1B": architectures.LLAMA_1B, "Llama-3.1-8B": architectures.LLAMA_8B}
QWENS = {"Qwen3.5-2B": architectures.QWEN3_5, "Qwen3-8-of-32-experts": architectures.QWEN3_EXPERTS}
MODELS |= QWENS
RARER_KINDS = "Q4_1 Q5_1 Q2_K Q3_K IQ4_NL IQ4_XS MXFP4 IQ3_XXS IQ3_S IQ2_XXS IQ2_XS IQ2_S".split()
ENLARGED = {"Llama-3.1-8B": "Llama-3.2-1B"}  # Its file is filled with the other's blocks.
WITH, STEP = ", with ", ", the GPU's time for a step of "
_NEAR_TIE = 5e-2
_SHORT_PROMPT = 16


class _ReadsLastToken:
    """It waits for the token as a grammar does, and bars nothing."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        input_ids[0, -1].item()
        return scores


# A guess repeats a pair of tokens, so barring that makes every guess wrong. The bar has a cost of its own.
WAYS: dict[str, dict[str, Any]] = {
    "a processor that reads the last token": {"logits_processor": [_ReadsLastToken()]},
    "no pair repeated": {"no_repeat_ngram_size": 2},
    "no pair repeated, and lookup that never hits": {
        "no_repeat_ngram_size": 2,
        "prompt_lookup_num_tokens": 7,
    },
    "four beams": {"num_beams": 4},
}


def yardstick_of(name: str) -> str:
    """Returns the name of the row of ours that this one is set against, which is its own if there is none."""
    file, is_step, _ = name.partition(STEP)
    return f"{file}{STEP}1" if is_step else name.partition(WITH)[0]


@dataclass(frozen=True)
class Task:
    """A rate of tokens."""

    model: str
    kind: str
    prompt: int = _SHORT_PROMPT
    tokens: int = 256  # With one, it is the prompt that is timed.
    sampling: dict[str, Any] = field(default_factory=dict)
    batch: int = 1
    way: str = ""  # A key of WAYS.
    has_vocabulary: bool = False
    budget: str | None = None
    table = TABLE

    @property
    def depth(self) -> int:
        """The tokens before those that are timed."""
        return self.prompt if self.tokens > 1 and self.prompt > _SHORT_PROMPT else 0

    @property
    def name(self) -> str:
        what = "decode" if self.tokens > 1 else f"prefill of {self.prompt}"
        what += f" at depth {self.depth:,}" if self.depth else ""
        what += ", top-k {top_k}, top-p {top_p}".format(**self.sampling) if self.sampling else ""
        what += f", batch of {self.batch}" if self.batch > 1 else ""
        what += f" of {self.tokens} tokens" if self.budget else ""
        what += WITH + self.way if self.way else ""
        return f"{self.model} {self.kind}, {what}"

    @property
    def has_peer(self) -> bool:
        """Whether llama.cpp's programs can time the same work."""
        return self.table == TABLE and not self.way and not self.budget

    @property
    def has_many_rows(self) -> bool:
        """Whether its products are of the kind that matrix units speed up."""
        return self.tokens == 1 or self.batch > 1

    def path(self, folder: Path) -> Path:
        return folder / f"{self.model}-{self.kind}{'-vocabulary' * self.has_vocabulary}.gguf"

    def load(self, folder: Path, device: str) -> Work:
        options = self.sampling | WAYS.get(self.way, {})
        kind = work.AtDepth if self.depth else work.Decode if self.tokens > 1 else work.Prefill
        return kind(device, self.path(folder), self._ids(), self.tokens, **options)

    def _ids(self) -> torch.Tensor:
        return torch.randint(3, 1000, (self.batch, self.prompt))


@dataclass(frozen=True)
class Step(Task):
    table = COSTS

    @property
    def name(self) -> str:
        return f"{self.model} {self.kind}{STEP}{self.tokens}"

    def load(self, folder: Path, device: str) -> Work:
        return work.Steps(device, self.path(folder), self.prompt, self.tokens)


@dataclass(frozen=True)
class HostTime(Task):
    table = COSTS

    @property
    def name(self) -> str:
        return f"{self.model} {self.kind}, our own host time in a call for one token"

    def load(self, folder: Path, device: str) -> Work:
        return work.HostShare(device, self.path(folder), self._ids(), 1)


@dataclass(frozen=True)
class StartUp(Task):
    has_vocabulary: bool = True
    table = COSTS

    @property
    def name(self) -> str:
        return f"{self.model} {self.kind}, start-up: from the imports to the first token"

    def load(self, folder: Path, device: str) -> Work:
        return work.NewProcess(device, self.path(folder), self._ids(), 1)


_KINDS = "F16", "Q8_0", "Q4_0", "Q4_K_M"
_USUAL = "Llama-3.2-1B", "Q4_K_M"
TASKS = (
    *(Task("Llama-3.2-1B", kind) for kind in _KINDS),
    *(Task(*_USUAL, way=way) for way in WAYS),
    Task(*_USUAL, prompt=4096),
    Task(*_USUAL, sampling={"top_k": 50, "top_p": 0.9}),
    *(Task("Llama-3.2-1B", kind, prompt=512, tokens=1) for kind in _KINDS),
    *(Task(*_USUAL, batch=batch) for batch in (4, 16, 32)),
    *(Step(*_USUAL, tokens=tokens) for tokens in (1, 2, 4, 8)),
    HostTime(*_USUAL),
    StartUp(*_USUAL),
    Task("Llama-3.1-8B", "Q4_K_M"),
    Task("Llama-3.1-8B", "Q4_K_M", tokens=32, budget="4GiB"),  # Streaming makes a token ten times as slow.
    *(Task("Llama-3.2-1B", kind) for kind in RARER_KINDS),
    *(Task(model, "Q4_0", *sizes) for model in QWENS for sizes in ((), (512, 1))),
)


def compiled_rows() -> list[list[ModelRow]]:
    return [[replace(smollm2_decoding(), on_cpu=False)]]


def catalog(
    tasks: tuple[Task, ...], folder: Path, others: Callable[[], list[list[ModelRow]]]
) -> list[list[ModelRow]]:
    """A row shares a worker with its yardstick, since the host's speed varies between processes."""
    groups: dict[object, list[ModelRow]] = {}
    for task in tasks:
        load = functools.partial(task.load, folder)
        row = ModelRow(
            task.name, load, _NEAR_TIE, ("eager",), table=task.table, times_peer=False, budget=task.budget
        )
        groups.setdefault((task.path(folder), type(task), task.batch > 1), []).append(row)
    return [*groups.values(), *others()]
