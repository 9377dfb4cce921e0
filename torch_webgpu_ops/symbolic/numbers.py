"""Symbolic numbers, and the trace of what is computed from them.

A `Symbolic` has this call's value, and writes down what is computed from it. Whatever looks at the value,
such as a comparison, leaves a guard. So the trace becomes a function that does the same arithmetic for other
numbers, and refuses those for which the code that was traced would have gone another way.

Guards are traced, not declared, so that no clause of a manifest or check of a lowering can be left out of a
key. Torch's `ShapeEnv` is not used, so that the planner stays free of torch and nothing passes through SymPy.

A dynamic number, such as the length of a text that grows, is new at nearly every call. So nothing is gained
by asking whether it happens to be aligned or small, and a trace that needs its very value is refused.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..errors import NoVariantError
from ..signals import reraise_if_from_handler

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])
Operator = Callable[[Any, Any], Any]
Method = Callable[["Symbolic", object], "float | Symbolic"]

_FAR = 2**61 - 1
_SEQUENCES = (list, tuple)


class Dynamic(NamedTuple):
    """The role of a dynamic number."""

    name: Hashable


class SymbolicTrace:
    """Lines of Python. They hold operators and names of our own making, and never a caller's text."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._computed: dict[str, Symbolic] = {}  # Each expression's result, so that it is computed once.
        self.outcomes: dict[str, float | Symbolic] = {}  # What an operator gave, since layers repeat it.
        self._guards: set[str] = set()
        self._constants: dict[str, object] = {}
        self._bytes: dict[bytes, bytes] = {}

    def bind(self, values: Sequence[object], roles: Sequence[Hashable | None]) -> list[Any]:
        """The numbers for the traced code. One without a role is fixed, and those of one role are equal."""
        bound, by_role = list(values), dict[Hashable, Symbolic]()
        if fixed := [index for index, role in enumerate(roles) if role is None]:
            pick = operator.itemgetter(*fixed)
            self.guard(f"{self.name(pick)}(numbers) == {self.name(pick(values))}")
        for index, role in enumerate(roles):
            if role is not None:
                number = self.compute(f"numbers[{index}]", values[index])
                if isinstance(role, Dynamic):
                    number.factor, number.probe = 1, (index + 1) * _FAR + number.value
                bound[index] = first = by_role.setdefault(role, number)
                if first is not number:
                    self.guard(f"{number.name} == {first.name}")
        return bound

    def name(self, value: Any) -> str:
        if isinstance(value, Symbolic):
            return value.name
        if type(value) in (int, bool) or (type(value) is float and math.isfinite(value)):
            return f"({value!r})"
        if holds_symbolic(value):
            return self._sequence(value).name
        if type(value) is bytes:  # Equal ones get one name, so that what holds them is made once.
            value = self._bytes.setdefault(value, value)
        self._constants[name := f"c{id(value)}"] = value
        return name

    def _sequence(self, items: Sequence[object]) -> "Symbolic":
        listed = "".join(f"{self.name(item)}, " for item in items)
        if type(items) in (list, tuple):
            return self.compute(f"[{listed}]" if isinstance(items, list) else f"({listed})", None)
        return self.compute(f"{self.name(tuple.__new__)}({self.name(type(items))}, ({listed}))", None)

    def compute(self, expression: str, value: object) -> "Symbolic":
        if expression not in self._computed:
            self._computed[expression] = number = Symbolic(self, f"v{len(self._lines)}", value)
            self._lines.append(f"{number.name} = {expression}")
        return self._computed[expression]

    def guard(self, condition: str) -> None:
        if condition not in self._guards:
            self._guards.add(condition)
            self._lines.append(f"if not ({condition}): return None")

    def function(self, result: T) -> Callable[[Sequence[object]], T | None]:
        """A function that gives `result` for other numbers, or None if they fail a guard or raise."""
        returned = f"return {self.name(result)}"
        body = "\n        ".join([*self._lines, returned])
        refusal = "except Exception as fault:\n        return reraise_if_from_handler(fault)"
        source = f"def evaluate(numbers):\n    try:\n        {body}\n    {refusal}"
        namespace: dict[str, Any] = dict(self._constants, reraise_if_from_handler=reraise_if_from_handler)
        exec(source, namespace)
        return namespace.pop("evaluate")


def _arithmetic(symbol: str, function: Operator, neutral: int | None = None) -> tuple[Method, Method]:
    def apply(left: object, right: object) -> "float | Symbolic":
        if not (isinstance(left, _NUMBERS) and isinstance(right, _NUMBERS)):
            return NotImplemented
        number: Any = left if isinstance(left, Symbolic) else right
        other = right if number is left else left
        if type(other) is int and type(number.value) is int:
            if other == neutral and (other is right or symbol in "+*"):
                return number
            if other == 0 and symbol == "*":
                return 0
        trace = number.trace
        expression = f"{trace.name(left)} {symbol} {trace.name(right)}"
        if (result := trace.outcomes.get(expression)) is None:
            result = trace.compute(expression, _attempt(function, left, right))
            if number.factor or getattr(other, "factor", 0):
                result = _dynamic(result, symbol, function, left, right)
            trace.outcomes[expression] = result
        return result

    def forward(self: "Symbolic", other: object) -> "float | Symbolic":
        return apply(self, _unwrapped(other))

    def reflected(self: "Symbolic", other: object) -> "float | Symbolic":
        return apply(_unwrapped(other), self)

    return forward, reflected


def _dynamic(result: "Symbolic", symbol: str, function: Operator, left: Any, right: Any) -> Any:
    """Where the length cancels out, as in the size that `view` infers, the result is a plain number again."""
    result.factor = 1
    if type(result.value) is not int or symbol == "**":
        return result
    factors = [(x.factor or 1) if isinstance(x, Symbolic) else abs(x) for x in (left, right)]
    if symbol in ("+", "-", "*"):
        result.factor = math.prod(factors) if symbol == "*" else math.gcd(*factors)
    elif type(right) is int and factors[0] % right == 0:
        result.factor = factors[0] // abs(right)
    elif symbol == "%" and not getattr(right, "factor", 0):
        return result  # It would cancel by chance.
    probes = [(x.probe if x.factor else x.value) if isinstance(x, Symbolic) else x for x in (left, right)]
    if None not in probes and (probes[1] or symbol in ("+", "-", "*")):
        if (probe := function(*probes)) == result.value:
            return _specialize(result)
        result.probe = probe
    return result


def _comparison(symbol: str, function: Callable[..., bool]) -> Callable[["Symbolic", object], bool]:
    def compare(self: "Symbolic", other: object) -> bool:
        if not isinstance(other := _unwrapped(other), _NUMBERS):
            return NotImplemented
        outcome = function(self.value, hint(other))
        if other is not self or isinstance(self.value, float):
            self.trace.guard(f"{'' if outcome else 'not '}{self.name} {symbol} {self.trace.name(other)}")
        return outcome

    return compare


def _specializing(function: Callable[..., object]) -> Callable[..., Any]:
    return lambda self, *args: function(specialized(self), *args)


def _following(function: Any) -> Callable[..., "Symbolic"]:
    return lambda self, *args: _call(function, self, *args)


class Symbolic:
    """A traced number. It is no subclass of int, whose value C code would take without leaving a guard."""

    __slots__ = ("factor", "name", "probe", "trace", "value")

    def __init__(self, trace: SymbolicTrace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value
        self.factor = 0  # What is sure to divide it, if it comes from a dynamic number.
        self.probe: int | None = None  # What it would be for a far greater length, if that is known.

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __neg__, __pos__, __round__ = map(_following, (operator.neg, operator.pos, round))
    __floor__, __ceil__, __trunc__ = map(_following, (math.floor, math.ceil, math.trunc))
    __index__, __int__, __float__, __hash__ = map(_specializing, (operator.index, int, float, hash))
    __repr__, __format__ = map(_specializing, (repr, format))

    def __abs__(self) -> "Symbolic":
        return self if type(self.value) is int and self >= 0 else _call(abs, self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __divmod__(self, other: int) -> "tuple[float | Symbolic, ...]":
        return self // other, self % other

    def __rdivmod__(self, other: int) -> "tuple[float | Symbolic, ...]":
        return other // self, other % self


_NUMBERS = (int, float, Symbolic)
numbers.Number.register(Symbolic)


@functools.singledispatch
def as_number(value: object) -> Any:
    """Takes a symbolic number out of a library's type that is registered here. Other values stay."""
    return value


def _unwrapped(value: object) -> Any:
    return value if type(value) in _NUMBERS else as_number(value)


def as_numbers(values: Iterable[object]) -> tuple[int, ...]:
    return tuple(value if type(value) is int else as_number(value) for value in values)


def holds_symbolic(value: object) -> bool:
    if type(value) is int:
        return False
    if isinstance(value, _SEQUENCES):
        return any(map(holds_symbolic, value))
    if isinstance(value, dict):
        return any(map(holds_symbolic, value.values()))
    return isinstance(value, Symbolic)


def _map_symbolic(change: Callable[[Symbolic], object], value: Any) -> Any:
    if isinstance(value, Symbolic):
        return change(value)
    if not holds_symbolic(value):
        return value
    if isinstance(value, dict):
        return {key: _map_symbolic(change, item) for key, item in value.items()}
    items = [_map_symbolic(change, item) for item in value]
    return items if isinstance(value, list) else tuple.__new__(type(value), items)


def hint(value: Any) -> Any:
    """Puts in this call's numbers, with no guard, so it may steer a choice only if either way is right."""
    if type(value) is Symbolic:
        return value.value
    return value if type(value) is int else _map_symbolic(operator.attrgetter("value"), value)


def usual(value: T, instead: T | None = None) -> T:
    """Replaces a dynamic number by `instead`, or by this call's, for a choice that is right either way."""
    if isinstance(value, Symbolic) and value.factor:
        return value.value if instead is None else instead
    return value


def sure_factor(value: int) -> int:
    """Replaces a dynamic number by what is sure to divide it, so that its alignment needs no guard."""
    return usual(value, getattr(value, "factor", None))


def specialized(value: T) -> T:
    """Puts in this call's numbers, which every later call must then have too."""
    return _map_symbolic(_specialize, value)


def _specialize(number: Symbolic) -> float:
    trace, value = number.trace, number.value
    if number.probe is not None:
        raise NoVariantError("it would need a new program for each length")
    if isinstance(value, float):  # Text tells 0.0 from -0.0, and lets NaN equal itself.
        trace.guard(f"repr({number.name}) == {trace.name(repr(value))}")
    else:
        trace.guard(f"{number.name} == {trace.name(value)}")
    return value


def fingerprint(value: object) -> Hashable:
    """A key that is equal for values that are equal in every call of one trace. It leaves no guard."""
    if type(value) in (int, str):
        return value
    if isinstance(value, _SEQUENCES):
        return type(value), *map(fingerprint, value)
    if isinstance(value, dict):
        return *value, *map(fingerprint, value.values())
    if isinstance(value, Symbolic):
        return Symbolic, value.name
    return repr(value)


def _attempt(function: Callable[..., T], *args: object) -> T:
    try:
        return function(*map(hint, args))
    except Exception:
        specialized(args)  # The caller may catch it, and other numbers might not raise.
        raise


def _call(function: Callable[..., object], *args: object) -> Any:
    found: list[Symbolic] = []
    _map_symbolic(found.append, args)
    trace, value = found[0].trace, _attempt(function, *args)
    result = trace.compute(f"{trace.name(function)}({', '.join(map(trace.name, args))})", value)
    result.factor = int(any(number.factor for number in found))
    return result


def traced(function: F) -> F:
    """Wraps a pure function that gives one number, or bytes, so that every call runs it, checks and all."""

    def either(*args: object) -> object:
        return _call(function, *args) if holds_symbolic(args) else function(*args)

    return either  # type: ignore[return-value]
