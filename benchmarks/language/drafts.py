"""Counts how many of a trained model's tokens prompt lookup guesses, when it copies and when it writes prose.

Random weights repeat themselves, and would flatter it. This needs no GPU.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_webgpu_ops as wg

from .steps import StepLog

_GUESSES = 7
_CUE = (
    8  # The tokens of the passage with which its copy begins. A small model that is only asked goes astray.
)
_PROSE = "Write a story about a lighthouse keeper who finds a letter."

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.language.drafts", description=__doc__)
    parser.add_argument("name", help="a chat model's folder, or its name on the hub")
    parser.add_argument("text", type=Path, help="its start is the passage to copy")
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.name)
    stock, ours = (AutoModelForCausalLM.from_pretrained(args.name, dtype=torch.float32) for _ in range(2))
    wg.optimize(ours)
    words = " ".join(args.text.read_text("utf-8").split())
    passage = tokenizer(words, truncation=True, max_length=args.tokens + _CUE).input_ids
    prompts = {
        "copying": passage + tokenizer.encode("\n\n", add_special_tokens=False) + passage[:_CUE],
        "prose": tokenizer.apply_chat_template(
            [{"role": "user", "content": _PROSE}], add_generation_prompt=True
        ).input_ids,
    }
    for task, prompt in prompts.items():
        options = {"input_ids": torch.tensor([prompt]), "max_new_tokens": args.tokens, "do_sample": False}
        with wg.options(fallback="error"), wg.trace() as calls:
            log = StepLog(calls)
            ids = ours.generate(**options, prompt_lookup_num_tokens=_GUESSES, logits_processor=[log])
        if not ids.equal(stock.generate(**options)):
            raise SystemExit(f"{task}: the tokens are not those of the stock model")
        count, steps = sum(step.tokens for step in log.steps), len(log.steps)
        print(f"{task}: {count} tokens in {steps} steps, so {1 - steps / count:.0%} were guessed")
        print(f"  {tokenizer.decode(ids[0, -count:])!r}")
