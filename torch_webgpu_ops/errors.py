"""Every error that the package raises."""

import difflib
from collections.abc import Iterable


class WebGPUError(RuntimeError):
    """The base of all errors of this package."""


class InvalidArgumentError(WebGPUError, ValueError):
    """The call is wrong on any hardware."""


class NoVariantError(WebGPUError):
    """The call is valid, but no kernel variant takes it."""


class ManifestError(WebGPUError):
    """A manifest or one of its templates is faulty."""


class ShaderError(WebGPUError):
    """A rendered shader does not compile."""


class DeviceError(WebGPUError):
    """The GPU or its driver failed."""


class NoAdapterError(DeviceError):
    """This process has no GPU that it can use."""


class BadIndexError(WebGPUError, IndexError):
    """A kernel met an index out of range."""


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """A complaint about `name` that points to the nearest known one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name[:100], choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"known are: {', '.join(choices) or 'none'}"
    return f"unknown {kind} {name!r}; {hint}"


FOREIGN_STORAGE = (
    "this webgpu storage has no buffer, because it is a slice of another or came through DLPack; "
    "slice the tensor instead, or go through .cpu()"
)

# A kernel reports a fault by one of these numbers.
BAD_INDEX, ZERO_DIVISOR, BAD_VOCAB_SIZE, BAD_PROBABILITY, BAD_COUNT, BAD_RANGE, BAD_CHANCE = range(1, 8)
BAD_OFFSETS, BAD_RATE = range(8, 10)
FAULTS: dict[int, tuple[type[WebGPUError], str]] = {
    BAD_INDEX: (BadIndexError, "index out of range"),
    ZERO_DIVISOR: (InvalidArgumentError, "ZeroDivisionError: integer division by zero"),
    BAD_VOCAB_SIZE: (InvalidArgumentError, "ngram_hash_mapping: vocab_sizes is not positive"),
    BAD_PROBABILITY: (
        InvalidArgumentError,
        "multinomial: a row has inf, nan, a negative value or only zeros",
    ),
    BAD_COUNT: (
        InvalidArgumentError,
        "the repeats or the mask ask for another number of elements than there is",
    ),
    BAD_RANGE: (InvalidArgumentError, "histc: the range of the values is not finite"),
    BAD_CHANCE: (InvalidArgumentError, "a probability is outside [0, 1]"),
    BAD_OFFSETS: (
        InvalidArgumentError,
        "embedding_bag: offsets must rise from 0, and end within the indices",
    ),
    BAD_RATE: (InvalidArgumentError, "invalid Poisson rate, expected rate to be non-negative"),
}
