"""A text's perplexity, decoded token by token through `generate()`, with the plain cache and the packed."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_webgpu_ops as wg


def perplexity(model: Any, ids: torch.Tensor, cache: str | None) -> float:
    outputs = model.generate(
        ids[:, :1],
        max_length=ids.shape[1],
        prefix_allowed_tokens_fn=lambda _, so_far: [int(ids[0, len(so_far)])],
        cache_implementation=cache,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return float(torch.nn.functional.cross_entropy(torch.cat(outputs.logits), ids[0, 1:]).exp())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language.packed_cache", description=__doc__)
    parser.add_argument("name", help="a model's folder, or its name on the hub")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=512, help="from the start of the text")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.name)
    ids = tokenizer(args.text.read_text("utf-8"), return_tensors="pt").input_ids[:, : args.tokens]
    model = wg.optimize(AutoModelForCausalLM.from_pretrained(args.name, dtype=torch.float16))
    with wg.options(fallback="error"):
        plain, packed = (perplexity(model, ids, cache) for cache in (None, "quantized"))
    print(f"{plain:.4f} with float16 keys and values, {packed:.4f} packed ({packed / plain - 1:+.2%})")
