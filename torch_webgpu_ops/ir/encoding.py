"""Writes a step as a call of its manifest: layouts, and jobs as plain attributes.

`jobs` holds what the shader's text depends on, and `jobValues` the numbers that become uniforms.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..planner.functions import float_bits
from ..planner.layout import Layout
from .job import Job, Store
from .node import Node, in_order
from .step import Step, bound_buffers
from .view import FAULT_SLOT, NO_SLOT, View, window

_WORD = 2**32


@dataclass(frozen=True)
class Encoded:
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout, ...]
    attrs: Mapping[str, Any]
    input_slots: tuple[int, ...]
    output_slots: tuple[int, ...]


def encode(step: Step) -> Encoded:
    inputs = [(view.slot, view.layout) if view else (NO_SLOT, None) for view in step.inputs]
    outputs = [(view.slot, view.layout) for view in step.outputs]
    attrs = step.attrs
    if jobs := [job.simplified() for job in step.running_jobs]:
        encoder = _Encoder(jobs, step.writes | {FAULT_SLOT})
        attrs = {**attrs, **encoder.attributes()}
        inputs += encoder.operands("sources")
        outputs = outputs or encoder.operands("targets")
    input_slots, output_slots = (tuple(slot for slot, _ in group) for group in (inputs, outputs))
    layouts = tuple(layout for _, layout in inputs), tuple(layout for _, layout in outputs)
    return Encoded(*layouts, attrs, input_slots, output_slots)


def _is_aligned(view: View) -> bool:
    """Whether it runs through its last axis in whole groups of four elements."""
    if not view.shape or view.strides[-1] != 1 or view.reach:
        return False
    return math.gcd(4, view.offset, view.shape[-1], *view.strides[:-1]) == 4


def _rows_lie_side_by_side(job: Job) -> bool:
    """Whether the next row is nearer in memory than the next element of a row."""
    read = [node.detail.steps for node in job.loads]
    return any(steps[job.outer_axes - 1] == 1 < steps[-1] for steps in read)


class _Encoder:
    def __init__(self, jobs: Sequence[Job], written: frozenset[int]) -> None:
        self.jobs = jobs
        self.buffers = bound_buffers(jobs)
        self.windows = {key: window(views) for key, views in self.buffers.items()}
        self.groups = {
            "sources": [key for key in self.buffers if key[0] not in written],
            "targets": [key for key in self.buffers if key[0] in written],
        }
        self.names = {key: f"{group}{i}" for group, keys in self.groups.items() for i, key in enumerate(keys)}
        self.constants: list[int] = []

    def operands(self, group: str) -> list[tuple[int, Layout]]:
        return [(key[0], self.windows[key]) for key in self.groups[group]]

    def attributes(self) -> dict[str, Any]:
        stores = [store for job in self.jobs for store in job.stores]
        adding = {store.view.slot for store in stores if store.accumulates}
        scattered = {store.view.slot for store in stores if store.scatter}
        jobs = [self._job(job) for job in self.jobs]
        values = {
            "sizes": [list(job.shape) for job in self.jobs],
            "ends": list(itertools.accumulate(job.numel for job in self.jobs)),
            "strides": [[[step % _WORD for step in view.strides] for view in job.views] for job in self.jobs],
            "starts": [[self._start(view) for view in job.views] for job in self.jobs],
            "constants": self.constants,
            "rowLanes": math.gcd(4, *(job.shape[-1] for job in self.jobs)),
            "reductions": sum(len(phase["results"]) for phase in jobs[0]["phases"]),
            "sideBySide": _rows_lie_side_by_side(self.jobs[0]),
            "adding": [slot in adding for slot, _ in self.groups["targets"]],
            "scattered": [slot in scattered for slot, _ in self.groups["targets"]],
        }
        for group, keys in self.groups.items():
            values[f"{group}Aligned"] = [
                key[0] not in scattered and all(map(_is_aligned, self.buffers[key])) for key in keys
            ]
        return {"jobs": jobs, "jobValues": values}

    def _start(self, view: View) -> int:
        return view.offset - (0 if view.slot == NO_SLOT else self.windows[view.slot, view.dtype].offset)

    def _job(self, job: Job) -> dict[str, Any]:
        ids: dict[Node, int] = {}
        code: dict[int, dict[str, Any]] = {}
        known: dict[tuple[Any, ...], int] = {}
        for node in job.nodes:
            # Equal constants stay apart, or the shader would change when two values happen to meet.
            key = (
                (node,)
                if node.op == "constant"
                else (node.op, node.kind, node.detail, *map(ids.get, node.args))
            )
            ids[node] = index = known.setdefault(key, len(known))
            if index not in code:
                args = [f"v{ids[arg]}" for arg in node.args]
                code[index] = {"id": index, "args": args, **self._instruction(job, node)}

        def block(roots: list[Node]) -> list[dict[str, Any]]:
            return [
                code[index] for index in sorted({ids[node] for node in in_order(roots, stop_at="reduce")})
            ]

        def storing(stores: list[Store]) -> dict[str, Any]:
            return {
                "code": block([node for store in stores for node in (store.value, *store.scatter)]),
                "stores": [
                    {
                        "value": ids[s.value],
                        "scatter": [ids[node] for node in s.scatter],
                        "adds": s.accumulates,
                    }
                    | self._access(job, s.view)
                    for s in stores
                ],
            }

        phases = [
            {
                "code": block([node.args[0] for node in phase]),
                "results": list(
                    {ids[n]: code[ids[n]] | {"start": code[ids[n.args[1]]]} for n in phase}.values()
                ),
            }
            for phase in job.phases
        ]
        return {
            "outerAxes": job.outer_axes,
            "phases": phases,
            "perElement": storing([store for store in job.stores if not job.is_per_row(store.view)]),
            "perRow": storing([store for store in job.stores if job.is_per_row(store.view)]),
        }

    def _access(self, job: Job, view: View) -> dict[str, Any]:
        buffer = self.names.get((view.slot, view.dtype))
        return {"buffer": buffer, "view": job.views.index(view), "moves": view.strides[-1] != 0}

    def _instruction(self, job: Job, node: Node) -> dict[str, Any]:
        fields = {"op": node.op, "kind": node.kind, "of": (node.args or (node,))[0].kind}
        if node.op in ("load", "position"):
            return fields | self._access(job, node.detail)
        if node.op == "constant":
            bits = float_bits(node.detail) if node.kind == "f32" else node.detail
            first = len(self.constants)
            self.constants += [bits % _WORD] + [bits // _WORD % _WORD] * (node.kind == "i64")
            return fields | {"word": first}
        faults = {"buffer": self.names[FAULT_SLOT, "uint32"]} if node.op == "checked" else {}
        return fields | faults | {"detail": node.detail}
