"""All that can be reached from a value, and a quick way to tell that it is all still the same.

A structure keeps the way to each part, and of the parts only the constants, so it keeps no model alive.
Following those ways again is a few calls for each level, each of which loops in C.
"""

import collections
import functools
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_, itemgetter, methodcaller
from typing import Any

import numpy as np
import torch

from ...device.storage import buffer_of, is_on_device
from ...runtime.signature import describe_tensor
from ...torch_private import MODULE_CONTENTS
from .kinds import PLAIN, SEQUENCES, field_names, fields, is_constant, is_slot, is_transparent

MAX_HOST_ELEMENTS = 4096  # A CPU tensor or an array of up to this size is compared by its content.
_values, _form = methodcaller("values"), attrgetter("dtype", "shape", "requires_grad")


class Outline(tuple[object, ...]):
    """What a program takes for granted. It is long, so it is hashed once."""

    def __init__(self, tokens: Iterable[object]) -> None:
        self._hash = tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


def content(value: object) -> Hashable | None:
    """Sums up a small array or CPU tensor, or a tensor that wraps others. Returns None for anything else."""
    if type(value) is np.ndarray:
        is_small = value.size <= MAX_HOST_ELEMENTS and not value.dtype.hasobject
        return (value.dtype, value.shape, value.strides, value.tobytes()) if is_small else None
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        return _form(value)
    if isinstance(value, torch.Tensor) and value.is_cpu and value.numel() <= MAX_HOST_ELEMENTS:
        return *_form(value), repr(value.tolist())
    return None


def _layouts(tensors: Sequence[torch.Tensor]) -> list[object]:
    """Lists their forms, strides and addresses. No two storages of the device ever have one address."""
    return [*map(_form, tensors), *map(torch.Tensor.stride, tensors), *map(torch.Tensor.data_ptr, tensors)]


class _Places(list[int]):
    """Places in the list of all parts. They are picked in one call, and are complete by then."""

    @functools.cached_property
    def pick(self) -> Callable[[list[object]], Sequence[Any]]:
        if len(self) > 1:
            return itemgetter(*self)
        return itemgetter(slice(self[0], self[0] + 1) if self else slice(0))  # An index gives no sequence.


class _Level:
    """The places of the objects that lie equally far from the root, by how each is opened."""

    def __init__(self) -> None:
        self.places, self.kinds = _Places(), list[type]()
        self.dicts, self.sequences, self.empties = _Places(), _Places(), _Places()
        self.instances, self.records = _Places(), _Places()

    def add(self, value: object, place: int) -> None:
        if isinstance(value, (dict, *SEQUENCES)):
            filled = self.dicts if isinstance(value, dict) else self.sequences
            (filled if value else self.empties).append(place)
        if type(value).__dictoffset__ and type(value) is not collections.OrderedDict:
            self.instances.append(place)
        if field_names(type(value)):
            self.records.append(place)

    def keys(self, found: list[Any]) -> Iterator[tuple[int, Iterable[Hashable]]]:
        """Yields each object's place and the keys of its parts, in the order in which `open` adds them."""
        yield from ((place, found[place]) for place in self.dicts)
        yield from ((place, range(len(found[place]))) for place in self.sequences)
        yield from ((place, [vars]) for place in self.instances)
        yield from ((place, field_names(type(found[place])) or ()) for place in self.records)

    def open(self, found: list[object]) -> list[Hashable]:
        """Adds the objects' parts to `found`, and returns the objects' sizes and keys."""
        dicts, sequences = self.dicts.pick(found), self.sequences.pick(found)
        found += chain.from_iterable(map(_values, dicts))
        found += chain.from_iterable(sequences)
        found += map(vars, self.instances.pick(found))
        found += chain.from_iterable(map(fields, self.records.pick(found)))
        sizes = any(self.empties.pick(found)), *map(len, dicts), *map(len, sequences)
        return [*sizes, *chain.from_iterable(dicts)]


class Structure:
    """A part's name is the nearest attribute on the way to it, or the code of the function that holds it."""

    def __init__(self, root: object, name: Hashable, skipped: Collection[Hashable] = ()) -> None:
        """`skipped` has keys of dicts, and pairs of a container's id and a key."""
        self.opaque: dict[Hashable, type] = {}  # The class of each opaque part, by its name.
        self.classes: set[type] = set()  # The classes of the parts, and the parts that are classes.
        self.codes: set[types.CodeType] = set()  # The code of the parts that are functions.
        self.names: list[Hashable] = [name]  # The name of the part at each place.
        self.tensor_places = _Places()  # The places of the tensors on the device.
        self.content_places = _Places()
        self._levels: list[tuple[_Level, list[Hashable]]] = []
        self._constant_places = _Places()
        self._firsts: dict[int, int] = {}  # For an object's id, the place where it was first met.
        self._repeats: dict[int, int] = {}  # For each later place, the first.
        self._owner_ids: dict[int, int] = {}  # For a place, the id of the container that `skipped` names.
        found, self.skipped = [root], frozenset(skipped)
        tokens = self._walk(found, self.skipped)
        for place, first in self._repeats.items():
            if kind := self.opaque.get(self.names[first]):
                self.opaque[self.names[place]] = kind
        tensors, slots = self.tensor_places.pick(found), dict[int, int]()
        for tensor in tensors:
            slot = slots.setdefault(id(buffer_of(tensor)), len(slots))
            tokens += *describe_tensor(tensor, slot, int(tensor.storage_offset())), tensor.requires_grad
        self._constants = [found[place] for place in self._constant_places]
        self._contents = [content(found[place]) for place in self.content_places]
        self._layouts, self._objects = _layouts(tensors), _Places(self._firsts.values())
        self.outline = Outline((*tokens, *self._contents))
        vars(self.outline)["constants"] = self._constants  # It has their ids, which must not be used again.

    def _walk(self, found: list[object], skipped: frozenset[Hashable]) -> list[object]:
        """Fills `found`. Returns tokens that are equal for structures which Python could not tell apart."""
        tokens, fresh, namespaces = list[object](), [0], set[int]()
        owners = {pair[0] for pair in skipped if isinstance(pair, tuple)}
        numbers: dict[int, int] = {}  # Unlike places, they do not count what is skipped.
        while fresh:
            level = _Level()
            for place in fresh:
                numbers[place] = len(numbers)
                tokens += self._note(found[place], place, level), numbers.get(self._repeats.get(place, -1))
            place, fresh = len(found), []
            self._levels.append((level, level.open(found)))
            for parent, keys in level.keys(found):
                if id(owner := found[parent]) in owners:
                    self._owner_ids[parent] = id(owner)
                for key in keys:
                    if key is vars or key in MODULE_CONTENTS:
                        namespaces.add(place)
                    is_attribute = parent in namespaces or (type(key) is str and is_slot(type(owner), key))
                    inherited = owner.__code__ if type(owner) is types.FunctionType else self.names[parent]
                    self.names.append(key if is_attribute else inherited)
                    if key not in skipped and (id(owner), key) not in skipped:
                        fresh.append(place)
                        tokens += numbers[parent], key
                    place += 1
        return tokens

    def _note(self, value: object, place: int, level: _Level) -> object:
        """Files the value by how it is to be compared, and returns its token."""
        kind = type(value)
        if is_constant(value):
            self._constant_places.append(place)
            if isinstance(value, type):
                self.classes.add(value)
            return kind, repr(value) if kind is float else value if kind in PLAIN else id(value)
        if (first := self._firsts.setdefault(id(value), place)) != place:
            self._repeats[place] = first
            return None
        level.places.append(place)
        level.kinds.append(kind)
        if content(value) is not None:
            self.content_places.append(place)
        elif is_on_device(value):
            self.tensor_places.append(place)
        elif not is_transparent(value):
            self.opaque[self.names[place]] = kind
            return kind
        self.classes.add(kind)
        if type(value) is types.FunctionType:
            self.codes.add(value.__code__)
        level.add(value, place)
        return kind

    def find(self, root: object) -> list[object] | None:
        """Returns every part, by its place, or None if anything has changed."""
        found = [root]
        for level, keys in self._levels:
            if list(map(type, level.places.pick(found))) != level.kinds or level.open(found) != keys:
                return None
        is_same = (
            all(map(is_, self._constant_places.pick(found), self._constants))
            and all(found[place] is found[first] for place, first in self._repeats.items())
            and len(set(map(id, self._objects.pick(found)))) == len(self._objects)
            and _layouts(self.tensor_places.pick(found)) == self._layouts
            and list(map(content, self.content_places.pick(found))) == self._contents
            and all(id(found[place]) == owner for place, owner in self._owner_ids.items())
        )
        return found if is_same else None

    def objects(self, found: list[object]) -> list[object]:
        """The parts that are no constants, each once."""
        return list(self._objects.pick(found))
