"""Runs every op on CPU tensors, and compares each with torch. Needs no download."""

import torch
import torch.nn.functional as F
from _report import report

import torch_webgpu_ops as wg

ops = torch.ops.webgpu
torch.manual_seed(0)
x, weight, bias = torch.randn(64, 128), torch.randn(256, 128), torch.randn(256)
image, grid = torch.randn(1, 3, 32, 32), torch.rand(1, 16, 16, 2) * 2 - 1
flags, places = torch.randint(100, (8, 16)), torch.arange(16)
ids, multipliers, sizes = (
    torch.tensor([[3, 100_000, 7]]),
    torch.tensor([1_000_003, 998_244_353]),
    torch.tensor([101]),
)
codes = torch.randint(-127, 128, (16, 32), dtype=torch.int8)  # A q8_0 block is a float16 scale and 32 codes.
blocks = torch.cat([torch.full((16, 1), 1 / 128).half().view(torch.uint8), codes.view(torch.uint8)], 1)
previous = F.pad(ids, (1, -1), value=2)

with wg.trace() as calls:
    hashes, _ = ops.ngram_hash_mapping(
        ids, multipliers, sizes, max_ngram_size=2, n_head_per_ngram=1, pad_id=2
    )
    pairs = [
        (ops.fused_matmul(x, weight, trans_b=True, bias=bias), F.linear(x, weight, bias)),
        (ops.grid_sample(image, grid), F.grid_sample(image, grid, align_corners=False)),
        (ops.add(x, weight[0]), x + weight[0]),
        (ops.bitshift(flags, places, "LEFT"), flags << places),
        (hashes[..., 0], ((ids * multipliers[0]) ^ (previous * multipliers[1])) % sizes),
        (ops.quantized_matmul(x[:, :32], blocks, "q8_0"), F.linear(x[:, :32], codes / 128)),
    ]

report(calls, max((ours - theirs).abs().max().item() for ours, theirs in pairs))
print(f"\nWhy that variant?\n{wg.explain(ops.add, x, weight[0])}")
