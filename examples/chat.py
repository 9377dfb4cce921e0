"""A streaming chat with a language model on the GPU."""

import argparse
import sys
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_webgpu_ops as wg

parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("messages", nargs="*", help="what to say; without any, lines are read from the keyboard")
add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, a folder or a GGUF file")
add("--quantize", choices=["q8_0", "q4_0"], help="pack the weights of a model that is not a GGUF file")
add("--tokens", type=int, default=200, help="the most in one answer")
add("--context", type=int, default=2048, help="the most in the whole conversation")
args = parser.parse_args()

if (path := Path(args.model)).suffix.lower() == ".gguf":
    model = wg.load_gguf(path)
    tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
else:
    model = wg.optimize(AutoModelForCausalLM.from_pretrained(args.model), quantize=args.quantize)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

print(f"adapter: {wg.adapter_info()}\nThe first answer waits for the compiler. What would you like to say?")
conversation, streamer = [], TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
for message in args.messages or filter(None, map(str.strip, sys.stdin)):
    conversation.append({"role": "user", "content": message})
    batch = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
    length, start = batch["input_ids"].shape[1], time.perf_counter()
    if length + args.tokens > args.context:
        sys.exit(f"The conversation has outgrown --context {args.context}.")
    ids = model.generate(**batch.to("webgpu"), max_new_tokens=args.tokens, do_sample=False, streamer=streamer)
    answer = ids[0, length:].tolist()
    print(f"[{len(answer) / (time.perf_counter() - start):.1f} tokens/s]")
    conversation.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
