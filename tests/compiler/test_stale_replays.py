"""Whatever Python a step reads, `generate()` follows it: by a new program, or in Python with one warning."""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import logging
import math
import os
import random
import sys
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import to_device
from support.language import miniature, prompt, stock_and_optimized
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

import torch_webgpu_ops as wg

pytestmark = pytest.mark.filterwarnings("error:.*slower path")
OPTIONS = {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
GAIN, TABLE, COUNT, LOG = 1.0, {"gain": 1.0}, 0, []
HERE = sys.modules[__name__]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0

    def scale(self, x):
        return x * self.gain


class Shared:
    gain = 1.0
    gains = [1.0]  # noqa: RUF012

    def __call__(self, x):
        return x * self.gain * self.gains[0]


def pair(function=None):
    models = stock_and_optimized(num_hidden_layers=1)
    for model in models if function else ():
        model.model.layers[0].mlp.act_fn = function if isinstance(function, Calling) else Calling(function)
    return models


def logits(model, ids):
    return torch.stack(model.generate(ids.to(model.device), **OPTIONS).logits).cpu()


def assert_follows(models, change):
    ids, seen = prompt()["input_ids"], []
    for _ in range(2):
        seen.append(logits(models[0], ids))
        torch.testing.assert_close(logits(models[1], ids), seen[-1], atol=1e-4, rtol=1e-4)
        change()
    assert not torch.allclose(*seen, atol=1e-2)


def a_new_partial(patch):
    layer = Calling(functools.partial(torch.mul, other=1.0))
    return layer, lambda: setattr(layer, "function", functools.partial(torch.mul, other=3.0))


def a_partials_keyword(patch):
    function = functools.partial(F.leaky_relu, negative_slope=0.1)
    return function, lambda: function.keywords.update(negative_slope=3.0)


def a_slot_behind_a_bound_method(patch):
    options = Slotted()
    return options.scale, lambda: setattr(options, "gain", 3.0)


def a_closures_dict(patch):
    options = {"gain": 1.0}
    return lambda x: x * options["gain"], lambda: options.update(gain=3.0)


def a_closures_variable(patch):
    gain = 1.0

    def change():
        nonlocal gain
        gain = 3.0

    return lambda x: x * gain, change


def a_default_argument(patch):
    def scale(x, gain=1.0):
        return x * gain

    return scale, lambda: setattr(scale, "__defaults__", (3.0,))


def a_global(patch):
    return lambda x: x * GAIN, lambda: patch.setattr(HERE, "GAIN", 3.0)


def a_globals_item(patch):
    return lambda x: x * TABLE["gain"], lambda: patch.setitem(TABLE, "gain", 3.0)


def a_modules_attribute(patch):
    return lambda x: x * HERE.GAIN, lambda: patch.setattr(HERE, "GAIN", 3.0)


def a_class_attribute(patch):
    return Shared(), lambda: patch.setattr(Shared, "gain", 3.0)


def a_class_attributes_item(patch):
    patch.setattr(Shared, "gains", [1.0])
    return Shared(), lambda: Shared.gains.__setitem__(0, 3.0)


def an_array(patch):
    gains = np.ones(48, np.float32)
    return lambda x: x * torch.from_numpy(gains).to(x.device), lambda: gains.fill(3)


def a_set_and_a_deque(patch):
    options = types.SimpleNamespace(names={"a"}, history=collections.deque([1.0]))
    return lambda x: x * len(options.names) * options.history[-1], lambda: options.history.append(3.0)


def the_environment(patch):
    return lambda x: x * float(os.environ.get("GAIN", 1)), lambda: patch.setenv("GAIN", "3")


def a_stock_method(patch):
    return None, lambda: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x * 3)


def a_stock_function(patch):
    return None, lambda: patch.setattr(modeling_llama, "rotate_half", torch.neg)


def a_function_of_torchs(patch):
    return None, lambda: patch.setattr(F, "silu", lambda x, inplace=False: x.tanh())


def what_a_patched_method_holds(patch):
    options = {"gain": 1.0}
    patch.setattr(modeling_llama.LlamaMLP, "forward", torch.no_grad()(lambda self, x: x + options["gain"]))
    return None, lambda: options.update(gain=3.0)


def a_registered_attention(patch):
    def attend(module, query, *args, **kwargs):
        return query.transpose(1, 2), None

    return None, lambda: patch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attend)


@pytest.mark.parametrize(
    "case",
    [
        *(
            a_new_partial,
            a_partials_keyword,
            a_slot_behind_a_bound_method,
            a_closures_dict,
            a_closures_variable,
        ),
        *(a_default_argument, a_global, a_globals_item, a_modules_attribute, a_class_attribute, an_array),
        *(a_class_attributes_item, a_set_and_a_deque, a_stock_method, a_stock_function, a_function_of_torchs),
        *(what_a_patched_method_holds, a_registered_attention),
    ],
)
def test_a_change_between_calls_is_followed_on_the_fast_path(case, monkeypatch):
    function, change = case(monkeypatch)
    assert_follows(pair(function), change)


@pytest.mark.filterwarnings("ignore:.*slower path")
def test_the_environment_is_followed(monkeypatch):
    function, change = the_environment(monkeypatch)
    assert_follows(pair(function), change)


def test_a_new_model_gets_no_program_of_the_class_as_it_was(monkeypatch):
    logits(pair()[1], ids := prompt()["input_ids"])
    a_stock_method(monkeypatch)[1]()
    torch.testing.assert_close(*(logits(model, ids) for model in pair()), atol=1e-4, rtol=1e-4)


def counting(x):
    global COUNT
    COUNT += 1
    return x * COUNT


def appending(x):
    LOG.append(len(LOG))
    return x * len(LOG)


def with_generator(generator):
    return lambda x: x + generator.random()


def with_iterator(numbers):
    return lambda x: x * next(numbers)


def with_slot(options):
    def grow(x):
        options.gain += 1
        return options.scale(x)

    return grow


def with_large_array(gains):
    def grow(x):
        gains[0] += 1
        return x * float(gains[0])

    return grow


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: lambda x: x + np.random.randn(), "randn"),
        (lambda: lambda x: x + random.uniform(0, 1), "uniform|Random"),
        (lambda: lambda x: x + (time.time() > 0), "`time`"),
        (lambda: lambda x: x + torch.initial_seed() % 3, "initial_seed"),
        (lambda: lambda x: x + float(torch.rand(())), "on the CPU"),
        (lambda: with_generator(np.random.default_rng(0)), "Generator"),
        (lambda: with_iterator(itertools.count()), "count"),
        (lambda: with_slot(Slotted()), "it changes"),
        (lambda: with_large_array(np.ones(2)), "it changes"),
        (lambda: with_large_array(np.ones(9999)), "ndarray"),
        (lambda: lambda x: logging.debug("a step") or x, "Logger"),
        (lambda: counting, "the global COUNT"),
        (lambda: appending, "it changes a list"),
    ],
)
def test_what_no_program_could_repeat_runs_as_python_and_just_as_often(make, cause, monkeypatch):
    ids, results = prompt()["input_ids"], []
    for model in pair():
        model.model.layers[0].mlp.act_fn = Calling(make())
        np.random.seed(0), random.seed(0), torch.manual_seed(0), LOG.clear()
        monkeypatch.setattr(HERE, "COUNT", 0)
        expects = pytest.warns(UserWarning, match=f"slower path.*({cause})")
        with expects if model.device.type == "webgpu" else contextlib.nullcontext([]) as caught:
            results.append([logits(model, ids) for _ in range(2)])
    assert len(caught) == 1
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_what_the_step_never_touches_does_not_slow_it():
    def noisy_in_training(x):
        if x.requires_grad:
            x = x + np.random.randn()
        return x

    (stock, ours), ids = pair(noisy_in_training), prompt()["input_ids"]
    ours.sampler_of_the_users = np.random.default_rng()
    torch.testing.assert_close(logits(ours, ids), logits(stock, ids), atol=1e-4, rtol=1e-4)


def test_a_model_that_a_user_has_written_is_replayed():
    class Norm(modeling_llama.LlamaRMSNorm):
        @torch.no_grad()
        def forward(self, x):
            mean = x.to(torch.float32).pow(2).sum(-1, keepdim=True) / math.prod(x.shape[-1:])
            return super().forward(x) + F.gelu(x * torch.rsqrt(mean + getattr(self, "floor", 1e-6)))

    models = pair()
    for model in models:
        model.model.norm.__class__ = Norm
    assert_follows(models, lambda: setattr(Norm, "floor", 9.0))


def test_a_change_by_a_criterion_holds_from_the_next_token():
    def steer(model, ids, scores):
        model.model.layers[0].self_attn.scaling += 1
        return torch.zeros(1, dtype=torch.bool, device=ids.device)

    ids, results = prompt()["input_ids"], []
    for model in pair():
        options = OPTIONS | {"stopping_criteria": [functools.partial(steer, model)]}
        results.append(model.generate(ids.to(model.device), **options).logits)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4, check_device=False)


def test_a_dispatch_mode_sees_the_ops_of_a_step_that_has_a_program():
    class Counting(TorchDispatchMode):
        lookups = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.lookups += op is torch.ops.aten.embedding.default
            return op(*args, **kwargs or {})

    logits(ours := pair()[1], ids := prompt()["input_ids"])
    with pytest.warns(UserWarning, match="slower path.*a mode"), Counting() as mode:
        logits(ours, ids)
    assert mode.lookups == 3


def test_watching_a_model_keeps_neither_it_nor_its_weights_alive():
    model = wg.optimize(miniature("llama", num_hidden_layers=1))
    model.generate(**to_device(prompt()), max_new_tokens=3)
    gc.collect()
    weight, layer = weakref.ref(model.lm_head.weight), weakref.ref(model.model.layers[0])
    model.lm_head.weight = None
    assert weight() is None
    del model
    assert layer() is None


def test_copying_or_pickling_part_of_a_model_costs_no_new_trace(programs_made):
    _, ours = stock_and_optimized()
    ours.model.norm.settings = settings = type("NeverCopied", (), {})()
    ours.generate(**to_device(prompt()), **OPTIONS)
    copy.copy(settings)
    made = len(programs_made)
    ours.generate(**to_device(prompt()), **OPTIONS)
    assert "__slotnames__" in vars(type(settings)) and len(programs_made) == made
