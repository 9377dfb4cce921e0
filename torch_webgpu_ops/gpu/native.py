"""The WebGPU C API. The Python classes above it cost ten times as much a call.

This is private to wgpu and wgpudawn, so pyproject.toml pins both. Callers hold the GPU's lock.
C calls back into Python to report errors and mappings. A signal's exception would be lost there, and the
report with it, so each call that may report something is uninterrupted.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..errors import DeviceError, ShaderError
from ..planner.templates.shader import Binding, Module
from ..planner.templates.syntax import parse
from ..signals import uninterrupted
from .aborts import Aborted
from .backends import Backend, GPUAdapter

Handle = Hashable  # A cffi pointer, which only C looks into.
MAP_READ, MAP_WRITE, COPY_SRC, COPY_DST, UNIFORM, STORAGE = 0x1, 0x2, 0x4, 0x8, 0x40, 0x80
QUERY_RESOLVE = 0x200
DYNAMIC_UNIFORMS = 8  # A pipeline's first so many take their offsets at the dispatch. All devices allow that.
_SPIN_SECONDS = 0.005  # Sleeping wakes late, which would dominate a short wait.
_COUNTER = parse(
    "@compute @workgroup_size(1) fn main() { count += 1u; }", (Binding("count", "Storage", "u32"),)
)


class OutOfMemoryError(DeviceError, torch.OutOfMemoryError):
    """The GPU has no room for a buffer."""


class Pipeline(NamedTuple):
    handle: Handle
    layout: Handle


class Dispatch(NamedTuple):
    pipeline: Handle
    bind_group: Handle
    offsets: tuple[int, ...]
    x: int
    y: int
    z: int


class Copy(NamedTuple):
    source: Handle
    source_start: int
    target: Handle
    target_start: int
    size: int


class Encoded(NamedTuple):
    """A command buffer that was encoded ahead of time. It can be submitted once."""

    handle: Handle


class Stamps(NamedTuple):
    """Two timestamp queries, and the buffer that their ticks go to."""

    queries: Handle
    buffer: Handle


Command = Dispatch | Copy | Encoded


def subgroup_sizes(backend: Backend, adapter: GPUAdapter) -> tuple[int, int] | None:
    """Both packages show placeholders in `adapter.info`; the C struct has the real sizes."""
    info = backend.api.ffi.new("WGPUAdapterInfo *")
    backend.api.lib.wgpuAdapterGetInfo(adapter._internal, info)
    return (info.subgroupMinSize, info.subgroupMaxSize) if info.subgroupMinSize else None


def safe_uniforms(adapter: GPUAdapter) -> int | None:
    """How many uniform blocks a shader may have, if the driver needs the rest to be storage buffers.

    Lavapipe before Mesa 24 notes the uniforms that a branch depends on in a table, with too long a stride.
    From the fourth block on it writes past that table, and the process crashes at the dispatch.
    """
    is_lavapipe = adapter.info["vendor"] == "llvmpipe"
    return 3 if is_lavapipe and adapter.info["description"].startswith(("Mesa 22.", "Mesa 23.")) else None


class Mapping:
    """A request to map a buffer. `status` is None until it is answered."""

    status: int | None = None


class Native:
    @uninterrupted
    def __init__(self, backend: Backend, adapter: GPUAdapter, on_loss: Callable[[str], None]) -> None:
        self._backend, self._on_loss = backend, on_loss
        self.footprint = backend.footprint
        self.loss: str | None = None
        self.waited = 0.0  # The seconds that the host has spent waiting for the GPU.
        self._encoded, self._safe_uniforms = 0, safe_uniforms(adapter)
        self._device_object = backend.request_device(adapter)
        self.is_thread_safe = backend.is_thread_safe(self._device_object)
        self._module_options = backend.module_options(self._device_object)
        self._device, self._queue = self._device_object._internal, self._device_object.queue._internal
        # Calls through `_checked` raise on an error. Those through `_lib` leave it for the next `finish`.
        self._ffi, self._lib, self._checked = backend.api.ffi, backend.api.lib, backend.api.libf
        self._fault = backend.module.GPUError
        self._polling = backend.fallible(backend.poller(self._device_object))
        self._submitting = backend.fallible(self._lib.wgpuQueueSubmit)
        # Any thread may drop a handle, and so may a forked child: releases wait for the next submit.
        kinds = "CommandBuffer", "BindGroup", "ComputePipeline", "BindGroupLayout", "Buffer"
        self._dropped = {kind: deque[Handle]() for kind in kinds}
        self._mappings: dict[int, Mapping] = {}
        self._tickets = itertools.count(1)
        self._on_mapped = self._ffi.callback("WGPUBufferMapCallback", self._answer)
        # A driver may drop work and report success, so each command buffer counts itself on the GPU.
        self.counter, self.sent = self.create_buffer(4, STORAGE | COPY_SRC), 0
        counting = self.create_pipeline(_COUNTER)
        group = self.create_bind_group(counting, [(self.counter, 0, 4)])
        self._count = Dispatch(counting.handle, group, (), 1, 1, 1)

    def lose(self, cause: object) -> DeviceError:
        """Marks the GPU as lost, and returns the error for this call and every later one."""
        if self.loss is None:
            self.loss = f"the GPU failed or was lost, and its data with it; restart the process ({cause})"
            self._on_loss(self.loss)
        return DeviceError(self.loss)

    def _unless_lost(self, fault: Exception, error: Exception) -> Exception:
        return self.lose(fault) if self.loss or "is lost" in str(fault).lower() else error

    def _managed(self, kind: str, handle: Handle) -> Handle:
        return self._ffi.gc(handle, self._dropped[kind].append)

    @uninterrupted
    def release_dropped(self) -> None:
        for kind, handles in self._dropped.items():
            while handles and not self.loss:
                getattr(self._lib, f"wgpu{kind}Release")(handles.popleft())

    @uninterrupted
    def create_buffer(self, size: int, usage: int) -> Handle:
        descriptor = self._ffi.new("WGPUBufferDescriptor *", {"size": size, "usage": usage})
        try:
            return self._managed("Buffer", self._checked.wgpuDeviceCreateBuffer(self._device, descriptor))
        except self._fault as fault:
            error = OutOfMemoryError(f"the GPU has no room for {size:,} bytes: {fault}")
            raise self._unless_lost(fault, error) from None

    def size_of(self, buffer: Handle) -> int:
        return self._lib.wgpuBufferGetSize(buffer)

    @uninterrupted
    def create_stamps(self) -> Handle:
        fields = {"type": self._lib.WGPUQueryType_Timestamp, "count": 2}
        descriptor = self._ffi.new("WGPUQuerySetDescriptor *", fields)
        return self._checked.wgpuDeviceCreateQuerySet(self._device, descriptor)

    def seconds_a_tick(self) -> float:
        return self._backend.nanoseconds_a_tick(self._queue) * 1e-9

    @uninterrupted
    def create_pipeline(self, shader: Module, is_trusted: bool = False) -> Pipeline:
        ffi, lib, checked, device = self._ffi, self._lib, self._checked, self._device
        bindings = list(shader.bindings)
        uniforms = [index for index, binding in enumerate(bindings) if binding.access == "Uniform"]
        for index in uniforms[self._safe_uniforms :] if self._safe_uniforms else ():
            bindings[index] = bindings[index]._replace(access="ReadOnlyStorage")
        source = replace(shader, bindings=tuple(bindings)).wgsl(self._backend.implied_extensions)
        code, main = (ffi.new("char[]", text.encode()) for text in (source, "main"))
        chain = {"sType": lib.WGPUSType_ShaderSourceWGSL, "next": self._module_options}
        wgsl = ffi.new("WGPUShaderSourceWGSL *", {"chain": chain, "code": [code, len(code) - 1]})
        entries = ffi.new("WGPUBindGroupLayoutEntry[]", len(bindings))
        for index, (entry, binding) in enumerate(zip(entries, bindings, strict=True)):
            entry.binding, entry.visibility = index, self._backend.module.ShaderStage.COMPUTE
            entry.buffer.type = getattr(lib, f"WGPUBufferBindingType_{binding.declared_access}")
            entry.buffer.hasDynamicOffset = index in uniforms[:DYNAMIC_UNIFORMS]
        try:
            descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(wgsl.chain)])
            module = self._backend.create_module(device, descriptor, is_trusted)
            fields = {"entryCount": len(bindings), "entries": entries}
            descriptor = ffi.new("WGPUBindGroupLayoutDescriptor *", fields)
            group = checked.wgpuDeviceCreateBindGroupLayout(device, descriptor)
            group = self._managed("BindGroupLayout", group)
            groups = ffi.new("WGPUBindGroupLayout[]", [group])
            fields = {"bindGroupLayoutCount": 1, "bindGroupLayouts": groups}
            descriptor = ffi.new("WGPUPipelineLayoutDescriptor *", fields)
            layout = checked.wgpuDeviceCreatePipelineLayout(device, descriptor)
            fields = {"layout": layout, "compute": {"module": module, "entryPoint": [main, len(main) - 1]}}
            descriptor = ffi.new("WGPUComputePipelineDescriptor *", fields)
            handle = checked.wgpuDeviceCreateComputePipeline(device, descriptor)
        except self._fault as fault:
            raise self._unless_lost(fault, ShaderError(str(fault))) from None
        lib.wgpuShaderModuleRelease(module)
        lib.wgpuPipelineLayoutRelease(layout)
        return Pipeline(self._managed("ComputePipeline", handle), group)

    @uninterrupted
    def create_bind_group(self, pipeline: Pipeline, windows: Sequence[tuple[Handle, int, int]]) -> Handle:
        ffi = self._ffi
        rows = [(ffi.NULL, index, *window) for index, window in enumerate(windows)]
        entries = ffi.new("WGPUBindGroupEntry[]", rows)
        fields = {"layout": pipeline.layout, "entryCount": len(windows), "entries": entries}
        descriptor = ffi.new("WGPUBindGroupDescriptor *", fields)
        try:
            group = self._checked.wgpuDeviceCreateBindGroup(self._device, descriptor)
        except self._fault as fault:
            error = DeviceError(f"the GPU refused a kernel's buffers: {fault}")
            raise self._unless_lost(fault, error) from None
        return self._managed("BindGroup", group)

    @uninterrupted
    def write(self, buffer: Handle, data: bytes, start: int = 0) -> None:
        """The write takes effect before the next submit's commands."""
        try:
            self._checked.wgpuQueueWriteBuffer(self._queue, buffer, start, data, len(data))
        except self._fault as fault:
            raise self.lose(fault) from None

    @uninterrupted
    def encode(
        self, commands: Iterable[Dispatch | Copy], timed: tuple[Sequence[Dispatch], Stamps] | None = None
    ) -> Encoded:
        lib, null, commands = self._lib, self._ffi.NULL, list(commands)
        end = len(commands)
        while end and type(commands[end - 1]) is Copy:  # The last of them may fetch the count.
            end -= 1
        commands.insert(end, self._count)
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, null)
        if timed:
            dispatches, stamps = timed
            fields = {"querySet": stamps.queries, "endOfPassWriteIndex": 1}
            writes = self._ffi.new("WGPUPassTimestampWrites *", fields)
            self._encode_pass(encoder, dispatches, {"timestampWrites": writes})
            lib.wgpuCommandEncoderResolveQuerySet(encoder, stamps.queries, 0, 2, stamps.buffer, 0)
        for kind, run in itertools.groupby(commands, type):
            if kind is Copy:
                for copy in run:
                    lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *copy)
            else:
                self._encode_pass(encoder, run)
        try:
            # Submitting an invalid command buffer aborts the process in wgpu-native.
            finished = self._checked.wgpuCommandEncoderFinish(encoder, null)
        except self._fault as fault:
            raise self._unless_lost(fault, DeviceError(f"the GPU refused a command: {fault}")) from fault
        lib.wgpuCommandEncoderRelease(encoder)
        self._encoded += 1
        return Encoded(self._managed("CommandBuffer", finished))

    def encode_ahead(self, commands: Iterable[Dispatch]) -> Encoded | None:
        """Encodes commands that may never be submitted, or returns None once too many have not been."""
        return self.encode(commands) if self._encoded - self.sent < self._backend.max_unsubmitted else None

    @uninterrupted
    def submit(self, commands: list[Command]) -> None:
        """Sends the commands, and empties the list."""
        if self.loss:
            raise self.lose(None)
        encoded: list[Encoded] = []
        try:
            for is_encoded, run in itertools.groupby(commands, Encoded.__instancecheck__):
                parts: list[Any] = list(run)
                encoded += parts if is_encoded else [self.encode(parts)]
            handles = [part.handle for part in encoded or [self.encode(())]]  # Writes must be counted too.
            commands.clear()
            self.sent += len(handles)
            with self._submitting as submit:
                submit(self._queue, len(handles), handles)
        except (DeviceError, Aborted) as fault:
            raise self.lose(fault) from None
        self.release_dropped()

    def _encode_pass(self, encoder: Handle, dispatches: Iterable[Any], fields: object = None) -> None:
        lib, null = self._lib, self._ffi.NULL
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        descriptor = self._ffi.new("WGPUComputePassDescriptor *", fields) if fields else null
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
        current = None
        for pipeline, group, offsets, x, y, z in dispatches:
            if pipeline is not current:
                set_pipeline(compute, current := pipeline)
            set_group(compute, 0, group, len(offsets), offsets or null)
            dispatch(compute, x, y, z)
        lib.wgpuComputePassEncoderEnd(compute)
        lib.wgpuComputePassEncoderRelease(compute)

    @uninterrupted
    def request_map(self, buffer: Handle, mode: int, size: int) -> Mapping:
        ticket = next(self._tickets)
        mapping = self._mappings[ticket] = Mapping()
        null, userdata = self._ffi.NULL, self._ffi.cast("void *", ticket)
        callback = (null, self._lib.WGPUCallbackMode_AllowProcessEvents, self._on_mapped, userdata, null)
        try:
            self._checked.wgpuBufferMapAsync(buffer, mode, 0, size, callback)
        except self._fault as fault:
            raise self.lose(fault) from None
        return mapping

    def _answer(self, status: int, _message: object, ticket: object, _unused: object) -> None:
        self._mappings.pop(int(self._ffi.cast("uintptr_t", ticket))).status = status

    @uninterrupted
    def _poll(self) -> None:
        try:
            with self._polling as poll:
                poll()
        except Aborted as fault:
            raise self.lose(fault) from None

    def wait(self, mapping: Mapping) -> None:
        """Polls rather than blocks, so that Ctrl-C gets through."""
        start = time.perf_counter()
        while mapping.status is None:
            if self.loss:
                raise self.lose(None)
            self._poll()
            if mapping.status is None and (waited := time.perf_counter() - start) > _SPIN_SECONDS:
                time.sleep(min(waited / 100, _SPIN_SECONDS))  # A long wait leaves the CPU to others.
        self.waited += time.perf_counter() - start
        if mapping.status != self._lib.WGPUMapAsyncStatus_Success:
            raise self.lose("a buffer could not be mapped")

    def mapped_bytes(self, buffer: Handle, mode: int, size: int) -> Any:
        """Returns the mapped range as a cffi buffer, which dangles after `unmap`."""
        lib = self._lib
        locate = lib.wgpuBufferGetMappedRange if mode == MAP_WRITE else lib.wgpuBufferGetConstMappedRange
        address = locate(buffer, 0, size)
        if not address:
            raise self.lose("a mapped buffer has no memory")
        return self._ffi.buffer(address, size)

    def unmap(self, buffer: Handle) -> None:
        self._lib.wgpuBufferUnmap(buffer)
