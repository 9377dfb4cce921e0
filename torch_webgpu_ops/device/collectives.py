"""`torch.distributed` on device tensors: gloo works on CPU copies, and is done when the call returns."""

import functools

import torch

from ..torch_private import OpOverload, tree_leaves, tree_map
from .storage import is_on_device

# Each but the first writes to its first argument, though the schemas do not say so.
_NAMES = """
    barrier allreduce_ allreduce_coalesced_ reduce_ broadcast_ allgather_ _allgather_base_ gather_ scatter_
    allgather_coalesced_ allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_
    reduce_scatter_tensor_coalesced_ alltoall_ alltoall_base_
"""


def _through_cpu(op: OpOverload, *args: object) -> object:
    copies = tree_map(lambda value: value.cpu() if is_on_device(value) else value, args)
    results = op(*copies)
    work = results[-1] if isinstance(results, tuple) else results
    if op.name().endswith("_"):
        torch.distributed.Work.unbox(work).wait()
        for target, copy in zip(tree_leaves(args[0]), tree_leaves(copies[0]), strict=True):
            target.detach().copy_(copy)
    return (args[0], work) if isinstance(results, tuple) else work


_OPS = [getattr(torch.ops.c10d, name).default for name in _NAMES.split() if hasattr(torch.ops.c10d, name)]
KERNELS = {op: functools.partial(_through_cpu, op) for op in _OPS}
