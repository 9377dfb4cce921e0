"""Builds a model with no weights, and fills it from a GGUF file, one tensor at a time."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from torch.overrides import TorchFunctionMode
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM

from ...device import module as device_module
from ...device.paging import placed, working_sets
from ...device.storage import NAME
from ...errors import InvalidArgumentError, WebGPUError
from ...gpu.context import current_gpu
from ...gpu.native import OutOfMemoryError
from ...gpu.paging import WorkingSet
from ...ops.gguf_blocks import FORMATS
from ...signals import reraise_if_from_handler
from ..weights.holders import holder_at
from ..weights.packed import Packed, regrouped, rows_that_fit, upload_packed
from ..weights.placement import optimize_in_place
from ..weights.saving import give_weight
from .config import architecture_of, config_of, generation_defaults
from .families import FAMILIES, Family
from .file import Array, File, Stored, as_tensor
from .precision import keep_in_float32
from .rotation import note_rotation
from .tensors import ROPE_DIVISORS, Layout, Place

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_CONVERTED_AT_ONCE = 1 << 20  # The number of weights that the host decodes at a time.


def load_model(path: str | os.PathLike[str], dtype: torch.dtype | None) -> "PreTrainedModel":
    if dtype not in (None, *_FLOATS.values()):
        expected = "None, or float32, float16 or bfloat16"
        raise InvalidArgumentError(f"load_gguf: dtype is {dtype!r}; expected {expected}")
    file = File(path)
    try:
        architecture = architecture_of(file)
        family = FAMILIES[architecture]
        model = _without_weights(config_of(file, architecture), dtype or _dtype(file, family))
        model.generation_config.update(**generation_defaults(file))
    except WebGPUError:
        raise
    except Exception as fault:  # Transformers has its own classes for a config that makes no sense.
        reraise_if_from_handler(fault)
        raise file.error(f"its metadata describes no valid model: {fault}") from None
    try:
        _fill(model, file, family)
        keep_in_float32(model, family.stream_writers, family.stream_readers)
        optimize_in_place(model, None)
        return model.eval()
    except torch.OutOfMemoryError as fault:
        cause = str(fault)
    # The traceback is gone by now, and with it the last references to the weights.
    del model
    device_module.empty_cache()
    size = sum(tensor.data.nbytes for tensor in file.tensors.values())
    raise OutOfMemoryError(f"{file.path}: its {size:,} bytes of weights are too large for this GPU ({cause})")


def _dtype(file: File, family: Family) -> torch.dtype:
    """Chooses the dtype of the activations. Float matrices keep their size, and packed ones take any."""
    kinds = {tensor.kind for tensor in file.tensors.values() if len(tensor.shape) > 1}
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
    layout = Layout(model, file, family)
    _scale_rotation(model, file)
    _warn_of_expansion(file, layout.places)
    sizes = [sum(part.data.nbytes for part in place.parts) for place in layout.places]
    dtype = cast(torch.dtype, model.config.dtype)
    owner = working_sets({file.path.name: sum(sizes)}).get(file.path.name)
    with tqdm(total=sum(sizes), desc=file.path.name, unit="B", unit_scale=True) as progress:
        for place, size in zip(layout.places, sizes, strict=True):
            weight = _weight(layout.read(place), place, layout.column_heads(place), dtype, owner)
            for path in place.paths:
                give_weight(*holder_at(model, path), weight)
            progress.update(size)


def _scale_rotation(model: "PreTrainedModel", file: File) -> None:
    """Only layers that see the whole text have divisors. Of two tables, that for long texts serves all."""
    rotary: Any = model.get_submodule("model.rotary_emb")
    if name := next(filter(file.tensors.__contains__, ROPE_DIVISORS), None):
        divisors = as_tensor(file.tensors[name].in_floats().data)
        for key, table in rotary.named_buffers():
            if key.endswith("inv_freq") and not key.startswith("sliding"):
                if (found := list(divisors.shape)) != list(table.shape):
                    raise file.error(f"the tensor {name} is {found}; its metadata calls for {[len(table)]}")
                table /= divisors
    if hasattr(model.config, "rope_gain"):
        rotary.attention_scaling = model.config.rope_gain
    if name or hasattr(model.config, "rope_gain"):
        trained = file.get(f"{file.get('general.architecture')}.rope.scaling.original_context_length")
        note_rotation(model.config, rotary, trained or model.config.max_position_embeddings)


def _warn_of_expansion(file: File, places: list[Place]) -> None:
    samples = {part.kind: (place.name, part.data) for place in places for part in place.parts}
    expanded = sorted(kind for kind in samples if kind not in _FLOATS and kind.name.lower() not in FORMATS)
    for kind in expanded:
        name, data = samples[kind]
        try:
            gguf.dequantize(data.reshape(-1, data.shape[-1])[:1], kind)
        except NotImplementedError:
            raise file.error(f"{name} is {kind.name}, which gguf cannot decode") from None
    kinds = [kind.name for kind in expanded]
    kinds += {
        " beside ".join(it.kind.name for it in place.parts)
        for place in places
        if place.parts[0].kind != place.parts[-1].kind
    }
    if kinds:
        notice = f"no kernel reads {', '.join(kinds)}, so such tensors are expanded to floats"
        warnings.warn(f"{file.path}: {notice}", stacklevel=5)


def _weight(
    stored: Stored, place: Place, heads: tuple[int, int] | None, dtype: torch.dtype, owner: WorkingSet | None
) -> torch.nn.Parameter:
    kind, shape = stored.kind, place.shape
    data = stored.data.reshape(*shape[:-1], -1)  # A file leaves out axes of one element.
    if kind.name.lower() in FORMATS:
        packed = upload_packed(as_tensor(data), kind.name.lower(), dtype, place.is_transposed, heads, owner)
        return torch.nn.Parameter(packed, requires_grad=False)
    rows = rows_that_fit(shape[0], math.prod(shape) * dtype.itemsize) if len(shape) == 2 else shape[0]
    where = "cpu" if owner else NAME  # Floats that will not be paged need never be whole on the host.
    parts = [_floats(data[at : at + rows], kind, shape[1:], dtype, where) for at in range(0, shape[0], rows)]
    if len(parts) > 1:
        parts = [placed(part, owner) if owner else part for part in parts]
        return torch.nn.Parameter(Packed(parts, None, dtype, column_heads=heads), requires_grad=False)
    whole = regrouped(parts[0], heads)
    whole = whole.mT.contiguous() if place.is_transposed else whole
    return torch.nn.Parameter(placed(whole, owner) if owner else whole)


def _floats(data: Array, kind: Kind, row_shape: list[int], dtype: torch.dtype, device: str) -> torch.Tensor:
    if _FLOATS.get(kind) == dtype:
        return as_tensor(data).view(dtype).to(device)
    weight = torch.empty([len(data), *row_shape], dtype=dtype, device=device)
    count = max(_CONVERTED_AT_ONCE // math.prod(row_shape), 1)
    for start in range(0, len(data), count):
        weight[start : start + count] = as_tensor(gguf.dequantize(data[start : start + count], kind))
    return weight
