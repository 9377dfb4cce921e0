"""Keeps torch's autograd engine working once it has our device, which it did not expect.

It finds streams for one accelerator only, which is any outside device, and fails an assertion on a gradient
of the one that ours displaces. Compiled autograd walks the same graph and asks for no stream.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.autograd.graph import GradientEdge

from .. import signals, torch_private
from ..device.displaced import DISPLACED, is_in_use
from ..device.guard import raise_taken
from ..gpu.context import raise_pending_faults
from .table import T, Theirs, around, replaces

_Roots = Sequence[torch.Tensor | GradientEdge]
_lock = threading.RLock()  # Compiled autograd is on for the whole process, so passes take turns.


@signals.contextmanager
def _on_this_thread() -> Iterator[None]:
    with torch.autograd.set_multithreading_enabled(False):
        yield


def _reaches(roots: _Roots, kind: str) -> bool:
    """Whether any gradient on the way from these tensors or edges lies on a device of this kind."""
    nodes = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        if any(gradient.device.type == kind for gradient in torch_private.gradients_into(node)):
            return True
        fresh = {following for following, _ in node.next_functions} - seen
        seen |= fresh
        nodes += fresh
    return any(isinstance(root, torch.Tensor) and root.device.type == kind for root in roots)


def _run_without_streams(backward: Callable[[], T], kind: str) -> T:
    getattr(torch, kind).synchronize()  # The engine would have waited for the streams of the forward pass.
    try:
        with torch_private.compiled_autograd(lambda graph: graph):
            return backward()
    except NotImplementedError as refusal:
        refusal.add_note(
            f"After register_device(), torch runs a backward pass on {kind} only through compiled "
            "autograd. If that is what refuses this one, run it in a process of its own."
        )
        raise


@around(
    "torch.autograd:_engine_run_backward",
    reason="It has no thread for this device, loses a hook's exception, and cannot find CUDA's streams.",
)
def backward_engine(engine: Theirs[T], roots: _Roots, *args: object, **kwargs: object) -> T:
    if not torch_private.is_watched():  # The compiler runs backward passes too, on tensors with no values.
        raise_pending_faults()  # Or the gradients of a bad batch would be added to those of good ones.
    backward = functools.partial(engine, roots, *args, **kwargs)
    try:
        with _on_this_thread():
            if not (kind := next(filter(is_in_use, DISPLACED), None)):
                return backward()
            with _lock:
                return _run_without_streams(backward, kind) if _reaches(roots, kind) else backward()
    except SystemError as fault:  # The engine has failed, and finds no exception.
        failure = fault
    raise_taken()
    raise failure


def _before_step(*_: object) -> None:
    """Seldom waits: the backward pass has checked the indices, and torch's own gradients add no others."""
    if not torch.compiler.is_compiling():
        raise_pending_faults()


@replaces(
    "torch.optim.optimizer:register_optimizer_step_pre_hook",
    reason="A bad index is found late, and no optimizer may change a weight meanwhile.",
)
def optimizer_steps(register: Theirs[T]) -> Theirs[T]:
    register(_before_step)
    return register
