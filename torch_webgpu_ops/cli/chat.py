"""Chat with a language model. Ctrl-C ends a reply, and Ctrl-D the chat.

Sampling follows the model's own defaults, unless flags say otherwise. For example:

  torch-webgpu chat model-Q4_K_M.gguf
  torch-webgpu chat owner/repo/model-Q4_K_M.gguf --system "Answer in French." --temperature 0.6
  torch-webgpu chat HuggingFaceTB/SmolLM2-135M-Instruct --quantize q8_0
"""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterator

import torch

from .. import models
from ..errors import InvalidArgumentError
from ..gpu.context import current_gpu


def _within(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        value: float = kind(text)
        if not (low <= value <= high and value != math.inf):
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return value

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a GGUF file, a folder, or the name of either on the Hugging Face hub")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--quantize", metavar="FORMAT", help="pack a model that is not a GGUF file, as in q8_0")
    add("--max-tokens", type=_within(int, 1), default=4096, metavar="N", help="the most in one reply")
    add("--temperature", type=_within(float, 0), metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=_within(int, 0), metavar="K")
    add("--top-p", type=_within(float, 0, 1), metavar="P")
    add("--min-p", type=_within(float, 0, 1), metavar="P")
    add("--repetition-penalty", type=_within(float, 0.01), metavar="R")
    add("--seed", type=_within(int, 0, 2**64 - 1), metavar="N")


def _sampling(args: argparse.Namespace) -> dict[str, object]:
    given = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p")}
    given = {name: value for name, value in given.items() if value is not None}
    if args.temperature == 0:
        given = {"do_sample": False}
    elif given:
        given["do_sample"] = True
    return given | ({"repetition_penalty": args.repetition_penalty} if args.repetition_penalty else {})


def _messages() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            return
        if line.strip():
            yield line


def converse(args: argparse.Namespace) -> None:
    conversation = models.start_conversation(args.model, args.quantize, args.system)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    with contextlib.suppress(ImportError):  # It gives `input` a history, and Windows has none.
        import readline  # noqa: F401
    print(f"{current_gpu().info}\nThe first reply waits for the compiler.", file=sys.stderr)
    for message in _messages():
        try:
            reply = conversation.reply_to(message, args.max_tokens, _sampling(args))
        except InvalidArgumentError as fault:
            print(f"error: {fault}", file=sys.stderr)
            continue
        prompt = f"{reply.prompt_tokens} read in {reply.prompt_seconds:.2f} s"
        print(f"[{reply.tokens} tokens, {reply.rate:.1f} tokens/s; {prompt}]", file=sys.stderr)
