"""Keeps torch's autograd engine working once it has our device, which it did not expect.

It finds streams for one accelerator only, which is any outside device, and fails an assertion on a gradient
of the one that ours displaces. Compiled autograd walks the same graph and asks for no stream.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import torch_private
from .guard import raise_taken
from .signals import hold_signals

_lock = threading.RLock()  # Compiled autograd is switched on for the whole process.


def _reaches(roots: Sequence[Any], kind: str) -> bool:
    """Whether any gradient on the way from these tensors or edges lies on a device of this kind."""
    accelerator = getattr(torch, kind)
    if not getattr(accelerator, "is_initialized", accelerator.is_available)():
        return False
    nodes = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen = {None, *nodes}
    for node in filter(None, nodes):
        if any(gradient.device.type == kind for gradient in torch_private.gradients_into(node)):
            return True
        fresh = {following for following, _ in node.next_functions} - seen
        seen |= fresh
        nodes += fresh
    return any(isinstance(root, torch.Tensor) and root.device.type == kind for root in roots)


def _run_without_streams(backward: Callable[[], Any], kind: str) -> Any:
    getattr(torch, kind).synchronize()  # The engine would have waited for the streams of the forward pass.
    try:
        with _lock, torch_private.compiled_autograd(lambda graph: graph):
            return backward()
    except NotImplementedError as refusal:
        refusal.add_note(
            f"After register_device(), torch runs a backward pass on {kind} only through compiled "
            "autograd. If that is what refuses this one, run it in a process of its own."
        )
        raise


def start_engine() -> None:
    """Its first pass starts a thread for each device that there is, and then refuses to run after a fork."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()


def adapt_engine(displaced: str | None) -> None:
    """`displaced` is the process's accelerator until now, such as "cuda"."""
    engine = torch_private.run_backward

    @functools.wraps(engine)
    def run_backward(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        backward = functools.partial(engine, roots, *args, **kwargs)
        hold_signals()  # If another thread has registered the device.
        try:
            with torch.autograd.set_multithreading_enabled(False):  # It may have no thread for our device.
                if displaced and _reaches(roots, displaced):
                    return _run_without_streams(backward, displaced)
                return backward()
        except SystemError as fault:  # The engine has failed, and finds no exception.
            failure = fault
        raise_taken()
        raise failure

    torch_private.replace("run_backward", run_backward)
