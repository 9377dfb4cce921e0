"""Beam search: transformers' own loop keeps the beams, and the model's steps are replayed."""

from types import SimpleNamespace
from typing import Any

import torch

from ...device.storage import NAME
from .stepping import Stepper


def _dense(values: torch.Tensor) -> torch.Tensor:
    return values.to(NAME, copy=True, memory_format=torch.contiguous_format)


class BeamModel:
    """What that loop gets in place of the model. It answers the calls that concern a step."""

    def __init__(self, stepper: Stepper, runs_users_code: bool) -> None:
        self._stepper, self._runs_users_code = stepper, runs_users_code

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stepper.model, name)

    def _prefill(self, input_ids: torch.Tensor, *_: object, **__: object) -> SimpleNamespace:
        return SimpleNamespace(logits=self._stepper.first(_dense(input_ids))[:, None])

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **_: object) -> dict[str, torch.Tensor]:
        return {"input_ids": input_ids}

    def __call__(self, input_ids: torch.Tensor, **_: object) -> SimpleNamespace:
        if self._runs_users_code:
            self._stepper.look_again()
        return SimpleNamespace(logits=self._stepper.next(_dense(input_ids))[:, None])

    def _update_model_kwargs_for_generation(self, *_: object, **__: object) -> dict[str, object]:
        return self._stepper.model_kwargs

    def _reorder_cache(self, cache: object, order: torch.Tensor) -> object:
        self._stepper.reorder(_dense(order))
        return cache
