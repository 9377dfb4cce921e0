"""Patches for the places where transformers knows devices only from a list."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..device import module as webgpu
from ..device.displaced import is_the_default
from ..device.storage import NAME, is_ours
from .table import T, Theirs, around

if TYPE_CHECKING:
    from transformers import Trainer, TrainingArguments


@around(
    "transformers.modeling_utils:caching_allocator_warmup",
    reason="It allocates the whole model as one tensor, which may be past the largest buffer.",
)
def transformers_warm_up(
    theirs: Theirs[None], model: object, devices: dict[str, object], *args: object, **kwargs: object
) -> None:
    theirs(model, {key: device for key, device in devices.items() if not is_ours(device)}, *args, **kwargs)


@around(
    "transformers.generation.continuous_batching.utils:get_device_and_memory_breakdown",
    "transformers.generation.continuous_batching.requests:get_device_and_memory_breakdown",
    reason="It would size the cache of `generate_batch` by the host's memory.",
    is_imported_by_name=True,
)
def transformers_batching_memory(theirs: Theirs[tuple[object, ...]]) -> tuple[object, ...]:
    """The cache is one tensor, so no more is free than one buffer holds."""
    if not webgpu.is_initialized() or not webgpu.memory_allocated():
        return theirs()
    webgpu.empty_cache()
    free, total = webgpu.mem_get_info()
    used = total - min(free, webgpu.get_device_properties().limits["maxBufferSize"])
    return torch.device(NAME), total, used, used


@around(
    "transformers.integrations.hub_kernels:_kernels_kernelize",
    reason="The kernels package checks a device's name against a list, but takes any torch.device.",
)
def transformers_kernels(theirs: Theirs[T], model: object, *, device: object, **options: object) -> T:
    is_here = is_ours(getattr(device, "type", device))
    return theirs(model, device=torch.device(NAME) if is_here else device, **options)


@around(
    "transformers.pipelines.base:Pipeline.__init__",
    reason="By default, and as GPU 0, it would move the model to CUDA or to the CPU.",
)
def transformers_pipeline(
    theirs: Theirs[None], pipeline: object, model: object, *args: object, **kwargs: object
) -> None:
    device, is_there = kwargs.get("device"), is_ours(getattr(model, "device", None))
    is_meant = device in (None, 0) if is_there else device == 0 and is_the_default()
    if is_meant and getattr(model, "hf_device_map", None) is None:
        kwargs["device"] = torch.device(NAME, 0)
    theirs(pipeline, model, *args, **kwargs)


@around(
    "transformers.training_args:TrainingArguments.device",
    reason="It would take the CPU, though accelerate has chosen this device.",
)
def trainer_device(theirs: Theirs[torch.device], arguments: "TrainingArguments") -> torch.device:
    chosen, state = theirs(arguments), getattr(arguments, "distributed_state", None)
    return state.device if state is not None and is_ours(state.device) and not arguments.use_cpu else chosen


@around(
    "transformers.training_args:is_torch_bf16_gpu_available",
    reason="The Trainer would refuse bfloat16 on a GPU that it does not know.",
)
def trainer_bfloat16(theirs: Theirs[bool]) -> bool:
    return theirs() or is_the_default()


def _random_state_file(trainer: "Trainer", folder: str) -> Path:
    return Path(folder, f"rng_state_{NAME}_{trainer.args.process_index}.pth")


@around(
    "transformers.trainer:Trainer._save_rng_state",
    reason="A checkpoint would lack this device's random state, so a resumed run would draw otherwise.",
)
def trainer_saves_draws(theirs: Theirs[None], trainer: "Trainer", folder: str) -> None:
    theirs(trainer, folder)
    if is_ours(trainer.args.device):
        torch.save(webgpu.get_rng_state(), _random_state_file(trainer, folder))


@around(
    "transformers.trainer:Trainer._load_rng_state",
    reason="A resumed run would not restore this device's random state.",
)
def trainer_loads_draws(theirs: Theirs[None], trainer: "Trainer", folder: str | None) -> None:
    theirs(trainer, folder)
    if folder is not None and is_ours(trainer.args.device):
        # Where a checkpoint has no such file, the CPU's generator was the device's too.
        file = _random_state_file(trainer, folder)
        webgpu.set_rng_state(torch.load(file, weights_only=True) if file.exists() else torch.get_rng_state())
