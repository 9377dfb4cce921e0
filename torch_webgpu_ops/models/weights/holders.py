"""Which modules hold a weight, and whether they can take it packed."""

import torch

from .encoders import format_for

LAYERS = torch.nn.Linear | torch.nn.Embedding


def holders_of(model: torch.nn.Module) -> dict[int, list[tuple[torch.nn.Module, str]]]:
    """Lists modules and names by the id of each weight. A tied weight has several."""
    holders: dict[int, list[tuple[torch.nn.Module, str]]] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            holders.setdefault(id(weight), []).append((module, name))
    return holders


def holder_at(model: torch.nn.Module, path: str) -> tuple[torch.nn.Module, str]:
    owner, _, name = path.rpartition(".")
    return model.get_submodule(owner), name


def _is_conv1d(module: torch.nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D  # The quantizer imports this while transformers loads.

    return isinstance(module, Conv1D)


def is_transposed(module: torch.nn.Module) -> bool:
    return _is_conv1d(module) or getattr(module, "is_transposed", False)


def packing_of(module: torch.nn.Module, name: str, wanted: str) -> str | None:
    """Returns the format that the weight gets, or None if it stays in floats."""
    weight = getattr(module, name)
    has_experts = hasattr(module, "is_transposed")  # Transformers marks them so.
    is_layer = name == "weight" and (isinstance(module, LAYERS) or _is_conv1d(module))
    if not ((is_layer and weight.dim() == 2) or (has_experts and weight.dim() == 3)):
        return None
    if type(weight) is not torch.nn.Parameter or not weight.is_floating_point() or not weight.numel():
        return None
    if getattr(module, "max_norm", None) is not None:  # It would write to the weight.
        return None
    return format_for(weight.shape[-2 if is_transposed(module) else -1], wanted)
