"""Tells torch about the device, through its experimental hooks for back ends written in Python."""

import functools
import warnings
from typing import Any

import torch

from .. import torch_private
from ..errors import WebGPUError
from ..lowering.aten.decomposed import CORRECTED, GRADIENTS
from ..lowering.aten.pointwise import random
from ..lowering.stand_ins import STAND_INS
from ..lowering.table import LOWERINGS, variants
from ..runtime.custom_ops import for_each_op
from ..runtime.opaque import opaque
from . import (
    allocation,
    autocast,
    collectives,
    copying,
    counted,
    ctc,
    dispatch,
    draws,
    linalg,
    lists,
    module,
    overrides,
    queries,
    recurrent,
    views,
)
from .displaced import DISPLACED
from .eager import Kernel
from .guard import Guard
from .storage import NAME, as_bytes, is_ours
from .transfer import upload

_KEY, _AUTOGRAD_KEY = "PrivateUse1", "AutogradPrivateUse1"


@functools.cache  # A registration lasts as long as its library.
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def implement(op: torch_private.OpOverload, kernel: Kernel, key: str = _KEY, **options: bool) -> None:
    _library(op.namespace).impl(op, opaque(kernel) if hasattr(kernel, "__code__") else kernel, key, **options)


def _restore(storage: Any, location: str) -> torch.UntypedStorage | None:
    return upload(as_bytes(storage)).untyped_storage() if is_ours(location) else None


def _start_engine() -> None:
    """Runs autograd's first pass now, since it starts a thread for each device, and then refuses a fork."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()


def register() -> None:
    if (taken := torch.device("privateuseone").type) != "privateuseone":
        raise WebGPUError(f"torch has room for one outside device, and {taken!r} has taken it")
    if displaced := torch.accelerator.current_accelerator():
        DISPLACED.append(displaced.type)
    if displaced is None or not torch.get_device_module(displaced).device_count():
        _start_engine()
    module.manual_seed(torch.initial_seed())
    torch_private.set_up_device(NAME, module, device_guard=Guard())
    lowered = [op for op in LOWERINGS if op.namespace != "webgpu"]
    with_variants = {*lowered, *(other for op in lowered for other in variants(op))}
    kernels = {op: dispatch.lowered(op) for op in with_variants}
    kernels |= {op: dispatch.random(op, keyed) for op, keyed in random.KEYED.items()}
    kernels |= allocation.KERNELS | copying.KERNELS | queries.KERNELS | views.KERNELS
    kernels |= (
        counted.KERNELS | ctc.KERNELS | draws.KERNELS | linalg.KERNELS | lists.KERNELS | collectives.KERNELS
    )
    # Our collectives replace torch's own, which would look for a back end of this device's.
    warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel.*c10d::.*PrivateUse1")
    for op, kernel in kernels.items():
        implement(op, kernel)
    for op, kernel in (overrides.KERNELS | recurrent.KERNELS).items():
        implement(op, kernel)
        implement(op, kernel, _AUTOGRAD_KEY)
    for op, in_parts in STAND_INS.items():
        kernel, for_autograd = dispatch.in_one_piece(op, in_parts)
        implement(op, kernel)
        implement(op, for_autograd, _AUTOGRAD_KEY, with_keyset=True)
    for op, kernel in GRADIENTS.items():
        implement(op, kernel, _AUTOGRAD_KEY)
    for op, kernel in CORRECTED.items():
        torch_private.add_python_kernel(op, torch.DispatchKey.AutogradPrivateUse1, kernel)
    for_each_op(lambda op: implement(getattr(torch.ops.webgpu, op.name).default, dispatch.custom(op)))
    _library("_").fallback(dispatch.without_kernel, _KEY)
    for layout in ("Sparse", "SparseCsr", "Quantized"):
        _library("_").fallback(dispatch.without_layout, layout + _KEY)
    _library("_").fallback(torch.library.fallthrough_kernel, autocast.KEY)
    for op, kernel in autocast.KERNELS.items():
        implement(op, kernel, autocast.KEY)
    torch.serialization.register_package(15, lambda storage: None, _restore)
