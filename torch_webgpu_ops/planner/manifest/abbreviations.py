"""Spells out what a manifest says once and then uses by name: passes, intermediates and sibling variants."""

from dataclasses import replace

from .document import JsonNode

_SECTIONS = "passes", "intermediates"


def spelled_out(root: JsonNode) -> JsonNode:
    """Returns the manifest with whole variants, and without the sections that they named things from."""
    if "variants" not in root:
        return root
    passes: dict[str, object] = {}
    for name, node in root.get("passes", {}).items():
        passes[name] = _pass(node, passes)
    scratch: dict[str, object] = {
        name: {"id": name, **node.expect(dict)} for name, node in root.get("intermediates", {}).items()
    }
    variants = [_with_parts(node, passes, scratch) for node in root["variants"]]
    whole = {
        str(it["id"]): it
        for it in variants
        if isinstance(it.get("passes"), list) and type(it.get("id")) is str
    }
    for node, variant in zip(root["variants"], variants, strict=True):
        if isinstance(variant.get("passes"), str):
            variant["passes"] = whole[node["passes"].choice("variant", whole)]["passes"]
        if "like" in node and "extends" not in root:
            variant |= whole[node["like"].choice("variant", whole)] | variant
            del variant["like"]
    rest = {key: value for key, value in root.value.items() if key not in _SECTIONS}
    return replace(root, value=rest | {"variants": variants})


def _with_parts(node: JsonNode, passes: dict[str, object], scratch: dict[str, object]) -> dict[str, object]:
    variant = dict(node.expect(dict))
    if isinstance(variant.get("passes"), list):
        variant["passes"] = [_pass(item, passes) for item in node["passes"]]
    if "intermediates" in node:
        variant["intermediates"] = [_named(item, "intermediate", scratch) for item in node["intermediates"]]
    return variant


def _named(node: JsonNode, kind: str, known: dict[str, object]) -> object:
    return known[node.choice(kind, known)] if isinstance(node.value, str) else node.value


def _pass(node: JsonNode, known: dict[str, object]) -> object:
    """A pass that is `like` another has its keys unless it gives its own, and adds to its `derive`."""
    if isinstance(node.value, str) or "like" not in node:
        return _named(node, "pass", known)
    model = replace(node, value=known[node["like"].choice("pass", known)])
    derive = model.get("derive", {}).expect(dict) | node.get("derive", {}).expect(dict)
    changes = {key: value for key, value in node.value.items() if key != "like"}
    return model.value | changes | {"derive": derive}
