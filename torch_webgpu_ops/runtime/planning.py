"""The plan cache, and how torch tensors look to the planner."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import InvalidArgumentError, NoVariantError
from ..planner.call import Call
from ..planner.layout import Layout
from ..planner.manifest import Manifest
from ..planner.plan import Plan
from ..planner.profile import DeviceProfile
from ..planner.selection import plan_call

_MAX_PLANS = 4096
_plans: dict[tuple[Any, ...], Plan | str] = {}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def cached_plan(
    manifest: Manifest,
    profile: DeviceProfile,
    inputs: tuple[Layout | None, ...],
    attrs: Mapping[str, Any],
    forced: str | None = None,
    outputs: tuple[Layout, ...] = (),
) -> Plan:
    """Raises NoVariantError if no variant applies."""
    # The repr tells 1 from 1.0 and 0.0 from -0.0, which a tuple would not.
    key = (manifest, profile, inputs, repr(attrs), forced, outputs)
    plan = _plans.get(key)
    if plan is None:
        try:
            plan = plan_call(Call.fit(manifest, profile, inputs, attrs, outputs), forced)
        except NoVariantError as refusal:
            plan = str(refusal)
        except InvalidArgumentError as fault:
            raise InvalidArgumentError(f"{manifest.name}: {fault}") from None
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[key] = plan
    if isinstance(plan, str):
        raise NoVariantError(plan)
    return plan
