"""Hides kernels from torch.compile's tracer, through a private API of torch's."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def opaque(function: F) -> F:
    """After a graph break the tracer would take a kernel written in Python for more of the model.

    Unlike `torch.compiler.disable`, this imports nothing and adds nothing to a call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
