"""The one cache: for a signature its call, and for a structure the programs that serve it.

Floats are always symbolic. A size, an offset or another integer becomes so once it has been seen to change.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ..cache import Cache
from ..errors import NoVariantError
from ..ir.graph import Graph
from ..signals import uninterrupted
from ..symbolic.numbers import Dynamic, SymbolicTrace
from .program import Call, Program
from .signature import Signature, arguments, separate, with_numbers

# It takes the values that were described and any context, and gives the graph and its results.
Lower = Callable[..., tuple[Graph, Sequence[object]]]
MAX_PROGRAMS = 32  # Of one structure.
CACHE = Cache[Any](4096)


class _Programs:
    """The programs of one structure, the last one used first, and the numbers that they were made for."""

    programs: tuple[Program, ...] = ()
    examples: tuple[list[float], ...] = ()


def find(signature: Signature) -> Call | str | None:
    """Returns the call if a cached program takes these numbers, or the reason why it was refused before."""
    if known := CACHE[signature]:
        return known
    structure, numbers = separate(signature)
    family = CACHE[structure]
    # Most new numbers never return, and keeping their calls would keep Python's collector busy.
    has_returned = bool(CACHE[mark := hash(signature)])
    for program in family.programs if family else ():
        if call := program.call(numbers, has_returned):
            if family and program is not family.programs[0]:
                family.programs = (program, *(other for other in family.programs if other is not program))
            CACHE.put(*((signature, call) if has_returned else (mark, True)))
            return call
    return None


def make(
    signature: Signature, lower: Lower, *context: object, dynamic: Mapping[int, Hashable] | None = None
) -> Call | str:
    """Makes a program and returns its call, or the reason why no kernel takes it.

    `dynamic` names those of the numbers that are known to change. They are symbolic from the start.
    """
    structure, numbers = separate(signature)
    family, trace = CACHE[structure] or _Programs(), SymbolicTrace()
    examples = (numbers, *family.examples)[:MAX_PROGRAMS]
    # Integers that have always been equal count as one, so that the layers of a model share their arithmetic.
    histories = list(zip(*examples, strict=True))
    roles: list[Hashable] = [
        index if type(seen[0]) is float else seen if len(set(seen)) > 1 else None
        for index, seen in enumerate(histories)
    ]
    for index, name in (dynamic or {}).items():
        roles[index] = Dynamic((name, histories[index]))
    try:
        values = list(arguments(with_numbers(signature, trace.bind(numbers, roles))))
        # Planning reports what a manifest's expressions raise, and would blame them for an alarm's exception.
        program = uninterrupted(Program)(*lower(values, *context), trace)
    except NoVariantError as refusal:
        return CACHE.put(signature, str(refusal))
    family.programs, family.examples = (program, *family.programs)[:MAX_PROGRAMS], examples
    CACHE.put(structure, family)
    call = program.call(numbers, is_cached=True)
    assert call is not None
    return CACHE.put(signature, call)
