"""Steps that run guessed tokens too, and so have the next logits ready for as long as the guesses are right.

Tokens are still chosen one at a time from the model's own logits. So guesses change no text and no
distribution, and processors, criteria and streamers never meet one.
"""

from typing import TYPE_CHECKING, Any

import torch

from ...compiler.replay.runner import Replay
from ...errors import NoVariantError
from .drafts import Drafter, positions_of
from .notices import warn_once
from .step import CONVENTIONS, Step, forward
from .stepping import Stepper

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

_LONGEST_PAUSE = 16  # In tokens.


class SpeculativeStepper(Stepper):
    """It takes a text of one row. Every check has as many tokens, so that one program serves all."""

    def __init__(
        self, model: "PreTrainedModel", config: "GenerationConfig", kwargs: dict[str, Any], drafter: Drafter
    ) -> None:
        super().__init__(model, config, kwargs)
        self._drafter = self.enter_context(drafter)
        self._checker: Replay[PreTrainedModel, Step] | None = Replay(forward, model, CONVENTIONS)
        self._last_start = min(config.max_length - 1, positions_of(model)) - drafter.most
        self._text: list[int] = []
        self._guesses: list[tuple[int, torch.Tensor]] = []  # Each with the logits that follow it.
        self._checked: tuple[int, torch.Tensor] | None = None  # The text's length then, and the text now.
        self._pause = self._misses = 0
        self._wants_check = False

    def first(self, input_ids: torch.Tensor) -> torch.Tensor:
        self._text = input_ids.tolist()[0]
        return super().first(input_ids)

    def note(self, tokens: torch.Tensor) -> None:
        self._text.append(int(tokens))

    def queue(self, input_ids: torch.Tensor, may_run_again: bool) -> None:
        if not self._wants_check:
            super().queue(input_ids, may_run_again)

    def chain(self) -> None:
        """Any token may lead to a guess, and the steps queued after it would be wasted."""

    def look_again(self) -> None:
        super().look_again()
        if self._checker and not self._checker.is_current():
            self.take_back()

    def next(self, input_ids: torch.Tensor) -> torch.Tensor:
        if self._checked and self._guesses and self._guesses[0][0] == self._text[-1]:
            self._checked = self._checked[0], input_ids
            self.rewind(input_ids.shape[1])
            return self._guesses.pop(0)[1]
        self._settle()
        self._pause = max(self._pause - 1, 0)
        is_open = self._checker and self._replay and not self._pause and len(self._text) <= self._last_start
        self._wants_check = bool(is_open and self._drafter.has_guess(self._text))
        # A step that is queued already costs nothing more, so the check waits for the next token.
        if self._wants_check and not self._ahead:
            try:
                return self._check(input_ids)
            except NoVariantError as refusal:
                self._checker, self._wants_check = None, False
                warn_once(self.model, f"no tokens are drafted for the model, because {refusal}")
        return super().next(input_ids)

    def _check(self, input_ids: torch.Tensor) -> torch.Tensor:
        assert self._checker
        most, length = self._drafter.most, len(self._text)
        self.reserve(most + 1)
        if not (self._preallocated and self._preallocated.is_whole):
            raise NoVariantError("its cache cannot take tokens back")
        if not self._step.is_text:
            raise NoVariantError("it has other inputs than a text")
        guesses = (self._drafter.guess(self._text, input_ids, most) + self._text[-1:] * most)[:most]
        longer = torch.cat([input_ids, torch.tensor([guesses], device=input_ids.device)], 1)
        self._take(longer, is_scored=True)
        logits, *later = self._checker.run_undoably(self._step)
        self._note_run(longer)
        self.rewind(length)
        self._guesses, self._checked = list(zip(guesses, later, strict=True)), (length, input_ids)
        return logits

    def _settle(self) -> None:
        """Gives up the guesses that are left."""
        checked, guesses, self._checked, self._guesses = self._checked, self._guesses, None, []
        if not (checked and self._checker):
            return
        length, input_ids = checked
        if guesses and not self._only_appended(self._checker):
            # Other state, such as an n-gram layer's past, is at the last guess. The right ones run again.
            self._checker.swap()
            self.seen, self._sized = length - 1, self._sized - 1
            super().next(input_ids)
        self._drafter.learn(accepted := input_ids.shape[1] - length)
        self._misses = 0 if accepted else self._misses + 1
        self._pause = min(2**self._misses, _LONGEST_PAUSE)

    def take_back(self) -> None:
        super().take_back()
        self._settle()
