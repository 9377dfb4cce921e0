"""Fills in what a manifest takes from the one that it `extends`, so tiles are written and tuned once."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from jinja2 import TemplateSyntaxError

from ...errors import unknown
from ..templates.expression import parse
from .abbreviations import spelled_out
from .document import JsonNode
from .model import BUILTIN_FOLDER
from .names import TENSOR_GROUPS

_MAX_ANCESTORS = 4


def extended(root: JsonNode, ancestors: int = 0) -> tuple[JsonNode, Path]:
    """The whole manifest, and the file that has its variants. Their templates are sought beside that."""
    root = spelled_out(root)
    if "extends" not in root:
        return root, root.file
    link = root["extends"].only("manifest bindings")
    name = link["manifest"].identifier() + ".json"
    paths = [folder / name for folder in (root.file.parent, BUILTIN_FOLDER)]
    path = next((path for path in paths if path.is_file() and path != root.file), None)
    if path is None or ancestors == _MAX_ANCESTORS:
        link.fail(f"it has over {_MAX_ANCESTORS} ancestors" if path else f"no {name} beside it or in specs/")
    base, origin = extended(JsonNode.read(path), ancestors + 1)
    if "variants" not in root:
        return _retuned(root, base), origin
    whole = {key: value for key, value in root.value.items() if key != "extends"}
    for section in ("tunables", "derive", "bindings", "decisions"):
        whole[section] = base.get(section, {}).expect(dict) | root.get(section, {}).expect(dict)
    inherited = base.get("attributeConstraints", {}).expect(dict).items()
    constraints = {name: value for name, value in inherited if name in root.get("attributes", {})}
    whole["attributeConstraints"] = constraints | root.get("attributeConstraints", {}).expect(dict)
    tensors = {*root["inputs"].expect(dict), *root["outputs"].expect(dict)}
    known = dict.fromkeys(TENSOR_GROUPS, tensors) | {"attrs": set(root.get("attributes", {}).expect(dict))}
    for key in _meaningless(whole["derive"], known) - root.get("derive", {}).value.keys():
        del whole["derive"][key]
    absent = base["inputs"].expect(dict).keys() - tensors - root.get("bindings", {}).value.keys()
    added = link.get("bindings", []).expect(list)
    whole["variants"] = [_variant(node, base, list(absent), added) for node in root["variants"]]
    return replace(root, value=whole), root.file


def _retuned(root: JsonNode, base: JsonNode) -> JsonNode:
    """An heir with no variants is its base, with other values for some tunables."""
    root.only("$schema domain name extends tunables")["extends"].only("manifest")
    tunables = dict(base.get("tunables", {}).expect(dict))
    for name, node in root.get("tunables", {}).items():
        if name not in tunables:
            node.fail(unknown("tunable", name, tunables))
        is_entry = isinstance(node.value, dict) and "default" in node.value  # A tile is an object too.
        tunables[name] = node.value if is_entry else {"default": node.value}
    changes = {key: value for key, value in root.value.items() if key != "extends"}
    return replace(root, value=base.value | changes | {"tunables": tunables})


def _meaningless(derive: dict[str, object], known: dict[str, set[str]]) -> set[str]:
    """The derived names that come from a tensor or an attribute that the heir lacks."""
    expressions = {}
    for name, source in derive.items():
        with contextlib.suppress(TemplateSyntaxError, RecursionError, ValueError):  # The loader reports it.
            expressions[name] = parse(str(source))
    dropped = [
        name
        for name, expression in expressions.items()
        if any(group in known and key not in known[group] for group, key in expression.entries)
    ]
    users = defaultdict(list)
    for name, expression in expressions.items():
        for used in expression.names:
            users[used].append(name)
    for name in dropped:
        dropped += users.pop(name, ())
    return set(dropped)


def _variant(node: JsonNode, base: JsonNode, absent: list[str], added: list[object]) -> dict[str, object]:
    """A variant that is `like` one of the base has that one's keys, unless it gives its own."""
    if "like" not in node:
        return node.value
    models = {variant["id"].expect(str): variant for variant in base["variants"]}
    model = models[node["like"].choice("variant", models)]
    passes = []
    for item in model["passes"]:
        kept = [binding for binding in item["bindings"].expect(list) if binding not in absent]
        passes.append(item.value | {"bindings": kept + added})
    changes = {key: value for key, value in node.value.items() if key != "like"}
    return model.value | {"passes": passes} | changes
