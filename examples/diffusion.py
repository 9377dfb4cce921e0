"""Draws a picture from a prompt with a stock diffusers pipeline, even one that is larger than the GPU."""

import argparse

import torch
from diffusers import DiffusionPipeline

import torch_webgpu_ops as wg

parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("prompt")
add("--model", default="stabilityai/stable-diffusion-xl-base-1.0", help="a hub name or a folder")
add("--dtype", default="float16", choices=["float16", "bfloat16", "float32"], help="Flux needs bfloat16")
add("--quantize", help="a format such as q8_0 or q4_k, for a model that would be streamed")
add("--size", type=int, help="the picture's side in pixels; the default is the model's")
add("--steps", type=int, default=25)
add("--seed", type=int, default=0)
add("--output", default="diffusion.png")
args = parser.parse_args()

pipeline = DiffusionPipeline.from_pretrained(args.model, torch_dtype=getattr(torch, args.dtype))
wg.optimize(pipeline, args.quantize)
pipeline.vae.enable_tiling()
print(f"adapter: {wg.adapter_info()}")
options = {"height": args.size, "width": args.size, "num_inference_steps": args.steps}
picture = pipeline(args.prompt, generator=torch.Generator().manual_seed(args.seed), **options).images[0]
picture.save(args.output)
print(f"saved {args.output}; the GPU held at most {torch.webgpu.max_memory_reserved() / 2**30:.1f} GiB")
