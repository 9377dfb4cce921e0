"""A frozen weight in GGUF's blocks, in float8 or in several buffers, that passes for a matrix of floats.

It is a tensor and not a layer, so that any module can hold it, and code that reads `weight.dtype` or ties
weights works unchanged.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...device.paging import placed
from ...device.storage import is_on_device
from ...errors import InvalidArgumentError
from ...gpu.context import current_gpu
from ...gpu.paging import WorkingSet
from ...ir.step import binding_limit
from ...lowering.aten.linalg.float8 import float8_linear
from ...lowering.aten.linalg.wide_products import wide_linear
from ...lowering.table import FLOAT8_DTYPES, SYNONYMS, aten, is_composite
from ...ops.expand_blocks import expand_blocks
from ...ops.gguf_blocks import FORMATS
from ...ops.grouped_quantized_matmul import grouped_quantized_matmul
from ...ops.picked_linear import picked_linear
from ...runtime.opaque import opaque
from ...torch_private import OpOverload, make_wrapper, schema_of, tree_leaves, tree_map

_SET_DATA = vars(Tensor.__base__)["data"].__set__
Heads = tuple[int, int] | None
_Options = tuple[str | None, torch.dtype, bool, Heads]


def rows_that_fit(rows: int, nbytes: int) -> int:
    """Returns how many rows of such a matrix go into one part, which can still take a wider dtype."""
    largest = current_gpu().profile.limits["maxBufferSize"] // 16 * 16
    return rows if nbytes <= largest else max(largest // 4 // (nbytes // rows), 1)


def regrouped(rows: Tensor, heads: Heads) -> Tensor:
    """Sees each row as [*heads, any], and swaps the first two."""
    return rows if heads is None else rows.unflatten(-1, (*heads, -1)).transpose(-3, -2).flatten(-3)


class Packed(Tensor):
    """Products and lookups read its parts as they are. Any other op gets a float copy for its own use.

    A write turns its parts into floats for good: packing again would round a small change away.
    """

    parts: list[Tensor]  # Runs of rows. Only a matrix past the GPU's largest buffer has several.
    format: str | None  # The format of the blocks, or None if the parts are floats.
    is_transposed: bool  # Whether the rows of the parts are its columns.
    column_heads: Heads  # How a stored row must be `regrouped`. A block may span heads, so that is done late.
    owner: "Packed | None" = None  # The weight whose `data` this is.
    is_view: bool = False  # Whether it shares its parts with a weight that it cannot reach.

    def __new__(
        cls,
        parts: list[Tensor],
        format: str | None,
        dtype: torch.dtype,
        is_transposed: bool = False,
        column_heads: Heads = None,
    ) -> "Packed":
        stack, order = parts[0].shape[:-2], -1 if is_transposed else 1
        rows = sum(part.shape[-2] for part in parts)
        width = FORMATS[format].width(parts[0]) if format else parts[0].shape[-1]
        shape = *stack, *(rows, width)[::order]
        strides = *(rows * width for _ in stack), *(width, 1)[::order]
        weight: Packed = make_wrapper(cls, shape, strides, dtype=dtype, device=parts[0].device)
        weight.parts, weight.format, weight.is_transposed = parts, format, is_transposed
        weight.column_heads = column_heads
        vars(weight).update(zip(weight.__tensor_flatten__()[0], parts, strict=True))
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed({self.format}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __tensor_flatten__(self) -> tuple[list[str], _Options]:
        names = [f"part{index}" for index in range(len(self.parts))]
        return names, (self.format, self.dtype, self.is_transposed, self.column_heads)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], options: _Options, *layout: object) -> "Packed":
        return Packed(list(inner.values()), *options)

    @property
    def is_float8(self) -> bool:
        return self.parts[0].dtype in FLOAT8_DTYPES

    @property
    def is_compact(self) -> bool:
        """Whether its parts stay as they are when it takes another dtype."""
        return self.format is not None or self.is_float8

    @property
    def rows(self) -> list[int]:
        """How far each part reaches along the first axis."""
        return [part.shape[0] for part in self.parts]

    def with_parts(self, parts: Iterable[Tensor], dtype: torch.dtype | None = None) -> "Packed":
        return Packed(list(parts), self.format, dtype or self.dtype, self.is_transposed, self.column_heads)

    def decoded(self, rows: Tensor) -> Tensor:
        """The floats that these rows of a part stand for."""
        if self.format is not None:
            rows = expand_blocks(rows.flatten(0, -2), self.format, self.dtype).unflatten(0, rows.shape[:-1])
        return regrouped(rows.to(self.dtype), self.column_heads)

    def as_stored(self, rows: Tensor) -> Tensor:
        """Puts the columns of floats into the order of the parts'."""
        return regrouped(rows, self.column_heads and self.column_heads[::-1])

    def expanded(self) -> Tensor:
        whole = _joined([self.decoded(part) for part in self.parts], 0)
        return whole.mT if self.is_transposed else whole

    def unpacked(self) -> "Packed":
        """Returns it with floats for parts, each of which fits a buffer."""
        if self.parts[0].dtype == self.dtype and self.column_heads is None:
            return self
        count = rows = sum(self.rows)
        if self.dim() == 2 and is_on_device(self):
            count = rows_that_fit(rows, self.nbytes)
        parts = [self.decoded(run).contiguous() for part in self.parts for run in part.split(count)]
        return Packed(parts, None, self.dtype, self.is_transposed)

    def _hold_parts_of(self, other: "Packed") -> None:
        attributes = {name: getattr(other, name) for name in other.__tensor_flatten__()[0]}
        for weight in [self] if self.owner is None else [self, self.owner]:
            for name in weight.__tensor_flatten__()[0]:
                delattr(weight, name)
            vars(weight).update(attributes, parts=other.parts, format=other.format)
            vars(weight).update(is_transposed=other.is_transposed, column_heads=other.column_heads)

    def for_writing(self) -> Tensor:
        """Returns the floats that it holds from now on."""
        whole = self if self.owner is None else self.owner
        floats = whole.unpacked()
        is_astray = whole.is_view and floats is not whole and not isinstance(whole, torch.nn.Parameter)
        if is_astray or len(floats.parts) > 1:
            raise InvalidArgumentError(
                "a split weight, or a view of a packed one, cannot be changed in place"
            )
        self._hold_parts_of(floats)
        return self.expanded()

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        alias = self.with_parts(self.parts)
        alias.owner = self if self.owner is None else self.owner
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        held = (
            value if isinstance(value, Packed) else Packed([value.detach().contiguous()], None, value.dtype)
        )
        if held.owner is not self:  # Otherwise `+=` is putting back what it took.
            _SET_DATA(self, held)
        self._hold_parts_of(held)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.for_writing()[index] = value

    @classmethod
    @opaque
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        op, kwargs = SYNONYMS.get(op.name(), op), kwargs or {}
        if op in _OPS and (result := _OPS[op](*args, **kwargs)) is not None:
            return result
        if is_composite(op):
            return op.decompose(*args, **kwargs)
        return _on_floats(op, args, kwargs)


class _Slice(Tensor):
    """A view of a packed weight's floats. They are only a copy, so a write unpacks the weight first."""

    base: "Packed | _Slice"
    cut: Callable[[Tensor], Tensor]  # It takes this view of the base's floats.
    floats: Tensor
    cut_from: list[Tensor]

    def __new__(cls, base: "Packed | _Slice", cut: Callable[[Tensor], Tensor], floats: Tensor) -> "_Slice":
        view: _Slice = make_wrapper(
            cls, floats.shape, floats.stride(), dtype=floats.dtype, device=floats.device
        )
        view.base, view.cut, view.floats, view.cut_from = base, cut, floats, base.parts
        return view

    @property
    def parts(self) -> list[Tensor]:
        return self.base.parts

    def expanded(self) -> Tensor:
        return self.floats if self.cut_from is self.parts else self.cut(self.base.expanded())

    def for_writing(self) -> Tensor:
        return self.cut(self.base.for_writing())

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.expanded())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.expanded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.expanded().clone()

    def tolist(self) -> Any:
        return self.expanded().tolist()

    @classmethod
    @opaque
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        if any(isinstance(value, Packed) for value in args):
            return NotImplemented  # The weight may take the op as it is.
        return op.decompose(*args, **kwargs or {}) if is_composite(op) else _on_floats(op, args, kwargs or {})


def _on_floats(op: OpOverload, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    def floats(method: str, tree: object) -> Any:
        return tree_map(lambda v: getattr(v, method)() if isinstance(v, Packed | _Slice) else v, tree)

    written = kwargs.get("out", args[0]) if schema_of(op).is_mutable else None
    floats("for_writing", written)
    result = op(*floats("expanded", args), **floats("expanded", kwargs))
    if isinstance(written, Packed | _Slice):
        return written
    leaves = tree_leaves(result)
    if not op.is_view or any(type(leaf) is not Tensor for leaf in leaves):  # A compiler follows views itself.
        return result

    def cut(place: int, whole: Tensor) -> Tensor:
        return tree_leaves(op(whole, *args[1:], **kwargs))[place]

    views = [_Slice(args[0], functools.partial(cut, place), leaf) for place, leaf in enumerate(leaves)]
    return views if isinstance(result, list) else views[0]


def stored_parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Returns the plain tensors that hold these ones' bytes."""
    return [part for it in tensors for part in (it.parts if isinstance(it, Packed) else [it])]


def upload_packed(
    rows: torch.Tensor,
    format: str | None,
    dtype: torch.dtype,
    is_transposed: bool = False,
    column_heads: Heads = None,
    owner: WorkingSet | None = None,
) -> Packed:
    count = len(rows) if rows.dim() > 2 else rows_that_fit(len(rows), rows.nbytes)
    return Packed(
        [placed(part, owner) for part in rows.split(count)], format, dtype, is_transposed, column_heads
    )


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _product(a: Tensor, b: Tensor, bias: Tensor | None = None, *, is_linear: bool = False) -> Tensor | None:
    is_plain = a.dtype == b.dtype and (bias is None or bias.shape == (b.shape[0 if is_linear else -1],))
    if isinstance(a, Packed) or not isinstance(b, Packed) or not is_plain or b.dim() > 2:
        return None
    parts, transposes = b.parts, b.is_transposed != is_linear

    def times(left: Tensor, part: Tensor, addend: Tensor | None) -> Tensor:
        if b.column_heads and not transposes:
            product = regrouped(left @ Packed([part], b.format, b.dtype), b.column_heads)
            return product if addend is None else product + addend
        left = b.as_stored(left)
        if b.format is None:
            linear = float8_linear if b.is_float8 else torch.nn.functional.linear
            return linear(left, part if transposes else part.t(), addend)
        return torch.ops.webgpu.quantized_matmul.default(left, part, b.format, addend, transposes)

    if b.format and not transposes and is_on_device(b):  # The op cannot cut the axis that it sums over.
        limit = binding_limit(current_gpu().profile)
        if parts[0].numel() > limit:
            parts = [run for part in parts for run in part.split(max(limit // part.shape[1] // 64 * 64, 1))]
    if len(parts) == 1:
        return times(a, parts[0], bias)
    rows = [part.shape[0] for part in parts]
    if transposes:
        biases = [None] * len(parts) if bias is None else bias.split(rows)
        return torch.cat([times(a, *pair) for pair in zip(parts, biases, strict=True)], -1)
    terms = (times(left, part, None).float() for left, part in zip(a.split(rows, -1), parts, strict=True))
    return sum(terms, a.new_zeros(()) if bias is None else bias).to(a.dtype)


def _wide_product(a: Tensor, weight: Packed, bias: Tensor | None, _: None = None) -> Tensor | None:
    if weight.is_transposed or weight.is_float8:
        return None
    biases = [bias] * len(weight.parts) if bias is None or len(weight.parts) == 1 else bias.split(weight.rows)
    a = weight.as_stored(a)
    products = [wide_linear(a, *pair, weight.format) for pair in zip(weight.parts, biases, strict=True)]
    return _joined(products, -1)


def _grouped_product(
    a: Tensor, b: Tensor, offs: object = None, bias: object = None, out_dtype: object = None
) -> Tensor | None:
    is_plain = offs is not None and bias is None and out_dtype in (None, a.dtype) and a.dtype == b.dtype
    if isinstance(a, Packed) or not isinstance(b, Packed) or not is_plain or b.dim() != 3 or not b.format:
        return None
    return grouped_quantized_matmul(a, b.parts[0], offs, b.format, b.is_transposed)


def _picked_product(a: Tensor, stack: Packed, picks: Tensor, _: None = None) -> Tensor | None:
    return None if stack.is_transposed else picked_linear(a, stack.parts[0], picks, stack.format)


def _experts(stack: Tensor, indices: list[Tensor]) -> Packed | None:
    if isinstance(stack, Packed) and stack.dim() == 3 and len(indices) == 1 and indices[0].dim() <= 1:
        return stack.with_parts([stack.parts[0][indices[0]]])
    return None


def _lookup(weight: Packed, indices: Tensor, *training_options: object) -> Tensor | None:
    """Gathers rows from each part. An index out of range reaches the first or the last, which reports it."""
    if weight.is_transposed:
        return None
    flat, rows, first, last = indices.reshape(-1), None, 0, len(weight.parts) - 1
    for number, (part, count) in enumerate(zip(weight.parts, weight.rows, strict=True)):
        low, high = 0 if number else None, None if number == last else count - 1
        near = (flat - first).clamp(low, high) if last else flat
        found = weight.decoded(aten.embedding(part, near))
        rows = found if rows is None else torch.where((flat >= first).unsqueeze(-1), found, rows)
        first += count
    return rows if rows is None else rows.view(*indices.shape, weight.shape[1])


def _transposed(weight: Packed, first: int = 0, second: int = 1) -> Packed | None:
    first, second = first % weight.dim(), second % weight.dim()
    if min(first, second) < weight.dim() - 2:
        return None
    transposes = weight.is_transposed != (first != second)
    return _view(Packed(weight.parts, weight.format, weight.dtype, transposes, weight.column_heads))


def _view(weight: Packed) -> Packed:
    weight.is_view = True
    return weight


def _converted(
    weight: Packed, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Tensor | None:
    if weight.is_compact and dtype is not None and not dtype.is_floating_point:
        return None
    parts = (part.to(device or weight.device, None if weight.is_compact else dtype) for part in weight.parts)
    converted = weight.with_parts(parts, dtype)
    return converted.expanded() if converted.is_cpu and not weight.is_compact else converted


def _storage_of(weight: Packed) -> object:
    return weight.format, weight.stride(), weight.column_heads


def _overwritten(target: Tensor, source: Tensor, non_blocking: bool = False) -> Packed | None:
    if not isinstance(target, Packed):
        return None
    if isinstance(source, Packed) and _storage_of(source) == _storage_of(target):
        is_alike = source.rows == target.rows
        runs = source.parts if is_alike else torch.cat([p.cpu() for p in source.parts]).split(target.rows)
    elif target.format is None:
        whole = source if source.shape == target.shape else source.expand(target.shape)
        runs = target.as_stored(whole.mT if target.is_transposed else whole).split(target.rows)
    else:
        return None
    for part, run in zip(target.parts, runs, strict=True):
        part.copy_(run)
    return target


# Each gives None for a call that it does not take.
_OPS: dict[OpOverload, Callable[..., Tensor | None]] = {
    aten.linear.default: functools.partial(_product, is_linear=True),
    wide_linear: _wide_product,
    aten.mm.default: _product,
    aten.matmul.default: _product,
    aten.addmm.default: lambda bias, a, b, beta=1, alpha=1: (
        _product(a, b, bias) if beta == alpha == 1 else None
    ),
    aten.embedding.default: _lookup,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.permute.default: lambda weight, order: _transposed(weight, order[0], 0) if len(order) == 2 else None,
    aten._grouped_mm.default: _grouped_product,
    picked_linear: _picked_product,
    aten.index.Tensor: _experts,
    aten.select.int: lambda stack, dim, at: (
        _view(stack.with_parts([stack.parts[0][at]])) if (stack.dim(), dim) == (3, 0) else None
    ),
    aten.detach.default: lambda weight: _view(weight.with_parts(weight.parts)),
    aten.alias.default: lambda weight: _view(weight.with_parts(weight.parts)),
    aten.clone.default: lambda weight, **_: weight.with_parts(map(torch.clone, weight.parts)),
    aten._to_copy.default: _converted,
    aten.copy_.default: _overwritten,
}
