"""This package and its peers, each timed two ways: data resident, and CPU tensors in and out."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu import context
from torch_webgpu_ops.gpu.adapter import choose_adapter, list_adapters
from torch_webgpu_ops.ops.registry import OPS
from torch_webgpu_ops.runtime import host
from torch_webgpu_ops.runtime.planning import cached_plan, torch_dtype
from torch_webgpu_ops.spec.catalog import builtin_manifest
from torch_webgpu_ops.spec.manifest import Manifest

from .timing import median_seconds, queued_seconds
from .workloads import TINY_ADD, Tensors, Workload


class Unsupported(Exception):
    """A peer has no kernel for a row."""


@dataclass(frozen=True)
class Timed:
    seconds: float
    result: torch.Tensor
    variant: str | None = None


class Ours:
    def __init__(self, backend: str) -> None:
        with mock.patch.dict(os.environ, TORCH_WEBGPU_BACKEND=backend):
            self.gpu = context.Gpu(choose_adapter(list_adapters()))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A process normally has one GPU; here the back ends take turns."""
        with mock.patch.object(context, "_gpu", self.gpu), wg.options(fallback="error"):
            yield

    def resident(self, row: Workload, tensors: Tensors, manifest: Manifest | None = None) -> Timed:
        gpu, manifest = self.gpu, manifest or builtin_manifest(row.op)
        request = OPS[row.op].request(*tensors, **row.kwargs)
        plan = cached_plan(
            manifest, gpu.profile, host.uploaded_layouts(manifest, request.tensors), request.attrs
        )
        pairs = zip(request.tensors, plan.inputs, strict=True)
        inputs = [
            None if tensor is None or not layout else host.upload(gpu, tensor, layout)
            for tensor, layout in pairs
        ]
        written = [host.allocate(gpu, layout) for layout in plan.outputs + plan.intermediates]
        result = torch.full(plan.outputs[0].shape, 1).to(torch_dtype(plan.outputs[0].dtype))
        gpu.staging.upload(result, written[0].handle)  # A pooled buffer may hold an earlier right answer.
        dispatches = gpu.kernels.bind(plan, [buffer and buffer.handle for buffer in inputs + written])
        seconds = queued_seconds(lambda: gpu.stream.enqueue(dispatches), gpu.synchronize)
        gpu.staging.download([(written[0].handle, 0, result)])
        return Timed(seconds, result, plan.variant)

    def round_trip(self, row: Workload, tensors: Tensors) -> Timed:
        call = functools.partial(getattr(torch.ops.webgpu, row.op), *tensors, **row.kwargs)
        with self.in_use():
            result = call()
            return Timed(median_seconds(call), result[0] if isinstance(result, tuple) else result)


class TorchCpu:
    def round_trip(self, row: Workload, tensors: Tensors) -> Timed:
        if (
            row.flops
            and tensors[0].dtype == torch.float16
            and not torch.ops.mkldnn._is_mkldnn_fp16_supported()
        ):
            raise Unsupported("this CPU would take minutes over a float16 product")
        return Timed(median_seconds(lambda: row.in_torch(*tensors)), row.in_torch(*tensors))


class TorchCuda:
    def __init__(self) -> None:
        torch.set_float32_matmul_precision("highest")  # TF32 off

    def resident(self, row: Workload, tensors: Tensors) -> Timed:
        call = functools.partial(row.in_torch, *(tensor.cuda() for tensor in tensors))
        return Timed(queued_seconds(call, torch.cuda.synchronize), call().cpu())

    def round_trip(self, row: Workload, tensors: Tensors) -> Timed:
        def call() -> torch.Tensor:
            return row.in_torch(*(tensor.cuda() for tensor in tensors)).cpu()

        return Timed(median_seconds(call), call())


class OrtCpu:
    def _options(self) -> Any:
        import onnxruntime

        onnxruntime.set_default_logger_severity(4)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def _session(self, row: Workload, tensors: Tensors, copies: int = 1) -> tuple[Any, dict[str, Any]]:
        import onnxruntime
        from onnx import helper

        if tensors[0].dtype == torch.bfloat16:
            raise Unsupported("no bfloat16")
        feeds = {f"in{index}": tensor.numpy() for index, tensor in enumerate(tensors)}
        kind, spec = helper.np_dtype_to_tensor_dtype(feeds["in0"].dtype), row.onnx
        outputs = [[f"out{copy}_{index}" for index in range(spec.outputs)] for copy in range(copies)]
        graph = helper.make_graph(
            [
                helper.make_node(spec.op, list(feeds), names, domain=spec.domain, **spec.attrs)
                for names in outputs
            ],
            row.name,
            [helper.make_tensor_value_info(name, kind, value.shape) for name, value in feeds.items()],
            [helper.make_tensor_value_info(name, kind, None) for names in outputs for name in names],
        )
        opsets = [helper.make_opsetid("", 16), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        try:
            session = onnxruntime.InferenceSession(model, self._options())
            session.disable_fallback()
            session.run(["out0_0"], feeds)
        except Exception as fault:  # Its errors share no base class.
            raise Unsupported(str(fault)) from None
        return session, feeds

    def round_trip(self, row: Workload, tensors: Tensors) -> Timed:
        session, feeds = self._session(row, tensors)
        call = functools.partial(session.run, None, feeds)
        return Timed(median_seconds(call), torch.from_numpy(call()[0]))


class OrtWebGpu(OrtCpu):
    _COPIES = 16  # Nodes in one run, so that the cost of starting a run does not count against it.

    def __init__(self) -> None:
        os.environ.update(ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1", ORT_DISABLE_TELEMETRY="1")
        import onnxruntime
        import onnxruntime_ep_webgpu as provider

        onnxruntime.register_execution_provider_library("webgpu", provider.get_library_path())
        self._devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == provider.get_ep_name()][:1]
        # Reading back a tiny sum waits for all that is queued before it. It also keeps the device open.
        marker, feeds = self._session(TINY_ADD, TINY_ADD.make())
        self._wait = functools.partial(marker.run, None, feeds)

    def _options(self) -> Any:
        options = super()._options()
        options.add_provider_for_devices(self._devices, {})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return options

    def resident(self, row: Workload, tensors: Tensors) -> Timed:
        session, feeds = self._session(row, tensors, self._COPIES)
        binding = session.io_binding()
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)  # Copies it to the GPU, once.
        for output in session.get_outputs():
            binding.bind_output(output.name, "webgpu")
        seconds = queued_seconds(lambda: session.run_with_iobinding(binding), self._wait)
        binding.clear_binding_outputs()  # They must not outlive the session's allocator.
        binding.clear_binding_inputs()
        return Timed(seconds / self._COPIES, torch.from_numpy(session.run(["out0_0"], feeds)[0]))
