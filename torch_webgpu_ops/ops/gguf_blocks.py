"""GGUF's block formats, and what their bytes mean, in torch. A decoder takes one block in each row."""

from collections.abc import Callable
from typing import NamedTuple

import torch


def _half(blocks: torch.Tensor, at: int) -> torch.Tensor:
    return torch.stack([blocks[:, at], blocks[:, at + 1]], 1).view(torch.float16).float()


def _fields(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Each run of bytes holds that many codes in its lowest bits, the next as many above them, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1).float()


def _q4_0(blocks: torch.Tensor) -> torch.Tensor:
    return _half(blocks, 0) * (_fields(blocks[:, 2:], 4, 16) - 8)


def _q5_0(blocks: torch.Tensor) -> torch.Tensor:
    return _half(blocks, 0) * (_fields(blocks[:, 6:], 4, 16) + 16 * _fields(blocks[:, 2:6], 1, 1) - 16)


def _q8_0(blocks: torch.Tensor) -> torch.Tensor:
    return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)


def _with_minimums(blocks: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Each 32 codes have a scale and a minimum of six bits. The last four borrow top bits of the first."""
    first, nibbles = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    halves = [(first & 63).float(), nibbles + 16 * (first >> 6)]
    factors = torch.cat([half.unflatten(1, (2, 4)) for half in halves], 2).repeat_interleave(32, 2)
    return _half(blocks, 0) * factors[:, 0] * codes - _half(blocks, 2) * factors[:, 1]


def _q4_k(blocks: torch.Tensor) -> torch.Tensor:
    return _with_minimums(blocks, _fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: torch.Tensor) -> torch.Tensor:
    return _with_minimums(blocks, _fields(blocks[:, 48:], 4, 32) + 16 * _fields(blocks[:, 16:48], 1, 32))


def _q6_k(blocks: torch.Tensor) -> torch.Tensor:
    codes = _fields(blocks[:, :128], 4, 64) + 16 * _fields(blocks[:, 128:192], 2, 32)
    return _half(blocks, 208) * blocks[:, 192:208].view(torch.int8).repeat_interleave(16, 1) * (codes - 32)


class Format(NamedTuple):
    weights: int  # The weights in one block.
    nbytes: int
    decode: Callable[[torch.Tensor], torch.Tensor]

    def width(self, packed: torch.Tensor) -> int:
        return packed.shape[-1] // self.nbytes * self.weights

    def expand(self, packed: torch.Tensor) -> torch.Tensor:
        """Decodes the rows into float32."""
        return self.decode(packed.reshape(-1, self.nbytes)).reshape(len(packed), self.width(packed))


FORMATS = {
    "q4_0": Format(32, 18, _q4_0),
    "q5_0": Format(32, 22, _q5_0),
    "q8_0": Format(32, 34, _q8_0),
    "q4_k": Format(256, 144, _q4_k),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
}
