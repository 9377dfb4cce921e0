"""Turns a pass's bindings into buffer windows, uniform bytes and the WGSL that declares them."""

import re
import struct
from dataclasses import dataclass
from typing import Any

from .call import count
from .expression import ExpressionError, Scope
from .functions import float_bits, whole
from .layout import DTYPES, Layout, stored_dtype
from .manifest import Field, StorageBinding, UniformBinding
from .plan import Window

_ELEMENT = re.compile(
    r"(?:vec(?P<lanes>[24])<|atomic<)?(?P<scalar>[fiu]32|f16)>?|vec(?P<short>[24])(?P<kind>[fiuh])"
)


@dataclass(frozen=True)
class Resource:
    content: Window | bytes
    declaration: str  # Follows `@group(0) @binding(n)`.
    view: dict[str, Any]  # What templates see of it.


def _lane_type(dtype: str, lanes: int, writable: bool) -> str:
    """The WGSL type that holds `lanes` consecutive elements in torch's own bytes."""
    scalar = DTYPES[dtype].scalar
    if dtype == "int64":
        return {1: scalar, 2: "vec4<u32>"}.get(lanes, f"array<{scalar}, {lanes}>")
    if stored_dtype(dtype, packed=False) == dtype and lanes <= 4:
        return scalar if lanes == 1 else f"vec{lanes}<{scalar}>"
    words = lanes * DTYPES[dtype].itemsize // 4
    if words == 0 and writable:
        return "atomic<u32>"  # Neighbouring threads share a word.
    return f"vec{words}<u32>" if words > 1 else "u32"


def storage(binding: StorageBinding, index: int, layout: Layout, packed: bool, scope: Scope) -> Resource:
    dtype = stored_dtype(layout.dtype, packed)
    itemsize = DTYPES[dtype].itemsize
    atomic = bool(binding.atomic and binding.atomic(scope))
    if atomic:
        lanes, element, element_bytes = 1, "atomic<u32>", 4
    elif binding.element_type is None:
        lanes = max(count(binding.lanes, scope), 1) if binding.lanes else 1
        element, element_bytes = _lane_type(dtype, lanes, binding.writable), lanes * itemsize
    else:
        element = binding.element_type(scope)
        match = _ELEMENT.fullmatch(str(element))
        if match is None:
            raise ExpressionError(
                f"the elementType of {binding.name}, {element!r}, is no scalar, vec2 or vec4"
            )
        is_half = match["scalar"] == "f16" or match["kind"] == "h"
        element_bytes = int(match["lanes"] or match["short"] or 1) * (2 if is_half else 4)
        lanes = max(element_bytes // itemsize, 1)
    array = f"array<{element}, {count(binding.length, scope)}>" if binding.length else f"array<{element}>"
    # An empty binding aborts the process in wgpu-native, so a window holds at least one element.
    unit = max(element_bytes, 4)
    lead = layout.lead if layout.span else 0
    size = -(-max((lead + layout.span) * itemsize, 1) // unit) * unit
    start = (layout.offset - lead) * itemsize if layout.span else 0
    view = {
        "name": binding.name,
        "dtype": dtype,
        "logicalDtype": layout.dtype,
        "bits": 8 * itemsize,
        "lanes": lanes,
        "value": DTYPES[dtype].value,
        "writable": binding.writable,
        "atomic": atomic,
    }
    declaration = f"var<storage, {'read_write' if binding.writable else 'read'}> {binding.name}: {array};"
    return Resource(Window(index, binding.writable, start, size), declaration, view)


def _pack(field: Field, value: Any) -> bytes:
    try:
        if field.type == "f32":
            return struct.pack("<I", float_bits(value))
        return struct.pack("<I" if field.type == "u32" else "<i", whole(value))
    except (struct.error, ValueError, OverflowError):
        raise ExpressionError(f"the uniform {field.name} is {value!r}, which is no {field.type}") from None


def _flatten(field: Field, name: str, value: Any, members: dict[str, tuple[str, bytes]]) -> Any:
    """A list becomes numbered members. Returns their names, nested as the value was."""
    if isinstance(value, list | tuple):
        return [_flatten(field, f"{name}_{index}", item, members) for index, item in enumerate(value)]
    members[name] = (field.type, _pack(field, value))
    return name


def uniform(binding: UniformBinding, scope: Scope) -> Resource:
    members: dict[str, tuple[str, bytes]] = {}
    view = {
        field.name: _flatten(field, f"{binding.name}.{field.name}", field.value(scope), members)
        for field in binding.fields
    }
    content = b"".join(data for _, data in members.values())
    lines = "".join(f"  {name.partition('.')[2]}: {type_},\n" for name, (type_, _) in members.items())
    declaration = (
        f"var<uniform> {binding.name}: {binding.struct_name};\nstruct {binding.struct_name} {{\n{lines}}}"
    )
    return Resource(content + bytes(-len(content) % 16), declaration, view)


def template_view(resources: list[Resource]) -> dict[str, Any]:
    """`env.wgsl`, as templates see it."""
    declarations = [f"@group(0) @binding({index}) {item.declaration}" for index, item in enumerate(resources)]
    uniforms = [item.view for item in resources if isinstance(item.content, bytes)]
    return {
        "resourceDeclarations": "\n".join(declarations),
        "buffers": {item.view["name"]: item.view for item in resources if isinstance(item.content, Window)},
        "uniforms": {name: text for view in uniforms for name, text in view.items()},
    }
