"""Prints instructions as WGSL. The functions that it calls are in wgsl/jobs/ and wgsl/common/."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..planner.layout import DTYPES
from ..planner.ports import BufferView
from .code import Access, Block, Instruction, Phase, Record, Write
from .node import FLOAT_KINDS, TWO_WORDS

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*"}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_TESTS = {"equal": "==", "less": "<", "less_equal": "<="}


def lanes_type(buffer: BufferView) -> str:
    value, lanes = buffer["value"], buffer["lanes"]
    if lanes == 1:
        return value
    return f"vec{lanes}<{value}>" if lanes <= 4 and buffer["bits"] < 64 else f"array<{value}, {lanes}>"


def _converted(value: str, origin: str, target: str) -> str:
    if (origin, target) == ("u32", "f32"):  # A driver may not round its own conversion to nearest.
        return f"(f32({value} & 0xffff0000u) + f32({value} & 0xffffu))"
    if origin not in TWO_WORDS and target not in TWO_WORDS:
        return f"{target}({value})"
    if origin in FLOAT_KINDS or target in FLOAT_KINDS:
        return f"{origin}_to_{target}({value})"
    return {"i64": f"{target}({value}.x)", "i32": f"i64_from({value})", "u32": f"vec2u({value}, 0u)"}[origin]


def _narrowed(value: str, dtype: str) -> str:
    spare = 32 - 8 * DTYPES[dtype].itemsize
    return {
        "float16": f"rounded_to_float16({value})",  # It rounds the bits, since Mesa 26 drops `f32(f16(x))`.
        "bfloat16": f"bitcast<f32>(bfloat16_bits({value}) << 16u)",
        "uint8": f"{value} & 0xffu",
    }.get(dtype, f"({value} << {spare}u) >> {spare}u")


def _shifted_remainder(name: str, value: str, shift: str, modulus: str) -> list[str]:
    return [
        f"var {name} = {value} % {modulus};",
        f"for (var left = {shift}; left > 0u; left -= min(left, 8u)) {{",
        f"  {name} = ({name} << min(left, 8u)) % {modulus};",
        "}",
    ]


def indented(lines: Sequence[str], depth: int = 1) -> str:
    return textwrap.indent("".join(f"{line}\n" for line in lines), "  " * depth)


@dataclass(frozen=True)
class Printer(Record):
    """Prints one job, whose view n lies at `at<n>`. The sequences hold the names of its uniforms."""

    buffers: Mapping[str, BufferView]
    sizes: Sequence[str]
    strides: Sequence[Sequence[str]]
    offsets: Sequence[str]
    constants: Sequence[str]

    @staticmethod
    def type_of(kind: str) -> str:
        return "vec2u" if kind in TWO_WORDS else kind

    @staticmethod
    def operation(op: str, kind: str, args: Sequence[str]) -> str:
        is_native_integer = kind in ("i32", "u32")
        if symbol := _BITWISE.get(op) or (kind not in TWO_WORDS and _SYMBOLS.get(op)):
            return f"{args[0]} {symbol} {args[1]}"
        if op in _TESTS and is_native_integer:
            return f"u32(({args[0]}) {_TESTS[op]} ({args[1]}))"
        if op in ("maximum", "minimum") and is_native_integer:
            return f"{op[:3]}({', '.join(args)})"
        if op == "whole_part":
            return f"{kind}(u32({args[0]}) / u32({args[1]}))"
        if op in ("floor", "ceil", "trunc", "round") and kind == "f32":
            return f"{op}({args[0]})"
        if op in ("shift_left", "shift_right"):
            return f"i64_{op}({args[0]}, {args[1]}.x)"
        # These are our own, since WGSL leaves the accuracy and edge cases of its functions to the driver.
        return f"{kind}_{op}({', '.join(args)})"

    def locate(self, name: str, base: str | None, index: str, first: int = 0, last: int | None = None) -> str:
        """Declares `<name>n` for each view: `<base>n`, or its start, moved to `index` in some axes."""
        sizes, lines = self.sizes[first:last], [f"var rest = {index};"]
        for axis in range(len(sizes) - 1, 0, -1):
            lines += [f"let coordinate{axis} = rest % {sizes[axis]};", f"rest /= {sizes[axis]};"]
        coordinates = ["rest", *(f"coordinate{axis}" for axis in range(1, len(sizes)))]
        for view, strides in enumerate(self.strides):
            moves = map("{} * {}".format, coordinates, strides[first:last])
            start = f"{base}{view}" if base else self.offsets[view]
            lines.append(f"let {name}{view} = {' + '.join([start, *moves])};")
        return indented(lines)

    def _place(self, access: Access, lane: int, *moves: str) -> str:
        along_row = [f"{lane}u * {self.strides[access.view][-1]}"] if lane and access.moves else []
        return " + ".join([f"at{access.view}", *along_row, *moves])

    def _buffer(self, access: Access) -> BufferView:
        assert access.buffer is not None
        return self.buffers[access.buffer]

    def _is_grouped(self, it: Instruction) -> bool:
        return it.op == "load" and self._buffer(it)["lanes"] > 1

    def expression(self, it: Instruction, lane: int = 0) -> str:
        match it.op:
            case "load" if self._is_grouped(it):
                return f"group{it.id}[{lane}]"
            case "load":
                return f"load_{self._buffer(it)['name']}({self._place(it, lane, *it.args)})"
            case "position":
                return f"i32({self._place(it, lane)})"
            case "constant" if it.kind in TWO_WORDS:
                return f"vec2u({self.constants[it.word]}, {self.constants[it.word + 1]})"
            case "constant":
                return f"bitcast<{it.kind}>({self.constants[it.word]})"
            case "convert":
                return _converted(it.args[0], it.of, it.kind)
            case "bits":
                return f"bitcast<{it.kind}>({it.args[0]})"
            case "narrow":
                return _narrowed(it.args[0], it.detail)
            case "select":
                return f"select({it.args[2]}, {it.args[1]}, {it.args[0]} != 0u)"
            case "checked":
                return it.args[0]
            case "stored_value":
                return f"stored_values[{1 + it.detail.is_upper if it.detail else lane}]"
        return self.operation(it.op, it.of, it.args)

    def each_lane(self, code: Sequence[Instruction], lanes: int, then: Callable[[int], str]) -> str:
        """Evaluates `code` for each lane, in a block that `then` completes."""
        loads = filter(self._is_grouped, code)
        text = indented(
            [f"let group{i.id} = load_{self._buffer(i)['name']}(at{i.view} / 4u);" for i in loads]
        )
        for lane in range(lanes):
            lines = []
            for it in code:
                if it.op == "checked":
                    report = f"store_{self._buffer(it)['name']}(0u, {it.detail}u);"
                    lines.append(f"if ({it.args[1]} == 0u) {{ {report} }}")
                if it.op == "shifted_remainder":
                    lines += _shifted_remainder(f"v{it.id}", *it.args)
                else:
                    lines.append(f"let v{it.id} = {self.expression(it, lane)};")
            text += f"  {{\n{indented(lines, 2)}{then(lane)}  }}\n"
        return text

    def accumulate(self, phase: Phase, lanes: int) -> str:
        joined = {i.id: self.operation(i.detail, i.kind, [f"v{i.id}", i.args[0]]) for i in phase.results}
        sums = [f"v{number} = {value};" for number, value in joined.items()]
        return self.each_lane(phase.code, lanes, lambda _: indented(sums, 2))

    def store(self, block: Block, lanes: int) -> str:
        """All lanes are computed before any is stored, so a job may write what it reads."""
        declarations, kept = [], []
        for n, write in enumerate(block.stores):
            declarations.append(f"var stored{n} = array<{self._buffer(write)['value']}, {lanes}>();")
            kept.append(f"stored{n}[{{}}] = v{write.value};")
            if write.scatter:
                declarations.append(f"var scatter{n} = array<vec2u, {lanes}>();")
                kept.append(f"scatter{n}[{{}}] = vec2u(v{write.scatter[0]}, v{write.scatter[1]});")
        body = self.each_lane(
            block.code, lanes, lambda lane: indented([line.format(lane) for line in kept], 2)
        )
        writes = [line for n, write in enumerate(block.stores) for line in self._writes(write, n, lanes)]
        return indented(declarations) + body + indented(writes)

    def _writes(self, write: Write, n: int, lanes: int) -> list[str]:
        buffer, values = self._buffer(write), [f"stored{n}[{lane}]" for lane in range(lanes)]
        if buffer["lanes"] > 1:
            vector = f"{lanes_type(buffer)}({', '.join(values)})"
            return [f"store_{buffer['name']}(at{write.view} / 4u, {vector});"]
        lines = []
        for lane, value in enumerate(values):
            at = self._place(write, lane, *[f"scatter{n}[{lane}].x"] * bool(write.scatter))
            line = f"store_{buffer['name']}({at}, {value});"
            if write.combines and not write.adds:
                line = self._combined(write.combines, buffer, at, value)
            elif buffer["atomic"]:
                line = f"update_{buffer['name']}({at}, {value}, {str(write.adds).lower()});"
            lines.append(f"if (scatter{n}[{lane}].y != 0u) {{ {line} }}" if write.scatter else line)
        return lines

    def _combined(self, op: str, buffer: BufferView, at: str, value: str) -> str:
        """Prints a loop that joins the value atomically to an element, which must take one word."""
        word, kind = f"&{buffer['name']}[{at}]", buffer["value"]
        joined = f"bitcast<u32>({self.operation(op, kind, [f'bitcast<{kind}>(old)', value])})"
        swap = f"atomicCompareExchangeWeak({word}, old, {joined})"
        return f"loop {{ let old = atomicLoad({word}); if ({swap}.exchanged) {{ break; }} }}"


@dataclass(frozen=True)
class JobCode(Record):
    number: int  # Its place among the jobs of its kernel.
    outer_axes: int
    phases: tuple[Phase, ...]
    per_element: Block
    per_row: Block

    def printer(self, wgsl: Mapping[str, Any]) -> Printer:
        """Makes this job's printer from a template's `env.wgsl`."""
        uniforms = wgsl["uniforms"]
        sizes, strides, offsets = (uniforms[name][self.number] for name in ("sizes", "strides", "offsets"))
        return Printer(wgsl["buffers"], sizes, strides, offsets, uniforms["constants"])
