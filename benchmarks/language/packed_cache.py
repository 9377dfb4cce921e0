"""A text's perplexity, decoded token by token through `generate()`, with the plain cache and the packed.

The start of the text is cut into passages, which go as one batch. This needs no GPU.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_webgpu_ops as wg


def perplexity(model: Any, passages: torch.Tensor, context: int, cache: str | None = None) -> float:
    """Returns the perplexity of each passage's tokens after the first `context`."""
    outputs = model.generate(
        passages[:, :context],
        attention_mask=torch.ones_like(passages[:, :context]),
        max_new_tokens=passages.shape[1] - context,
        prefix_allowed_tokens_fn=lambda row, so_far: [int(passages[row, len(so_far)])],
        cache_implementation=cache,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return float(F.cross_entropy(torch.stack(outputs.logits, -1), passages[:, context:]).exp())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language.packed_cache", description=__doc__)
    parser.add_argument("name", help="a model's folder, or its name on the hub")
    parser.add_argument("text", type=Path)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--context", type=int, default=96, help="the tokens of a passage that are its prompt")
    parser.add_argument("--tokens", type=int, default=32, help="those after them, which are scored")
    args = parser.parse_args()
    length = args.context + args.tokens
    ids = AutoTokenizer.from_pretrained(args.name)(args.text.read_text("utf-8")).input_ids
    if len(ids) < args.passages * length:
        parser.error(f"{args.text} has {len(ids)} tokens, and {args.passages * length} are needed")
    passages = torch.tensor(ids[: args.passages * length]).view(-1, length)
    model = AutoModelForCausalLM.from_pretrained(args.name, dtype=torch.float32)
    print(f"{perplexity(model, passages, args.context):.4f} in float32 on the CPU", flush=True)
    model = wg.optimize(AutoModelForCausalLM.from_pretrained(args.name, dtype=torch.float16))
    warnings.filterwarnings("error", ".*step cannot be replayed")  # Such a step would unpack the cache.
    with wg.options(fallback="error"):
        plain, packed = (perplexity(model, passages, args.context, cache) for cache in (None, "quantized"))
    print(f"{plain:.4f} with float16 keys and values, {packed:.4f} packed ({packed / plain - 1:+.2%})")
