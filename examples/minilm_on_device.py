"""Sentence embeddings with the stock all-MiniLM-L6-v2, moved to the GPU with `.to("webgpu")`."""

from _report import report
from _sentences import MODEL, SENTENCES, embed, print_ranking
from transformers import AutoModel, AutoTokenizer

import torch_webgpu_ops as wg

wg.register_device()
batch = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
model = AutoModel.from_pretrained(MODEL)
stock = embed(model, batch)

with wg.trace() as calls:
    ours = embed(model.to("webgpu"), batch.to("webgpu")).cpu()

print_ranking(ours, stock)
report(calls, float((ours - stock).abs().max()))
