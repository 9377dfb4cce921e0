"""What a patch is, and how it is applied. A patch stays for good, and other devices pass through it.

tests/compat/test_patches.py shows for each row what fails without it.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

import wrapt

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")
Theirs = Callable[..., T]  # The function that a patch stands in for.
IN_LAYERS = "<layers>"  # As a target's module: each one that defines a layer of an optimized model.


@dataclass(frozen=True)
class Patch:
    name: str
    targets: tuple[str, ...]  # Each is "module:path". A library's is patched once that module is imported.
    reason: str
    replace: Callable[[Any], object]  # It takes what the target holds, and gives what it is to hold.
    is_optional: bool = False  # Whether a release of torch may lack the target, as any library may.
    is_imported_by_name: bool = False  # Whether other modules of the library hold the target too.

    @property
    def is_for_run(self) -> bool:
        """Whether only `torch-webgpu run` applies it."""
        return self.name.startswith("cuda_")

    def require(self) -> None:
        """Raises if torch lacks a target, so that nothing is changed halfway."""
        for target in self.targets:
            if target.startswith(("torch:", "torch.")) and not self.is_optional:
                pkgutil.resolve_name(target)

    def apply(self) -> None:
        for target in self.targets:
            module, _, path = target.partition(":")
            if module == IN_LAYERS:
                _FOR_LAYERS.append(functools.partial(self._apply_to, path))
            else:
                wrapt.register_post_import_hook(functools.partial(self._apply_to, path), module)

    def _apply_to(self, path: str, module: ModuleType) -> None:
        *owners, attribute = path.split(".")
        try:
            theirs = getattr(owner := functools.reduce(getattr, owners, module), attribute)
        except AttributeError:
            return
        holders = [owner]
        if self.is_imported_by_name:
            package = module.__name__.partition(".")[0]
            siblings = (other for name, other in sys.modules.copy().items() if name.split(".")[0] == package)
            holders = [other for other in siblings if other and vars(other).get(attribute) is theirs]
        if (ours := self.replace(theirs)) is not theirs:
            for holder in holders:
                setattr(holder, attribute, ours)


PATCHES: dict[str, Patch] = {}
_FOR_LAYERS: list[Callable[[ModuleType], None]] = []


@functools.cache
def patch_layers(module: str) -> None:
    """Applies the rows for `IN_LAYERS` to that module, once."""
    for apply_to in _FOR_LAYERS if module.startswith("transformers.models.") else ():
        apply_to(sys.modules[module])


def replaces(*targets: str, reason: str, **options: bool) -> Callable[[F], F]:
    """Adds a row with the function's name. The function is its `replace`."""

    def add(replace: F) -> F:
        PATCHES[replace.__name__] = Patch(replace.__name__, targets, reason, replace, **options)
        return replace

    return add


def around(*targets: str, reason: str, **options: bool) -> Callable[[F], F]:
    """Adds a row for a function or a property. Ours is called in its place, with theirs as first argument."""

    def add(ours: F) -> F:
        replace = functools.partial(wrapped, ours)
        PATCHES[ours.__name__] = Patch(ours.__name__, targets, reason, replace, **options)
        return ours

    return add


def wrapped(ours: Callable[..., object], theirs: Any) -> Any:
    if isinstance(theirs, property):
        return property(wrapped(ours, theirs.fget))

    @functools.wraps(theirs, updated=())
    def patched(*args: object, **kwargs: object) -> object:
        return ours(theirs, *args, **kwargs)

    # TorchScript would look the stock function's names up in this module.
    vars(patched)["__prepare_scriptable__"] = lambda: theirs
    return patched
