"""What happens when a valid call has no kernel."""

import re
import warnings

from ..errors import NoVariantError
from .custom_ops import Op
from .settings import Settings
from .traces import TracedCall

_warned: set[tuple[str, str]] = set()


def permit_fallback(op: str, reason: str, settings: Settings) -> None:
    """Returns if torch may compute the call instead."""
    policy = settings.fallback_policy
    if policy == "error":
        raise NoVariantError(f"{op}: no kernel takes this call: {reason}") from None
    settings.announce([TracedCall(op, None, reason)])
    kind = (op, re.sub(r"\b\d+\b", "", reason))  # Other sizes are not another reason.
    if policy == "warn" and kind not in _warned:
        _warned.add(kind)
        warnings.warn(f"{op} falls back to torch on the CPU: {reason}", stacklevel=2)


def require_reference(op: Op, reason: str) -> None:
    if op.reference is None:
        raise NoVariantError(f"{op.name}: no kernel takes this call, and torch has no such op: {reason}")


def refuse_if_forced(op: str, reason: str, settings: Settings) -> None:
    if settings.variant is not None:
        raise NoVariantError(f"{op}: the forced variant does not apply: {reason}") from None
