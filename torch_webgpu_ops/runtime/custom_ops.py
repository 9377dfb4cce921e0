"""The ops under `torch.ops.webgpu`, as all three ways in see them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .. import torch_private
from ..errors import InvalidArgumentError
from ..ir.graph import Graph
from ..ir.job import Job
from ..ir.splitting import Cut
from ..ir.step import Step
from ..ir.target import Target
from ..ir.view import View

T = TypeVar("T")
Attrs = Mapping[str, Any]
Shapes = Sequence[Sequence[int] | None]  # An input may be absent.
OutputShapes = Sequence[Sequence[int]]
Cuts = Callable[[Shapes, OutputShapes, Attrs], Iterable[Cut]]
Results = torch.Tensor | tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Request:
    """A valid call, in the terms of the op's manifest."""

    op: str
    tensors: Sequence[torch.Tensor | None]
    attrs: Attrs
    output_shapes: OutputShapes
    cuts: Cuts = lambda *_: ()
    output_dtypes: Sequence[torch.dtype] = ()  # If it is empty, all have the dtype of the first tensor.

    def outputs(self) -> list[tuple[Sequence[int], torch.dtype]]:
        first = self.tensors[0]
        assert first is not None
        dtypes = self.output_dtypes or [first.dtype] * len(self.output_shapes)
        return list(zip(self.output_shapes, dtypes, strict=True))

    def add_to(
        self,
        graph: Graph,
        inputs: Sequence[View | None],
        outputs: Sequence[View],
        attrs: Attrs,
        jobs: tuple[Job, ...] = (),
    ) -> None:
        """Adds the kernel. The views and attributes stand for the request's, and may be symbolic."""
        cuts = self.cuts([view and view.shape for view in inputs], [view.shape for view in outputs], attrs)
        graph.add_kernel(Step(self.op, jobs, tuple(inputs), tuple(outputs), attrs), cuts)


@dataclass(frozen=True)
class Op:
    """`validate` and `reference` take the op's own arguments."""

    name: str
    validate: Callable[..., Request]  # It reads no tensor's data, so it serves fake tensors too.
    reference: Callable[..., Results] | None  # A user's kernel has none, and so no fallback.
    check_values: Callable[[Request], None] | None = None
    # Under `vmap`: (batch size, which arguments have it as a first axis, *arguments) -> those of one call.
    fold: Callable[..., Sequence[object] | None] | None = None
    # On the device this replaces `check_values`. It gives the arguments, as copies that report bad values.
    checked_on_device: Callable[..., tuple[torch.Tensor | None, ...]] | None = None

    def request(self, /, *args: object, **kwargs: object) -> Request:
        try:
            return self.validate(*args, **kwargs)
        except InvalidArgumentError as fault:
            raise InvalidArgumentError(f"{self.name}: {fault}") from None

    def require_variant(self, target: Target) -> None:
        if self.name in public_names():  # Nobody calls a private op, so a forced variant is another's.
            target.require_variant(self.name)

    def in_torch(self, *args: object, **kwargs: object) -> Results:
        assert self.reference is not None
        if self.check_values:
            self.check_values(self.request(*args, **kwargs))
        return as_returned([result.contiguous() for result in as_tuple(self.reference(*args, **kwargs))])


OPS: dict[str, Op] = {}
_listeners: list[Callable[[Op], None]] = []


def public_names() -> list[str]:
    return [name for name in OPS if not name.startswith("_")]


def as_tuple(results: torch.Tensor | Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return (results,) if isinstance(results, torch.Tensor) else results


def as_returned(results: Sequence[T]) -> T | tuple[T, ...]:
    return results[0] if len(results) == 1 else tuple(results)


def pulled_back(
    function: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor], grad: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Returns the gradients of the tensors, even inside an op's kernel, where autograd is switched off."""
    with torch.enable_grad(), torch_private.excluding_key(torch.DispatchKey.AutogradFunctionality, False):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        return torch.autograd.grad(function(*leaves), leaves, grad, materialize_grads=True)


def announce(op: Op) -> None:
    OPS[op.name] = op
    for listener in _listeners:
        listener(op)


def for_each_op(listener: Callable[[Op], None]) -> None:
    """Calls the listener for the ops that there are, and for those loaded later."""
    _listeners.append(listener)
    for op in OPS.values():
        listener(op)
