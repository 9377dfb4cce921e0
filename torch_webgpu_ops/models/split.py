"""A frozen matrix that is larger than the GPU's largest buffer, in runs of rows that pass for the whole."""

from collections.abc import Callable
from typing import Any

import torch

from ..errors import InvalidArgumentError
from ..gpu.context import current_gpu
from ..lowering.table import aten, is_composite
from ..torch_private import make_wrapper, schema_of, tree_map_only


def rows_that_fit(rows: int, nbytes: int) -> int:
    """Of a matrix of so many rows and bytes. A part leaves room to be converted to a wider dtype."""
    largest = current_gpu().profile.limits["maxBufferSize"] // 16 * 16
    return rows if nbytes <= largest else max(largest // 4 // (nbytes // rows), 1)


class Split(torch.Tensor):
    """Its parts are float or packed. Products and lookups take them in turn, and other ops join them."""

    parts: list[torch.Tensor]
    is_transposed: bool

    def __new__(cls, parts: list[torch.Tensor], is_transposed: bool = False) -> Any:
        order, rows, width = (
            -1 if is_transposed else 1,
            sum(part.shape[0] for part in parts),
            parts[0].shape[1],
        )
        layout = (rows, width)[::order], (width, 1)[::order]
        return make_wrapper(cls, *layout, dtype=parts[0].dtype, device=parts[0].device)

    def __init__(self, parts: list[torch.Tensor], is_transposed: bool = False) -> None:
        self.parts, self.is_transposed = parts, is_transposed
        vars(self).update(zip(self.__tensor_flatten__()[0], parts, strict=True))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Split({self.parts}, is_transposed={self.is_transposed})"

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return [f"part{index}" for index in range(len(self.parts))], self.is_transposed

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, torch.Tensor], is_transposed: bool, *layout: Any) -> "Split":
        return Split(list(inner.values()), is_transposed)

    @property
    def rows(self) -> list[int]:
        return [part.shape[0] for part in self.parts]

    def each(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Split":
        return Split(list(map(function, self.parts)), self.is_transposed)

    def joined(self) -> torch.Tensor:
        return torch.cat(self.parts).mT if self.is_transposed else torch.cat(self.parts)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in _OPS and (result := _OPS[op](*args, **kwargs)) is not None:
            return result
        if is_composite(op):
            return op.decompose(*args, **kwargs)
        if schema_of(op).is_mutable and isinstance(kwargs.get("out", args[0]), Split):
            raise InvalidArgumentError(f"{op}: a weight that is split by rows cannot be changed in place")
        args, kwargs = tree_map_only(Split, Split.joined, (args, kwargs))
        return op(*args, **kwargs)


def _product(a: torch.Tensor, weight: Any) -> Any:
    if isinstance(a, Split):
        return None
    if weight.is_transposed:
        return torch.cat([a @ part.t() for part in weight.parts], -1)
    terms = [own @ part for own, part in zip(a.split(weight.rows, -1), weight.parts, strict=True)]
    return torch.stack(terms).sum(0)


def _lookup(weight: Split, indices: torch.Tensor, *training_options: Any) -> Any:
    """Indices out of range reach the first part or the last, which report them."""
    if weight.is_transposed:
        return None
    result, first = aten.embedding(weight.parts[0], indices.clamp(max=weight.rows[0] - 1)), weight.rows[0]
    for part, rows in zip(weight.parts[1:], weight.rows[1:], strict=True):
        own = (indices - first).clamp(0, None if part is weight.parts[-1] else rows - 1)
        result, first = (
            torch.where((indices >= first).unsqueeze(-1), aten.embedding(part, own), result),
            first + rows,
        )
    return result


def _converted(weight: Split, **options: Any) -> Any:
    converted = weight.each(lambda part: aten._to_copy(part, **options))
    return converted.joined() if converted.is_cpu and type(converted.parts[0]) is torch.Tensor else converted


def _overwritten(target: Any, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, Split) or target.is_transposed:
        return None
    sources = (
        source.parts
        if isinstance(source, Split) and source.rows == target.rows
        else source.split(target.rows)
    )
    for part, own in zip(target.parts, sources, strict=True):
        part.copy_(own)
    return target


_OPS: dict[Any, Callable[..., Any]] = {  # Each gives None for a call that it does not take.
    aten.mm.default: _product,
    aten.addmm.default: lambda bias, a, b, beta=1, alpha=1: a @ b + bias if beta == alpha == 1 else None,
    aten.embedding.default: _lookup,
    aten.t.default: lambda weight: Split(weight.parts, not weight.is_transposed),
    aten.detach.default: lambda weight: weight.each(lambda part: part),
    aten.alias.default: lambda weight: weight.each(lambda part: part),
    aten.clone.default: lambda weight, **_: weight.each(torch.clone),
    aten._to_copy.default: _converted,
    aten.copy_.default: _overwritten,
}
