"""The loops inside `generate()` of an optimized model.

The GPU chooses a token and goes straight on to the model's next step. Meanwhile the host reads the token,
streams it, and decides whether that step was needed.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ... import transformers_private as private
from ...device.storage import NAME, buffer_of
from ...device.transfer import start_download
from ...errors import InvalidArgumentError
from .beams import BeamModel
from .bursts import Bursts
from .drafts import Drafter, drafter_for
from .kv_cache import asks_for_packing
from .notices import warn_once
from .sampling import TOO_MANY_TIES, Sampler, is_stock, tensors_to_device
from .speculation import SpeculativeStepper
from .step import MASK
from .stepping import Stepper
from .stopping import Scores, Stopper

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
    from transformers.generation import BaseStreamer

Loop = Callable[..., object]
_KNOWN_STREAMERS = "transformers.", "torch_webgpu_ops."  # Those of these packages change no model.


def slowly(reason: str, stock: Loop, model: "PreTrainedModel", /, *args: object, **kwargs: object) -> object:
    if model.device.type == NAME:
        warn_once(model, reason)
    return stock(model, *args, **kwargs)


def make_cache(
    stock: Loop, model: "PreTrainedModel", config: "GenerationConfig", *args: object, **kwargs: object
) -> object:
    """A packed cache begins as a plain one, whose layers the stepper swaps."""
    if model.device.type == NAME and asks_for_packing(config):
        config = copy.copy(config)
        config.cache_implementation = None
    return stock(model, config, *args, **kwargs)


def _why_stock(config: "GenerationConfig", synced_gpus: bool) -> str | None:
    if synced_gpus or config.output_attentions or config.output_hidden_states:
        return "output_attentions, output_hidden_states and synced_gpus run the model's Python"
    return None


def _for_the_model(options: dict[str, Any]) -> dict[str, Any]:
    """Transformers hands the tokenizer to every loop, and a replay could not vouch for one."""
    return tensors_to_device({name: options[name] for name in options if name not in private.FOR_DRAFTS})


def sample(
    stock: Loop,
    model: "PreTrainedModel",
    input_ids: torch.Tensor,
    logits_processor: "LogitsProcessorList",
    stopping_criteria: "StoppingCriteriaList",
    generation_config: "GenerationConfig",
    synced_gpus: bool = False,
    streamer: "BaseStreamer | None" = None,
    **model_kwargs: object,
) -> object:
    config = generation_config
    arguments = model, input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer
    if model.device.type != NAME or config.is_assistant:
        return stock(*arguments, **model_kwargs)
    if reason := _why_stock(config, synced_gpus):
        return slowly(reason, stock, *arguments, **model_kwargs)
    stepper = Stepper(model, config, _for_the_model(model_kwargs))
    return _generate(stepper, logits_processor, Stopper(stopping_criteria, config, input_ids), streamer)


def assist(
    stock: Loop,
    model: "PreTrainedModel",
    input_ids: torch.Tensor,
    logits_processor: "LogitsProcessorList",
    stopping_criteria: "StoppingCriteriaList",
    generation_config: "GenerationConfig",
    synced_gpus: bool = False,
    streamer: "BaseStreamer | None" = None,
    **options: Any,
) -> object:
    config = generation_config
    arguments = model, input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer
    if model.device.type != NAME or len(input_ids) > 1 or not config.use_cache:  # The stock loop refuses two.
        return stock(*arguments, **options)
    kwargs = _for_the_model(options)
    drafter = _why_stock(config, synced_gpus) or drafter_for(model, config, options, kwargs.get(MASK))
    if isinstance(drafter, Drafter):
        stepper = SpeculativeStepper(model, config, kwargs, drafter)
        return _generate(stepper, logits_processor, Stopper(stopping_criteria, config, input_ids), streamer)
    if input_ids.device.type != NAME:
        raise InvalidArgumentError(
            f"this kind of assisted decoding needs the prompt on the device; call .to({NAME!r}) on it"
        )
    return slowly(drafter, stock, *arguments, **options)


def search_beams(
    stock: Loop,
    model: "PreTrainedModel",
    input_ids: torch.Tensor,
    logits_processor: "LogitsProcessorList",
    stopping_criteria: "StoppingCriteriaList",
    generation_config: "GenerationConfig",
    synced_gpus: bool = False,
    **model_kwargs: object,
) -> object:
    arguments = input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus
    if model.device.type != NAME:
        return stock(model, *arguments, **model_kwargs)
    if reason := _why_stock(generation_config, synced_gpus) or private.why_stock_beams(model):
        return slowly(reason, stock, model, *arguments, **model_kwargs)
    with Stepper(model, generation_config, _for_the_model(model_kwargs)) as stepper:
        runs_users_code = not all(map(is_stock, (*logits_processor, *stopping_criteria)))
        return stock(BeamModel(stepper, runs_users_code), *arguments, **model_kwargs)


def _generate(
    stepper: Stepper, processors: "LogitsProcessorList", stopper: Stopper, streamer: "BaseStreamer | None"
) -> object:
    model, config = stepper.model, stopper.config
    with stepper:
        sampler = Sampler(processors, config, stopper.prompt.device, functools.partial(warn_once, model))
        results = _decode(stepper, sampler, stopper, streamer)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return results["sequences"]
    kind: Any = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    cache_name = next(field.name for field in dataclasses.fields(kind) if field.name in private.CACHE_NAMES)
    return kind(**results, **{cache_name: stepper.cache})


def _decode(
    stepper: Stepper, sampler: Sampler, stopper: Stopper, streamer: "BaseStreamer | None"
) -> dict[str, Any]:
    config, home, ids = stopper.config, stopper.prompt.device, stopper.prompt.to(NAME)
    all_scores: Scores = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Scores = () if config.return_dict_in_generate and config.output_logits else None
    has_users_streamer = streamer is not None and not type(streamer).__module__.startswith(_KNOWN_STREAMERS)
    runs_users_code = has_users_streamer or not (stopper.is_stock and sampler.is_stock)
    is_unwatched = not runs_users_code and all_scores is all_logits is None

    def pad() -> None:
        if stopper.pad_token is not None:
            sampler.pad(stopper.finished, stopper.pad_token, stopper.end_tokens)

    def ends_with(tokens: torch.Tensor, ids: torch.Tensor | None) -> bool:
        is_last = stopper.add(tokens, ids, all_scores)
        if streamer is not None:
            streamer.put(tokens[:, 0])
        return is_last

    pad()
    logits = stepper.first(ids)
    while True:
        *scores, on_device, ids = sampler.choose(ids, logits)
        place = buffer_of(on_device), int(on_device.storage_offset())
        arrival = start_download([place], on_device.shape, on_device.dtype)
        if ids.shape[1] < config.max_length:
            stepper.queue(ids, may_run_again=runs_users_code or sampler.may_choose_again)
        (tokens,) = arrival()
        if [TOO_MANY_TIES] in tokens.tolist():
            stepper.take_back()
            pad()
            *scores, on_device, ids = sampler.choose_among_all()
            tokens = on_device.cpu()
        if all_scores is not None:
            all_scores += (scores[0].to(home),)
        if all_logits is not None:
            all_logits += (logits.to(home),)
        is_last = ends_with(tokens, ids)
        stepper.note(tokens)
        if is_unwatched and not (is_last or stopper.has_news):
            done, left = stopper.length - stopper.prompt.shape[1], config.max_length - stopper.length
            with (bursts := Bursts(stepper, sampler, ids, done, left)) as columns:
                for tokens in columns:
                    if (is_last := ends_with(tokens, None)) or stopper.has_news:
                        break
            ids = bursts.ids
        if is_last:
            return {"sequences": ids.to(home), "scores": all_scores, "logits": all_logits}
        if stopper.has_news:
            pad()
        if runs_users_code:  # The GPU is at work on the next step meanwhile.
            stepper.look_again()
        logits = stepper.next(ids)
