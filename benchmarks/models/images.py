"""Making images. Ours goes through `wg.optimize`, so TORCH_WEBGPU_MEMORY decides what is streamed."""

import copy
from typing import Any

import numpy as np
import torch

from ..contenders import compile_backend
from ..tensors import random_tensor
from .architectures import with_random_weights
from .work import Call, Forward, Work


def _placed(model: Any, device: str) -> Any:
    if device != "webgpu":
        return model.to(device)
    import torch_webgpu_ops as wg

    return wg.optimize(model)


class Picture(Work):
    """It gives the time of a step of SDXL, with its share of the VAE's. Only the UNet is compiled."""

    def __init__(self, device: str, unet: Any, vae: Any, side: int, steps: int) -> None:
        from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline

        vae.register_to_config(force_upcast=False)
        pipeline = StableDiffusionXLPipeline(vae, None, None, None, None, unet, EulerDiscreteScheduler())
        pipeline.set_progress_bar_config(disable=True)
        self._pipeline, self.count = _placed(pipeline, device), steps
        self._options = {"height": side, "width": side, "num_inference_steps": steps, "output_type": "pt"}
        for sign in ("", "negative_"):
            for name, shape in {"prompt_embeds": (1, 77, 2048), "pooled_prompt_embeds": (1, 1280)}.items():
                self._options[sign + name] = random_tensor(shape, unet.dtype).to(device)

    def start(self, mode: str) -> Call:
        pipeline = copy.copy(self._pipeline)
        if mode == "compiled":
            pipeline.unet = torch.compile(pipeline.unet, backend=compile_backend(), dynamic=False)
        return lambda: pipeline(**self._options, generator=torch.Generator().manual_seed(0)).images


def _in_gguf_blocks(model: Any, name: str) -> None:
    """Gives it the layers that diffusers makes of a GGUF file."""
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    from ..blocks import random_blocks, stock_of_blocks

    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    stock = stock_of_blocks(kind, 4 * model.inner_dim)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and "transformer_blocks" in path:
            packed = GGUFLinear(
                layer.in_features, layer.out_features, compute_dtype=model.dtype, device="meta"
            )
            blocks = torch.from_numpy(random_blocks(stock, kind, layer.weight.shape, random))
            packed.weight, packed.bias = GGUFParameter(blocks, quant_type=kind), layer.bias
            model.set_submodule(path, packed)


def flux_step(device: str, model: Any, weights: str, side: int, text: int) -> Work:
    """Fills the model with `weights`: "bfloat16", "float8" or a GGUF type. An image's `side` is in tokens."""
    from diffusers.hooks import apply_layerwise_casting

    dtype = model.dtype
    if weights == "float8":
        for parameter in model.parameters():
            if parameter.ndim > 1:  # Casting it would fill the host's memory with twice as many bytes.
                parameter.data = torch.empty_like(parameter, dtype=torch.float8_e4m3fn)
        apply_layerwise_casting(model, torch.float8_e4m3fn, dtype, skip_modules_pattern=())
    elif weights != "bfloat16":
        _in_gguf_blocks(model, weights)
    with_random_weights(model)
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(side).float()] * 2)
    shapes = (1, side**2, 64), (1, text, 4096), (1, 768)
    inputs = [
        *(random_tensor(shape, dtype) for shape in shapes),
        torch.tensor([0.5]),
        places,
        torch.zeros(text, 3),
    ]
    model = _placed(model, device)
    return Forward(device, None, inputs, lambda *inputs: model(*inputs).sample)
