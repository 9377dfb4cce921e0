"""A graph: steps in order, on numbered storages. Each is added in a form that the device can run."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from ..planner.layout import DTYPES, dense_strides, stored_dtype
from ..planner.manifest.model import Tensor
from .job import Job, Store
from .node import kind_of, load
from .splitting import Cut, split
from .step import DOWNLOAD, UPLOAD, Step, unsafe_reads, window_bytes
from .target import Target
from .view import NO_SLOT, View


def _rounding_dtype(step: Step, declared: list[Tensor | None]) -> str | None:
    """The dtype of a kernel's operands, if a float32 result is wanted and its manifest cannot widen it."""
    operand, result = step.inputs[0] if step.inputs else None, declared[-1]
    if not (operand and declared[0] and result) or result.widens or result.dtype != declared[0].dtype:
        return None
    wants_float32 = [view.dtype for view in step.outputs] == ["float32"]
    return operand.dtype if wants_float32 and operand.dtype in ("float16", "bfloat16") else None


class Graph:
    def __init__(self, target: Target, inputs: int, on_host: Collection[int] = ()) -> None:
        """The first `inputs` storages are the caller's. Those `on_host` are CPU tensors."""
        self.target, self.inputs, self._on_host = target, inputs, on_host
        self.steps: list[Step] = []
        self.sizes: dict[int, int] = {}  # The bytes of each other storage.

    def add_storage(self, nbytes: int) -> int:
        self.sizes[slot := self.inputs + len(self.sizes)] = nbytes
        return slot

    def add_tensor(self, dtype: str, shape: tuple[int, ...]) -> View:
        view = View(NO_SLOT, dtype, shape, dense_strides(shape))
        return view._replace(slot=self.add_storage(view.numel * DTYPES[dtype].itemsize))

    def add_job(self, job: Job) -> None:
        if job.numel == 0:
            return
        unsafe = unsafe_reads(job, frozenset(store.view.slot for store in job.stores))
        if snapshots := {view: self._snapshot(view) for view in unsafe}:
            job = job.rewrite(
                lambda n: replace(n, detail=snapshots.get(n.detail, n.detail)) if n.op == "load" else n
            )
        self.steps += split(Step.generated([job]), self.target.binding_limit)

    def _snapshot(self, view: View) -> View:
        """Makes a copy and returns the same view of it, for a job that overwrites what it reads."""
        first, end = view.extent
        copy = self.add_tensor(view.dtype, (end - first,))
        self._copy(copy, copy._replace(slot=view.slot, offset=first))
        return view._replace(slot=copy.slot, offset=view.offset - first)

    def add_kernel(self, step: Step, cuts: Iterable[Cut] = ()) -> None:
        """A tensor that the kernel cannot take where it lies goes through a copy."""
        manifest, declared = self.target.manifest(step.op), self.target.tensors(step)
        for operand in filter(None, step.tensors):
            kind_of(operand.dtype)  # This refuses a dtype that no kernel takes.
        if dtype := _rounding_dtype(step, declared):
            rounded = self.add_tensor(dtype, step.outputs[0].shape)
            self.add_kernel(replace(step, outputs=(rounded,)), cuts)
            return self._copy(step.outputs[0], rounded)
        for piece in split(step, self.target.binding_limit, list(cuts), manifest.least_itemsize):
            count = len(piece.inputs)
            pairs = [
                (view, view and self._stand_in(view, tensor, manifest.packed))
                for view, tensor in zip(piece.tensors, declared, strict=True)
            ]
            for view, copy in pairs[:count]:
                if view and copy:
                    self._copy(copy, view)
            # A manifest that is not packed knows a tensor by its own dtype, though it lies in words.
            bound = [copy._replace(dtype=view.dtype) if view and copy else view for view, copy in pairs]
            jobs = piece.jobs if manifest.packed and not any(copy for _, copy in pairs[count:]) else ()
            outputs = tuple(filter(None, bound[count:]))
            self.steps.append(replace(piece, jobs=jobs, inputs=tuple(bound[:count]), outputs=outputs))
            for view, copy in pairs[count:]:
                if view and copy and view.slot != NO_SLOT:
                    self._copy(view, copy)

    def _stand_in(self, view: View, tensor: Tensor | None, packed: bool) -> View | None:
        dtype, is_strided = stored_dtype(view.dtype, packed), tensor is not None and tensor.strided
        if view.slot in self._on_host:
            copy = self.add_tensor(dtype, view.shape)
            # A kernel that follows strides is spared the reordering of a tensor such as `weight.t()`.
            keeps_order = is_strided and not view.layout.is_dense and view.is_block
            return copy._replace(strides=view.strides) if keeps_order else copy
        if view.slot != NO_SLOT and dtype == view.dtype:
            if is_strided and window_bytes([view]) <= self.target.binding_limit:
                return None
            if view.layout.is_dense and not view.layout.lead:
                return None
        return self.add_tensor(dtype, view.shape)

    def _copy(self, target: View, source: View) -> None:
        if source.slot in self._on_host or target.slot in self._on_host:
            op = UPLOAD if source.slot in self._on_host else DOWNLOAD
            self.steps.append(Step(op, inputs=(source,), outputs=(target,)))
        else:
            self.add_job(Job((Store.of(target, load(source)),)))
