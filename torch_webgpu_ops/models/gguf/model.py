"""Builds a model with no weights, and fills it from a GGUF file, one tensor at a time."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch.overrides import TorchFunctionMode
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM

from ...device import module as device_module
from ...device.storage import NAME
from ...errors import InvalidArgumentError, WebGPUError
from ...gpu.context import current_gpu
from ...gpu.native import OutOfMemoryError
from ...ops.gguf_blocks import FORMATS
from ...signals import reraise_if_from_handler
from ..weights.packed import Packed, rows_that_fit
from ..weights.placement import optimize_in_place, upload_packed
from ..weights.saving import give_weight
from .config import FAMILIES, Family, architecture_of, config_of
from .file import Array, File, as_tensor
from .precision import keep_in_float32

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_ROPE_DIVISORS = "rope_freqs.weight"
_CONVERTED_AT_ONCE = 1 << 20  # The number of weights that the host decodes at a time.


def load_model(path: str | os.PathLike[str], dtype: torch.dtype | None) -> "PreTrainedModel":
    if dtype not in (None, *_FLOATS.values()):
        expected = "None, or float32, float16 or bfloat16"
        raise InvalidArgumentError(f"load_gguf: dtype is {dtype!r}; expected {expected}")
    file = File(Path(path).expanduser())
    try:
        architecture = architecture_of(file)
        family = FAMILIES[architecture]
        model = _without_weights(config_of(file, architecture), dtype or _dtype(file, family))
    except WebGPUError:
        raise
    except Exception as fault:  # Transformers has its own classes for a config that makes no sense.
        reraise_if_from_handler(fault)
        raise file.error(f"its metadata describes no valid model: {fault}") from None
    try:
        _fill(model, file, family)
        keep_in_float32(model, family.norms_before_products)
        optimize_in_place(model, None)
        return model.eval()
    except torch.OutOfMemoryError as fault:
        cause = str(fault)
    # The traceback is gone by now, and with it the last references to the weights.
    del model
    device_module.empty_cache()
    size = sum(tensor.n_bytes for tensor in file.tensors.values())
    raise OutOfMemoryError(f"{file.path}: its {size:,} bytes of weights are too large for this GPU ({cause})")


def _dtype(file: File, family: Family) -> torch.dtype:
    """Chooses the dtype of the activations. Float matrices keep their size, and packed ones take any."""
    kinds = {tensor.tensor_type for tensor in file.tensors.values() if len(tensor.shape) == 2}
    if kinds == {Kind.F32}:
        return torch.float32
    if Kind.BF16 not in kinds and family.fits_float16 and "shader-f16" in current_gpu().info.features:
        return torch.float16
    return torch.bfloat16 if kinds & {Kind.F16, Kind.BF16} else torch.float32


class _EmptyOnMeta(TorchFunctionMode):
    """Layers make their matrices with `torch.empty`. Their buffers stay real, since no file holds them.

    Accelerate's `init_empty_weights` would change `nn.Module` for every thread.
    """

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        return function(*args, **(kwargs or {}) | ({"device": "meta"} if function is torch.empty else {}))


def _without_weights(config: "PreTrainedConfig", dtype: torch.dtype) -> "PreTrainedModel":
    """Builds the model with no dtype, which transformers would make the whole process's default meanwhile."""
    with torch.device("cpu"), _EmptyOnMeta():
        model = AutoModelForCausalLM.from_config(config, dtype=None)
    model.config.dtype = dtype
    return model


def _fill(model: "PreTrainedModel", file: File, family: Family) -> None:
    names = gguf.get_tensor_name_map(family.names, model.config.num_hidden_layers)
    holders: dict[int, list[str]] = {}  # A tied weight has several.
    for name, weight in model.named_parameters(remove_duplicate=False):
        holders.setdefault(id(weight), []).append(name)
    places = {names.get_name(paths[0], (".weight", ".bias")) or paths[0]: paths for paths in holders.values()}
    _check(model, file, places)
    size = sum(file.tensors[name].n_bytes for name in places)
    with tqdm(total=size, desc=file.path.name, unit="B", unit_scale=True) as progress:
        for name, paths in places.items():
            weight = _weight(file.tensors[name], model.config, family)
            for module, _, attribute in (path.rpartition(".") for path in paths):
                give_weight(model.get_submodule(module), attribute, weight)
            progress.update(file.tensors[name].n_bytes)
    for name, buffer in model.named_buffers() if _ROPE_DIVISORS in file.tensors else ():
        if name.endswith("inv_freq"):
            buffer /= as_tensor(file.tensors[_ROPE_DIVISORS].data)


def _check(model: "PreTrainedModel", file: File, places: dict[str, list[str]]) -> None:
    """Refuses a file whose tensors do not fit the model, before anything is uploaded."""
    shapes = {name: list(model.get_parameter(paths[0]).shape) for name, paths in places.items()}
    if _ROPE_DIVISORS in file.tensors:
        shapes[_ROPE_DIVISORS] = [model.config.head_dim // 2]
    if missing := [name for name in shapes if name not in file.tensors]:
        raise file.error(f"it lacks the tensor {missing[0]}")
    for name, tensor in file.tensors.items():
        shape = tensor.shape.tolist()[::-1]
        if name not in shapes:
            raise file.error(f"the tensor {name} is {shape}, and the model has none such")
        if shape != shapes[name]:
            raise file.error(f"the tensor {name} is {shape}; its metadata calls for {shapes[name]}")
    kinds = {tensor.tensor_type for tensor in file.tensors.values()} - set(_FLOATS)
    if expanded := sorted(kind.name for kind in kinds if kind.name.lower() not in FORMATS):
        for kind, tensor in {tensor.tensor_type: tensor for tensor in file.tensors.values()}.items():
            try:
                gguf.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1])[:1], kind)
            except NotImplementedError:
                raise file.error(f"{tensor.name} is {kind.name}, which gguf cannot decode") from None
        notice = f"no kernel reads {', '.join(expanded)}, so such tensors are expanded to floats"
        warnings.warn(f"{file.path}: {notice}", stacklevel=5)


def _weight(tensor: gguf.ReaderTensor, config: Any, family: Family) -> torch.nn.Parameter:
    data, kind, shape, dtype = tensor.data, tensor.tensor_type, tensor.shape.tolist()[::-1], config.dtype
    if len(shape) == 1:
        data, kind = gguf.dequantize(data, kind), Kind.F32
        data = data - family.norm_offset if tensor.name.endswith("norm.weight") else data
    if family.pairs_rotary_rows and tensor.name.split(".")[-2] in ("attn_q", "attn_k"):
        pairs = data.reshape(len(data) // config.head_dim, -1, 2, *data.shape[1:])
        data = pairs.swapaxes(1, 2).reshape(data.shape)
    if kind.name.lower() in FORMATS:
        packed = upload_packed(as_tensor(data), kind.name.lower(), dtype)
        return torch.nn.Parameter(packed, requires_grad=False)
    rows = rows_that_fit(shape[0], math.prod(shape) * dtype.itemsize)
    parts = [_floats(data[at : at + rows], kind, shape[1:], dtype) for at in range(0, shape[0], rows)]
    is_whole = len(parts) == 1
    return torch.nn.Parameter(parts[0] if is_whole else Packed(parts, None, dtype), requires_grad=is_whole)


def _floats(data: Array, kind: Kind, row_shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if _FLOATS.get(kind) == dtype:
        return as_tensor(data).view(dtype).to(NAME)
    weight = torch.empty([len(data), *row_shape], dtype=dtype, device=NAME)
    count = max(_CONVERTED_AT_ONCE // math.prod(row_shape), 1)
    for start in range(0, len(data), count):
        weight[start : start + count] = as_tensor(gguf.dequantize(data[start : start + count], kind))
    return weight
