"""Finds each of a model's tensors in a file, and undoes what llama.cpp's converter has done to it."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import gguf
import numpy as np
import torch

from ..weights.holders import holder_at
from .families import Family
from .file import Array, File, Stored

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ROPE_DIVISORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_IN_BLOCK = re.compile(r"blk\.(\d+)\.(\w+)\.?(\w*)")
# Newer files hold these one after the other, in one tensor.
_MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_BY_VALUE_HEAD = "attn_qkv attn_gate ssm_conv1d ssm_alpha ssm_beta ssm_a ssm_dt".split()


class Place(NamedTuple):
    """Where a tensor of the model lies in the file."""

    name: str
    paths: list[str]  # A tied weight has several.
    shape: list[int]  # With each row along the last axis, as the file has it.
    is_transposed: bool
    parts: list[Stored]  # Older files hold the two halves of an expert's first layer apart.


class Layout:
    """Making one refuses a file whose tensors do not fit the model, before anything is uploaded."""

    def __init__(self, model: "PreTrainedModel", file: File, family: Family) -> None:
        self._model, self._file, self._family, self._left = model, file, family, dict(file.tensors)
        self._names = gguf.get_tensor_name_map(family.names, model.config.num_hidden_layers)
        self._match_biases()
        holders: dict[int, list[str]] = {}
        for path, tensor in model.state_dict(keep_vars=True).items():
            holders.setdefault(id(tensor), []).append(path)
        wanted = {place.name: place for place in map(self._place, holders.values())}
        self._take_apart(wanted)
        self.places = [place._replace(parts=list(self._parts(place))) for place in wanted.values()]
        self._refuse_what_is_left()

    def _name_of(self, path: str) -> str:
        if (inner := _IN_LAYER.fullmatch(path)) and inner[2] in self._family.renamed:
            return f"blk.{inner[1]}.{self._family.renamed[inner[2]]}"
        if inner and inner[2].endswith("experts.gate_up_proj"):
            return f"blk.{inner[1]}.ffn_gate_up_exps.weight"
        name = self._names.get_name(path, (".weight", ".bias")) or path
        return name + ".weight" if name.endswith("_exps") else name

    def _match_biases(self) -> None:
        """A config can only give biases to several layers at once, and llama.cpp takes any that there are."""
        for path, layer in self._model.named_modules():
            if type(layer) is torch.nn.Linear:
                name = self._name_of(f"{path}.bias")
                is_stored = not self._left.keys().isdisjoint(
                    [name, re.sub(r"attn_[qkv]\.", "attn_qkv.", name)]
                )
                bias = torch.nn.Parameter(torch.empty(layer.out_features, device="meta"))
                layer.register_parameter("bias", bias if is_stored else None)

    def _place(self, paths: list[str]) -> Place:
        module, attribute = holder_at(self._model, paths[0])
        shape = list(getattr(module, attribute).shape)
        if is_transposed := len(shape) == 3 and getattr(module, "is_transposed", False):
            shape[1:] = shape[:0:-1]
        return Place(self._name_of(paths[0]), paths, shape, is_transposed, [])

    def _take_apart(self, wanted: dict[str, Place]) -> None:
        for name in self._left.keys() - wanted.keys():
            if (inner := _IN_BLOCK.fullmatch(name)) and inner[2] in _MERGED:
                names, merged = [name.replace(inner[2], part) for part in _MERGED[inner[2]]], self._left[name]
                rows = [wanted[part].shape[0] for part in names if part in wanted]
                if len(rows) == len(names) and sum(rows) == merged.shape[0]:
                    runs = np.split(self._left.pop(name).data, np.cumsum(rows)[:-1])
                    self._left |= {
                        part: Stored(merged.kind, run) for part, run in zip(names, runs, strict=True)
                    }

    def _parts(self, place: Place) -> Iterator[Stored]:
        names, shape = [place.name], place.shape
        if place.name not in self._left and "gate_up_exps" in place.name:
            names = [place.name.replace("gate_up", half) for half in ("gate", "up")]
            shape = [shape[0], shape[1] // 2, *shape[2:]]
        for name in names:
            if (part := self._left.pop(name, None)) is None:
                raise self._file.error(f"it lacks the tensor {name}")
            if [size for size in part.shape if size != 1] != [size for size in shape if size != 1]:
                raise self._file.error(f"the tensor {name} is {part.shape}; its metadata calls for {shape}")
            yield part

    def _refuse_what_is_left(self) -> None:
        config = self._model.config
        layers = config.num_hidden_layers
        for name, tensor in self._left.items():
            if inner := _IN_BLOCK.fullmatch(name):
                drafts = (
                    layers
                    <= int(inner[1])
                    < self._file.get(f"{self._file.get('general.architecture')}.block_count")
                )
                shares_keys = layers - getattr(config, "num_kv_shared_layers", 0) <= int(inner[1]) < layers
                if drafts or (shares_keys and inner[2] in ("attn_k", "attn_v", "attn_k_norm")):
                    continue
            if name not in ROPE_DIVISORS:
                raise self._file.error(f"the tensor {name} is {tensor.shape}, and the model has none such")

    def read(self, place: Place) -> Stored:
        """Returns the tensor with its rows in the model's order. `column_heads` tells of its columns."""
        family, config, stem = self._family, self._model.config, place.name.removesuffix(".weight")
        parts = place.parts
        if len({part.kind for part in parts}) > 1 or len(place.shape) == 1:
            parts = [part.in_floats() for part in parts]
        kind, data = parts[0]
        if len(parts) > 1:
            joined = np.stack([part.data for part in parts], 2 if family.interleaves_gate else 1)
            data = joined.reshape(len(data), -1, *data.shape[2:])
        role = inner[2] if (inner := _IN_BLOCK.fullmatch(place.name)) else stem
        if role.endswith("norm") and role != "ssm_norm" and family.norm_offset:
            data = np.subtract(data, family.norm_offset)
        if family.pairs_rotary_rows and role in ("attn_q", "attn_k"):
            data = _regrouped(data.reshape(len(data) // config.head_dim, -1, *data.shape[1:]), 1, 2).reshape(
                data.shape
            )
        if role in _BY_VALUE_HEAD and hasattr(config, "linear_num_value_heads"):
            data = _by_key_head(np.log(np.negative(data)) if role == "ssm_a" else data, role, config)
        return Stored(kind, data)

    def column_heads(self, place: Place) -> tuple[int, int] | None:
        """Returns the two counts of heads that are swapped in the tensor's columns, as the file has them."""
        config = self._model.config
        if (
            place.name.endswith("ssm_out.weight")
            and config.linear_num_value_heads > config.linear_num_key_heads
        ):
            return config.linear_num_value_heads // config.linear_num_key_heads, config.linear_num_key_heads
        return None


def _regrouped(data: Array, axis: int, inner: int, run: int = 1) -> Array:
    """Sees the axis as [any, inner, run], and swaps the first two."""
    split = data.reshape(*data.shape[:axis], -1, inner, run, *data.shape[axis + 1 :])
    return split.swapaxes(axis, axis + 1).reshape(data.shape)


def _by_key_head(data: Array, role: str, config: Any) -> Array:
    """The file has the first value head of each key head, then the second of each, and so on."""
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    others = 2 * key_heads * config.linear_key_head_dim if role in ("attn_qkv", "ssm_conv1d") else 0
    return np.concatenate(
        [data[:others], _regrouped(data[others:], 0, key_heads, (len(data) - others) // heads)]
    )
