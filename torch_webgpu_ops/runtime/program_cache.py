"""The one cache: for a signature its call, and for a structure the programs that serve it.

Floats are always late. A size, an offset or another integer becomes late once it has been seen to change.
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
Lower = Callable[..., tuple[Graph, Sequence[Any]]]
MAX_PROGRAMS = 32  # Of one structure.
CACHE = Cache[Any](4096)


class _Programs:
    """Its programs, the last one used first, and the numbers that they were made for."""

    programs: tuple[Program, ...] = ()
    examples: tuple[list[Any], ...] = ()


def find(signature: Signature) -> Call | str | None:
    """The call, if a program that there is takes these numbers; or why it was refused before."""
    if known := CACHE[signature]:
        return known  # type: ignore[no-any-return]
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
    signature: Signature, lower: Lower, *context: Any, dynamic: Mapping[int, Hashable] | None = None
) -> Call | str:
    """The call of a new program, or the reason why no kernel takes it.

    `dynamic` names those of the numbers that are known to change. They are late from the start.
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
        return CACHE.put(signature, str(refusal))  # type: ignore[no-any-return]
    family.programs, family.examples = (program, *family.programs)[:MAX_PROGRAMS], examples
    CACHE.put(structure, family)
    call = program.call(numbers, is_cached=True)
    assert call is not None
    return CACHE.put(signature, call)  # type: ignore[no-any-return]
