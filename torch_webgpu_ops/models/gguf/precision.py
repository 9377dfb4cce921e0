"""What stays in float32 in a model from a GGUF file, whatever its dtype is or becomes, as in llama.cpp."""

from collections.abc import Callable
from typing import Any, Self

import torch

from ...lowering.aten.linalg.wide_products import wide_linear


class WideLinear(torch.nn.Linear):
    """It gives float32, and so does every sum that its result goes into."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        is_plain = input.dtype == self.weight.dtype and not torch.is_autocast_enabled(input.device.type)
        if not is_plain or input.itemsize > 2:
            return super().forward(input)
        return wide_linear(input, self.weight, self.bias, None)


class _Tables(torch.nn.Module):
    """Moves its owner's tables with the model. As buffers, `model.to(dtype)` would round them."""

    def __init__(self, owner: torch.nn.Module, keys: list[str]) -> None:
        super().__init__()
        self._owner, self._keys = [owner], keys  # In a list, it does not count as a child.
        for key in keys:
            table = getattr(owner, key)
            delattr(owner, key)
            setattr(owner, key, table.detach())  # An `nn.Buffer` would register itself again.

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        for key in self._keys:
            table = getattr(self._owner[0], key)
            setattr(self._owner[0], key, table.to(convert(table).device))
        return self


def _narrowed(norm: Any, inputs: object, output: torch.Tensor) -> torch.Tensor:
    return output.to(norm.weight.dtype)


def keep_in_float32(model: torch.nn.Module, writers: tuple[str, ...], readers: tuple[str, ...]) -> None:
    """Widens the residual stream, which passes float16's range in many models, and the rotary frequencies.

    `writers` name the layers that add to the stream, and `readers` the norms that lead from it to a product.
    """
    for path, module in list(model.named_modules()):
        if (name := path.rpartition(".")[2]) in writers:
            module.__class__ = WideLinear
        elif name in readers:
            module.register_forward_hook(_narrowed)
        if keys := [key for key, _ in module.named_buffers(recurse=False) if key.endswith("inv_freq")]:
            module.add_module("tables", _Tables(module, keys))
