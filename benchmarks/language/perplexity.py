"""A text's perplexity under GGUF files: packed on the device, and expanded on the CPU by transformers."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import torch_webgpu_ops as wg

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language.perplexity", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--tokens", type=int, default=512, help="from the start of the text")
    args = parser.parse_args()
    for path in args.files:
        tokenizer = wg.load_gguf_tokenizer(path)
        ids = tokenizer(args.text.read_text("utf-8"), return_tensors="pt").input_ids[:, : args.tokens]
        expanded = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
        with torch.no_grad(), wg.options(fallback="error"):
            ours, theirs = (
                float(model(ids.to(model.device), labels=ids.to(model.device)).loss.exp())
                for model in (wg.load_gguf(path), expanded)
            )
        print(f"{path.name}: {ours:.4f} packed, {theirs:.4f} expanded ({ours / theirs - 1:+.2%})")
