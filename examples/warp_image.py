"""Swirls a picture with `grid_sample`, and saves it."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from _report import report
from PIL import Image, ImageOps

import torch_webgpu_ops as wg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", nargs="?", help="if not given, a Mandelbrot set is drawn")
parser.add_argument("--output", default="warped.png")
args = parser.parse_args()

if args.picture:
    picture = ImageOps.exif_transpose(Image.open(args.picture)).convert("RGB")
else:
    fractal = Image.effect_mandelbrot((512, 384), (-2.2, -1.2, 1.0, 1.2), 60)
    picture = ImageOps.colorize(fractal, "midnightblue", "white", "orange", midpoint=40)
image = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255

y, x = torch.meshgrid(
    torch.linspace(-1, 1, picture.height), torch.linspace(-1, 1, picture.width), indexing="ij"
)
radius = torch.hypot(x, y)
grid = torch.view_as_real(torch.polar(radius, torch.atan2(y, x) + 3 * (1 - radius).clamp(min=0) ** 2))[None]

with wg.trace() as calls:
    warped = torch.ops.webgpu.grid_sample(image, grid, "bicubic", "reflection", True)
Image.fromarray((warped[0].permute(1, 2, 0).clamp(0, 1) * 255).round().byte().numpy()).save(args.output)
print(f"saved {args.output}")
report(calls, (warped - F.grid_sample(image, grid, "bicubic", "reflection", True)).abs().max().item())
