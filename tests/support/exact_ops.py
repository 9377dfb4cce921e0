"""Elementwise functions that keep small whole numbers exact, for random programs."""

import torch

UNARY = [
    torch.neg,
    torch.abs,
    torch.relu,
    torch.clone,
    lambda x: x * 2 - 1,
    lambda x: x.clamp(-3, 5),
    lambda x: x.int().float(),
]
BINARY = [
    torch.add,
    torch.sub,
    torch.maximum,
    lambda a, b: a * b.clamp(-2, 2),
    lambda a, b: torch.where(a > b, a, b + 1),
]
