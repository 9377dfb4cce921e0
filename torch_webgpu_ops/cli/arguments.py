"""What commands take and give. An op's arguments are words such as `64x128:float16` and `trans_b=true`."""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import InvalidArgumentError, unknown
from ..planner.layout import DTYPES
from ..torch_private import schema_of

Report = dict[str, Any]  # The JSON object that a command gives. Its "ok" decides the exit status.


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="a tensor as SHAPE[:DTYPE], such as 64x128:float16 or scalar; anything as NAME=VALUE",
    )
    parser.add_argument("--dtype", default="float32", help="of tensors that name none (default: float32)")


def _tensor(word: str, default_dtype: str) -> torch.Tensor:
    shape, _, name = word.partition(":")
    dtype = getattr(torch, name or default_dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidArgumentError(unknown("dtype", name or default_dtype, DTYPES))
    if not re.fullmatch(r"scalar|\d{1,18}([x,]\d{1,18})*", shape):
        raise InvalidArgumentError(
            f"{word!r} is no tensor; expected a shape such as 64x128 or 64x128:float16"
        )
    try:
        return torch.empty([int(size) for size in re.findall(r"\d+", shape)], dtype=dtype, device="meta")
    except RuntimeError:
        raise InvalidArgumentError(f"{word} has more bytes than torch can count") from None


def _value(parameter: torch.Argument, word: str, default_dtype: str) -> object:
    kind = str(parameter.type)
    if "Tensor" in kind:
        return _tensor(word, default_dtype)
    if "str" in kind:
        return word
    try:
        value = json.loads(word.lower())
    except ValueError:
        value = None
    if not isinstance(value, list if "List" in kind else int if re.search("int|bool", kind) else int | float):
        raise InvalidArgumentError(f"{parameter.name} is {word!r}; expected {kind}")
    return value


def parse_call(name: str, words: Sequence[str], default_dtype: str) -> tuple[list[object], dict[str, object]]:
    parameters = {item.name: item for item in schema_of(getattr(torch.ops.webgpu, name).default).arguments}
    positional = [key for key, item in parameters.items() if not item.kwarg_only]
    bare = [word for word in words if "=" not in word]
    if len(bare) > len(positional):
        raise InvalidArgumentError(f"{name} takes {', '.join(positional)}; the rest go as NAME=VALUE")
    named = dict(word.split("=", 1) for word in words if "=" in word)
    word_of = dict(zip(positional, bare, strict=False)) | named
    for key in word_of.keys() - parameters.keys():
        raise InvalidArgumentError(unknown("argument", key, parameters))
    values = {}
    for key, item in parameters.items():
        if key not in word_of and not item.has_default_value():
            raise InvalidArgumentError(f"{name}: {key} is missing")
        values[key] = _value(item, word_of[key], default_dtype) if key in word_of else item.default_value
    return [values.pop(key) for key in positional], values
