"""Ranks sentences with all-MiniLM-L6-v2, with every linear layer through `fused_matmul`."""

import torch
from _report import report
from _sentences import MODEL, SENTENCES, embed, print_ranking
from transformers import AutoModel, AutoTokenizer

import torch_webgpu_ops as wg


class WebGPULinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.webgpu.fused_matmul(x, self.weight, trans_b=True, bias=self.bias)


model = AutoModel.from_pretrained(MODEL, use_safetensors=True)
batch = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
stock = embed(model, batch)
for name, module in list(model.named_modules()):
    if isinstance(module, torch.nn.Linear):
        model.set_submodule(name, WebGPULinear(module))
with wg.trace() as calls:
    ours = embed(model, batch)
print_ranking(ours, stock)
report(calls, (ours - stock).abs().max().item())
