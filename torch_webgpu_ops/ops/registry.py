"""Makes an op's parts into `torch.ops.webgpu.<name>`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..runtime.execute import execute
from ..runtime.explanation import Explanation, explain_request
from ..runtime.opaque import opaque
from ..runtime.request import Request

LIBRARY = torch.library.Library("webgpu", "DEF")


@dataclass(frozen=True)
class Op:
    """`validate` and `reference` take the op's own arguments."""

    name: str
    validate: Callable[..., Request]  # Reads no tensor's data, so it serves fake tensors too.
    reference: Callable[..., Any] | None  # A user's kernel has none, and so no fallback.
    check_values: Callable[[Request], None] | None = None
    # Under `vmap`: (batch size, which arguments have it as a first axis, *arguments) -> those of one call.
    fold: Callable[..., Sequence[Any] | None] | None = None

    def request(self, /, *args: Any, **kwargs: Any) -> Request:
        try:
            return self.validate(*args, **kwargs)
        except InvalidArgumentError as fault:
            raise InvalidArgumentError(f"{self.name}: {fault}") from None

    @opaque
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        request = self.request(*args, **kwargs)
        if self.check_values:
            self.check_values(request)
        return _unwrap(execute(request, self.reference and (lambda: _wrap(self.in_torch(*args, **kwargs)))))

    def in_torch(self, *args: Any, **kwargs: Any) -> Any:
        assert self.reference is not None
        if self.check_values:
            self.check_values(self.request(*args, **kwargs))
        return _unwrap([result.contiguous() for result in _wrap(self.reference(*args, **kwargs))])

    def batched(self, info: Any, dims: Sequence[int | None], /, *args: Any, **kwargs: Any) -> Any:
        """Under `vmap`: one call if the op can fold the new axis in, and else a call for each slice."""
        op = getattr(torch.ops.webgpu, self.name)
        args = tuple(
            arg if dim is None else arg.movedim(dim, 0) for arg, dim in zip(args, dims, strict=False)
        )
        mapped = [dim is not None for dim in dims][: len(args)]

        def slice_at(index: int) -> list[Any]:
            return [arg[index] if is_mapped else arg for arg, is_mapped in zip(args, mapped, strict=True)]

        shapes = self.request(*slice_at(0), **kwargs).output_shapes
        if self.fold and (folded := self.fold(info.batch_size, mapped, *args)):
            results = [
                out.reshape(info.batch_size, *shape)
                for out, shape in zip(_wrap(op(*folded, **kwargs)), shapes, strict=True)
            ]
        else:
            slices = (_wrap(op(*slice_at(index), **kwargs)) for index in range(info.batch_size))
            results = [torch.stack(parts) for parts in zip(*slices, strict=True)]
        return _unwrap(results), _unwrap([0] * len(results))

    def fake(self, /, *args: Any, **kwargs: Any) -> Any:
        return _unwrap(self.request(*args, **kwargs).empty_outputs())


OPS: dict[str, Op] = {}
_listeners: list[Callable[[Op], None]] = []


def _wrap(results: Any) -> Any:
    return results if isinstance(results, tuple) else (results,)


def _unwrap(results: Any) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def register(op: Op, signature: str) -> None:
    LIBRARY.define(op.name + signature, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(op.name, op.run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"webgpu::{op.name}", op.fake, lib=LIBRARY)
    torch.library.register_vmap(f"webgpu::{op.name}", op.batched, lib=LIBRARY)
    OPS[op.name] = op
    for listener in _listeners:
        listener(op)


def for_each_op(listener: Callable[[Op], None]) -> None:
    """Calls it for the ops that there are, and for those loaded later."""
    _listeners.append(listener)
    for op in OPS.values():
        listener(op)


def register_gradient(name: str, save: Callable[..., None] | None, backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(f"webgpu::{name}", backward, setup_context=save, lib=LIBRARY)


def name_of(op: Any) -> str:
    return str(op).removeprefix("webgpu.").removesuffix(".default")


def explain(op: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which variant `op(*args, **kwargs)` would run, and why the others lose. Runs nothing."""
    name = name_of(op)
    if name not in OPS:
        raise InvalidArgumentError(
            f"explain: op is {op!r}; expected one of torch.ops.webgpu.{{{', '.join(OPS)}}}"
        )
    return explain_request(OPS[name].request(*args, **kwargs))
