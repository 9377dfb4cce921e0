"""Prints a job as a port: the `load_x` or `store_x` that a kernel calls in place of touching the tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..planner.ports import BufferView
from .code import Instruction
from .wgsl import JobCode, Printer, indented, lanes_type

_ADDERS = 16  # The threads that join a team's shares, before each thread joins theirs.


@dataclass(frozen=True)
class JobInPort:
    """The job's position n is element n of the storage that the port stands for."""

    job: JobCode
    pair_gap: int

    def accessor(
        self,
        port: BufferView,
        group: int,
        team: int,
        buffers: Mapping[str, BufferView],
        uniforms: Mapping[str, Any],
    ) -> str:
        printer = self.job.printer({"buffers": buffers, "uniforms": uniforms})
        text = _Accessor(printer, self.job, port, group, uniforms["first"], uniforms["count"])
        if port["writable"]:
            return text.paired_store(self.pair_gap) if self.pair_gap else text.store()
        return text.reducing_load(team) if self.job.phases else text.load(self.job.per_element.code)


def _function(head: str, body: str) -> str:
    return f"fn {head} {{\n{body}}}\n"


@dataclass(frozen=True)
class _Accessor:
    printer: Printer
    job: JobCode
    port: BufferView
    group: int  # The neighbours that are evaluated at a time.
    first: str
    count: str

    @property
    def _located(self) -> str:
        return self.printer.locate("at", None, "element", self.job.outer_axes if self.job.phases else 0)

    def load(self, code: Sequence[Instruction]) -> str:
        name, lanes, vector, group = self.port["name"], self.port["lanes"], lanes_type(self.port), self.group
        values, starts = f"array<{self.port['value']}, {group}>", range(0, lanes, group)
        result = self.job.per_element.stores[0].value
        kept = self.printer.each_lane(code, group, lambda lane: f"    values[{lane}] = v{result};\n")
        body = f"{self._located}  var values = {values}();\n{kept}  return values;\n"
        lines = [f"let first = {self.first} + index * {lanes}u;"]
        for at in starts:  # A kernel's last vector may reach past the end of the tensor.
            place = f"min(first + {at}u, {self.count} - {group}u)" if at else "first"
            lines.append(f"let part{at} = {name}_port({place});")
        lines.append(
            f"return {vector}({', '.join(f'part{at}[{i}]' for at in starts for i in range(group))});"
        )
        evaluation = _function(f"{name}_port(element: u32) -> {values}", body)
        return evaluation + "\n" + _function(f"load_{name}(index: u32) -> {vector}", indented(lines))

    def reducing_load(self, team: int) -> str:
        """Prints `prepare_x` too, which leaves each thread the reductions and what follows from them."""
        printer, name, declarations, body = self.printer, self.port["name"], [], ""
        step = (
            f"var element = {self.group}u * thread; element < {self.count}; element += {self.group * team}u"
        )
        for phase in self.job.phases:
            body += indented(
                [f"v{it.id} = {printer.expression(it.start)};" for it in phase.results if it.start]
            )
            passing = (self._located + printer.accumulate(phase, self.group)).splitlines()
            body += indented([f"for ({step}) {{", *passing, "}"])
            for it in phase.results:
                declarations.append(
                    f"var<workgroup> shares{it.id}: array<{printer.type_of(it.kind)}, {team}>;"
                )
                body += indented(_gathered(it, team))
        kept, each = [it for phase in self.job.phases for it in phase.results], list[Instruction]()
        known = {f"v{it.id}" for it in kept}
        for it in self.job.per_element.code:
            is_steady = it.op == "constant" or (
                it.op != "load" and bool(it.args) and known.issuperset(it.args)
            )
            if is_steady:
                known.add(f"v{it.id}")
                body += indented([f"{'let ' * (not it.args)}v{it.id} = {printer.expression(it)};"])
            (kept if is_steady and it.args else each).append(it)
        declarations += [f"var<private> v{it.id}: {printer.type_of(it.kind)};" for it in kept]
        return "\n".join(
            [*declarations, "", _function(f"prepare_{name}(thread: u32)", body), self.load(each)]
        )

    def _storing(self, count: int, lines: list[str]) -> str:
        name, body = self.port["name"], self._located + self.printer.store(self.job.per_element, self.group)
        evaluation = _function(
            f"{name}_port(element: u32, stored_values: array<{self.port['value']}, {count}>)", body
        )
        head = f"store_{name}(index: u32, value: {lanes_type(self.port)})"
        return evaluation + "\n" + _function(head, indented(lines))

    def store(self) -> str:
        lanes, group = self.port["lanes"], self.group
        lines = [f"let first = {self.first} + index * {lanes}u;"]
        for at in range(0, lanes, group):
            parts = ", ".join(f"value[{at + lane}]" if lanes > 1 else "value" for lane in range(group))
            call = f"{self.port['name']}_port(first + {at}u, array({parts}));"
            lines.append(f"if (first + {at}u < {self.count}) {{ {call} }}" if at else call)
        return self._storing(group, lines)

    def paired_store(self, gap: int) -> str:
        """The kernel's neighbours are pairs. The job gets an element's own value, the lower and the upper."""
        lines, lanes = [], self.port["lanes"]
        for at in range(0, lanes, 2):
            lines.append(f"let lower{at} = {self.first} + paired(index * {lanes}u + {at}u);")
            for half in range(2):
                values = f"array(value[{at + half}], value[{at}], value[{at + 1}])"
                lines.append(f"{self.port['name']}_port(lower{at} + {half * gap}u, {values});")
        return self._storing(3, lines)


def _gathered(it: Instruction, team: int) -> list[str]:
    """The lines that turn each thread's share of a reduction into the whole."""
    value, shares = f"v{it.id}", f"shares{it.id}"
    joined = f"{value} = {Printer.operation(it.detail, it.kind, [value, f'{shares}[other]'])};"
    return [
        f"{shares}[thread] = {value};",
        "workgroupBarrier();",
        f"if (thread < {_ADDERS}u) {{",
        f"  for (var other = thread + {_ADDERS}u; other < {team}u; other += {_ADDERS}u) {{ {joined} }}",
        f"  {shares}[thread] = {value};",
        "}",
        "workgroupBarrier();",
        f"{value} = {shares}[0];",
        f"for (var other = 1u; other < {min(_ADDERS, team)}u; other++) {{ {joined} }}",
    ]
