"""Finds the parts of a GGUF file: on the disk, or on the Hugging Face hub."""

import os
import re
from pathlib import Path

from ...errors import WebGPUError

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_HUB_NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/[\w.-]+)/(?P<file>.+\.gguf)", re.IGNORECASE)


class ModelFileError(WebGPUError, ValueError):
    def __init__(self, path: object, cause: object) -> None:
        super().__init__(f"{path}: {cause}")


class Source:
    """A text such as "owner/repo/file.gguf" is on the hub, unless there is a folder of the owner's name."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._name, match = os.fspath(source), isinstance(source, str) and _HUB_NAME.fullmatch(source)
        self._repository = match["repository"] if match and not Path(match["owner"]).is_dir() else None
        self.parts = int(part[1]) if (part := _PART.search(self._name)) else 1

    def part(self, number: int) -> Path:
        """Returns the path of a part, counted from 1. It is downloaded if need be."""
        name = _PART.sub(rf"-{number:05}-of-\1.gguf", self._name)
        if self._repository is None:
            return Path(name).expanduser()
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self._repository, name[len(self._repository) + 1 :]))
        except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as fault:
            raise ModelFileError(name, f"there is no such file here, and the hub says: {fault}") from None
