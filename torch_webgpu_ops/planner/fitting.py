"""Fits one call's tensors and attributes to a manifest, and gives the scope that its guards read."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import InvalidArgumentError, ManifestError, NoVariantError
from .layout import DTYPES, Layout, stored_dtype
from .manifest.model import Capability, Manifest, Tensor
from .manifest.names import TENSOR_GROUPS
from .ports import Filling
from .profile import DeviceProfile
from .templates.expression import Expression, ExpressionError, Scope
from .templates.functions import FUNCTIONS, whole
from .templates.limits import start_meter

FOLD_WIDTH = 65535
_SCALAR_DTYPES = {"f32": "float32", "f16": "float16", "i32": "int32", "u32": "uint32", "vec2<u32>": "int64"}


@functools.lru_cache(maxsize=16)
def _device_scope(profile: DeviceProfile, packed: bool) -> Scope:
    configs = [asdict(config) for config in profile.matrix_configs]
    info: dict[str, object] = {"subgroupMatrixConfigs": configs, "vendor": profile.vendor}
    if profile.subgroup_sizes:
        info["subgroupMinSize"], info["subgroupMaxSize"] = profile.subgroup_sizes

    def matrix_config(component: str, result: str) -> dict[str, str | int] | None:
        types = component, result
        fitting = [c for c in configs if (c["componentType"], c["resultComponentType"]) == types]
        return max(fitting, key=lambda config: config["M"] * config["N"] * config["K"], default=None)

    def dtype_bytes(dtype: str) -> int:
        return DTYPES[stored_dtype(_SCALAR_DTYPES.get(dtype, dtype), packed)].itemsize

    features = {"has": lambda name: name in profile.features}
    values = {
        "device": {
            "limits": dict(profile.limits),
            "features": features,
            "adapterInfo": info,
            "cores": profile.cores,
        },
        "f16Ok": lambda dtype: dtype not in ("f16", "float16") or "shader-f16" in profile.features,
        "dtypeBytes": dtype_bytes,
        "matrixConfig": matrix_config,
        "DISPATCH_FOLD_WIDTH": FOLD_WIDTH,
    }
    return Scope({}, None, FUNCTIONS | values)


@functools.lru_cache(maxsize=256)
def tuned(manifest: Manifest, profile: DeviceProfile) -> Mapping[str, object]:
    """The saved tunables. Only the manifest's `choices` count, so nothing in a file becomes shader text."""
    digest, values = profile.tunings.get(manifest.full_name, (manifest.digest, {}))
    choices = [(name, choice) for name in values for choice in manifest.choices.get(name, ())]
    offered = {name: choice for name, choice in choices if choice == values[name]}
    if digest == manifest.digest and len(offered) == len(values):
        return offered
    if manifest.is_builtin:  # A replacement has simply not been tuned.
        _warn_outdated(profile)
    return {}


@functools.lru_cache(maxsize=1)
def _warn_outdated(profile: DeviceProfile) -> None:
    warnings.warn(
        "the saved tuning is for other kernels, and is ignored; run `torch-webgpu tune` again", stacklevel=1
    )


def decide(manifest: Manifest, profile: DeviceProfile, decision: str, facts: Mapping[str, object]) -> bool:
    start_meter(manifest.path, manifest.is_builtin)
    values = {"tunables": {**manifest.tunables, **tuned(manifest, profile)}, "facts": facts}
    return bool(Scope(manifest.decisions, _device_scope(profile, manifest.packed), values)[decision])


def _attributes(manifest: Manifest, passed: Mapping[str, object]) -> dict[str, object]:
    for name in passed.keys() - manifest.attributes.keys():
        raise NoVariantError(f"the manifest has no attribute {name}")
    attrs = {}
    for name, attribute in manifest.attributes.items():
        value = passed.get(name, attribute.default)
        if value is None:
            if attribute.required:
                raise InvalidArgumentError(f"the attribute {name} is required")
            continue
        if attribute.values is not None and value not in attribute.values:
            raise InvalidArgumentError(f"{name} is {value!r}; expected one of {list(attribute.values)}")
        if attribute.values is None and isinstance(value, str) and value != attribute.default:
            raise InvalidArgumentError(f"{name} is text, so attributeConstraints must list its values")
        attrs[name] = value
    return attrs


def count(expression: Expression, scope: Scope) -> int:
    return _count(expression, expression(scope))


def _count(expression: Expression, value: object) -> int:
    try:
        if whole(value) < 0:
            raise ValueError(f"{value} is negative")
    except (ValueError, OverflowError, TypeError) as fault:
        raise ExpressionError(f"`{expression.source}`: {fault}") from None
    return whole(value)


@dataclass(frozen=True)
class FittedCall:
    manifest: Manifest
    profile: DeviceProfile
    scope: Scope
    layouts: dict[str, Layout | None]  # The inputs, then the outputs.
    types: dict[str, str]
    members: dict[str, list[str]]  # The names of the tensors that a variadic one stands for.
    fillings: Mapping[str, Filling]  # The filling of each tensor that has one in its port.

    @classmethod
    def fit(
        cls,
        manifest: Manifest,
        profile: DeviceProfile,
        inputs: Sequence[Layout | None],
        attrs: Mapping[str, object],
        outputs: Sequence[Layout | None] = (),
        fillings: Mapping[str, Filling] | None = None,
    ) -> "FittedCall":
        """Checks the call against the manifest. An output that is left out gets an inferred shape."""
        if any(inputs[len(manifest.inputs) :]) and not any(tensor.variadic for tensor in manifest.inputs):
            raise NoVariantError(f"the manifest takes only {len(manifest.inputs)} tensors")
        start_meter(manifest.path, manifest.is_builtin)
        tunables = {**manifest.tunables, **tuned(manifest, profile)}
        values: dict[str, object] = {group: {} for group in (*TENSOR_GROUPS, "dtypes")}
        values |= {"attrs": _attributes(manifest, attrs), "tunables": tunables}
        scope = Scope(manifest.derive, _device_scope(profile, manifest.packed), values)
        call = cls(manifest, profile, scope, {}, {}, {}, fillings or {})
        for index, tensor in enumerate(manifest.inputs):
            call._admit(tensor, inputs[index:])
        try:
            for tensor in manifest.inputs:
                call._check_rank(tensor)
                call._check_shape(tensor)
            for index, tensor in enumerate(manifest.outputs):
                call._admit(tensor, outputs[index:] or [call.infer(tensor, scope)])
                call._check_rank(tensor)
        except ExpressionError as fault:
            raise InvalidArgumentError(f"the shapes do not fit: {fault}") from None
        return call

    @property
    def has_halves_in_words(self) -> bool:
        """Whether its shaders unpack float16 themselves, because the device has no such type."""
        can_unpack = Capability.HALVES_IN_WORDS in self.manifest.capabilities
        return can_unpack and "shader-f16" not in self.profile.features

    def layouts_of(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        names = [name for tensor in tensors for name in self.members.get(tensor.name, [tensor.name])]
        return tuple(self.layouts[name] for name in names)

    def infer(self, tensor: Tensor, scope: Scope) -> Layout:
        allowed = self.manifest.types.get(tensor.dtype, (tensor.dtype,))
        if tensor.shape is None or (tensor.dtype not in self.types and len(allowed) != 1):
            raise ManifestError(f"{self.manifest.path}: the shape or dtype of {tensor.name} is left open")
        shape = tensor.shape(scope)
        if not isinstance(shape, list):
            raise ExpressionError(f"`{tensor.shape.source}`: {shape!r} is not a list of sizes")
        dtype = self.types.get(tensor.dtype) or allowed[0]
        return Layout.dense(dtype, [_count(tensor.shape, size) for size in shape])

    def _admit(self, tensor: Tensor, remaining: Sequence[Layout | None]) -> None:
        name, scope = tensor.name, self.scope
        if tensor.variadic:
            members = {f"{name}{index}": layout for index, layout in enumerate(remaining) if layout}
            for member, item in members.items():
                self._check_dtype(tensor, member, item)
            self.members[name] = list(members)
            self.layouts.update(members)
            scope["tensorDtypes"][name] = [item.dtype for item in members.values()]
            return
        layout = self.layouts[name] = remaining[0] if remaining else None
        scope["present"][name] = layout is not None
        if layout is None:
            if not tensor.optional:
                raise InvalidArgumentError(f"the tensor {name} is required")
            return
        if not (tensor.widens and layout.dtype == "float32"):
            if self.types.setdefault(tensor.dtype, layout.dtype) != layout.dtype:
                raise InvalidArgumentError(f"{name} is {layout.dtype}; expected {self.types[tensor.dtype]}")
            self._check_dtype(tensor, name, layout)
            scope["dtypes"][tensor.dtype] = DTYPES[layout.dtype].scalar
        if not tensor.strided and layout.numel and (layout.lead or not layout.is_dense):
            raise NoVariantError(f"{name} is not dense, and the kernels do not follow strides")
        scope["tensorDtypes"][name] = layout.dtype
        scope["shapes"][name] = list(layout.shape)
        scope["ranks"][name] = len(layout.shape)
        scope["strides"][name] = list(layout.strides)
        scope["offsets"][name] = layout.lead

    def _check_dtype(self, tensor: Tensor, name: str, layout: Layout) -> None:
        allowed = self.manifest.types.get(tensor.dtype, (tensor.dtype,))
        if layout.dtype not in allowed:
            raise NoVariantError(f"{name} is {layout.dtype}, and the kernels take {', '.join(allowed)}")

    def _check_rank(self, tensor: Tensor) -> None:
        layout = self.layouts.get(tensor.name)
        if layout and tensor.rank and len(layout.shape) != (rank := tensor.rank(self.scope)):
            raise InvalidArgumentError(f"{tensor.name} is {list(layout.shape)}; expected rank {rank}")

    def _check_shape(self, tensor: Tensor) -> None:
        layout = self.layouts.get(tensor.name)
        if layout and tensor.shape and layout.shape != (shape := self.infer(tensor, self.scope).shape):
            raise InvalidArgumentError(f"{tensor.name} is {list(layout.shape)}; expected {list(shape)}")
