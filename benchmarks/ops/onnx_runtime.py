"""ONNX Runtime as a peer, on its WebGPU provider or on the CPU."""

import functools
import os
from typing import Any

import torch

from ..timing import queued_seconds
from .rows import TINY_ADD, OpRow, Tensors
from .trials import Trial, Unsupported, round_trip_trial

_COPIES = 16  # Nodes in one run, so that the cost of starting a run does not count against it.


class OrtCpu:
    def _options(self) -> Any:
        import onnxruntime

        onnxruntime.set_default_logger_severity(4)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def _session(self, row: OpRow, tensors: Tensors, copies: int = 1) -> tuple[Any, dict[str, Any]]:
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

    def round_trip(self, row: OpRow, tensors: Tensors) -> Trial:
        session, feeds = self._session(row, tensors)
        return round_trip_trial(lambda: torch.from_numpy(session.run(None, feeds)[0]))


class OrtWebGpu(OrtCpu):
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

    def resident(self, row: OpRow, tensors: Tensors) -> Trial:
        session, feeds = self._session(row, tensors, _COPIES)

        def time() -> float:
            binding = session.io_binding()
            for name, value in feeds.items():
                binding.bind_cpu_input(name, value)  # Copies it to the GPU, once.
            for output in session.get_outputs():
                binding.bind_output(output.name, "webgpu")
            seconds = queued_seconds(lambda: session.run_with_iobinding(binding), self._wait)
            binding.clear_binding_outputs()  # They must not outlive the session's allocator.
            binding.clear_binding_inputs()
            return seconds / _COPIES

        return Trial(torch.from_numpy(session.run(["out0_0"], feeds)[0]), time)
