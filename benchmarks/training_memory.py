"""The most memory that a training step holds, at real sizes. It needs no GPU.

Each step is planned and takes its buffers from the pool, but the buffers are tokens and no kernel runs.
"""

import dataclasses
import gc
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import peft
import torch
import transformers

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.ops.gguf_blocks import FORMATS
from torch_webgpu_ops.runtime import executor

from .models import architectures

_LIMITS = {"maxBufferSize": 2**31, "maxStorageBufferBindingSize": 2**31}


def _only_take_scratch(gpu: Any, call: Any, *_: Any, **__: Any) -> list[Any]:
    list(map(gpu.pool.acquire, call.scratch))
    return []


def _lora_8b() -> Any:
    from torch_webgpu_ops.models.weights import placement

    def unset_blocks(rows: torch.Tensor, format: str) -> torch.Tensor:
        block = FORMATS[format]
        return torch.empty(len(rows), rows.shape[1] // block.weights * block.nbytes, dtype=torch.uint8)

    config = transformers.LlamaConfig(**architectures.LLAMA_8B.config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    with mock.patch.object(placement, "pack", unset_blocks):
        model = wg.optimize(model.to_empty(device="cpu"), "q4_0")  # Memory that is never touched takes none.
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def _rows() -> Iterator[tuple[str, Callable[[], Any], dict[str, torch.Tensor]]]:
    def text(*shape: int) -> dict[str, torch.Tensor]:
        return dict.fromkeys(["input_ids", "labels"], torch.zeros(shape, dtype=torch.long, device="webgpu"))

    images = {"pixel_values": torch.empty(32, 3, 224, 224, device="webgpu"), "labels": text(32)["labels"]}
    yield "ResNet-18 float32, 32x224²", lambda: architectures.RESNET_18.build(torch.float32), images
    images.clear()
    yield "GPT-2 float32, 8x256", lambda: architectures.GPT2.build(torch.float32), text(8, 256)
    yield "LoRA on Llama-3.1-8B sizes in q4_0, 512 tokens, with checkpointing", _lora_8b, text(1, 512)


def _peak_mib(model: Any, batch: dict[str, torch.Tensor]) -> float:
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad])
    gc.collect()
    torch.webgpu.reset_peak_memory_stats()
    for _ in range(2):  # The second has the optimizer's state.
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.webgpu.max_memory_allocated() / 2**20


def main() -> None:
    wg.register_device()
    gpu = current_gpu()
    gpu.profile = dataclasses.replace(gpu.profile, limits={**gpu.profile.limits, **_LIMITS})
    gpu.native.create_buffer, gpu.staging.upload = lambda *_: object(), lambda *_: None
    gpu.staging.start_download = lambda reads: lambda: [tensor.zero_() for _, _, tensor in reads]
    with mock.patch.object(executor, "run", _only_take_scratch), wg.options(fallback="error"):
        for name, build, batch in _rows():
            model = build().to("webgpu").train()
            print(f"{name}: eager {_peak_mib(model, batch):,.0f} MiB", end="", flush=True)
            if not isinstance(model, peft.PeftModel):
                print(f", compiled {_peak_mib(torch.compile(model), batch):,.0f} MiB", end="")
            print()
            del model
            torch.compiler.reset()


if __name__ == "__main__":
    main()
