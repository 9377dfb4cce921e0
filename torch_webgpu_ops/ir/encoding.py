"""Splits jobs into code, which a shader's text depends on, and numbers, which become its uniforms."""

import itertools
import struct
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

from ..planner.layout import Layout
from ..planner.ports import GROUP, Filling, PortBuffer
from ..planner.templates.functions import float_bits, gcd
from ..symbolic.numbers import Symbolic, sure_factor, traced
from .code import Access, Block, Instruction, Phase, Write
from .job import Job, Store
from .node import TWO_WORDS, Node, in_order
from .port_wgsl import JobInPort
from .step import bound_buffers
from .view import FAULT_SLOT, NO_SLOT, View, window
from .wgsl import JobCode

_WORD = 2**32
_SHORT = 256  # One workgroup takes so many elements.
_BITS_OF = {"f32": float_bits, "f64": traced(lambda value: int.from_bytes(struct.pack(">d", value)))}


def _row_factor(shape: Sequence[int]) -> int:
    """Groups gain nothing on a short vector, so one of a changing size, such as a batch's, needs no guard."""
    size = sure_factor(shape[-1])
    return 1 if len(shape) == 1 and isinstance(size, Symbolic) and size <= _SHORT else size


def _is_aligned(view: View) -> bool:
    """Whether it runs through its last axis in whole groups."""
    if not view.shape or view.strides[-1] != 1 or view.reach:
        return False
    return gcd(GROUP, _row_factor(view.shape), *map(sure_factor, (view.offset, *view.strides[:-1]))) == GROUP


def _binding(views: list[View], limit: int) -> Layout:
    span = window(views).from_zero(limit)
    return Layout.dense(span.dtype, [span.offset + span.numel]) if span.is_bound_from_zero else span


def _rows_lie_side_by_side(job: Job) -> bool:
    """Whether the next row is nearer in memory than the next element of a row."""
    read = [node.detail.steps for node in job.loads if job.row_axes]
    return any(steps[job.outer_axes - 1] == 1 < steps[-1] for steps in read)


class Encoding:
    """The code and numbers of a kernel's or a port's jobs. Buffers are `sources`, or `targets` if written."""

    def __init__(self, jobs: Iterable[Job], binding_limit: int) -> None:
        self._jobs = [job.simplified() for job in jobs]
        self._stores = [store for job in self._jobs for store in job.stores]
        written = {FAULT_SLOT, *(store.view.slot for store in self._stores)}
        self._buffers = bound_buffers(self._jobs)
        self._windows = {key: _binding(views, binding_limit) for key, views in self._buffers.items()}
        self._groups = groups = {
            "sources": [key for key in self._buffers if key[0] not in written],
            "targets": [key for key in self._buffers if key[0] in written],
        }
        self._names = {key: f"{group}{i}" for group, keys in groups.items() for i, key in enumerate(keys)}
        self._constants: list[int] = []
        self._code = [self._job(number, job) for number, job in enumerate(self._jobs)]

    def slots(self, *groups: str) -> list[int]:
        return [slot for group in groups for slot, _ in self._groups[group]]

    def layouts(self, group: str) -> list[Layout]:
        return [self._windows[key] for key in self._groups[group]]

    def attributes(self) -> dict[str, object]:
        """The attributes of a manifest that takes whole jobs. Users keep copies, so the names must stay."""
        adding = {store.view.slot for store in self._stores if store.combines}
        scattered = {store.view.slot for store in self._stores if store.scatter}
        values = self._numbers("starts") | {
            "ends": list(itertools.accumulate(job.numel for job in self._jobs)),
            "rowLanes": self._row_lanes(),
            "hasFloat64": any(job.has_float64 for job in self._jobs),
            "reductions": sum(len(phase.results) for phase in self._code[0].phases),
            "sideBySide": _rows_lie_side_by_side(self._jobs[0]),
            "adding": [slot in adding for slot in self.slots("targets")],
            "scattered": [slot in scattered for slot in self.slots("targets")],
        }
        for group, keys in self._groups.items():
            values[f"{group}Aligned"] = [key[0] not in scattered and self._is_aligned(key) for key in keys]
        return {"jobs": self._code, "jobValues": values}

    def filling(self) -> Filling:
        buffers = tuple(
            PortBuffer(self._names[key], self._windows[key], group == "targets", self._is_aligned(key))
            for group, keys in self._groups.items()
            for key in keys
        )
        job, code = self._jobs[0], self._code[0]
        numbers = self._numbers("offsets") | {"count": job.numel}
        has_whole_groups = self._row_lanes() == GROUP and not job.pair_gap
        reductions = sum(len(phase.results) for phase in code.phases)
        return Filling(
            JobInPort(code, job.pair_gap), buffers, numbers, has_whole_groups, reductions, job.pair_gap
        )

    def _numbers(self, starts: str) -> dict[str, object]:
        return {
            "sizes": [list(job.shape) for job in self._jobs],
            "strides": [[[n % _WORD for n in view.strides] for view in job.views] for job in self._jobs],
            starts: [[self._start(view) for view in job.views] for job in self._jobs],
            "constants": self._constants,
        }

    def _row_lanes(self) -> int:
        """Float64's code is too long to repeat for each lane."""
        return gcd(GROUP, *(1 if job.has_float64 else _row_factor(job.shape) for job in self._jobs))

    def _is_aligned(self, key: tuple[int, str]) -> bool:
        return all(map(_is_aligned, self._buffers[key]))

    def _start(self, view: View) -> int:
        return view.offset - (0 if view.slot == NO_SLOT else self._windows[view.slot, view.dtype].offset)

    def _job(self, number: int, job: Job) -> JobCode:
        code: dict[Node, Instruction] = {}
        known: dict[tuple[object, ...], Instruction] = {}
        for node in job.nodes:
            args = tuple(f"v{code[arg].id}" for arg in node.args)
            # Equal constants stay apart, or the shader would change when two values happen to meet.
            key = (node,) if node.op == "constant" else (node.op, node.kind, node.detail, args)
            if key not in known:
                of = (node.args or (node,))[0].kind
                it = Instruction(id=len(known), op=node.op, kind=node.kind, of=of, args=args)
                known[key] = replace(it, **self._details(job, node))
            code[node] = known[key]

        def needed_by(roots: Iterable[Node]) -> tuple[Instruction, ...]:
            by_id = {code[node].id: code[node] for node in in_order(roots, stop_at="reduce")}
            return tuple(by_id[index] for index in sorted(by_id))

        def block(stores: Sequence[Store]) -> Block:
            writes = tuple(
                Write(
                    value=code[store.value].id,
                    scatter=tuple(code[node].id for node in store.scatter),
                    adds=store.combines == "add",
                    combines=store.combines,
                    **self._access(job, store.view),
                )
                for store in stores
            )
            roots = [node for store in stores for node in (store.value, *store.scatter)]
            return Block(needed_by(roots), writes)

        def phase(nodes: Sequence[Node]) -> Phase:
            results = {code[node].id: replace(code[node], start=code[node.args[1]]) for node in nodes}
            return Phase(needed_by(node.args[0] for node in nodes), tuple(results.values()))

        per_row = [store for store in job.stores if job.is_per_row(store.view)]
        per_element = [store for store in job.stores if not job.is_per_row(store.view)]
        phases = tuple(map(phase, job.phases))
        return JobCode(number, job.outer_axes, phases, block(per_element), block(per_row))

    def _access(self, job: Job, view: View) -> dict[str, Any]:
        buffer = self._names.get((view.slot, view.dtype))
        return asdict(Access(buffer=buffer, view=job.views.index(view), moves=view.strides[-1] != 0))

    def _details(self, job: Job, node: Node) -> dict[str, Any]:
        if node.op in ("load", "position"):
            return self._access(job, node.detail)
        if node.op == "constant":
            first = len(self._constants)
            bits = _BITS_OF[node.kind](node.detail) if node.is_float else node.detail
            self._constants.append(bits % _WORD if node.kind != "f32" else bits)
            if node.kind in TWO_WORDS:
                self._constants.append(bits // _WORD % _WORD)
            return {"word": first}
        faults = {"buffer": self._names[FAULT_SLOT, "uint32"]} if node.op == "checked" else {}
        return {"detail": node.detail, **faults}
