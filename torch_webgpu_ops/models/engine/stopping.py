"""Which rows of a batch have finished."""

import math
from typing import TYPE_CHECKING

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria

from .sampling import is_stock

if TYPE_CHECKING:
    from transformers import GenerationConfig, StoppingCriteriaList

Scores = tuple[torch.Tensor, ...] | None  # One tensor for each step, if the caller wants them.


def _pad_token(config: "GenerationConfig", criteria: "StoppingCriteriaList") -> int:
    """The first token that ends a text, unless the config names one."""
    if config.pad_token_id is not None:
        return int(config.pad_token_id)
    ends = next(criterion.eos_token_id for criterion in criteria if hasattr(criterion, "eos_token_id"))
    return int(torch.as_tensor(ends).flatten()[0])


class Stopper:
    """Transformers' own criteria look at a copy of the tokens on the CPU, so that they wait for nothing.

    The usual two are asked only when they may say yes: their small ops would take a tenth of a token's time.
    """

    def __init__(
        self, criteria: "StoppingCriteriaList", config: "GenerationConfig", input_ids: torch.Tensor
    ) -> None:
        self.config, self.prompt, self._criteria = config, input_ids, criteria
        self._host_ids, self.length = [input_ids.cpu()], input_ids.shape[1]
        self._on_host = [is_stock(criterion) for criterion in criteria]
        self.is_stock = all(self._on_host)
        self.finished = torch.zeros(len(input_ids), dtype=torch.bool, device="cpu")
        pads = len(input_ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.pad_token = _pad_token(config, criteria) if pads else None
        self.has_news = (
            False  # Whether the last tokens have finished a row in another way than by an end token.
        )
        self.end_tokens, self._ask_from = set[int](), math.inf
        for criterion in criteria:
            if type(criterion) is EosTokenCriteria:
                self.end_tokens.update(criterion.eos_token_id.flatten().tolist())
            elif type(criterion) is MaxLengthCriteria:
                limits = criterion.max_length, criterion.max_position_embeddings or math.inf
                self._ask_from = min(self._ask_from, *limits)
            else:
                self._ask_from = 0

    def add(self, tokens: torch.Tensor, input_ids: torch.Tensor | None, scores: Scores) -> bool:
        """Takes a column of new tokens, and tells whether all rows have finished now."""
        self._host_ids.append(tokens)
        self.length, self.has_news = self.length + 1, False
        if self.length < self._ask_from and not any(token in self.end_tokens for (token,) in tokens.tolist()):
            return False
        self._host_ids, before = [torch.cat(self._host_ids, -1)], self.finished.clone()
        for criterion, on_host in zip(self._criteria, self._on_host, strict=True):
            verdict = criterion(self._host_ids[0] if on_host or self.prompt.is_cpu else input_ids, scores)
            self.finished |= torch.as_tensor(verdict, device="cpu").bool()
        self.has_news = not self.end_tokens.issuperset(tokens[self.finished & ~before, 0].tolist())
        return bool(self.finished.all())
