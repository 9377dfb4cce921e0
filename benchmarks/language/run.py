"""Writes the files that are missing, and times every side on them."""

import dataclasses
import functools
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType as Kind

from ..command_line import Settings
from ..models import run as model_run
from ..models.run import Catalog
from ..results import Results
from ..workers import side_by_side
from . import llama_cpp
from .gguf_writer import write_enlarged, write_gguf, write_with_vocabulary
from .random_blocks import blank_model, write_random_blocks
from .rows import ENLARGED, MODELS, QWENS, RARER_KINDS, Task, catalog, yardstick_of

_CONTEXT = 8192
_LOCKS = defaultdict[Path, threading.Lock](threading.Lock)


@functools.cache
def _blank(name: str) -> Any:
    return blank_model(MODELS[name], _CONTEXT)


def _source_of(task: Task) -> Task | None:
    """Returns a task whose file this one's is made from."""
    if task.has_vocabulary:
        return dataclasses.replace(task, has_vocabulary=False)
    if task.kind in ("F16", *RARER_KINDS) or task.model in QWENS:
        return None
    if task.model in ENLARGED:
        return dataclasses.replace(task, model=ENLARGED[task.model])
    return dataclasses.replace(task, kind="F16")


def _make_file(task: Task, folder: Path, tools: Path) -> Path:
    path, blank = task.path(folder), _blank(task.model)
    with _LOCKS[path]:
        blank.config.to_json_file(path.with_suffix(".json"))
        if path.exists():
            return path
        source = _make_file(earlier, folder, tools) if (earlier := _source_of(task)) else None
        draft = path.with_suffix(".part")  # A run may be killed while it writes.
        if source is None and task.kind == "F16":
            torch.manual_seed(0)
            model = MODELS[task.model].build(torch.float16)
            model.config.max_position_embeddings = _CONTEXT
            write_gguf(model, draft, Kind.F16)
        elif source is None:
            write_random_blocks(blank, draft, Kind[task.kind])
        elif task.has_vocabulary:
            write_with_vocabulary(source, draft)
        elif task.model in ENLARGED:
            write_enlarged(source, blank, draft)
        else:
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
    for task in chosen:  # Transformers cannot import a model on several threads at once.
        _blank(task.model)
    files = {task.path(folder): task for task in chosen}
    side_by_side(lambda task: _make_file(task, folder, tools), files.values(), settings.jobs)
    sizes = {task.name: task.path(folder).stat().st_size for task in chosen}
    only = "|".join([settings.only, *(f"^{re.escape(name)}$" for name in sizes)])
    rows = functools.partial(catalog, chosen, folder, others)
    results = model_run.run(rows, dataclasses.replace(settings, only=only))
    results.facts |= sizes
    results.add([], settings.json)
    runs = [(task, llama_cpp.NAME) for task in chosen if task.has_peer]
    if re.search(settings.runners, "wgpu eager"):
        runs += [(task, llama_cpp.WITHOUT_UNITS) for task, _ in runs if task.has_many_rows]
    side_by_side(lambda run: llama_cpp.warm_up(tools, folder, *run), runs, settings.jobs)
    for task, peer in runs:
        results.add([llama_cpp.measure(tools, folder, task, peer)], settings.json)
    return results
