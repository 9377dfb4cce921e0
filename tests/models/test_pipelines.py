"""Diffusers' stock pipelines draw what they do on the CPU, with no fallback and no warning of ours."""

import copy
import functools

import diffusers
import gguf
import peft
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from support import pipelines, thorough, to_device
from support.pipelines import picture
from support.samples import packed_weight

import torch_webgpu_ops as wg

pytestmark = pytest.mark.filterwarnings("error:::torch_webgpu_ops", "ignore:.*software adapter")
NAMED = "webgpu" if torch.cuda.is_available() else None  # Diffusers would take CUDA.
CLOSE = {"atol": 2e-4, "rtol": 0}
SCHEDULERS = {
    "DDIM": {},
    "EulerAncestralDiscrete": {},
    "HeunDiscrete": {},
    "LCM": {},
    "DPMSolverMultistep": {"use_karras_sigmas": True},
    "UniPCMultistep": {"solver_order": 3},
}


@pytest.mark.parametrize(
    "make",
    [
        pipelines.stable_diffusion,
        pipelines.flux,
        pipelines.qwen_image,
        *map(thorough, (pipelines.sdxl, pipelines.sd3, pipelines.wan)),
    ],
)
def test_a_pipeline_matches_the_cpu(make):
    pipeline, arguments = make()
    expected = picture(pipeline, arguments)
    assert expected.std() > 0.01
    torch.testing.assert_close(picture(wg.optimize(pipeline), arguments, "webgpu"), expected, **CLOSE)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_matches_the_cpu(name):
    def denoised(x):
        scheduler, noise = (
            getattr(diffusers, f"{name}Scheduler")(**SCHEDULERS[name]),
            torch.Generator().manual_seed(0),
        )
        scheduler.set_timesteps(6, device=x.device)
        options = {"generator": noise} if name in ("EulerAncestralDiscrete", "LCM") else {}
        for time in scheduler.timesteps:
            x = scheduler.step(scheduler.scale_model_input(x, time).sin(), time, x, **options)[0]
        return x.cpu()

    x = torch.randn(1, 4, 8, 8)
    torch.testing.assert_close(denoised(to_device(x)), denoised(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("storage", [None, torch.float8_e4m3fn], ids=str)
def test_a_pipeline_past_the_budget_is_streamed(storage, budget):
    pipeline, arguments = pipelines.flux(head_depth=128)
    if storage:
        pipeline.transformer.enable_layerwise_casting(storage, torch.float32, skip_modules_pattern=())
    expected, nbytes = picture(pipeline, arguments), pipeline.transformer.get_memory_footprint()
    total = budget(0.8 * nbytes)
    with pytest.warns(UserWarning, match="streamed from the host"):
        actual = picture(wg.optimize(pipeline), arguments, "webgpu")
    torch.testing.assert_close(actual, expected, **CLOSE)
    assert torch.webgpu.max_memory_reserved() <= total


@pytest.mark.each_torch
def test_a_denoiser_in_float8_compiles():
    pipeline, arguments = pipelines.flux()
    pipeline.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    expected = picture(pipeline, arguments)
    wg.optimize(pipeline).transformer.compile_repeated_blocks(backend="webgpu")
    torch.testing.assert_close(picture(pipeline, arguments, "webgpu"), expected, **CLOSE)


@pytest.mark.skipif(torch.cuda.is_available(), reason='"balanced" means CUDA')
def test_a_balanced_pipeline_lies_on_the_device(tmp_path):
    pipeline, arguments = pipelines.flux()
    pipeline.save_pretrained(tmp_path)
    missing = {name: None for name, part in pipeline.components.items() if part is None}
    loaded = diffusers.FluxPipeline.from_pretrained(tmp_path, device_map="balanced", **missing)
    torch.testing.assert_close(picture(loaded, arguments, "webgpu"), picture(pipeline, arguments), **CLOSE)


def test_diffusers_own_gguf_weights_stay_packed():
    layer, x = GGUFLinear(256, 6, bias=True, compute_dtype=torch.float32), torch.randn(2, 3, 256)
    layer.weight = GGUFParameter(packed_weight("q4_k", 6, 256), quant_type=gguf.GGMLQuantizationType.Q4_K)
    expected = layer(x)
    with wg.trace() as calls:
        torch.testing.assert_close(wg.optimize(layer)(to_device(x)).cpu(), expected, atol=2e-3, rtol=2e-3)
    assert [call.op for call in calls if call.op != "elementwise"] == ["quantized_matmul"]


def packed_flux():
    pipeline, arguments = pipelines.flux()
    wg.optimize(pipeline.transformer, quantize="q8_0")
    return pipeline, arguments, picture(pipeline.to("webgpu"), arguments, "webgpu")


def formats_in(model):
    return {getattr(weight, "format", None) for weight in model.parameters()}


def by_groups(pipeline, **options):
    pipeline.transformer.enable_group_offload(torch.device("webgpu"), **options)
    pipeline.vae.to("webgpu")


@pytest.mark.parametrize(
    "offload",
    [
        lambda pipeline: pipeline.enable_model_cpu_offload(device=NAMED),
        lambda pipeline: pipeline.enable_sequential_cpu_offload(device=NAMED),
        functools.partial(by_groups, offload_type="leaf_level"),
        functools.partial(by_groups, num_blocks_per_group=1),
    ],
    ids=["model", "sequential", "leaves", "blocks"],
)
def test_packed_weights_are_offloaded(offload):
    pipeline, arguments, expected = packed_flux()
    offload(pipeline.to("cpu"))
    for _ in range(2):
        with wg.trace() as calls:
            torch.testing.assert_close(picture(pipeline, arguments, "webgpu"), expected, **CLOSE)
        assert "quantized_matmul" in [call.op for call in calls]
    assert pipeline.transformer.transformer_blocks[0].attn.to_q.weight.device.type != "webgpu"


def test_packed_weights_take_a_lora_and_survive_a_folder(tmp_path):
    pipeline, arguments, plain = packed_flux()
    donor = pipelines.flux()[0].transformer
    donor.add_adapter(
        peft.LoraConfig(r=2, lora_alpha=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    )
    diffusers.FluxPipeline.save_lora_weights(tmp_path / "lora", peft.get_peft_model_state_dict(donor))
    pipeline.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    expected = picture(pipeline, arguments, "webgpu")
    assert (expected - plain).abs().max() > 1e-3
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    pipeline.transformer.save_pretrained(tmp_path / "packed")
    pipeline.transformer = diffusers.FluxTransformer2DModel.from_pretrained(tmp_path / "packed")
    assert formats_in(pipeline.transformer) == {"q8_0", None}
    torch.testing.assert_close(picture(wg.optimize(pipeline), arguments, "webgpu"), expected, **CLOSE)


def test_packing_while_loading_is_packing_afterwards(tmp_path):
    (source := pipelines.flux()[0].transformer).save_pretrained(tmp_path)
    loaded = type(source).from_pretrained(tmp_path, quantization_config=wg.PackedConfig("q4_0"))
    expected = wg.optimize(copy.deepcopy(source), quantize="q4_0").state_dict()
    torch.testing.assert_close(loaded.state_dict(), expected, atol=0, rtol=0, check_device=False)
