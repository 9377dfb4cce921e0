"""Turns a pass's bindings into buffer windows, uniform bytes and the shader's declarations."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..symbolic.numbers import hint, specialized, traced
from .fitting import count
from .layout import DTYPES, Layout, stored_dtype
from .manifest.model import StorageBinding, TableBinding, UniformBinding
from .plan import Window
from .ports import GROUP, BufferView, Filling
from .templates.expression import ExpressionError, Scope
from .templates.functions import float_bits, whole
from .templates.shader import Access, Binding

_ELEMENT = re.compile(
    r"(?:vec(?P<lanes>[24])<|atomic<)?(?P<scalar>[fiu]32|f16)>?|vec(?P<short>[24])(?P<kind>[fiuh])"
)
_WIDEST_VALUE = 8
_pack = traced(struct.pack)


class Buffer(NamedTuple):
    window: Window
    binding: Binding
    view: BufferView


@dataclass
class Bindings:
    """The bindings of one pass, in order."""

    has_halves_in_words: bool
    pair_gap: int = 0  # That of the output's port. A pass that does not bind the output must know it too.
    port_memory: int = 0  # The bytes of workgroup memory that the ports take.
    declared: list[Binding] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)
    uniform_bytes: list[bytes] = field(default_factory=list)
    _buffers: dict[str, BufferView] = field(default_factory=dict)
    _uniforms: dict[str, object] = field(default_factory=dict)
    _ports: list[dict[str, object]] = field(default_factory=list)

    def storage(
        self, binding: StorageBinding, index: int, layout: Layout, packed: bool, scope: Scope
    ) -> Buffer:
        dtype, lanes, element = stored_dtype(layout.dtype, packed), 1, None
        if atomic := bool(binding.atomic and binding.atomic(scope)):
            element = "atomic<u32>", 4
        elif binding.element_type:
            element = _element(binding.name, specialized(binding.element_type(scope)))
            lanes = max(element[1] // DTYPES[dtype].itemsize, 1)
        elif binding.lanes:
            lanes = max(specialized(count(binding.lanes, scope)), 1)
        length = f", {count(binding.length, scope)}" if binding.length else ""
        return self._buffer(binding, index, layout, dtype, lanes, element, length, atomic)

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
    ) -> Buffer:
        """`element` is the WGSL type and the bytes of one entry, if they do not follow from the lanes."""
        itemsize, span, name = DTYPES[dtype].itemsize, layout.span, binding.name
        in_words = dtype == "float16" and self.has_halves_in_words
        lane_dtype = "bfloat16" if in_words else dtype
        entry, entry_bytes = element or (_lane_type(lane_dtype, lanes, binding.writable), lanes * itemsize)
        # An empty binding aborts the process in wgpu-native, so a window holds at least one element.
        start, size, unit = 0, max(entry_bytes, 4), max(entry_bytes, 4)
        if span:
            start, size = (layout.offset - layout.lead) * itemsize, (layout.lead + span) * itemsize
        view: BufferView = {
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
            "reduces": False,
        }
        access: Access = "Storage" if binding.writable else "ReadOnlyStorage"
        window = Window(index, start, (size + (unit - 1)) // unit * unit)
        return Buffer(window, Binding(name, access, f"array<{entry}{length}>"), view)

    def add_buffer(self, buffer: Buffer) -> None:
        self._buffers[buffer.binding.name] = self._bind_buffer(buffer)

    def add_uniform(self, binding: UniformBinding, scope: Scope) -> None:
        fields = {item.name: (item.type, item.value(scope)) for item in binding.fields}
        self._uniforms |= self._bind_uniform(binding.name, binding.struct_name, fields)

    def add_table(self, binding: TableBinding, scope: Scope) -> None:
        if content := binding.content(scope):
            if not isinstance(content, bytes):
                raise ExpressionError(f"the table {binding.name} is {content!r}; expected a code book")
            self.declared.append(
                Binding(binding.name, "Uniform", f"array<u32, {len(content) // 4}>", is_table=True)
            )
            self.uniform_bytes.append(content)

    def add_port(
        self, view: BufferView, layout: Layout, filling: Filling, first_buffer: int, team: int
    ) -> None:
        """The template still sees the tensor, but what is bound belongs to its expression."""
        name = view["name"]
        if view["atomic"]:
            raise ExpressionError(f"{name} is atomic, so its port cannot be filled")
        group = GROUP if filling.has_whole_groups and view["lanes"] % GROUP == 0 else 1
        buffers = {}
        for index, (operand, place, writable, is_aligned) in enumerate(filling.buffers, first_buffer):
            binding = StorageBinding(f"{name}_{operand}", operand, writable)
            lanes = group if is_aligned else 1
            buffers[operand] = self._bind_buffer(self._buffer(binding, index, place, place.dtype, lanes))
        numbers = {**filling.numbers, "first": layout.offset - layout.lead}
        fields = {key: ("u32", value) for key, value in numbers.items()}
        uniforms = self._bind_uniform(f"{name}_numbers", f"{name}_Numbers", fields)
        code = filling.code.accessor(view, group, team, buffers, uniforms)
        self.port_memory += _WIDEST_VALUE * team * filling.reductions
        self._ports.append({"buffers": list(buffers.values()), "accessor": code})
        self._buffers[name] = {**view, "isPort": True, "reduces": filling.reductions > 0}

    def _bind_buffer(self, buffer: Buffer) -> BufferView:
        self.declared.append(buffer.binding)
        self.windows.append(buffer.window)
        return buffer.view

    def _bind_uniform(
        self, name: str, struct_name: str, fields: Mapping[str, tuple[str, object]]
    ) -> dict[str, object]:
        """Packs the fields, each a type and a value, and returns the names that a shader reads them by."""
        codes, words, members = "<", [], []

        def declare(member: str, type_: str, value: object) -> object:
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
        if not members:  # Its lists are all empty.
            return {}
        self.declared.append(Binding(name, "Uniform", struct_name, tuple(members)))
        self.uniform_bytes.append(_pack(f"{codes}{-len(words) % 4 * 4}x", *words))
        return view

    def template_view(self) -> dict[str, object]:
        """What templates see as `env.wgsl`. The module prints its bindings, so their place stays empty."""
        bound = {
            "buffers": self._buffers,
            "uniforms": self._uniforms,
            "ports": self._ports,
            "pairGap": self.pair_gap,
        }
        return {"resourceDeclarations": "", **bound}


def _element(name: str, text: str) -> tuple[str, int]:
    """The WGSL type that a binding's `elementType` names, and its bytes."""
    match = _ELEMENT.fullmatch(str(text))
    if match is None:
        raise ExpressionError(f"the elementType of {name}, {text!r}, is no scalar, vec2 or vec4")
    is_half = match["scalar"] == "f16" or match["kind"] == "h"
    return text, int(match["lanes"] or match["short"] or 1) * (2 if is_half else 4)


def _lane_type(dtype: str, lanes: int, writable: bool) -> str:
    """The WGSL type that holds `lanes` consecutive elements in torch's own bytes."""
    scalar = DTYPES[dtype].scalar
    if DTYPES[dtype].itemsize == 8:
        return {1: scalar, 2: "vec4<u32>"}.get(lanes, f"array<{scalar}, {lanes}>")
    if stored_dtype(dtype, packed=False) == dtype and lanes <= 4:
        return scalar if lanes == 1 else f"vec{lanes}<{scalar}>"
    words = lanes * DTYPES[dtype].itemsize // 4
    if words == 0 and writable:
        return "atomic<u32>"  # Neighbouring threads share a word.
    return f"vec{words}<u32>" if words > 1 else "u32"
