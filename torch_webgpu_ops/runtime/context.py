"""Every setting that a program may depend on. Each way in begins its signatures with the one object."""

from dataclasses import dataclass

import torch
from torch import are_deterministic_algorithms_enabled, get_default_dtype

from ..cache import Cache
from ..gpu.context import current_gpu
from ..ir.target import Target
from ..planner.manifest.catalog import Catalog
from ..planner.profile import DeviceProfile
from .settings import Settings, current_settings


@dataclass(frozen=True, eq=False)
class Context:
    """Equal settings give the same object, so a signature hashes it by identity."""

    profile: DeviceProfile
    catalog: Catalog
    variant: str | None
    default_dtype: torch.dtype
    is_deterministic: bool

    def target(self) -> Target:
        """Returns a new target, which serves the making of one program."""
        return Target(self.profile, self.catalog, self.variant)


_INTERNED = Cache[Context](64)


def context_of(profile: DeviceProfile, settings: Settings) -> Context:
    dtype, is_deterministic = get_default_dtype(), are_deterministic_algorithms_enabled()
    values = profile, settings.catalog, settings.variant, dtype, is_deterministic
    return _INTERNED[values] or _INTERNED.put(values, Context(*values))


def current_context() -> Context:
    return context_of(current_gpu().profile, current_settings())
