"""Runs a function on a module, now if it has been imported and else right after it is. It imports nothing."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from typing import Any

Patch = Callable[[Any], object]


class _Watcher:
    def __init__(self, waiting: dict[str, Patch]) -> None:
        self._waiting = waiting

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (patch := self._waiting.pop(name, None)) is None:
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._waiting[name] = patch  # Whoever asks may only want to know whether it is there.
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), patch(module))
        return spec  # type: ignore[no-any-return]


def when_imported(patches: Mapping[str, Patch]) -> None:
    sys.meta_path.insert(0, _Watcher({name: patches[name] for name in patches.keys() - sys.modules.keys()}))
    for name in patches.keys() & sys.modules.keys():
        if sys.modules[name] is not None:
            patches[name](sys.modules[name])
