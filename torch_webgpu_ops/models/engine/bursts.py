"""Several tokens for each submit, while no code but transformers' own runs between them.

A burst is some steps, each with the choice that follows it, and one read. The next is queued before the host
waits for the last. What comes after the token that ends the text is left unfinished.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ...compiler.replay.chain import Chain, Started
from ...compiler.replay.runner import forgive
from ...device.transfer import start_download
from ...errors import BadIndexError, InvalidArgumentError
from ...gpu.context import current_gpu
from .sampling import IDS, TOKENS, TOO_MANY_TIES, Sampler
from .stepping import StepChain, Stepper

_LONGEST = 4  # A longer burst saves the host little more.
_RAMP = 12  # A burst grows by a step with so many tokens, so that a short text wastes little.
_SHARE_OF_BUDGET = 0.04  # About 2 ms at the GPU's peak. A slower step hides the host's work by itself.


class _Token(NamedTuple):
    step: Started
    choice: Started


class _Burst(NamedTuple):
    tokens: list[_Token]
    arrival: Callable[[], torch.Tensor]


class Bursts:
    """It yields columns of tokens on the CPU. Leaving the block ends the text at the last of them."""

    def __init__(self, stepper: Stepper, sampler: Sampler, ids: torch.Tensor, done: int, left: int) -> None:
        """`done` tokens have been generated, and `left` more may be. It is empty if either has no chain."""
        self._stepper, self._sampler, self.ids = stepper, sampler, ids
        self._steps = stepper.chain()
        self._choices = self._steps and sampler.chain(ids)
        self._done, self._left = done, left
        self._queued = self._accepted = 0
        self._last: _Token | None = None  # The last that was yielded.

    def __enter__(self) -> Iterator[torch.Tensor]:
        return self._columns(self._steps, *self._choices) if self._steps and self._choices else iter(())

    def __exit__(self, *_: object) -> None:
        if self._last:
            self._stepper.accept(self._last.step, self._accepted)
            self.ids = self._sampler.accept(self._last.choice)
        elif self._queued:
            self._stepper.take_back()
        if self._queued > self._accepted:
            forgive()

    def _columns(self, steps: StepChain, choices: Chain, choice: object) -> Iterator[torch.Tensor]:
        tokens, bursts = _tokens(steps, choices, choice, min(self._left, steps.most)), deque[_Burst]()
        affordable = _SHARE_OF_BUDGET * current_gpu().stream.budget / steps.first.call.cost
        while True:
            while len(bursts) < 2:
                length = min(1 + (self._done + self._queued) // _RAMP, _LONGEST, max(int(affordable), 1))
                if not (burst := self._queue(tokens, length)):
                    break
                bursts.append(burst)
            if not bursts:
                return
            burst = bursts.popleft()
            try:
                columns = burst.arrival()
            except (BadIndexError, InvalidArgumentError):
                return  # The text may end before the step at fault. If not, that step is run again alone.
            for token, column, listed in zip(burst.tokens, columns.unbind(), columns.tolist(), strict=True):
                if [TOO_MANY_TIES] in listed:
                    return
                self._last, self._accepted = token, self._accepted + 1
                yield column

    def _queue(self, tokens: Iterator[_Token | None], length: int) -> _Burst | None:
        burst, sources = [], []
        for token in itertools.islice(tokens, length):
            self._queued += 1
            if token:
                storage, dtype, (offset, shape, *_) = token.choice.returned(TOKENS)
                burst.append(token)
                sources.append((token.choice.made[storage], offset))
        return _Burst(burst, start_download(sources, shape, dtype)) if burst else None


def _tokens(steps: StepChain, choices: Chain, choice: object, most: int) -> Iterator[_Token | None]:
    """Queues a step and a choice for each that is asked for. None is a last step whose choice was refused."""
    step: Started | None = steps.first
    while step:
        choices.feed(choice, "logits", step, -1)
        if not (chosen := choices.run()):
            yield None
            return
        yield _Token(step, chosen)
        choices.feed(choice, "input_ids", chosen, IDS)
        steps.chain.feed(steps.state, "input_ids", chosen, IDS)
        most -= 1
        step = steps.chain.run() if most else None
