"""Text generation with a stock language model, moved to the GPU with `.to("webgpu")`."""

import argparse

import torch
from _report import report
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_webgpu_ops as wg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The three primary colours are")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--tokens", type=int, default=20, help="the most to generate")
args = parser.parse_args()

wg.register_device()
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
batch = tokenizer(args.prompt, return_tensors="pt")
greedy = {
    "max_new_tokens": args.tokens,
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
}
stock = model.generate(**batch, **greedy)

with wg.trace() as calls:
    ours = model.to("webgpu").generate(**batch.to("webgpu"), **greedy)

print(tokenizer.decode(ours.sequences[0], skip_special_tokens=True))
print(f"same tokens as on the CPU: {ours.sequences.cpu().equal(stock.sequences)}")
report(calls, float((ours.logits[0].cpu() - stock.logits[0]).abs().max()))
