"""Which function lowers which ATen op."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import NoVariantError
from ..torch_private import (
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    has_kernel_for_key,
    is_overload,
    schema_of,
)

Tensors = Sequence[Tensor]
Results = Tensor | Sequence[Tensor | None] | None
# A lowering takes the op's results, with their shapes and no content, and then the op's arguments.
Lowering = Callable[..., None]
L = TypeVar("L", bound=Lowering)

LOWERINGS: dict[OpOverload, Lowering] = {}
# These replace them where a tensor is complex. Any other op is tried as it is, and its parts may refuse.
IN_COMPLEX: dict[OpOverload, Lowering] = {}
# Only these take float64 and complex128, since other lowerings may compute in float32.
IN_FLOAT64: dict[OpOverload, Lowering] = {}
# These lay out an op's results in place of the dispatcher, which would specialize a `float` argument.
SHAPE_RULES: dict[OpOverload, Callable[..., Results]] = {}
# These lay results out as the CPU does where a shape rule does not. They take the op, results and arguments.
LAYOUTS: dict[OpOverload, Callable[..., Results]] = {}
# These lower ops on lists of tensors. They take the arguments, and return the results that they make.
ON_LISTS: dict[OpOverload, Callable[..., Results]] = {}
SYNONYMS: dict[str, OpOverload] = {}  # The ATen ops that other libraries' ops stand for, by name.
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_ON_FLOAT8 = """
    copy clone to_copy lift_fresh_copy cat stack repeat fill full full_like new_full zero zeros
    zeros_like new_zeros ones ones_like new_ones embedding index index_select gather float8_linear
""".split()
# Their lowerings would take complex numbers, which torch refuses.
_ONLY_REAL = re.compile(
    r"abs_$|glu|histc|max_unpool|nansum|_pdist|fractional_max_pool|_?upsample|_weight_norm|native_(group|layer)"
    r"|(_log)?_softmax_backward|(hard|soft)shrink|(huber|mse|nll|smooth_l1)_loss|xlogy|special_xlog1py"
)
_OPTIONS = ("dtype", "layout", "device", "pin_memory")
aten: Any = torch.ops.aten
PRIVATE = torch.library.Library("webgpu_private", "DEF")  # Ops that stand in for ATen's.


def is_composite(op: OpOverload) -> bool:
    """Tells whether torch defines the op by other ops on every device, gradient included."""
    return bool(has_kernel_for_key(op.name(), torch.DispatchKey.CompositeImplicitAutograd))


def is_in_place(op: OpOverload) -> bool:
    """Tells whether the op writes to its first argument, and has no other result."""
    return bool(schema_of(op).is_mutable and schema_of(op).arguments[0].is_write)


def by_name(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """The arguments that a call gives, without the defaults."""
    return {arg.name: value for arg, value in zip(schema_of(op).arguments, args, strict=False)} | dict(kwargs)


def is_factory(op: OpOverload) -> bool:
    return not any("Tensor" in str(arg.type) for arg in schema_of(op).arguments if not arg.is_out)


def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments if argument.is_out]


def _reaching_a_device(packet: OpOverloadPacket) -> list[OpOverload]:
    every = (getattr(packet, name) for name in packet.overloads())
    return [op for op in every if has_kernel(op.name()) and not is_composite(op)]


def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    return [op for op in _reaching_a_device(packet) if not out_names(op)]


def lowers(
    *ops: OpOverload | OpOverloadPacket, table: dict[OpOverload, Lowering] = LOWERINGS
) -> Callable[[L], L]:
    def register(lowering: L) -> L:
        for op in ops:
            each = [op] if is_overload(op) else overloads(op)
            table.update(dict.fromkeys(each, lowering))
        return lowering

    return register


lowers_complex = functools.partial(lowers, table=IN_COMPLEX)


def lowering_for(op: OpOverload, dtypes: set[torch.dtype]) -> Lowering:
    """Returns the op's lowering for arguments and results of these dtypes, or raises NoVariantError."""
    if not dtypes.isdisjoint(FLOAT8_DTYPES) and op.overloadpacket.__name__.strip("_") not in _ON_FLOAT8:
        raise NoVariantError("kernels only move and convert float8")
    is_wide = not dtypes.isdisjoint((torch.float64, torch.complex128))
    if is_wide and op not in IN_FLOAT64:
        raise NoVariantError("no kernel computes it in float64")
    is_complex = any(dtype.is_complex for dtype in dtypes)
    if is_complex and _ONLY_REAL.match(op.overloadpacket.__name__):
        raise NoVariantError("no kernel computes in complex64 what torch defines for real numbers")
    if is_complex and op in IN_COMPLEX:
        return IN_COMPLEX[op]
    return IN_FLOAT64[op] if is_wide else LOWERINGS[op]


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    """Leaves out what an `out=` tensor tells a factory."""
    arguments = [argument for argument in schema_of(op).arguments if not argument.is_out]
    return [(arg.name, str(arg.type)) for arg in arguments if not (is_factory(op) and arg.name in _OPTIONS)]


@functools.cache
def functional_twin(op: OpOverload) -> OpOverload | None:
    """Returns the lowered op that gives an in-place or `out=` op's values in new tensors."""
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
    candidates = (other for packet in packets for other in _reaching_a_device(packet))
    return [other for other in candidates if functional_twin(other) is op]
