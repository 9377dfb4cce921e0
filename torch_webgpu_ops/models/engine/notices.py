"""Tells the user, once for each model and reason, that `generate()` is slower than it could be."""

import warnings

import torch

NOTICES = "_webgpu_notices"  # An optimized model's attribute: the warnings that it has given.


def warn_once(model: torch.nn.Module, reason: str) -> None:
    if reason not in (notices := getattr(model, NOTICES)):
        notices.add(reason)
        warnings.warn(f"generate() takes a slower path: {reason}", stacklevel=2)
