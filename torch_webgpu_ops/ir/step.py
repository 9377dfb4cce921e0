"""A step: one use of a manifest."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ..planner.layout import DTYPES
from ..planner.profile import DeviceProfile
from .job import Job
from .view import FAULT_SLOT, NO_SLOT, View, window

UPLOAD, DOWNLOAD = "<upload>", "<download>"  # Steps that copy their one input, and have no manifest.
MAX_PHASES = 3  # The passes that specs/reduce.json has for them.
_MAX_NODES = 256  # Larger shaders take long to compile, and save little more.
Buffers = dict[tuple[int, str], list[View]]


@dataclass(frozen=True, eq=False)
class Step:
    """A hand-written kernel has `inputs` and `outputs`; a generated one has only `jobs`.

    A step with both may run either way, and becomes generated when it fuses.
    """

    op: str
    jobs: tuple[Job, ...] = ()
    inputs: tuple[View | None, ...] = ()
    outputs: tuple[View, ...] = ()
    attrs: Mapping[str, object] = field(default_factory=dict)
    ports: Mapping[int, Job] = field(default_factory=dict)  # What stands in for some of `tensors`.
    sources: tuple[str, ...] = ()  # The ATen ops that it comes from.

    @classmethod
    def generated(cls, jobs: Iterable[Job], sources: Iterable[str] = ()) -> "Step":
        jobs = tuple(jobs)
        return cls("reduce" if jobs[0].row_axes else "elementwise", jobs, sources=tuple(sources))

    @property
    def job(self) -> Job | None:
        return self.jobs[0] if len(self.jobs) == 1 else None

    @property
    def is_transfer(self) -> bool:
        return self.op in (UPLOAD, DOWNLOAD)

    @property
    def running_jobs(self) -> tuple[Job, ...]:
        return tuple(self.ports.values()) if self.outputs else self.jobs

    @property
    def tensors(self) -> tuple[View | None, ...]:
        return (*self.inputs, *self.outputs)

    @functools.cached_property
    def read_views(self) -> list[View]:
        return _stored([*self.inputs, *(node.detail for job in self.running_jobs for node in job.loads)])

    @functools.cached_property
    def written_views(self) -> list[View]:
        return _stored([*self.outputs, *(store.view for job in self.running_jobs for store in job.stores)])

    @functools.cached_property
    def reads(self) -> frozenset[int]:
        loaded = (node.detail for job in self.jobs for node in job.loads)
        return frozenset(view.slot for view in (*self.read_views, *loaded))

    @functools.cached_property
    def writes(self) -> frozenset[int]:
        return frozenset(view.slot for view in self.written_views)

    def depends_on(self, other: "Step") -> bool:
        """Whether their order matters."""
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)

    def map_views(self, change: Callable[[View], View]) -> "Step":
        return replace(
            self,
            jobs=tuple(job.map_views(change) for job in self.jobs),
            inputs=tuple(view and change(view) for view in self.inputs),
            outputs=tuple(map(change, self.outputs)),
            ports={index: job.map_views(change) for index, job in self.ports.items()},
        )

    def renamed(self, slots: Mapping[int, int]) -> "Step":
        return self.map_views(lambda view: view._replace(slot=slots.get(view.slot, view.slot)))

    def fits(self, profile: DeviceProfile) -> bool:
        """Whether one dispatch on this device can do it."""
        jobs = self.running_jobs
        groups = [[job] for job in jobs] if self.outputs else [list(jobs)]  # Each port binds its own.
        buffers = [views for group in groups for views in bound_buffers(group).values()]
        for_partial_sums = not self.outputs and any(job.row_axes for job in jobs)
        return (
            not self._races()
            and len(buffers) + len(_stored(self.tensors)) + for_partial_sums
            <= profile.limits["maxStorageBuffersPerShaderStage"]
            and all(window_bytes(views) <= binding_limit(profile) for views in buffers)
            and sum(len(job.nodes) for job in jobs) <= _MAX_NODES
            and all(len(job.phases) <= MAX_PHASES for job in jobs)
            # Mesa 22 silently stops after 65,535 iterations, which a loop within a row's could pass.
            and not any(node.has_loop for job in jobs if job.row_axes for node in job.nodes)
        )

    def _races(self) -> bool:
        if self.outputs:
            return not self.writes.isdisjoint(self.reads)
        written = self.written_views
        for index, view in enumerate(written):
            if any(other.slot == view.slot and not view.apart_from(other) for other in written[:index]):
                return True
        return any(unsafe_reads(job, self.writes) for job in self.jobs)


def _stored(views: Iterable[View | None]) -> list[View]:
    return [view for view in views if view and view.slot != NO_SLOT]


def unsafe_reads(job: Job, written: frozenset[int]) -> set[View]:
    """The loads that race: of a storage being written, a thread may read only the element that it writes."""
    targets = [] if job.row_axes else [store.view for store in job.stores if not store.scatter]
    read = (node.detail for node in job.loads)
    return {view for view in read if view.slot in written and not any(map(view.same_elements, targets))}


def bound_buffers(jobs: Iterable[Job]) -> Buffers:
    """The views behind each binding. A storage is bound once for each dtype that it is seen as."""
    buffers: Buffers = {}
    for job in jobs:
        faults = [View(FAULT_SLOT, "uint32", (), ())] * any(node.op == "checked" for node in job.nodes)
        for view in _stored([*(n.detail for n in job.loads), *(store.view for store in job.stores), *faults]):
            buffers.setdefault((view.slot, view.dtype), []).append(view)
    return buffers


def window_bytes(views: list[View]) -> int:
    return window(views).numel * DTYPES[views[0].dtype].itemsize


def binding_limit(profile: DeviceProfile) -> int:
    """The bytes that a tensor may span, so that its binding can still be rounded up to whole vectors."""
    return profile.limits["maxStorageBufferBindingSize"] // 32 * 32
