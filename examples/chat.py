"""A streaming chat, decoded by `torch.compile(backend="webgpu")` with a static cache."""

import argparse
import functools
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_webgpu_ops as wg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("messages", nargs="*", help="what to say; without any, lines are read from the keyboard")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
parser.add_argument("--context", type=int, default=2048, help="the most in the whole conversation")
args = parser.parse_args()


class TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        super().put(value)
        self.times.append(time.perf_counter())

    def speed(self) -> str:
        times = self.times[2:]  # After the prompt, its pass through the model, and the step that may compile.
        return (
            f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
            if len(times) > 1
            else "too short to time"
        )


wg.register_device()
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to("webgpu")
eager, compiled = model.forward, torch.compile(model.forward, backend="webgpu")


@functools.wraps(eager)
def forward(input_ids: torch.Tensor, **kwargs: Any) -> Any:
    """A prompt runs once, so only the decoding step is worth compiling."""
    return (compiled if input_ids.shape[1] == 1 else eager)(input_ids, **kwargs)


model.forward = forward
print(f"adapter: {wg.adapter_info()}\nThe first answer waits for the compiler. What would you like to say?")
conversation = []
for message in args.messages or filter(None, map(str.strip, sys.stdin)):
    conversation.append({"role": "user", "content": message})
    batch = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
    length = batch["input_ids"].shape[1]
    if length + args.tokens > args.context:
        sys.exit(f"The conversation has outgrown --context {args.context}.")
    streamer = TimedStreamer(tokenizer)
    ids = model.generate(
        **batch.to("webgpu"),
        cache_implementation="static",
        max_cache_len=args.context,
        max_new_tokens=args.tokens,
        do_sample=False,
        streamer=streamer,
    )
    conversation.append(
        {"role": "assistant", "content": tokenizer.decode(ids[0, length:], skip_special_tokens=True)}
    )
    print(f"[{streamer.speed()}]")
