"""Wherever torch takes a device, or the name of a device's type, CUDA's means this one."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch import device as _StockDevice

from ... import torch_private
from ...device.storage import NAME
from ..table import T, Theirs, around, replaces, wrapped

_PARSED_IN_CPP = "Torch would start CUDA for it, in C++."
_LEGACY_TYPES = [
    f"{kind}Tensor" for kind in "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
]
_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted empty_strided eye
    fft.fftfreq fft.rfftfreq from_file full full_like hamming_window hann_window kaiser_window linspace
    logspace normal ones ones_like rand rand_like randint randint_like randn randn_like randperm range
    scalar_tensor sparse_coo_tensor tensor tril_indices triu_indices zeros zeros_like Tensor.new
    Tensor.new_empty Tensor.new_empty_strided Tensor.new_full Tensor.new_ones Tensor.new_tensor
    Tensor.new_zeros
""".split()


def renamed(value: T) -> T:
    """Returns this device for a name of CUDA's, with the same index, and anything else as it is."""
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return NAME + value.removeprefix("cuda")  # type: ignore[return-value]
    if isinstance(value, _StockDevice) and value.type == "cuda":
        return _StockDevice(NAME, value.index)  # type: ignore[return-value]
    return value


def _with_names(theirs: Theirs[T], *args: object, **kwargs: object) -> T:
    return theirs(*map(renamed, args), **{name: renamed(value) for name, value in kwargs.items()})


class _DeviceType(type):
    """Its class passes for torch's, which can have no subclass. Tables of types find either by the other."""

    def __instancecheck__(cls, value: object) -> bool:
        return type(value) is _StockDevice

    def __subclasscheck__(cls, other: type) -> bool:
        return cls == other

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is _StockDevice

    def __hash__(cls) -> int:
        return hash(_StockDevice)

    def __getattr__(cls, name: str) -> object:
        return getattr(_StockDevice, name)


@replaces("torch:device", reason="A program's device must equal that of the tensors that it puts there.")
def cuda_device_objects(_: type) -> type:
    def construct(_: type, *args: object, **kwargs: object) -> torch.device:
        return _with_names(_StockDevice, *args, **kwargs)

    return _DeviceType("device", (), {"__module__": "torch", "__new__": construct})


@replaces(*(f"torch:{name}" for name in _FACTORIES), reason=_PARSED_IN_CPP)
def cuda_factories(factory: Theirs[Tensor]) -> Theirs[Tensor]:
    @functools.wraps(factory)
    def make(*args: object, **kwargs: Any) -> Tensor:
        if "device" in kwargs:
            kwargs["device"] = renamed(kwargs["device"])
        if "pin_memory" in kwargs:  # Uploads need no pinned memory.
            kwargs["pin_memory"] = False
        return factory(*args, **kwargs)

    torch_private.device_constructors()  # A default device looks for torch's own, in a set that is made once.
    if op := torch_private.find_builtin(factory):
        torch_private.register_builtin(make, op)  # TorchScript knows them by identity.
    return make


@around("torch:Tensor.to", "torch:_C._nn._parse_to", reason=_PARSED_IN_CPP)
def cuda_moves(theirs: Theirs[T], *args: object, **kwargs: object) -> T:
    return _with_names(theirs, *args, **kwargs)


@around("torch:Tensor.cuda", reason=_PARSED_IN_CPP)
def cuda_method(
    _: object,
    tensor: Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    return tensor.to(
        NAME if device is None else device, non_blocking=non_blocking, memory_format=memory_format
    )


@replaces("torch:Tensor.is_cuda", reason="Programs ask it before they move another tensor to the GPU.")
def cuda_flag(_: object) -> property:
    return property(lambda tensor: tensor.device.type == NAME)


@around(
    "torch._dynamo.variables.tensor:TensorVariable.method_attr_is_cuda",
    reason="Compiled code must hear the same as eager code.",
    is_optional=True,
)
def cuda_flag_when_compiled(theirs: Theirs[Any], tensor: Any, *args: object) -> object:
    answer = theirs(tensor, *args)
    return answer and type(answer).create(tensor.device.type == NAME)


class _LegacyType(type):
    on_cpu: Any

    def __call__(cls, *args: object, device: object = None) -> Tensor:
        return cls.on_cpu(*args).to(device or NAME)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and value.dtype == cls.on_cpu.dtype


@replaces(*(f"torch.cuda:{name}" for name in _LEGACY_TYPES), reason=_PARSED_IN_CPP)
def cuda_tensor_types(theirs: Any) -> type:
    members = {"on_cpu": getattr(torch, theirs.__name__), "dtype": theirs.dtype, "is_cuda": True}
    return _LegacyType(theirs.__name__, (), members | {"__module__": "torch.cuda"})


@around("torch:Tensor.type", reason=_PARSED_IN_CPP)
def cuda_type_method(
    theirs: Theirs[object], tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any
) -> object:
    if isinstance(dtype, str) and dtype.startswith(("torch.cuda.", f"torch.{NAME}.")):
        dtype = getattr(torch.cuda, dtype.rpartition(".")[2])
    if isinstance(dtype, _LegacyType):
        return tensor.to(NAME, dtype.on_cpu.dtype)
    return theirs(tensor) if dtype is None else theirs(tensor, dtype, *args, **kwargs)


@around(
    "torch.amp:autocast.__init__",
    "torch.amp:custom_fwd",
    "torch.amp:custom_bwd",
    "torch:get_autocast_dtype",
    "torch:set_autocast_dtype",
    reason="Each type of device has an autocast of its own.",
)
def cuda_autocast(theirs: Theirs[T], *args: object, **kwargs: object) -> T:
    return _with_names(theirs, *args, **kwargs)


@around("torch:is_autocast_enabled", reason="It would tell of CUDA's autocast, which is its default too.")
def cuda_autocast_flag(theirs: Theirs[bool], device_type: str = NAME) -> bool:
    return theirs(renamed(device_type))


@around("torch:get_autocast_gpu_dtype", reason="It would tell of CUDA's autocast.")
def cuda_autocast_dtype(_: object) -> torch.dtype:
    return torch.get_autocast_dtype(NAME)


@replaces(
    "torch.amp:GradScaler.__init__", reason="It would keep its scale on CUDA, which is its default too."
)
def cuda_scaler(initialize: Theirs[None]) -> Theirs[None]:
    def on_ours(
        theirs: Theirs[None], scaler: object, device: str = NAME, *args: object, **kwargs: object
    ) -> None:
        theirs(scaler, renamed(device), *args, **kwargs)

    return wrapped(on_ours, initialize)


@around("torch.nn:DataParallel.scatter", reason="It would copy its inputs on CUDA's streams, in C++.")
def cuda_data_parallel(_: object, wrapper: object, inputs: object, kwargs: object, ids: object) -> object:
    return torch_private.tree_map_only(Tensor, lambda tensor: tensor.to(NAME), ((inputs,), (kwargs or {},)))
