"""Which function lowers which ATen op."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..torch_private import (
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    has_kernel_for_key,
    is_overload,
    schema_of,
)

# It takes the op's results, with their shapes and no content, and then the op's arguments.
Lowering = Callable[..., None]
LOWERINGS: dict[OpOverload, Lowering] = {}
# What lays out an op's results in place of the dispatcher, which would pin a `float` argument of ours.
SHAPE_RULES: dict[OpOverload, Callable[..., Any]] = {}
# For ops whose shape rule lays a result out unlike the CPU: it takes the op, the results and the arguments.
LAYOUTS: dict[OpOverload, Callable[..., Any]] = {}
# For ops on lists of tensors: it takes the arguments, and gives the results that it makes.
ON_LISTS: dict[OpOverload, Callable[..., Any]] = {}
SYNONYMS: dict[str, OpOverload] = {}  # For the names of other libraries' ops.
aten: Any = torch.ops.aten
PRIVATE = torch.library.Library("webgpu_private", "DEF")  # Ops that stand in for ATen's.


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines it by other ops on every device, gradient included."""
    return bool(has_kernel_for_key(op.name(), torch.DispatchKey.CompositeImplicitAutograd))


def is_in_place(op: OpOverload) -> bool:
    """Whether it writes to its first argument, and has no other result."""
    return bool(schema_of(op).is_mutable and schema_of(op).arguments[0].is_write)


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives, without the defaults."""
    return {own.name: value for own, value in zip(schema_of(op).arguments, args, strict=False)} | dict(kwargs)


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments if argument.is_out]


def _reaching_a_device(packet: OpOverloadPacket) -> list[OpOverload]:
    every = (getattr(packet, name) for name in packet.overloads())
    return [op for op in every if has_kernel(op.name()) and not is_composite(op)]


def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    return [op for op in _reaching_a_device(packet) if not out_names(op)]


def lowers(*ops: OpOverload | OpOverloadPacket) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        for op in ops:
            LOWERINGS.update(dict.fromkeys([op] if is_overload(op) else overloads(op), lowering))
        return lowering

    return register


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(arg.name, str(arg.type)) for arg in schema_of(op).arguments if not arg.is_out]


@functools.cache
def functional_twin(op: OpOverload) -> OpOverload | None:
    """For an in-place or `out=` op, the lowered op that returns the same values in new tensors."""
    name = op.overloadpacket.__name__
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    if not schema_of(op).is_mutable or op.namespace != "aten" or not hasattr(aten, name):
        return None
    twins = (twin for twin in overloads(getattr(aten, name)) if twin in LOWERINGS and twin is not op)
    return next((twin for twin in twins if _parameters(twin) == _parameters(op)), None)


def variants(op: OpOverload) -> list[OpOverload]:
    """The in-place and `out=` ops whose twin this one is."""
    name = op.overloadpacket.__name__
    names = [name, f"__i{name[2:]}" if name.startswith("__") else f"{name}_"]
    packets = [getattr(aten, name) for name in names if op.namespace == "aten" and hasattr(aten, name)]
    return [
        other for packet in packets for other in _reaching_a_device(packet) if functional_twin(other) is op
    ]
