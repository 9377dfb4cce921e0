"""The ops that ask the device a question, and get a Python value."""

import torch

from ..lowering.table import aten
from ..torch_private import OpOverload
from .eager import Kernel
from .transfer import download


def _assert(condition: torch.Tensor, *message: str) -> None:
    aten._assert_async(download(condition), *message)


KERNELS: dict[OpOverload, Kernel] = {
    aten._local_scalar_dense.default: lambda tensor: download(tensor).item(),
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten._assert_async.default: _assert,
    aten._assert_async.msg: _assert,
    aten.record_stream.default: lambda tensor, stream: None,  # There is one stream.
}
