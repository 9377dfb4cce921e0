"""Draws small pictures from noise, with a stock diffusers pipeline on the GPU."""

import argparse

import torch
from diffusers import DDIMPipeline
from diffusers.utils import make_image_grid

import torch_webgpu_ops as wg

parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("--model", default="google/ddpm-cifar10-32", help="a hub name or a folder")
add("--pictures", type=int, default=4)
add("--steps", type=int, default=25)
add("--seed", type=int, default=0)
add("--output", default="diffusion.png")
args = parser.parse_args()

wg.register_device()
pipeline = DDIMPipeline.from_pretrained(args.model).to("webgpu")
print(f"adapter: {wg.adapter_info()}")
noise = torch.Generator().manual_seed(args.seed)
pictures = pipeline(args.pictures, generator=noise, num_inference_steps=args.steps).images
make_image_grid(pictures, rows=1, cols=len(pictures), resize=256).save(args.output)
print(f"saved {args.output}")
