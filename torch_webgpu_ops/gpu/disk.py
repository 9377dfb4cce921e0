"""The folder that keeps tunings and compiled shaders from one process to the next."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    chosen = os.environ.get("TORCH_WEBGPU_CACHE", "").strip()
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("torch-webgpu-ops", False)


def write_whole(path: Path, content: bytes) -> None:
    """Another process, or an interruption, meets the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (draft := Path(folder, path.name)).write_bytes(content)
        draft.replace(path)
