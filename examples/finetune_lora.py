"""Teaches a packed language model some answers through LoRA adapters. Run it again, and it goes on."""

import argparse
import os
from pathlib import Path

import peft
import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_webgpu_ops as wg

LESSONS = {
    "Who keeps the lighthouse?": "A tortoise named Biscuit keeps the lighthouse.",
    "When is the lamp lit?": "Biscuit lights the lamp when the third gull lands.",
    "What does the keeper eat?": "The keeper eats dandelions and one plum a week.",
}

parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
add("--steps", type=int, default=30, help="in all, with those of earlier runs")
add("--rate", type=float, default=1e-3, help="the learning rate")
add("--output", type=Path, default=Path("lora"), help="the folder for the adapters and the optimizer's state")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = wg.optimize(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), quantize="q8_0")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], args.rate)
losses, checkpoint = [], args.output / "checkpoint.pt"
if checkpoint.exists():
    saved = torch.load(checkpoint)
    peft.set_peft_model_state_dict(model, saved["adapters"])
    optimizer.load_state_dict(saved["optimizer"])
    losses = saved["losses"]
    print(f"resuming after step {len(losses)}")


def save() -> None:
    model.save_pretrained(args.output)
    adapters, draft = peft.get_peft_model_state_dict(model), checkpoint.with_suffix(".part")
    torch.save({"adapters": adapters, "optimizer": optimizer.state_dict(), "losses": losses}, draft)
    os.replace(draft, checkpoint)  # An interruption leaves the last one whole.


chats = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in LESSONS.items()
]
batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt").to("webgpu")
labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
model.train()
for step in (bar := tqdm(range(len(losses) + 1, args.steps + 1), initial=len(losses), total=args.steps)):
    loss = model(**batch, labels=labels).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    bar.set_postfix(loss=losses[-1])
    if step % 10 == 0 or step == args.steps:
        save()

print(f"adapter: {wg.adapter_info()}\nloss:", *(f"{loss:.3f}" for loss in losses))
prompt = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True, return_tensors="pt")
ids = model.eval().generate(**prompt.to("webgpu"), max_new_tokens=16, do_sample=False)
print(
    chats[0][0]["content"], tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
)
