"""Makes an op of a user's manifest."""

import functools
import itertools
import keyword
import os
import re
import threading
import warnings
from pathlib import Path
from typing import NoReturn

import torch

from .. import torch_private
from ..errors import ManifestError, NoVariantError, WebGPUError
from ..planner.fitting import FittedCall
from ..planner.layout import Layout
from ..planner.manifest.catalog import USER_MANIFESTS
from ..planner.manifest.loader import load_manifest
from ..planner.manifest.model import Attribute, Manifest
from ..planner.profile import DeviceProfile
from ..runtime.custom_ops import OPS, Op, Request
from ..runtime.tensors import dtype_name, torch_dtype
from ..symbolic.numbers import as_number, as_numbers
from .checks import require_usable
from .registry import register, register_gradient

_ANY_DEVICE = DeviceProfile()  # Shapes are the same on every device.
_names: dict[tuple[object, ...], str] = {}  # The key is the text of the manifest and its templates.
_lock = threading.Lock()


def load_kernel(path: str | os.PathLike[str]) -> torch_private.OpOverloadPacket:
    """Registers a manifest as `torch.ops.webgpu.<its name in snake case>`, and returns that op.

    It takes the inputs in the manifest's order, and the attributes by keyword.
    Templates are sought beside the manifest, then in wgsl/.
    """
    manifest = load_manifest(Path(path).expanduser().absolute())
    content = (manifest.path.read_bytes(), *manifest.templates.sources.items())
    with _lock:
        if content not in _names:
            _names[content] = _register(manifest)
    return getattr(torch.ops.webgpu, _names[content])


def _register(manifest: Manifest) -> str:
    signature, name = signature_of(manifest), _free_name(manifest)
    USER_MANIFESTS[name] = manifest
    register(Op(name, functools.partial(_validate, name), None), signature)

    def backward(*_: object) -> NoReturn:
        raise WebGPUError(f"{name} has no gradient; call it inside a torch.autograd.Function that gives one")

    register_gradient(name, None, backward)
    return name


def _free_name(manifest: Manifest) -> str:
    """Torch cannot redefine an op, and programs may still hold the older one."""
    words = re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z\d]+", manifest.name)
    wanted = "_".join(words).lower()
    if not wanted.isidentifier() or keyword.iskeyword(wanted):
        wanted = f"kernel_{wanted}".rstrip("_")
    numbered = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
    name = next(name for name in numbered if name not in OPS and name not in vars(torch.ops.webgpu))
    if name != wanted:
        warnings.warn(f"torch.ops.webgpu.{wanted} is taken, so {manifest.path} becomes {name}", stacklevel=4)
    return name


def _schema_type(attribute: Attribute) -> str:
    example = attribute.values[0] if attribute.values else attribute.default
    return {str: "str", bool: "bool", list: "Scalar[]"}.get(type(example), "Scalar")


def signature_of(manifest: Manifest) -> str:
    """Returns the op's schema without its name. Raises ManifestError if the manifest cannot be an op."""
    inputs = manifest.inputs
    if not inputs or inputs[0].optional or any(tensor.variadic for tensor in (*inputs, *manifest.outputs)):
        raise ManifestError(
            f"{manifest.path}: inputs: an op needs a first input, and a fixed number of tensors"
        )
    for tensor in manifest.outputs:
        if tensor.shape is None:
            raise ManifestError(f"{manifest.path}: outputs.{tensor.name}: the key 'shape' is missing")
    last_required = max(index for index, tensor in enumerate(inputs) if not tensor.optional)
    parts = []
    for index, tensor in enumerate(inputs):
        name = tensor.name + "_" * keyword.iskeyword(tensor.name)
        parts.append(f"Tensor{'?' * tensor.optional} {name}{'=None' * (index > last_required)}")
    attributes = [f"{_schema_type(item)}? {name}=None" for name, item in manifest.attributes.items()]
    results = ", ".join(["Tensor"] * len(manifest.outputs))
    signature = f"({', '.join(parts + ['*'] * bool(attributes) + attributes)}) -> ({results})"
    for name in {tensor.name for tensor in inputs} & manifest.attributes.keys():
        raise ManifestError(f"{manifest.path}: attributes.{name}: an input has the same name")
    parse_schema = torch_private.parse_schema
    try:
        parse_schema("op" + signature)
    except (RuntimeError, IndexError):
        raise ManifestError(f"{manifest.path}: torch reserves one of the names in {signature}") from None
    return signature


def _validate(name: str, /, *tensors: torch.Tensor | None, **keywords: object) -> Request:
    manifest = USER_MANIFESTS[name]
    attrs = {key: as_number(value) for key, value in keywords.items() if value is not None}
    for spec, tensor in zip(manifest.inputs, tensors, strict=False):
        if tensor is not None:
            require_usable(spec.name, tensor)
    layouts = [None if t is None else Layout.dense(dtype_name(t.dtype), as_numbers(t.shape)) for t in tensors]
    try:
        outputs = FittedCall.fit(manifest, _ANY_DEVICE, layouts, attrs).layouts_of(manifest.outputs)
    except NoVariantError as refusal:
        raise NoVariantError(
            f"{name}: no kernel takes this call, and torch has no such op: {refusal}"
        ) from None
    shapes, dtypes = [out.shape for out in outputs], [torch_dtype(out.dtype) for out in outputs]
    return Request(name, tensors, attrs, shapes, output_dtypes=dtypes)
