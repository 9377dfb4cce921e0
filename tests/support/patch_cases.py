"""For each patch, a case that passes with it, and how that case fails without it.

As a script it prints what became of each case. Every row gets a forked process that lacks that row alone.
"""

import contextlib
import glob
import importlib.metadata
import importlib.util
import io
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
import weakref
from unittest import mock

import accelerate
import diffusers
import gguf
import lightning
import safetensors.torch
import torch
import torch._dynamo
import torchvision
import transformers as hf
from packaging.version import Version
from support.language import DELTA_NET, miniature, padded_batch, prompt

import torch_webgpu_ops as wg
from torch_webgpu_ops import compat, signals
from torch_webgpu_ops.compat.table import PATCHES
from torch_webgpu_ops.device.displaced import DISPLACED
from torch_webgpu_ops.gpu import adapter
from torch_webgpu_ops.gpu.budget import UnknownMemoryError
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.lowering.aten.nn import attention

from . import cuda_cases  # noqa: F401 (it adds its cases)
from .cases import CASES, Case, fails

HAS_CUDA = torch.cuda.is_available()


def ones(*shape):
    return torch.ones(*shape, device="webgpu")


def saved(model):
    model.save_pretrained(folder := tempfile.mkdtemp(dir="."))
    return folder


@contextlib.contextmanager
def beside_cuda():
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        before, DISPLACED[:] = DISPLACED[:], ["cuda"]
        yield
        DISPLACED[:] = before


def with_small_buffers(size):
    return mock.patch.object(current_gpu().pool, "_largest", size)


@fails("AssertionError: handled at once")
def signal_handlers():
    seen = []
    signal.signal(signal.SIGUSR1, lambda *_: seen.append("handler"))
    signals.uninterrupted(lambda: (signal.raise_signal(signal.SIGUSR1), seen.append("call")))()
    assert seen == ["call", "handler"], "handled at once"


HAS_MESA = bool(glob.glob("/usr/share/vulkan/icd.d/radeon_icd*")) and "VK_DRIVER_FILES" not in os.environ


@fails("AssertionError: .*XDG_RUNTIME_DIR is invalid", applies=HAS_MESA)
def runtime_folder():
    with tempfile.TemporaryFile() as errors:
        before = os.dup(2)
        os.dup2(errors.fileno(), 2)
        adapter.list_adapters()
        os.dup2(before, 2)
        errors.seek(0)
        assert b"XDG_RUNTIME_DIR" not in (text := errors.read()), text


@fails("SIGSEGV")
def storage_constructor():
    assert torch.UntypedStorage(8, device="webgpu").nbytes() == 8


@fails("SIGSEGV")
def storage_new():
    assert ones(2).untyped_storage().new().device.type == "webgpu"


@fails("not resizable|PrivateUse1")
def storage_resize():
    with contextlib.suppress(wg.WebGPUError):  # Ours says what to do.
        ones(2).untyped_storage().resize_(0)


@fails("SIGSEGV|Bad address|no buffer")
def storage_write():
    torch.save(ones(2), io.BytesIO(), _use_new_zipfile_serialization=False)


@fails("SIGSEGV|Bad address|no buffer")
def storage_read():
    torch.save(torch.ones(2), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="webgpu", weights_only=False).tolist() == [
        1,
        1,
    ]


@fails("SIGSEGV")
def storage_byteswap():
    (x := torch.tensor([1], dtype=torch.int32, device="webgpu")).untyped_storage().byteswap(torch.int32)
    assert x.item() == 1 << 24


@fails("AssertionError: it ran kernels")
def tensor_printing():
    x = ones(2) * 1.5
    with wg.trace() as calls:
        assert "1.5000" in repr(x)
    assert not calls, "it ran kernels"


@fails("AssertionError: traced as contiguous")
def convolution_layout():
    with torch._subclasses.FakeTensorMode():
        image, weight = (torch.empty(2, 4, size, size, device="webgpu") for size in (8, 3))
        result = torch.conv2d(image.contiguous(memory_format=torch.channels_last), weight)
    assert result.stride(1) == 1, "traced as contiguous"


@fails("InductorError|BackendCompilerFailed")
def default_compiler():
    assert torch.compile(lambda x: x * 2 + 1)(ones(2)).tolist() == [3, 3]


@fails(r"AssertionError: \d+ dispatches")
def fused_optimizers():
    weight = ones(4).requires_grad_()
    weight.grad, optimizer = ones(4), torch.optim.Adam([weight])
    optimizer.step()
    with wg.trace() as calls:
        optimizer.step()
    assert len(calls) <= 2, f"{len(calls)} dispatches"


@fails("NoVariantError.*_transformer_encoder_layer_fwd")
def attention_layers():
    with torch.no_grad():
        torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval().to("webgpu")(ones(1, 2, 8))


@fails("DeviceType::CUDA|moved", applies=not HAS_CUDA)
def data_parallel():
    assert torch.nn.DataParallel(torch.nn.Linear(2, 2))(torch.ones(3, 2)).is_cpu, "moved"


@fails("AssertionError: no wait|doesn't support synchroniz")
def accelerator_synchronize():
    ones(2), (before := current_gpu().stream.submits)
    torch.accelerator.synchronize()
    assert current_gpu().stream.submits > before, "no wait"


@fails("Allocator for webgpu is not")
def accelerator_empty_cache():
    ones(1 << 20)
    torch.accelerator.empty_cache()
    assert torch.webgpu.memory_reserved() == torch.webgpu.memory_allocated()


@fails("Allocator for webgpu is not")
def accelerator_allocator():
    kept = ones(1 << 10)
    assert torch.accelerator.memory_allocated() >= kept.nbytes


@fails("Allocator for webgpu is not")
def accelerator_statistics():
    assert torch.accelerator.memory_reserved() == torch.webgpu.memory_reserved()


@fails("Allocator for webgpu is not")
def accelerator_reset_peaks():
    ones(1 << 20)
    torch.accelerator.reset_peak_memory_stats()
    assert torch.webgpu.max_memory_allocated() == torch.webgpu.memory_allocated()


@fails("Allocator for webgpu is not")
def accelerator_memory():
    with contextlib.suppress(UnknownMemoryError):
        torch.accelerator.get_memory_info()


@fails("getDefaultGenerator|generator", applies=hasattr(torch.accelerator, "random"))
def accelerator_generator():
    assert torch.accelerator.random.get_rng_state().equal(torch.webgpu.get_rng_state())


@fails("getNewGenerator|Generator")
def generator_class():
    assert torch.Generator("webgpu").device.type == "webgpu"


@fails("AssertionError: no time|doesn't support")
def event_class():
    start, end = (torch.Event("webgpu", enable_timing=True) for _ in range(2))
    start.record(), end.record()
    assert start.elapsed_time(end) > 0, "no time"


@fails("getPinnedMemoryAllocator|pinned")
def pinned_memory():
    assert torch.ones(2).pin_memory().tolist() == [1, 1]


@fails("SystemError|device_ready_queues")
def backward_engine():
    (doubled := ones(2).requires_grad_() * 2).register_hook(lambda _: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        doubled.sum().backward()


@fails("AssertionError: stepped")
def optimizer_steps():
    weight = ones(2).requires_grad_()
    weight.grad = ones(2)[torch.tensor([0, 2], device="webgpu")]
    with contextlib.suppress(IndexError):
        torch.optim.SGD([weight], 1).step()
        wg.synchronize()
    assert weight.tolist() == [1, 1], "stepped"


@fails("same (type|dtype)|expected scalar type")
def torchvision_autocast():
    with torch.autocast("webgpu"), wg.options(fallback="allow"):
        assert torchvision.ops.roi_align(ones(1, 1, 4, 4).half(), ones(1, 5) * 0, 2).dtype == torch.float16


@fails("no kernel takes this call")
def torchvision_kernels():
    with wg.options(fallback="error"):
        assert torchvision.ops.nms(ones(2, 4).cumsum(1), ones(2), 0.5).tolist() == [0]


@fails("submits")
def torchvision_masks():
    paste, stream = torchvision.models.detection.transform.paste_masks_in_image, current_gpu().stream
    masks, boxes = torch.rand(1, 1, 4, 4).expand(3, -1, -1, -1), torch.tensor([[1.0, 2, 9, 8]] * 3)
    arguments, before = (masks.to("webgpu"), boxes.to("webgpu"), (12, 10)), stream.submits
    pasted = paste(*arguments)
    assert stream.submits - before < 5, "submits"
    torch.testing.assert_close(pasted.cpu(), paste(masks, boxes, (12, 10)))


IS_OLD_ACCELERATE = Version(importlib.metadata.version("accelerate")) < Version("1.16")


@fails("AssertionError: cpu", applies=IS_OLD_ACCELERATE and not HAS_CUDA)
def accelerate_default_device():
    assert (device := accelerate.PartialState.default_device.fget(None)).type == "webgpu", device


@fails("AssertionError: webgpu", applies=not IS_OLD_ACCELERATE)
def accelerate_beside_cuda():
    with beside_cuda():
        assert (device := accelerate.PartialState.default_device.fget(None)).type == "cuda", device


@fails("AssertionError: (webgpu|cpu)", applies=hasattr(diffusers.utils.torch_utils, "TorchDeviceBackend"))
def diffusers_beside_cuda():
    with beside_cuda():
        assert (device := diffusers.utils.torch_utils.get_device()) == "cuda", device


@fails("past this GPU's largest buffer")
def diffusers_warm_up():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    folder = saved(diffusers.UNet2DModel(4, layers_per_block=1, norm_num_groups=2, **blocks))
    with with_small_buffers(1 << 13):
        diffusers.UNet2DModel.from_pretrained(folder, device_map="webgpu")


@fails("invalid accelerator name")
def lightning_accelerator():
    lightning.Trainer(accelerator="webgpu", logger=False)


@fails("AssertionError: cpu")
def lightning_strategy():
    device = lightning.Trainer(accelerator="webgpu", logger=False).strategy.root_device
    assert device.type == "webgpu", device


@fails("AssertionError: cuda")
def lightning_precision():
    device = lightning.Trainer(accelerator="webgpu", precision="bf16-mixed").precision_plugin.device
    assert device == "webgpu", device


@fails("device webgpu is invalid")
def safetensors_open():
    safetensors.torch.save_file({"x": torch.ones(2)}, "file")
    assert safetensors.torch.load_file("file", "webgpu")["x"].device.type == "webgpu"


def load_llama(**options):
    return hf.AutoModelForCausalLM.from_pretrained(saved(miniature("llama")), **options)


@fails("past this GPU's largest buffer")
def transformers_warm_up():
    with with_small_buffers(1 << 14):
        load_llama(device_map="webgpu")


@fails("AssertionError|RuntimeError|WebGPUError|ValueError", applies=not HAS_CUDA)
def automatic_device_map():
    model = load_llama(device_map="auto", max_memory={0: "10KiB", "cpu": "1GiB"})
    assert (devices := {weight.device.type for weight in model.parameters()}) == {"webgpu"}, devices


@fails("AssertionError: the host's")
def transformers_batching_memory():
    from transformers.generation.continuous_batching import requests

    held, total = ones(1), torch.webgpu.mem_get_info()[1]
    assert requests.get_device_and_memory_breakdown()[1] == total, f"the host's, beside {held.device}"


@fails("AssertionError: expanded")
def diffusers_gguf():
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    layer = GGUFLinear(32, 2, compute_dtype=torch.float32)
    layer.weight = GGUFParameter(ones(2, 34).byte(), quant_type=gguf.GGMLQuantizationType.Q8_0)
    with wg.trace() as calls, wg.options(fallback="allow"):
        layer(ones(1, 32))
    assert "quantized_matmul" in [call.op for call in calls], "expanded"


@fails("Trying to set a tensor of shape|unexpected keyword")
def accelerate_offload():
    layer = wg.optimize(torch.nn.Linear(32, 2), quantize="q8_0").cpu()
    accelerate.cpu_offload(layer, torch.device("webgpu"))(ones(1, 32))


@fails("Couldn't swap")
def packed_swap():
    layer = wg.optimize(torch.nn.Linear(32, 2), quantize="q8_0")
    reference, expected = weakref.ref(layer.weight), layer(ones(1, 32)).cpu()
    torch.testing.assert_close(layer.cpu()(torch.ones(1, 32)), expected)
    actual = layer.to("webgpu", torch.float16)(ones(1, 32).half())
    torch.testing.assert_close(actual.cpu(), expected.half(), atol=1e-2, rtol=0)
    assert reference() is layer.weight
    assert (layer.weight.format, layer.weight.device.type) == ("q8_0", "webgpu")


def assert_kernels_are_timed(**options):
    x = ones(4096)
    with torch.profiler.profile(**options) as profile:
        x.softmax(0)
    times = {event.key: event.device_time_total for event in profile.key_averages()}
    assert times["aten::softmax"] == times.get("webgpu::reduce[teams]", 0) > 0, "no time"
    assert "Self WEBGPU" in profile.key_averages().table(sort_by="device_time_total"), "no time"


@fails("no time|No activities|KeyError|Device-only")
def profiler_device():
    assert_kernels_are_timed(activities=[torch.profiler.ProfilerActivity.PrivateUse1])


@fails("no time", applies=not HAS_CUDA)
def profiler_start():
    assert_kernels_are_timed()


@fails("no time", applies=not HAS_CUDA)
def profiler_results():
    assert_kernels_are_timed()


@fails("Unknown quantization type")
def diffusers_quantizer():
    from diffusers.quantizers.auto import DiffusersAutoQuantizer

    DiffusersAutoQuantizer.from_dict({"quant_method": "webgpu_packed"})


@fails("Unsupported device type", applies=importlib.util.find_spec("kernels") is not None)
def transformers_kernels():
    load_llama(device_map="webgpu").train()


def ops_of_a_second_token(kind, **sizes):
    model, ids = wg.optimize(miniature(kind, **sizes)), torch.tensor([[5]]).to("webgpu")
    with torch.no_grad():
        cache = model(ids).past_key_values
        with wg.trace() as calls:
            model(ids, past_key_values=cache)
    return [call.op for call in calls]


@fails("AssertionError")
def transformers_delta_rule():
    assert "gated_delta_rule" in ops_of_a_second_token("qwen3_5_text", **DELTA_NET)


@fails("AssertionError")
def transformers_short_convolution():
    assert "convolution" not in ops_of_a_second_token("qwen3_5_text", **DELTA_NET)


@fails("AssertionError")
def transformers_experts():
    assert "cumsum" not in ops_of_a_second_token("mixtral", num_hidden_layers=1)


@fails("Unknown quantization type")
def transformers_quantizer():
    hf.quantizers.AutoQuantizationConfig.from_dict({"quant_method": "webgpu_packed"})


@fails("AssertionError: (cpu|cuda)")
def transformers_pipeline():
    device = hf.FeatureExtractionPipeline(miniature("bert").to("webgpu")).device
    assert device.type == "webgpu", device


@fails("AssertionError: cpu", applies=not HAS_CUDA)
def trainer_device():
    assert (device := hf.TrainingArguments().device).type == "webgpu", device


@fails("doesn't support bf16", applies=not HAS_CUDA)
def trainer_bfloat16():
    hf.TrainingArguments(bf16=True)


def resumes_its_draws():
    trainer = hf.Trainer(torch.nn.Linear(1, 1), hf.TrainingArguments())
    torch.rand(1, device="webgpu")
    trainer._save_rng_state(folder := tempfile.mkdtemp(dir="."))
    expected = torch.rand(4, device="webgpu")
    trainer._load_rng_state(folder)
    assert torch.rand(4, device="webgpu").equal(expected), "other draws"


for name in ("trainer_saves_draws", "trainer_loads_draws"):
    CASES[name] = Case(resumes_its_draws, "AssertionError: other draws", not HAS_CUDA)


def attention_calls(inputs, kind="llama", **sizes):
    """For each attention that `generate` traces: whether it has a mask, and the model's own heads."""
    model, calls, launch = wg.optimize(miniature(kind, num_hidden_layers=1, **sizes)), [], attention.launch

    def spy(op, tensors, *rest):
        query, key, _, mask = tensors
        calls.append((mask is not None, (query.shape[1], key.shape[1]) == (4, 2)))
        return launch(op, tensors, *rest)

    with mock.patch.object(attention, "launch", spy):
        model.generate(**inputs, max_new_tokens=2, min_new_tokens=2)
    return calls


@fails("looks at a value that is on the GPU")
def transformers_tracing():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*slower path")
        model = wg.optimize(miniature("llama", num_hidden_layers=1))
        model.generate(**prompt(), max_new_tokens=2, min_new_tokens=2, use_cache=False)


@fails("AssertionError: (an idle mask|no mask yet)")
def transformers_masks():
    assert {is_masked for is_masked, _ in attention_calls(prompt())} == {False}, "an idle mask"
    windowed = attention_calls(prompt(), "mistral", sliding_window=64)
    assert {is_masked for is_masked, _ in windowed} == {True}, "no mask yet"


@fails("AssertionError: heads are moved")
def transformers_attention():
    assert set(attention_calls(padded_batch())) == {(True, True)}, "heads are moved"


def _outcomes(names, left_out, pipe):
    os.environ.pop("XDG_RUNTIME_DIR", None)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    is_for_run = PATCHES[names[0]].is_for_run
    PATCHES.pop(left_out, None)
    if left_out == "transformers_quantizer":  # The other one imports the same module.
        PATCHES.pop("diffusers_quantizer")
    # The GPU's start makes these two by itself.
    if left_out == "signal_handlers":
        signals.wrap_handlers = lambda: None
    if left_out == "runtime_folder":
        adapter.name_runtime_folder = lambda: None
    compat.stand_in_for_cuda() if is_for_run else wg.register_device()
    os.environ["TORCH_WEBGPU_FALLBACK"] = "error"
    for name in names:
        try:
            CASES[name].run()
            pipe.send("passes")
        except BaseException as fault:
            pipe.send(f"{type(fault).__name__}: {' '.join(str(fault).split())[:400]}")
    os._exit(0)


def outcomes(names, left_out=None):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_outcomes, args=(names, left_out, theirs))
    child.start()
    child.join()
    ending = signal.Signals(-child.exitcode).name if child.exitcode < 0 else f"status {child.exitcode}"
    return {name: ours.recv() if ours.poll() else ending for name in names}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    names = [patch.name for patch in compat.patches() if CASES[patch.name].applies]
    hf.Trainer, hf.FeatureExtractionPipeline, hf.LlamaForCausalLM, diffusers.UNet2DModel  # noqa: B018
    without = {name: outcomes([name], name)[name] for name in names}
    for_run = [name for name in names if PATCHES[name].is_for_run]
    with_all = outcomes([name for name in names if name not in for_run]) | outcomes(for_run)
    print(json.dumps({"with": with_all, "without": without}))
