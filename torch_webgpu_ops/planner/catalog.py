"""The manifests in specs/, and the folders that replace them."""

import functools
from collections.abc import Mapping
from pathlib import Path

from ..errors import ManifestError
from .limits import check_file
from .loader import load_manifest
from .manifest import Manifest
from .templates import DATA_ROOT

USER_MANIFESTS: dict[str, Manifest] = {}  # By op, from `load_kernel`.


@functools.cache
def builtin_manifest(op: str) -> Manifest:
    return load_manifest(DATA_ROOT / "specs" / f"{op}.json")


def builtin_ops() -> list[str]:
    return sorted(path.stem for path in (DATA_ROOT / "specs").glob("*.json"))


class Catalog:
    """Gives each op its manifest: a replacement of the same domain and name, or else ours."""

    def __init__(self, replacements: Mapping[tuple[str, str], Manifest]) -> None:
        self._replacements = replacements

    def manifest(self, op: str) -> Manifest:
        ours = USER_MANIFESTS.get(op) or builtin_manifest(op)
        return self._replacements.get((ours.domain, ours.name), ours)


BUILTIN = Catalog({})


def open_catalog(folder: Path) -> Catalog:
    """The same object, and so the same cached plans, until a file in the folder changes."""
    if not folder.is_dir():
        raise ManifestError(f"specs: {folder} is not a folder")
    files = sorted([*folder.glob("*.json"), *folder.rglob("*.jinja"), *folder.glob("*.wgsl")])
    return _load_catalog(
        folder.resolve(), tuple((file.name, _content(file)) for file in files if file.is_file())
    )


def _content(file: Path) -> bytes:
    check_file(file)
    return file.read_bytes()


@functools.lru_cache(maxsize=8)
def _load_catalog(folder: Path, contents: tuple[tuple[str, bytes], ...]) -> Catalog:
    manifests: dict[tuple[str, str], Manifest] = {}
    for path in sorted(folder.glob("[!.]*.json")):
        manifest = load_manifest(path)
        other = manifests.setdefault((manifest.domain, manifest.name), manifest)
        if other is not manifest:
            raise ManifestError(f"{path} and {other.path} both define {manifest.domain}.{manifest.name}")
    if not manifests:
        raise ManifestError(f"specs: {folder} holds no manifest (*.json)")
    return Catalog(manifests)
