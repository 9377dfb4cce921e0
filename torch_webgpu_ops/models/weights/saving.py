"""A `state_dict` holds plain tensors: a packed weight's blocks, and a split weight whole, on the CPU."""

import torch

from ...errors import InvalidArgumentError
from ...ops.gguf_blocks import FORMATS
from .encoders import PACKABLE, pack
from .packed import Packed


def _packed_in(module: torch.nn.Module) -> dict[str, Packed]:
    return {name: p for name, p in module.named_parameters(recurse=False) if isinstance(p, Packed)}


def _save(module: torch.nn.Module, state: dict[str, torch.Tensor], prefix: str, metadata: object) -> None:
    for name, weight in _packed_in(module).items():
        if prefix + name in state:
            parts = weight.parts if weight.is_compact else weight.unpacked().parts
            whole = parts[0] if len(parts) == 1 else torch.cat([part.cpu() for part in parts])
            state[prefix + name] = (
                whole.mT.contiguous() if weight.is_transposed and not weight.format else whole
            )


def _load(module: torch.nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    for name, weight in _packed_in(module).items():
        blocks, shape = state.get(prefix + name), [sum(weight.rows), *weight.parts[0].shape[1:]]
        if blocks is None or weight.format is None:
            continue
        if blocks.dtype != torch.uint8:
            # What peft has trained stays exact, as do floats for which there is no encoder.
            if blocks.shape != weight.shape or weight.format not in PACKABLE or "modules_to_save" in prefix:
                continue
            blocks = pack(weight.as_stored(blocks.mT if weight.is_transposed else blocks), weight.format)
        if list(blocks.shape) != shape:
            raise InvalidArgumentError(
                f"{prefix}{name} has blocks of {list(blocks.shape)}; expected {shape}, in {weight.format}"
            )
        state[prefix + name] = weight.with_parts(blocks.split(weight.rows))


def require_shape(weight: Packed, shape: torch.Size, path: str) -> None:
    """Raises unless the saved blocks are whole, and make a weight of this shape."""
    (blocks,), format = weight.parts, weight.format
    assert format
    if weight.shape != shape or blocks.shape[-1] % FORMATS[format].nbytes:
        found = f"{path} has blocks of {list(blocks.shape)}"
        raise InvalidArgumentError(f"{found}, which are not {list(shape)} weights in {format}")


def give_weight(module: torch.nn.Module, name: str, weight: torch.nn.Parameter) -> None:
    if isinstance(weight, Packed) and not _packed_in(module):
        module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)
    is_buffer = name in dict(module.named_buffers(recurse=False))
    setattr(module, name, weight.detach() if is_buffer else weight)


def place_weight(
    module: torch.nn.Module, name: str, device: torch.device, saved: torch.Tensor | None
) -> None:
    """Moves a packed weight to the device, or puts there what a `state_dict` holds of it."""
    weight = getattr(module, name)
    if saved is None:
        moved = weight.to(device)
    elif saved.dtype == weight.parts[0].dtype and weight.is_compact and not isinstance(saved, Packed):
        moved = weight.with_parts(run.to(device) for run in saved.split(weight.rows))
    else:
        moved = weight.with_parts(torch.empty_like(part, device=device) for part in weight.parts).copy_(saved)
    give_weight(module, name, torch.nn.Parameter(moved, requires_grad=False))
