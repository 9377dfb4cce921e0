"""Runs an op that has no kernel on CPU copies of its tensors, which overlap as the originals do."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import NoVariantError
from ..gpu.context import current_gpu
from ..lowering.aten.pointwise.random import GENERATOR
from ..lowering.recorder import op_name
from ..lowering.table import by_name
from ..runtime.custom_ops import OPS
from ..runtime.fallback import permit_fallback, refuse_if_forced, require_reference
from ..runtime.settings import current_settings
from ..runtime.tensors import is_block
from ..torch_private import OpOverload, SchemaInfo, schema_of, tree_leaves, tree_map, tree_map_only
from .storage import NAME, is_on_device, names_another_device, span
from .transfer import read_bytes, upload, with_flags_of, write_bytes

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_ALIGNMENT = 16  # The bytes of the widest element. A buffer reaches at least to the next multiple of it.


class _Mirror:
    """A CPU copy of the stretch of one storage that some tensors lie in."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        starts = [int(tensor.storage_offset()) * tensor.itemsize * (tensor.numel() > 0) for tensor in tensors]
        placed = list(zip(starts, tensors, strict=True))
        end = max(start + span(tensor) * tensor.itemsize for start, tensor in placed)
        self._owner, self.first = tensors[0], min(starts) // _ALIGNMENT * _ALIGNMENT
        self.data = read_bytes(self._owner, self.first, -(-(end - self.first) // _ALIGNMENT) * _ALIGNMENT)
        self.copies = {}
        for start, tensor in placed:
            host = torch.empty(0, dtype=tensor.dtype, device="cpu")
            offset = (start - self.first) // tensor.itemsize
            host.set_(self.data.untyped_storage(), offset, tensor.shape, tensor.stride())
            self.copies[id(tensor)] = with_flags_of(tensor, host)

    def write_back(self, tensor: Tensor) -> None:
        """Writes only the tensor's elements: another thread may have changed those around them meanwhile."""
        host = self.copies[id(tensor)]
        if is_block(host) and host.nbytes == tensor.untyped_storage().nbytes():
            return write_bytes(self._owner, self.first, self.data)
        with current_gpu().lock:
            fresh = _Mirror([tensor])
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            fresh.copies[id(tensor)][once].copy_(host[once].detach())
            write_bytes(tensor, fresh.first, fresh.data)


@functools.cache
def _written_names(op: OpOverload) -> list[str]:
    """Asks `SchemaInfo`, since batch norm's schemas do not say that it changes its running statistics."""
    info = SchemaInfo(schema_of(op))
    return [argument.name for argument in schema_of(op).arguments if info.is_mutable(argument.name)]


def _widened(op: OpOverload, /, *args: object, **kwargs: object) -> object:
    """Calls the op, and again in single precision if the CPU lacks it in half precision."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as refusal:
        halves = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)} & _WIDER.keys()
        if not halves or schema_of(op).is_mutable or "not implemented for" not in str(refusal):
            raise
    args, kwargs = tree_map_only(Tensor, lambda t: t.to(_WIDER.get(t.dtype, t.dtype)), (args, kwargs))
    narrower = {torch.float32: torch.bfloat16}
    if torch.bfloat16 not in halves:
        narrower = {torch.float32: torch.float16, torch.complex64: torch.complex32}
    return tree_map_only(Tensor, lambda t: t.to(narrower.get(t.dtype, t.dtype)), op(*args, **kwargs))


def run_on_cpu(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], reason: str, widens: bool = False
) -> Any:
    """With `widens`, an op that the CPU lacks in half precision runs in float32, as a GPU's kernel would."""
    settings, name = current_settings(), op_name(op)
    if name in OPS:
        refuse_if_forced(name, reason, settings)
        require_reference(OPS[name], reason)
    tensors = {id(value): value for value in tree_leaves((args, kwargs)) if is_on_device(value)}
    by_storage = defaultdict(list)
    for tensor in tensors.values():
        by_storage[tensor.untyped_storage()].append(tensor)
    mirrors = {storage: _Mirror(group) for storage, group in by_storage.items()}
    copies = {key: host for mirror in mirrors.values() for key, host in mirror.copies.items()}

    def on_cpu(value: object) -> object:
        if isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        return copies.get(id(value), value)

    # It runs before the policy is asked, so that a wrong call raises its own error under any policy.
    host_args, host_kwargs = tree_map(on_cpu, (args, kwargs))
    if any(argument.name == "generator" for argument in schema_of(op).arguments):
        named = by_name(op, host_args, host_kwargs)
        host_args, host_kwargs = (), named | {"generator": named.get("generator") or GENERATOR}
    function = OPS[name].in_torch if name in OPS else functools.partial(_widened, op) if widens else op
    results = function(*host_args, **host_kwargs)
    permit_fallback(name, reason, settings)

    arguments = by_name(op, args, kwargs)
    written = list(filter(is_on_device, tree_leaves([arguments.get(key) for key in _written_names(op)])))
    for tensor in written:
        if tensor.shape == copies[id(tensor)].shape:
            mirrors[tensor.untyped_storage()].write_back(tensor)
        else:
            tensor.resize_(copies[id(tensor)].shape).copy_(copies[id(tensor)])
    originals = {id(copies[id(tensor)]): tensor for tensor in written}

    def on_device(value: object) -> object:
        if not isinstance(value, Tensor) or names_another_device(kwargs):
            return value
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise NoVariantError(f"{name}: the webgpu device holds only dense tensors; use .cpu() first")
        return originals[id(value)] if id(value) in originals else upload(value)

    return tree_map(on_device, results)
