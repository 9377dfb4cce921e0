"""Makes large random tensors quickly, and compares results."""

import functools
import math

import torch

_BLOCK = 1_000_003  # A prime, so that no two rows of a matrix come out the same.
_CHUNK = 1 << 20


@functools.cache
def _normal_block() -> torch.Tensor:
    return torch.randn(_BLOCK, dtype=torch.float32, generator=torch.Generator().manual_seed(0))


def fill_random(tensor: torch.Tensor, mean: float = 0, scale: float = 1, bound: int = 100) -> torch.Tensor:
    """Normal floats or integers under `bound`, from one block repeated: drawing them all would be slow."""
    flat = tensor.view(-1)
    size = min(len(flat), _BLOCK)
    if tensor.is_floating_point():
        block = _normal_block().roll(int(torch.randint(_BLOCK, ())))[:size] * scale + mean
    else:
        block = torch.randint(bound, (size,))
    block = block.to(tensor.dtype)
    for part in flat.split(size):
        part.copy_(block[: len(part)])
    return tensor


def random_tensor(shape: tuple[int, ...], dtype: torch.dtype, bound: int = 100) -> torch.Tensor:
    return fill_random(torch.empty(shape, dtype=dtype), bound=bound)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """In the Euclidean norm. It is NaN or infinite if either is, so test it with `<`."""
    if result.shape != expected.shape:
        return math.inf
    difference = size = 0.0
    for ours, theirs in zip(result.flatten().split(_CHUNK), expected.flatten().split(_CHUNK), strict=True):
        theirs = theirs.to(torch.promote_types(theirs.dtype, torch.float32))
        difference += float(torch.dist(ours.to(theirs.dtype), theirs)) ** 2
        size += float(theirs.norm()) ** 2
    return math.sqrt(difference / size) if size else math.inf


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
