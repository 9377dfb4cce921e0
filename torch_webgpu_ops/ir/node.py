"""The expressions that generated kernels evaluate for each element."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import NoVariantError
from ..planner.layout import DTYPES, FLOAT8S
from ..symbolic.numbers import as_number, as_numbers, traced
from .view import NO_SLOT, View

_FLOAT_OPS = frozenset(
    "abs divide power exp expm1 log log1p sqrt rsqrt sin cos tanh erf floor ceil trunc round is_nan".split()
)
_LOOPS = ("quotient", "shifted_remainder")
_INTEGER_OPS = frozenset(["and", "or", "xor", "scramble", "shift_left", "shift_right", "whole_part", *_LOOPS])
_SERIES = ("exp", "log", "power", "sin", "cos")  # In float64, these loop too.
_LACKING = {"f32": _INTEGER_OPS, "f64": _INTEGER_OPS | {"expm1", "log1p", "tanh", "erf"}}
FLOAT_KINDS, TWO_WORDS = ("f32", "f64"), ("i64", "f64")
_NOT_IN_FLOAT64 = "no kernel computes this in float64"
_TESTS = frozenset(["equal", "less", "less_equal", "is_nan"])
_FULL_WIDTH = frozenset(["float64", "float32", "int32", "uint32", "int64"])


class Half(NamedTuple):
    """The lower or the upper of two elements that lie `gap` apart, in runs of twice that length."""

    is_upper: bool
    gap: int


def kind_of(dtype: str) -> str:
    """The type that a dtype is computed in: "f32", "f64", "i32", "u32" or "i64". A bool is a u32, 0 or 1."""
    if dtype not in DTYPES:
        raise NoVariantError(f"no kernel computes in {dtype}")
    return {"int64": "i64", "float64": "f64"}.get(dtype, DTYPES[dtype].value)


def _binary(op: str, reflected: bool = False) -> Callable[["Node", "Node | float"], "Node"]:
    def method(self: "Node", other: "Node | float") -> "Node":
        return apply(op, other, self) if reflected else apply(op, self, other)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """Beside arithmetic, `op` is one of:

    load      the element of the view in `detail`, moved by its argument if it has one
    position  where that element would lie
    constant  the number in `detail`
    convert   its argument as another kind
    narrow    its argument as the dtype in `detail` would hold it
    checked   its first argument, and the fault in `detail` is reported unless the second is true
    reduce    its first argument over the row, combined by the op in `detail`, starting from the second
    bits      the 32 bits of its argument, as another kind
    stored_value       in a port, the value that the kernel stores, or with a `Half` that of a pair
    whole_part         the quotient of two 32-bit integers that are not negative
    shifted_remainder  its first argument times 2 to its second, modulo its third, which is under 2^24
    """

    op: str
    kind: str
    args: tuple["Node", ...] = ()
    detail: Any = None

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __rsub__ = _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __lt__, __gt__ = _binary("less"), _binary("less", reflected=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", reflected=True)
    __floordiv__ = _binary("whole_part")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    equals, at_least, at_most = _binary("equal"), _binary("maximum"), _binary("minimum")

    @staticmethod
    def of(value: float) -> "Node":
        return constant(value, "f32" if isinstance(value, float) else "i32")

    @property
    def is_float(self) -> bool:
        return self.kind in FLOAT_KINDS

    @property
    def has_loop(self) -> bool:
        return self.op in _LOOPS or (self.kind == "f64" and self.op in _SERIES)

    def bits_as(self, kind: str) -> "Node":
        if self.kind == "f64":
            raise NoVariantError(_NOT_IN_FLOAT64)
        return Node("bits", kind, (self,))

    def __sub__(self, other: "Node | float") -> "Node":
        if self.kind == "f32" and isinstance(other, Node) and "constant" not in (self.op, other.op):
            # Compilers turn x - x into 0, and (x + y) - y into x. They cannot see that a uniform is -1.
            return self + -other
        return apply("subtract", self, other)

    def __neg__(self) -> "Node":
        return self * -1

    def __invert__(self) -> "Node":
        """Negates a truth value, not its bits."""
        return self.equals(0)

    def as_kind(self, kind: str) -> "Node":
        if kind == self.kind:
            return self
        if (kind, self.kind) == ("u32", "f32") or {kind, self.kind} in ({"f64", "i32"}, {"f64", "u32"}):
            return self.as_kind("i64").as_kind(kind)  # Negative values wrap, as on the CPU.
        return Node("convert", kind, (self,))

    def cast(self, dtype: str) -> "Node":
        """The value that a tensor of this dtype would hold."""
        if self.op in ("load", "narrow") and getattr(self.detail, "dtype", self.detail) == dtype:
            return self
        if dtype == "bool":
            return self if self.op in _TESTS else ~~self
        value = self.as_kind(kind_of(dtype))
        return (
            value if dtype in _FULL_WIDTH or dtype in FLOAT8S else Node("narrow", value.kind, (value,), dtype)
        )

    def stored_as(self, dtype: str) -> "Node":
        """Casts a value that is fit to be stored, so a bool is 0 or 1 already and stays as it is."""
        return self if dtype == "bool" else self.cast(dtype)

    def choose(self, if_true: "Node | float", if_false: "Node | float") -> "Node":
        values = _alike(if_true, if_false)
        return Node("select", values[0].kind, (self, *values))

    def checked(self, is_valid: "Node", fault: int) -> "Node":
        return Node("checked", self.kind, (self, is_valid), fault)


def constant(value: float, kind: str) -> Node:
    return Node("constant", kind, detail=traced(float if kind in FLOAT_KINDS else int)(as_number(value)))


def load(view: View, moved_by: Node | None = None) -> Node:
    return Node("load", kind_of(view.dtype), () if moved_by is None else (moved_by,), view)


def coordinate(shape: tuple[int, ...], axis: int) -> Node:
    strides = tuple(int(other == axis % len(shape)) for other in range(len(shape)))
    return position(shape, strides)


def position(shape: tuple[int, ...], strides: tuple[int, ...]) -> Node:
    return Node("position", "i32", detail=View(NO_SLOT, "int32", as_numbers(shape), as_numbers(strides)))


def _alike(*values: Node | float) -> tuple[Node, ...]:
    kinds = {value.kind for value in values if isinstance(value, Node)}
    if kinds == set(FLOAT_KINDS):  # The formula is only as exact as float32.
        raise NoVariantError(_NOT_IN_FLOAT64)
    (kind,) = kinds
    return tuple(value if isinstance(value, Node) else constant(value, kind) for value in values)


def apply(op: str, *values: Node | float) -> Node:
    args = _alike(*values)
    kind = args[0].kind
    if op in _LACKING.get(kind, _FLOAT_OPS):
        raise NoVariantError(f"no kernel computes {op} in {'float64' if kind == 'f64' else kind}")
    return Node(op, "u32" if op in _TESTS else kind, args)


def in_order(roots: Iterable[Node], stop_at: str | None = None) -> list[Node]:
    """Lists each node that the roots need, once, after its arguments. Op `stop_at` counts as known."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen and node.op != stop_at:
            for argument in node.args:
                visit(argument)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)
