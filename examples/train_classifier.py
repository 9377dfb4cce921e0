"""Trains a small convolutional network to tell discs, squares and diamonds apart in noisy pictures."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import torch_webgpu_ops as wg

SIDE = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--batch", type=int, default=32)
args = parser.parse_args()


def draw_shapes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each shape is the ball of a norm."""
    labels = torch.randint(3, (count,))
    offsets = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2) - (torch.rand(count, 1, 2) - 0.5) / 2
    distances = torch.stack([offsets.norm(order, -1) for order in (2, torch.inf, 1)])[labels, range(count)]
    pictures = (distances < 0.4 + torch.rand(count, 1) / 4).view(count, 1, SIDE, SIDE)
    return (pictures + torch.randn(pictures.shape) / 8).to("webgpu"), labels.to("webgpu")


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)
    )


wg.register_device()
torch.manual_seed(0)
head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 3)
model = nn.Sequential(block(1, 16), block(16, 16), *head).to("webgpu")
optimizer, losses = torch.optim.AdamW(model.parameters(), 0.02), []
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
for _ in (bar := trange(args.steps)):
    pictures, labels = draw_shapes(args.batch)
    loss = F.cross_entropy(model(pictures), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    losses.append(loss.item())
    bar.set_postfix(loss=losses[-1])

pictures, labels = draw_shapes(200)
with torch.no_grad():
    accuracy = (model.eval()(pictures).argmax(1) == labels).float().mean().item()
print(f"adapter: {wg.adapter_info()}\nloss: {losses[0]:.3f} {losses[-1]:.3f}")
print(f"right on new pictures: {accuracy:.0%}")
