"""Encodes floats as GGUF's blocks. The K formats need a search, which runs on the device."""

import functools
import itertools
from collections.abc import Callable, Sequence

import gguf
import torch
from torch import Tensor

from ...device.storage import NAME
from ...errors import InvalidArgumentError
from ...ops.gguf_blocks import FORMATS

# As in llama.cpp, the second serves a row that is no multiple of the first's 256 weights.
_NARROWER = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
PACKABLE = ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", *_NARROWER)
_AT_ONCE = 1 << 22  # Only so many weights are packed at a time, since that needs float32 copies.
# A trial puts a group's extreme weights so many levels past the ends of the range.
_OVERHANGS = -0.8, -0.4, 0.0, 0.4
_STRETCHES = [step / 4 for step in range(-4, 5)]  # The same for Q6_K, which has only the largest to place.


def checked_format(name: str, format: object) -> str:
    if str(format).lower() not in PACKABLE:
        raise InvalidArgumentError(f"{name} is {format!r}; expected one of {', '.join(PACKABLE)}")
    return str(format).lower()


def formats_for(wanted: str) -> tuple[str, ...]:
    return wanted, _NARROWER.get(wanted, wanted)


def format_for(width: int, wanted: str) -> str | None:
    return next((format for format in formats_for(wanted) if width % FORMATS[format].weights == 0), None)


def pack(rows: Tensor, format: str) -> Tensor:
    """Returns the rows' blocks, on the CPU."""
    flat, block = rows.detach().flatten(0, -2), FORMATS[format]
    row_bytes = flat.shape[1] // block.weights * block.nbytes
    blocks = torch.empty(len(flat), row_bytes, dtype=torch.uint8, device="cpu")
    count = max(_AT_ONCE // flat.shape[1], 1)
    for part, target in zip(flat.split(count), blocks.split(count), strict=True):
        if format in _SEARCHES:
            encoded = _SEARCHES[format](part.to(NAME).float().reshape(-1, block.weights))
        else:
            kind = gguf.GGMLQuantizationType[format.upper()]
            encoded = torch.from_numpy(gguf.quantize(part.cpu().float().contiguous().numpy(), kind))
        target.copy_(encoded.view(target.shape))
    return blocks.unflatten(0, rows.shape[:-1])


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where(bottom == 0, 0, top / bottom)


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _signed_peak(values: Tensor, axis: int) -> Tensor:
    low, high = values.amin(axis, keepdim=True), values.amax(axis, keepdim=True)
    return torch.where(high > -low, high, low)


def _best(trials: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Each trial is its error and then its results, for each group."""
    errors, *results = (torch.cat(column, -1) for column in zip(*trials, strict=True))
    winner = errors.argmin(-1, keepdim=True)
    return [result.gather(-1, winner) for result in results]


def _bytes(*fields: Tensor) -> Tensor:
    """Joins the fields of each block: halves as they are, and other numbers as one byte each."""
    parts = (it.view(torch.uint8) if it.dtype == torch.float16 else it.to(torch.uint8) for it in fields)
    return torch.cat([part.flatten(1) for part in parts], 1)


def _in_one_byte(digits: Tensor, base: int) -> Tensor:
    """Joins the digits along the last axis but one, of which the first is the lowest."""
    return functools.reduce(lambda high, low: high * base + low, reversed(digits.unbind(-2)))


def _fit_lines(x: Tensor, top: int) -> list[Tensor]:
    """Returns each group's step and drop, for `step * level - drop`. Large weights count more."""
    importance = x.square().mean(-1, keepdim=True).sqrt() + x.abs()
    share = _ratio(importance, _sum(importance))
    low, mean, trials = x.amin(-1, keepdim=True).clamp(max=0), _sum(share * x), []
    position = _ratio(x - low, x.amax(-1, keepdim=True) - low)
    for below, above in itertools.product(_OVERHANGS, repeat=2):
        levels = (position * (top + below + above) - below).round().clamp(0, top)
        middle, power, product = (_sum(share * levels * other) for other in (1, levels, x))
        spread = power - middle * middle
        drop = torch.where(spread > 1e-3, _ratio(product - middle * mean, spread) * middle - mean, -low)
        drop = drop.clamp(min=0)
        step = _ratio(product + drop * middle, power).clamp(min=0)
        trials.append((_sum(share * (step * levels - drop - x).square()), step, drop))
    return _best(trials)


def _with_drops(blocks: Tensor, top: int) -> Tensor:
    """Q4_K and Q5_K have eight groups, whose steps and drops are six-bit multiples of two halves."""
    x = blocks.view(-1, 8, 32)
    fits = torch.stack(_fit_lines(x, top), 1)
    units = (fits.amax(2, keepdim=True) / 63).half()
    counts = _ratio(fits, units.float()).round().clamp(max=63)
    step, drop = (counts * units).unbind(1)
    levels = _ratio(x + drop, step).round().clamp(0, top)
    first, last = counts.squeeze(-1).chunk(2, -1)
    factors = first + last // 16 * 64, _in_one_byte(last % 16, 16)
    fifth_bits = [_in_one_byte(levels // 16, 2)] if top > 15 else []
    return _bytes(units, *factors, *fifth_bits, _in_one_byte((levels % 16).view(-1, 4, 2, 32), 16))


def _q6_k(blocks: Tensor) -> Tensor:
    """It has sixteen groups, whose steps are signed bytes times one half."""
    x, trials = blocks.view(-1, 16, 16), []
    peak = _signed_peak(x, -1)
    position = _ratio(x, peak)
    importance = position.square()
    for stretch in _STRETCHES:
        levels = (position * -(32 + stretch)).round().clamp(-32, 31)
        product, power = (_sum(importance * levels * other) for other in (position, levels))
        step = _ratio(product, power)
        trials.append((_sum(importance * (step * levels - position).square()), step * peak))
    (steps,) = _best(trials)
    unit = (_signed_peak(steps, 1) / -128).half()
    counts = _ratio(steps, unit.float()).round().clamp(-128, 127)
    levels = _ratio(x, counts * unit).round().clamp(-32, 31) + 32
    low, high = (levels % 16).view(-1, 2, 2, 64), (levels // 16).view(-1, 2, 4, 32)
    return _bytes(_in_one_byte(low, 16), _in_one_byte(high, 4), counts % 256, unit)


_SEARCHES: dict[str, Callable[[Tensor], Tensor]] = {
    "q4_k": functools.partial(_with_drops, top=15),
    "q5_k": functools.partial(_with_drops, top=31),
    "q6_k": _q6_k,
}
