"""A conversation with a model: its messages, and the cache that spares reading them again."""

import contextlib
import itertools
import operator
import time
from typing import Any, NamedTuple

import jinja2
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..device.storage import NAME
from ..errors import InvalidArgumentError, WebGPUError
from ..transformers_private import CACHE_NAMES
from .gguf.model import load_model
from .gguf.tokenizer import load_tokenizer
from .weights.placement import optimize_in_place

_CACHE = "cache" if "cache" in CACHE_NAMES else "past_key_values"


class Reply(NamedTuple):
    tokens: int
    rate: float  # Tokens a second, after the first.
    prompt_tokens: int  # Those that were not in the cache.
    prompt_seconds: float


class _Printer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.tokens: list[int] = []
        self.times = [time.perf_counter()]

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.tokens += value.flatten().tolist()
            self.times.append(time.perf_counter())
        super().put(value)


def load(name: str, quantize: str | None) -> tuple[Any, Any]:
    """Returns the model and its tokenizer. What is quick to refuse comes first."""
    is_gguf = name.lower().endswith(".gguf")
    if is_gguf and quantize:
        raise InvalidArgumentError("a GGUF file keeps its own formats; leave --quantize out")
    try:
        tokenizer = load_tokenizer(name) if is_gguf else AutoTokenizer.from_pretrained(name)
        if not tokenizer.chat_template:
            raise WebGPUError(f"{name} has no chat template; expected a model that is tuned to chat")
        if is_gguf:
            return load_model(name, None), tokenizer
        model = AutoModelForCausalLM.from_pretrained(name)
    except WebGPUError:
        raise
    except ValueError as fault:
        raise WebGPUError(f"{name}: {fault}") from None
    optimize_in_place(model, quantize)
    return model, tokenizer


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, system: str | None = None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.messages = [{"role": "system", "content": system}] if system else []
        self._cache: Any = None
        self._cached: list[int] = []

    def reply_to(self, message: str, most: int, sampling: dict[str, object]) -> Reply:
        """Prints the reply as it comes. Ctrl-C ends it, and what there is of it stays in the conversation."""
        messages = [*self.messages, {"role": "user", "content": message}]
        ids = self._prompt(messages)
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", len(ids) + most)
        if len(ids) >= context:
            raise InvalidArgumentError(f"that makes {len(ids)} tokens, and the model's context is {context}")
        cache, printer = self._take_cache(ids), _Printer(self._tokenizer)
        unread = len(ids) - (0 if cache is None else cache.get_seq_length())
        with contextlib.suppress(KeyboardInterrupt):
            prompt = torch.tensor([ids], device=NAME)
            self._cache = self._model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=min(most, context - len(ids)),
                streamer=printer,
                return_dict_in_generate=True,
                **sampling | {_CACHE: cache},
            )[_CACHE]
        if not printer.next_tokens_are_prompt:
            printer.end()
        text = self._tokenizer.decode(printer.tokens, skip_special_tokens=True)
        self.messages, self._cached = (
            [*messages, {"role": "assistant", "content": text}],
            ids + printer.tokens,
        )
        start, first, last = printer.times[0], printer.times[:2][-1], printer.times[-1]
        rate = (len(printer.tokens) - 1) / (last - first) if last > first else 0.0
        return Reply(len(printer.tokens), rate, unread, first - start)

    def _prompt(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            return list(
                self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            )
        except jinja2.TemplateError as fault:
            raise WebGPUError(f"the model's chat template says: {fault}") from None

    def _take_cache(self, ids: list[int]) -> Any:
        """A template may rewrite earlier turns, so only what this prompt begins with is kept.

        A window that has slid cannot go back, and recurrent layers may start anew at a run of several tokens.
        """
        cache, self._cache = self._cache, None
        kinds = set(map(type, getattr(cache, "layers", [None])))
        if not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            return None
        shared = sum(itertools.takewhile(bool, map(operator.eq, self._cached, ids[:-1])))
        if (excess := cache.get_seq_length() - shared) > 0:
            if kinds != {DynamicLayer} or not shared:
                return None
            cache.crop(-excess)
        return cache
