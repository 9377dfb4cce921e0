"""A `state_dict` holds plain tensors: a packed weight's blocks, and a split weight whole, on the CPU."""

from typing import Any

import torch

from ..errors import InvalidArgumentError
from .packed import Packed
from .split import Split


def _special_in(module: torch.nn.Module) -> dict[str, Any]:
    return {
        name: own for name, own in module.named_parameters(recurse=False) if isinstance(own, Packed | Split)
    }


def _plain(weight: Any) -> Any:
    if isinstance(weight, Split):
        return torch.cat([_plain(part).cpu() for part in weight.parts])
    return weight.blocks if isinstance(weight, Packed) else weight


def _save(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in {prefix + name for name in _special_in(module)} & state.keys():
        state[key] = _plain(state[key])


def _load(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, own in _special_in(module).items():
        first, given = own.parts[0] if isinstance(own, Split) else own, state.get(prefix + name)
        if given is None or given.dtype != torch.uint8 or not isinstance(first, Packed):
            continue
        shape = [own.shape[0], first.blocks.shape[1]] if first is not own else list(first.blocks.shape)
        if list(given.shape) != shape:
            raise InvalidArgumentError(
                f"{prefix}{name} has blocks of {list(given.shape)}; expected {shape}, in {first.format}"
            )
        is_whole = first is own
        state[prefix + name] = (
            first.with_blocks(given)
            if is_whole
            else Split(list(map(first.with_blocks, given.split(own.rows))))
        )


def give_weight(module: Any, name: str, weight: torch.nn.Parameter) -> None:
    if isinstance(weight, Packed | Split) and not _special_in(module):
        module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)
    setattr(module, name, weight)
