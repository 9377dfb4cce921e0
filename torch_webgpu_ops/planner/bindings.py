"""Turns a pass's bindings into buffer windows, uniform bytes and the shader's declarations."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..symbolic.numbers import hint, specialized, traced
from .fitting import count
from .layout import DTYPES, Layout, stored_dtype
from .manifest.model import StorageBinding, UniformBinding
from .plan import Window
from .ports import GROUP, Filling
from .templates.expression import ExpressionError, Scope
from .templates.functions import float_bits, whole
from .templates.shader import Binding

_ELEMENT = re.compile(
    r"(?:vec(?P<lanes>[24])<|atomic<)?(?P<scalar>[fiu]32|f16)>?|vec(?P<short>[24])(?P<kind>[fiuh])"
)


_pack = traced(struct.pack)


@dataclass(frozen=True)
class Resource:
    content: Window | bytes
    binding: Binding
    view: dict[str, Any]  # What templates see of it.


@dataclass
class Bindings:
    """Those of one pass, in order."""

    has_halves_in_words: bool
    resources: list[Resource] = field(default_factory=list)
    buffers: dict[str, Any] = field(default_factory=dict)
    uniforms: dict[str, Any] = field(default_factory=dict)
    ports: list[dict[str, Any]] = field(default_factory=list)

    def add(self, resource: Resource) -> None:
        if isinstance(resource.content, Window):
            self.buffers[resource.view["name"]] = resource.view
        elif hint(resource.content):
            self.uniforms |= resource.view
        else:
            return  # Its lists are all empty.
        self.resources.append(resource)

    def storage(
        self, binding: StorageBinding, index: int, layout: Layout, packed: bool, scope: Scope
    ) -> Resource:
        dtype, lanes, element = stored_dtype(layout.dtype, packed), 1, None
        if binding.atomic and binding.atomic(scope):
            return self._buffer(
                binding, index, layout, dtype, 1, ("atomic<u32>", 4), _length(binding, scope), True
            )
        if binding.element_type:
            text = specialized(binding.element_type(scope))
            match = _ELEMENT.fullmatch(str(text))
            if match is None:
                raise ExpressionError(
                    f"the elementType of {binding.name}, {text!r}, is no scalar, vec2 or vec4"
                )
            is_half = match["scalar"] == "f16" or match["kind"] == "h"
            element = text, int(match["lanes"] or match["short"] or 1) * (2 if is_half else 4)
            lanes = max(element[1] // DTYPES[dtype].itemsize, 1)
        elif binding.lanes:
            lanes = max(specialized(count(binding.lanes, scope)), 1)
        return self._buffer(binding, index, layout, dtype, lanes, element, _length(binding, scope))

    def _buffer(
        self,
        binding: StorageBinding,
        index: int,
        layout: Layout,
        dtype: str,
        lanes: int,
        element: tuple[str, int] | None = None,
        length: str = "",
        atomic: bool = False,
    ) -> Resource:
        """`element` is the WGSL type and the bytes of one entry, if they do not follow from the lanes."""
        itemsize, span, name = DTYPES[dtype].itemsize, layout.span, binding.name
        in_words = dtype == "float16" and self.has_halves_in_words
        entry, entry_bytes = element or (
            _lane_type("bfloat16" if in_words else dtype, lanes, binding.writable),
            lanes * itemsize,
        )
        # An empty binding aborts the process in wgpu-native, so a window holds at least one element.
        start, size, unit = 0, max(entry_bytes, 4), max(entry_bytes, 4)
        if span:
            start, size = (layout.offset - layout.lead) * itemsize, (layout.lead + span) * itemsize
        view = {
            "name": name,
            "dtype": dtype,
            "logicalDtype": layout.dtype,
            "bits": 8 * itemsize,
            "lanes": lanes,
            "value": DTYPES[dtype].value,
            "writable": binding.writable,
            "atomic": atomic,
            "inWords": in_words,
            "isPort": False,
        }
        declared = Binding(
            name, "Storage" if binding.writable else "ReadOnlyStorage", f"array<{entry}{length}>"
        )
        return Resource(Window(index, start, (size + (unit - 1)) // unit * unit), declared, view)

    def add_port(self, tensor: Resource, layout: Layout, filling: Filling, first_buffer: int) -> None:
        """The template still sees the tensor, but what is bound belongs to its expression."""
        view, name = tensor.view, tensor.view["name"]
        if view["atomic"]:
            raise ExpressionError(f"{name} is atomic, so its port cannot be filled")
        group = GROUP if filling.has_whole_groups and view["lanes"] % GROUP == 0 else 1
        buffers = {}
        for index, (own, place, writable, is_aligned) in enumerate(filling.buffers, first_buffer):
            binding = StorageBinding(f"{name}_{own}", own, writable)
            self.resources.append(
                self._buffer(binding, index, place, place.dtype, group if is_aligned else 1)
            )
            buffers[own] = self.resources[-1].view
        numbers = {**filling.numbers, "first": layout.offset - layout.lead}
        fields = {key: ("u32", value) for key, value in numbers.items()}
        self.resources.append(_uniform(f"{name}_numbers", f"{name}_Numbers", fields))
        code = filling.code.accessor(view, group, buffers, self.resources[-1].view)
        self.ports.append({"buffers": list(buffers.values()), "accessor": code})
        self.buffers[name] = view | {"isPort": True}

    def template_view(self) -> dict[str, Any]:
        """`env.wgsl`, as templates see it. The module prints its bindings, so their place here stays empty."""
        return {
            "resourceDeclarations": "",
            "buffers": self.buffers,
            "uniforms": self.uniforms,
            "ports": self.ports,
        }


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


def _length(binding: StorageBinding, scope: Scope) -> str:
    return f", {count(binding.length, scope)}" if binding.length else ""


def uniform(binding: UniformBinding, scope: Scope) -> Resource:
    fields = {item.name: (item.type, item.value(scope)) for item in binding.fields}
    return _uniform(binding.name, binding.struct_name, fields)


def _uniform(name: str, struct_name: str, fields: Mapping[str, tuple[str, Any]]) -> Resource:
    codes, words, members = "<", [], []

    def declare(member: str, type_: str, value: Any) -> Any:
        """A list becomes numbered members. Returns their names, nested as the value was."""
        nonlocal codes
        if isinstance(value, list | tuple):
            return [declare(f"{member}_{index}", type_, item) for index, item in enumerate(value)]
        codes += "i" if type_ == "i32" else "I"
        try:
            words.append(float_bits(value) if type_ == "f32" else whole(value))
            struct.pack(f"<{codes[-1]}", hint(words[-1]))
        except (struct.error, ValueError, OverflowError):
            raise ExpressionError(f"the uniform {member} is {value!r}, which is no {type_}") from None
        members.append((member, type_))
        return f"{name}.{member}"

    view = {member: declare(member, *entry) for member, entry in fields.items()}
    declared = Binding(name, "Uniform", struct_name, tuple(members))
    return Resource(_pack(f"{codes}{-len(words) % 4 * 4}x", *words), declared, view)
