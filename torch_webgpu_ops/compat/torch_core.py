"""Patches for the places where torch has no hook for a device that is written in Python."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import torch_private
from ..device.storage import DEVICE, NAME, allocate, as_bytes, is_ours, touches_device
from ..device.transfer import upload
from ..errors import InvalidArgumentError
from ..lowering.aten.layouts import convolution_format
from ..lowering.stand_ins import FLOATS
from .table import Theirs, around, replaces, wrapped

_NO_ALLOCATOR = "Torch's needs an allocator, which only C++ can register."
_NO_ADDRESS = "Torch's would touch the storage's address, where there is no memory."


@replaces("torch:UntypedStorage.__new__", reason=_NO_ALLOCATOR)
def storage_constructor(theirs: Theirs[UntypedStorage]) -> Theirs[UntypedStorage]:
    def construct(cls: type, *args: object, **kwargs: object) -> UntypedStorage:
        if not is_ours(kwargs.get("device")):
            return theirs(cls, *args, **kwargs)
        if isinstance(size := args[0] if args else 0, int):
            return allocate(size)
        return upload(as_bytes(UntypedStorage(*args))).untyped_storage()

    return staticmethod(construct)


@around("torch:UntypedStorage.new", reason=_NO_ALLOCATOR)
def storage_new(theirs: Theirs[UntypedStorage], storage: UntypedStorage) -> UntypedStorage:
    return allocate(0) if storage.device.type == NAME else theirs(storage)


@around("torch:UntypedStorage.resize_", reason="Torch's refusal does not say what to do.")
def storage_resize(theirs: Theirs[UntypedStorage], storage: UntypedStorage, nbytes: int) -> UntypedStorage:
    if storage.device.type != NAME:
        return theirs(storage, nbytes)
    if nbytes != storage.nbytes():
        raise InvalidArgumentError(
            f"a {NAME} storage cannot be resized; use tensor.resize_() to grow it, or set_() to free it"
        )
    return storage


@around("torch:UntypedStorage._write_file", reason=_NO_ADDRESS)
def storage_write(theirs: Theirs[None], storage: UntypedStorage, *args: object) -> None:
    return theirs(storage.cpu() if storage.device.type == NAME else storage, *args)


@around("torch:UntypedStorage._set_from_file", reason=_NO_ADDRESS)
def storage_read(theirs: Theirs[UntypedStorage], storage: UntypedStorage, *args: object) -> UntypedStorage:
    if storage.device.type != NAME:
        return theirs(storage, *args)
    as_bytes(storage).copy_(as_bytes(theirs(UntypedStorage(storage.nbytes()), *args)))
    return storage


@around("torch:UntypedStorage._byteswap", reason=_NO_ADDRESS)
def storage_byteswap(theirs: Theirs[None], storage: UntypedStorage, itemsize: int) -> None:
    if storage.device.type != NAME:
        return theirs(storage, itemsize)
    elements = as_bytes(storage).view(-1, itemsize)
    elements.copy_(elements.flip(1))


@around("torch._tensor_str:_tensor_str", reason="Torch's formats numbers in float64, an op at a time.")
def tensor_printing(theirs: Theirs[str], tensor: Tensor, indent: int) -> str:
    return theirs(tensor.detach().cpu() if tensor.device.type == NAME else tensor, indent)


@around(
    "torch:_C._conv_determine_backend_memory_format",
    reason="The compiler would trace every convolution's result as contiguous.",
)
def convolution_layout(theirs: Theirs[object], image: Tensor, *args: Any, **kwargs: Any) -> object:
    return (convolution_format if image.device.type == NAME else theirs)(image, *args, **kwargs)


@around(
    "torch:_TorchCompileInductorWrapper.__call__",
    reason="torch.compile takes Inductor by default, which has no code for this device.",
)
def default_compiler(
    theirs: Theirs[object], wrapper: object, module: torch.fx.GraphModule, inputs: Any, **options: object
) -> object:
    if not touches_device(module, inputs):
        return theirs(wrapper, module, inputs, **options)
    from ..compiler.backend import compile_graph  # It imports Dynamo, which takes seconds.

    return compile_graph(module, inputs)


@replaces(
    "torch.optim.adam:_multi_tensor_adam",
    "torch.optim.sgd:_multi_tensor_sgd",
    reason="Torch fuses an optimizer only on request, and else runs a dozen ops for each list of weights.",
)
def fused_optimizers(by_lists: Theirs[None]) -> Theirs[None]:
    fused = torch_private.fused_adam if by_lists.__name__.endswith("adam") else torch_private.fused_sgd

    def step(
        theirs: Theirs[None], params: list[Tensor], grads: object, state: Any, *args: object, **options: Any
    ) -> None:
        """Fuses where it can. The state stays as it is, with the steps on the CPU."""
        is_plain = (
            not torch.compiler.is_compiling()
            and all(param.device == DEVICE and param.dtype in FLOATS for param in params)
            and not any(map(torch.is_tensor, options.values()))
            and not any(map(options.get, ("differentiable", "has_sparse_grad")))
            and len({entry is None for entry in state}) == 1
        )
        (fused if is_plain else theirs)(params, grads, state, *args, **options)

    return wrapped(step, by_lists)


@replaces(
    "torch.utils.backend_registration:_privateuse1_backend_name",
    reason="Attention layers would send this device to fused CPU kernels and to nested tensors.",
)
def attention_layers(_: str) -> str:
    return "privateuseone"


@around(
    "torch.nn.parallel.data_parallel:_get_available_device_type",
    reason="DataParallel would move a CPU model to this device, and scatter its inputs on CUDA's streams.",
)
def data_parallel(theirs: Theirs[str | None]) -> str | None:
    return None if (kind := theirs()) == NAME else kind
