"""Gives one model the fast `generate()`, and leaves every other as it is.

`generate` looks its loop up on the model's class, so the model gets a subclass that passes for its own.
Transformers' own way, `custom_generate`, drops the streamer and the tokenizer.
"""

import functools
from typing import Any

import torch
import transformers
from transformers import GenerationMixin

from ... import transformers_private as private
from ...compat.table import wrapped
from ...compiler.replay.runner import lock_of
from ...device.storage import NAME
from ..weights.packed import stored_parts
from .generation import Loop, assist, make_cache, sample, search_beams, slowly
from .notices import NOTICES, warn_once

_OWN_LOOP = "the model has a decoding loop of its own"


def _is_on_host(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dim() > 0


class _Optimized:
    """The first base of such a subclass. The second is the stock class."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> object:
        if torch.compiler.is_compiling():
            return super().__call__(*args, **kwargs)  # type: ignore[misc]
        is_away = any(map(_is_on_host, (*args, *kwargs.values()))) and self.device.type == NAME
        # Transformers' other loops, and its guidance, keep tokens and logits where the prompt was.
        if is_away:
            args = tuple(value.to(NAME) if _is_on_host(value) else value for value in args)
            kwargs = {name: value.to(NAME) if _is_on_host(value) else value for name, value in kwargs.items()}
        with lock_of(self):
            outputs = super().__call__(*args, **kwargs)  # type: ignore[misc]
        if is_away and getattr(outputs, "logits", None) is not None:
            outputs.logits = outputs.logits.cpu()
        return outputs

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        tensors = [*self.parameters(), *(self.buffers() if return_buffers else ())]
        return sum(part.nbytes for part in stored_parts(tensors))

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Pickles by way of `blank_model`, since the subclass's name would lead to the stock class."""
        return blank_model, (type(self).__bases__[1],), self.__getstate__()


def blank_model(stock: type) -> object:
    return object.__new__(_subclass_of(stock))


@functools.cache
def _subclass_of(stock: type) -> type:
    loops: dict[str, Loop] = {private.SAMPLE: sample, private.BEAMS: search_beams, private.ASSISTED: assist}
    own = functools.partial(slowly, _OWN_LOOP)
    members = {
        name: wrapped(own if private.has_own_loop(stock, name) else loop, getattr(stock, name))
        for name, loop in loops.items()
    }
    members[private.MAKE_CACHE] = wrapped(make_cache, getattr(stock, private.MAKE_CACHE))
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(stock)(stock.__name__, (_Optimized, stock), members | names)  # type: ignore[misc]


def speed_up(model: torch.nn.Module) -> None:
    is_generator = isinstance(model, transformers.PreTrainedModel) and isinstance(model, GenerationMixin)
    if not is_generator or isinstance(model, _Optimized):
        return
    vars(model).setdefault(NOTICES, set())
    if name := private.missing_name():
        warn_once(model, f"transformers {transformers.__version__} has no {name} of the kind that it needs")
    elif private.has_own_loop(type(model), private.SAMPLE):
        warn_once(model, _OWN_LOOP)
    else:
        model.__class__ = _subclass_of(model.__class__)  # type: ignore[arg-type]
