"""The table of cases, one for each patch."""

from typing import NamedTuple


class Case(NamedTuple):
    run: object
    failure: str  # A pattern for the exception, or for the signal that ends the process.
    applies: bool  # Whether the installed releases have the fault at all.


CASES = {}


def fails(failure, applies=True):
    return lambda run: CASES.setdefault(run.__name__, Case(run, failure, applies))
