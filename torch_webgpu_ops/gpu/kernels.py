"""Turns the passes of plans into dispatches, and keeps what that builds."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from ..errors import DeviceError, ShaderError
from ..planner.plan import PassPlan, Plan, Window
from .native import COPY_DST, UNIFORM, Dispatch, Handle, Native, Pipeline

_MAX_PIPELINES = 1024
_MAX_UNIFORMS = 4096
_MAX_BOUND = 8192


def _access(binding: Window | bytes) -> str:
    if isinstance(binding, bytes):
        return "Uniform"
    return "Storage" if binding.writable else "ReadOnlyStorage"


class Kernels:
    def __init__(self, native: Native) -> None:
        self._native = native
        self._pipeline = functools.lru_cache(_MAX_PIPELINES)(self._compile)
        self._uniform = functools.lru_cache(_MAX_UNIFORMS)(self._create_uniform)
        self.bound: dict[tuple[object, ...], list[Dispatch]] = {}  # By what runs, and on which buffers.
        self.retained: WeakKeyDictionary[object, Any] = WeakKeyDictionary()  # What replays keep bound.
        self.compiled = 0

    def bind(self, plan: Plan, buffers: Sequence[Handle]) -> list[Dispatch]:
        """`buffers` holds one handle, or None, for each of `plan.tensors`."""
        key = (plan, *buffers)
        return self.bound.get(key) or self.bind_under(key, [(plan, buffers)])

    def bind_under(
        self, key: tuple[object, ...], plans: Iterable[tuple[Plan, Sequence[Handle]]]
    ) -> list[Dispatch]:
        """The dispatches of several plans in turn, which `bound` then holds for a while."""
        dispatches = []
        for plan, buffers in plans:
            passes = [self._bind_pass(step, buffers) for step in plan.passes]
            if not plan.is_ours:
                self._try_out(passes)
            dispatches += passes
        if len(self.bound) >= _MAX_BOUND:
            self.bound.clear()
        self.bound[key] = dispatches
        return dispatches

    def forget_buffers(self) -> None:
        """A bind group keeps its buffers alive."""
        self.bound.clear()
        self.retained.clear()

    def pipeline(self, step: PassPlan) -> Pipeline:
        try:
            return self._pipeline(step.source, tuple(map(_access, step.bindings)))
        except ShaderError as fault:
            raise ShaderError(f"the shader of {step.name} does not compile:\n{fault}") from None

    def _try_out(self, dispatches: list[Dispatch]) -> None:
        """A dispatch that the GPU refuses would take the rest of its batch with it."""
        try:
            self._native.encode(dispatches)
        except DeviceError as fault:
            raise ShaderError(f"the shader does not fit its bindings: {fault.__cause__}") from None

    def _bind_pass(self, step: PassPlan, buffers: Sequence[Handle]) -> Dispatch:
        pipeline = self.pipeline(step)
        windows = [
            (self._uniform(item), 0, len(item))
            if isinstance(item, bytes)
            else (buffers[item.tensor], item.start, item.size)
            for item in step.bindings
        ]
        return Dispatch(pipeline.handle, self._native.create_bind_group(pipeline, windows), *step.grid)

    def _compile(self, source: str, access: tuple[str, ...]) -> Pipeline:
        self.compiled += 1
        return self._native.create_pipeline(source, access)

    def _create_uniform(self, content: bytes) -> Handle:
        buffer = self._native.create_buffer(len(content), UNIFORM | COPY_DST)
        self._native.write(buffer, content)
        return buffer
