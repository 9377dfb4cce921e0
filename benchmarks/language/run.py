"""Writes the files that are missing, and times every side on them."""

import dataclasses
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Kind
from transformers import LlamaConfig, LlamaForCausalLM

from ..command_line import Settings
from ..models import run as model_run
from ..models.run import Catalog
from ..results import Results
from . import llama_cpp
from .gguf_writer import write_enlarged, write_gguf, write_with_vocabulary
from .random_blocks import write_random_blocks
from .rows import ENLARGED, MODELS, QWENS, RARER_KINDS, Task, catalog, yardstick_of

_CONTEXT = 8192


def _make_file(task: Task, folder: Path, tools: Path) -> Path:
    if not (path := task.path(folder)).exists():
        draft = path.with_suffix(".part")  # A run may be killed while it writes.
        if task.has_vocabulary:
            source = _make_file(dataclasses.replace(task, has_vocabulary=False), folder, tools)
            write_with_vocabulary(source, draft)
        elif task.kind in RARER_KINDS or task.model in QWENS:
            write_random_blocks(MODELS[task.model], draft, Kind[task.kind], _CONTEXT)
        elif task.kind == "F16":
            torch.manual_seed(0)
            model = MODELS[task.model].build(torch.float16)
            model.config.max_position_embeddings = _CONTEXT
            write_gguf(model, draft, Kind.F16)
        elif task.model in ENLARGED:
            source = _make_file(dataclasses.replace(task, model=ENLARGED[task.model]), folder, tools)
            config = LlamaConfig(**MODELS[task.model].config, max_position_embeddings=_CONTEXT)
            with torch.device("meta"):
                model = LlamaForCausalLM(config)
            write_enlarged(source, model, draft)
        else:
            source = _make_file(dataclasses.replace(task, kind="F16"), folder, tools)
            llama_cpp.quantize(tools, source, draft, task.kind)
        draft.replace(path)
        print(f"wrote {path}", file=sys.stderr, flush=True)
    return path


def run(
    tasks: Sequence[Task], folder: Path, tools: Path, settings: Settings, others: Catalog = list
) -> Results:
    """`others` gives rows of the model benchmark that are to run too."""
    names = {task.name for task in tasks if re.search(settings.only, task.name)}
    names |= set(map(yardstick_of, names))
    chosen = tuple(task for task in tasks if task.name in names)
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {task.name: _make_file(task, folder, tools).stat().st_size for task in chosen}
    only = "|".join([settings.only, *(f"^{re.escape(name)}$" for name in sizes)])
    rows = functools.partial(catalog, chosen, folder, others)
    results = model_run.run(rows, dataclasses.replace(settings, only=only))
    results.facts |= sizes
    results.add([], settings.json)
    for task in chosen:
        if task.has_peer:
            results.add([llama_cpp.measure(tools, folder, task)], settings.json)
        if task.has_peer and task.has_many_rows:
            results.add([llama_cpp.measure(tools, folder, task, llama_cpp.WITHOUT_UNITS)], settings.json)
    return results
