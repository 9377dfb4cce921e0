"""Turns launches into dispatches, and keeps what that builds."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol
from weakref import WeakSet

from ..cache import Cache
from ..errors import DeviceError, ShaderError
from ..planner.plan import Launch
from ..planner.templates.shader import Shader
from .native import DYNAMIC_UNIFORMS, Dispatch, Handle, Native, Pipeline
from .uniforms import Uniforms

_MAX_PIPELINES = 1024
_MAX_BOUND = 4096
_MAX_COMPILERS = 8
_WHOLE = -1


def extents(launch: Launch) -> list[object]:
    """The numbers that the launch's bind group depends on."""
    numbers: list[object] = list(launch.uniforms[DYNAMIC_UNIFORMS:])
    for _, start, size in launch.windows:
        if not (launch.shader.takes_whole_buffers and type(start) is int and not start):
            numbers += start, size
    return numbers


class Holder(Protocol):
    """An object that keeps dispatches or buffers for reuse."""

    def forget_buffers(self) -> None: ...


class Kernels:
    def __init__(self, native: Native, uniforms: Uniforms, limits: Mapping[str, int]) -> None:
        self._native, self.uniforms = native, uniforms
        self._longest = min(limits["maxBufferSize"], limits["maxStorageBufferBindingSize"]) // 16 * 16
        self._pipelines = Cache[Pipeline](_MAX_PIPELINES)
        self._groups = Cache[tuple[Handle, Handle]](_MAX_BOUND)  # Pairs of a pipeline and its bind group.
        self.bound = Cache[Any](_MAX_BOUND)  # The stages of each call, for each table of buffers.
        self.holders = WeakSet[Holder]()
        self.compiled = 0

    def bind(self, launch: Launch, buffers: Sequence[Handle]) -> Dispatch:
        """The launch's windows count through `buffers`."""
        shader, windows, contents, grid, _ = launch
        offsets = self.uniforms.place(contents)
        spans, is_whole = [], shader.takes_whole_buffers
        for index, start, size in windows:
            # With the whole buffer bound, a new length or offset needs no new group.
            spans.append((buffers[index], start, size if start or not is_whole else _WHOLE))
        key = (shader, self.uniforms.page, *spans, *map(len, contents), *offsets[DYNAMIC_UNIFORMS:])
        known = self._groups[key]
        if known is None:
            known = self._create_group(launch, spans, offsets)
            if not shader.is_builtin:
                self._try_out(Dispatch(*known, offsets[:DYNAMIC_UNIFORMS], 0, 0, 0))
            self._groups.put(key, known)
        return tuple.__new__(Dispatch, (*known, offsets[:DYNAMIC_UNIFORMS], *grid))

    def renumber(
        self, dispatches: list[Dispatch], launches: Sequence[Launch], changed: Iterable[int]
    ) -> None:
        """Gives dispatches new uniforms and grids. The `extents` and the uniforms' page must be as before."""
        placed: dict[int, tuple[int, ...]] = {}  # The layers of a model have the very same uniforms.
        for index in changed:
            (_, _, contents, grid, _), old = launches[index], dispatches[index]
            if (offsets := placed.get(id(contents))) is None:
                offsets = placed[id(contents)] = self.uniforms.place(contents)[:DYNAMIC_UNIFORMS]
            dispatches[index] = tuple.__new__(Dispatch, (old[0], old[1], offsets, *grid))

    def forget_buffers(self) -> None:
        """Drops the bind groups, since each keeps its buffers alive."""
        self._groups.clear()
        self.bound.clear()
        for holder in list(self.holders):
            holder.forget_buffers()

    def pipeline(self, shader: Shader) -> Pipeline:
        return self._pipelines[shader.module] or self._keep(shader, self._compile(shader))

    def compile_together(self, shaders: Sequence[Shader]) -> None:
        """Compiles the new shaders on threads, since the compilers run outside Python's lock."""
        fresh = len(shaders) > 1 and [s for s in shaders[:_MAX_PIPELINES] if not self._pipelines[s.module]]
        if fresh and len(fresh) > 1 and self._native.is_thread_safe:
            threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILERS))
            try:
                for shader, pipeline in zip(fresh, threads.map(self._compile, fresh), strict=True):
                    self._keep(shader, pipeline)
            finally:
                threads.shutdown(cancel_futures=True)

    def _keep(self, shader: Shader, pipeline: Pipeline) -> Pipeline:
        self.compiled += 1
        return self._pipelines.put(shader.module, pipeline)

    def _create_group(
        self, launch: Launch, spans: list[tuple[Handle, int, int]], offsets: tuple[int, ...]
    ) -> tuple[Handle, Handle]:
        pipeline, page = self.pipeline(launch.shader), self.uniforms.page.handle
        entries = [
            (buffer, start, min(self._native.size_of(buffer), self._longest) if size == _WHOLE else size)
            for buffer, start, size in spans
        ]
        index = 0
        for place, binding in enumerate(launch.shader.module.bindings):
            if binding.access == "Uniform":
                start = offsets[index] if index >= DYNAMIC_UNIFORMS else 0
                entries.insert(place, (page, start, len(launch.uniforms[index])))
                index += 1
        return pipeline.handle, self._native.create_bind_group(pipeline, entries)

    def _try_out(self, dispatch: Dispatch) -> None:
        """A dispatch that the GPU refuses would take the rest of its batch with it."""
        try:
            self._native.submit([self._native.encode([dispatch])])  # Only a submit frees it.
        except DeviceError as fault:
            if self._native.loss:
                raise
            raise ShaderError(f"the shader does not fit its bindings: {fault.__cause__}") from None

    def _compile(self, shader: Shader) -> Pipeline:
        try:
            return self._native.create_pipeline(shader.module, shader.is_builtin)
        except ShaderError as fault:
            raise ShaderError(f"the shader of {shader.name} does not compile:\n{fault}") from None
