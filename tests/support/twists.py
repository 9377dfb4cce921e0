"""Ways to make an ATen call awkward. Each changes a call's arguments, by name, or returns False."""

import math
import re

import torch
from support.parity import staying_on_cpu

SPECIAL = [math.inf, -math.inf, math.nan, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0]
POWERS = [2.0**k for k in (-14, -3, 0, 1, 2, 3, 6, 13, 15)] + [3.0, 9.0, 10.0, 100.0, 1000.0, -2.0, 0.0]
EDGES = [
    -129,
    -128,
    -1,
    127,
    128,
    255,
    256,
    2**15,
    2**31 - 1,
    2**31,
    -(2**31) - 1,
    2**32,
    2**63 - 1,
    -(2**63),
]
EDGES += [65504.0, 7e4, 3e38, 1e39, -1e39, 1e-46, 2.5, -0.0, math.inf, -math.inf, math.nan, True]


def _tensors(named, test=torch.is_floating_point):
    return [name for name, value in named.items() if torch.is_tensor(value) and value.numel() and test(value)]


def _replace_one(named, rng, change, test=torch.is_floating_point):
    if names := _tensors(named, test):
        name = rng.choice(names)
        named[name] = change(named[name])
    return bool(names)


def _refill(named, values_for, test=torch.is_floating_point):
    names = _tensors(named, test)
    for name in names:
        values = torch.tensor(values_for(named[name].numel(), named[name].dtype), dtype=named[name].dtype)
        named[name] = values.view(named[name].shape)
    return bool(names)


def _scalars(op, named):
    kinds = {argument.name: str(argument.type) for argument in op._schema.arguments}
    return [
        name
        for name, value in named.items()
        if type(value) in (int, float, bool) and kinds[name] in ("number", "Optional[number]", "Tensor")
    ]


def plain(op, named, rng):
    return True


def negative_bit(op, named, rng):
    return _replace_one(named, rng, lambda tensor: torch._neg_view(-tensor))


def conjugate_bit(op, named, rng):
    for name in _tensors(named, lambda tensor: tensor.dtype == torch.float32):
        named[name] = torch.complex(named[name], torch.randn_like(named[name]))
    return _replace_one(named, rng, torch.conj, torch.is_complex)


def zero_tensor(op, named, rng):
    def is_only_read(tensor):
        written = [named.get(own.name) for own in op._schema.arguments if own.is_write]
        return tensor.is_floating_point() and not any(tensor is own for own in written)

    def is_fit(tensor):
        # Torch's own shortcut makes a lone zero float64 when a number multiplies or divides it.
        return is_only_read(tensor) and (tensor.dim() > 0 or not isinstance(named.get("other"), float))

    return _replace_one(named, rng, lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype), is_fit)


def channels_last(op, named, rng):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return _replace_one(
        named, rng, lambda t: t.contiguous(memory_format=formats[t.dim()]), lambda t: t.dim() in formats
    )


def permuted(op, named, rng):
    def permute(tensor):
        order = rng.sample(range(tensor.dim()), tensor.dim())
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)

    return _replace_one(named, rng, permute, lambda tensor: tensor.dim() > 1)


def cpu_scalar(op, named, rng):
    """Torch lets it mix with any device in pointwise ops, and as the value of a fill."""
    names = _tensors(named, lambda tensor: True)[1:]
    names = [name for name in names if torch.Tag.pointwise in op.tags or name in ("value", "values")]
    if names:
        name = rng.choice(names)
        named[name] = staying_on_cpu(named[name].flatten()[0].clone())
    return bool(names)


def edge_scalar(op, named, rng):
    if (names := _scalars(op, named)) and op.overloadpacket is not torch.ops.aten.arange:  # It would be huge.
        # A huge factor of a product overflows its terms, or only their sum.
        is_product = op.name().startswith(("aten::addm", "aten::addbmm", "aten::baddbmm"))
        named[rng.choice(names)] = rng.choice(
            [e for e in EDGES if not (is_product and abs(e) in (3e38, math.inf))]
        )
    return bool(names)


def special_values(op, named, rng):
    return _refill(named, lambda count, _: rng.choices(SPECIAL, [1] * 3 + [max(count / 20, 1)] * 7, k=count))


def exact_powers(op, named, rng):
    return torch.Tag.pointwise in op.tags and _refill(named, lambda count, _: rng.choices(POWERS, k=count))


def extreme_integers(op, named, rng):
    def extremes(count, dtype):
        limits = torch.iinfo(dtype)
        return rng.choices([limits.min, limits.min + 1, limits.max, limits.max - 1, 1, 2, 7], k=count)

    first = next(filter(torch.is_tensor, named.values()), None)
    is_counted = first is not None and not (first.is_floating_point() or first.is_complex())
    is_counted = is_counted and first.dtype != torch.bool
    return is_counted and _refill(named, extremes, lambda tensor: tensor.dtype == first.dtype)


def same_twice(op, named, rng):
    names = _tensors(named, lambda tensor: True)
    if (
        op._schema.is_mutable
        and torch.Tag.pointwise not in op.tags
        and re.search("mm|masked_scatter", op.name())
    ):
        return False  # The CPU would read what it has overwritten.
    pairs = [
        (a, b)
        for a in names
        for b in names
        if a < b and (named[a].dtype, named[a].shape) == (named[b].dtype, named[b].shape)
    ]
    if pairs:
        first, second = rng.choice(pairs)
        special_values(op, named, rng)
        named[second] = named[first]
    return bool(pairs)


def small_spread(op, named, rng):
    names, spread = _tensors(named)[:1], rng.choice([0, 0.01])
    for name in names:
        # The CPU's worst error is the yardstick, and among a few values it may be small by luck.
        named[name] = 1234.567 + spread * (named[name].numel() > 4) * torch.randn_like(named[name])
    return bool(names) and torch.Tag.pointwise not in op.tags


def overflowing_parts(op, named, rng):
    """Large halves of both signs, whose sums and products need float32 on their way."""
    size = rng.choice([200.0, 60000.0])
    return _refill(
        named, lambda count, _: rng.choices([size, -size], k=count), lambda t: t.dtype == torch.float16
    )


TWISTS = [plain, negative_bit, conjugate_bit, zero_tensor, channels_last, permuted, cpu_scalar, edge_scalar]
TWISTS += [special_values, exact_powers, extreme_integers, same_twice, small_spread, overflowing_parts]
