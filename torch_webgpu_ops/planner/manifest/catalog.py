"""The manifests in specs/, and the folders that replace them."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

from ...errors import ManifestError
from ..templates.limits import check_file
from .document import JsonNode
from .loader import load_manifest
from .model import BUILTIN_FOLDER, Manifest

USER_MANIFESTS: dict[str, Manifest] = {}  # The manifest of each op that `load_kernel` has added.


@functools.cache
def builtin_manifest(op: str) -> Manifest:
    return load_manifest(BUILTIN_FOLDER / f"{op}.json")


def builtin_ops() -> list[str]:
    return sorted(path.stem for path in BUILTIN_FOLDER.glob("*.json"))


class Catalog:
    """Gives each op its manifest: a replacement of the same domain and name, or else ours."""

    def __init__(self, replacements: Mapping[tuple[str, str], Manifest]) -> None:
        self._replacements = replacements

    def manifest(self, op: str) -> Manifest:
        ours = USER_MANIFESTS.get(op) or builtin_manifest(op)
        return self._replacements.get((ours.domain, ours.name), ours)

    def decider(self, op: str, decision: str) -> Manifest:
        """Returns the op's manifest, or ours if a replacement lacks this one of its `decisions`."""
        return self.manifest(op) if decision in self.manifest(op).decisions else builtin_manifest(op)


BUILTIN = Catalog({})


def open_catalog(folder: Path) -> Catalog:
    """Returns the same catalog, and so the same cached plans, until a file in the folder changes."""
    if not folder.is_dir():
        raise ManifestError(f"specs: {folder} is not a folder")
    files = sorted([*folder.glob("*.json"), *folder.rglob("*.jinja"), *folder.glob("*.wgsl")])
    contents = tuple((file.name, _content(file)) for file in files if file.is_file())
    return _load_catalog(folder.resolve(), contents)


def _content(file: Path) -> bytes:
    check_file(file)
    return file.read_bytes()


def _load_replacement(path: Path) -> Manifest:
    """If it is a copy of one of ours that no longer loads, the error tells how to retune without copying."""
    try:
        return load_manifest(path)
    except ManifestError as fault:
        root = JsonNode.read(path)
        names = {key: root.get(key, "").value for key in ("name", "domain")}
        for op in builtin_ops() if "extends" not in root or "variants" in root else ():
            if names.items() <= JsonNode.read(BUILTIN_FOLDER / f"{op}.json").value.items():
                form = json.dumps(names | {"extends": {"manifest": op}, "tunables": {}})
                raise ManifestError(
                    f"{fault}\nIf it is a copy of an older {op}.json, delete its templates, "
                    f"and keep only the tunables that you changed, in this form: {form}"
                ) from None
        raise


@functools.lru_cache(maxsize=8)
def _load_catalog(folder: Path, contents: tuple[tuple[str, bytes], ...]) -> Catalog:
    manifests: dict[tuple[str, str], Manifest] = {}
    for path in sorted(folder.glob("[!.]*.json")):
        manifest = _load_replacement(path)
        other = manifests.setdefault((manifest.domain, manifest.name), manifest)
        if other is not manifest:
            raise ManifestError(f"{path} and {other.path} both define {manifest.domain}.{manifest.name}")
    if not manifests:
        raise ManifestError(f"specs: {folder} holds no manifest (*.json)")
    return Catalog(manifests)
