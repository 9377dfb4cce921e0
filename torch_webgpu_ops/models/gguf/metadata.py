"""Reads the keys under an architecture's name, and refuses those whose values could not be followed."""

import math
from typing import Any

from .file import File

_DEFAULT_ROPE_BASE = 10000.0


def yarn_gain(factor: float, multiplier: float = 1.0) -> float:
    """Returns what YaRN multiplies queries and keys by."""
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


class Metadata:
    def __init__(self, file: File, architecture: str) -> None:
        self.file, self.architecture = file, architecture
        self._read: set[str] = set()

    def get(self, key: str, default: object = None) -> Any:
        self._read.add(key)
        return self.file.get(f"{self.architecture}.{key}", default)

    def error(self, key: str, expected: str) -> Exception:
        return self.file.error(f"{self.architecture}.{key} is {self.get(key)!r}; {expected}")

    def count(self, key: str, default: int | None = None) -> int:
        if type(value := self.get(key, default)) is not int or value < 1:
            raise self.error(key, "expected a positive integer")
        return value

    def by_layer(self, key: str, layers: int) -> list[Any]:
        """Returns a value for each layer, of a key that may have one for all."""
        values = self.get(key) if isinstance(self.get(key), list) else [self.get(key)] * layers
        if len(values) < layers or not all(isinstance(value, int) for value in values):
            raise self.error(key, "expected an integer, or one for each layer")
        return values[:layers]

    def refuse_unread(self, allowed: dict[str, tuple[float, ...]]) -> None:
        """Each of these keys changes the result, so one that nothing has read must have a value listed."""
        for key in allowed.keys() - self._read:
            value = self.get(key, allowed[key][0])
            if not (
                isinstance(value, int | float)
                and any(math.isclose(value, it, rel_tol=1e-6) for it in allowed[key])
            ):
                raise self.error(key, f"only {allowed[key][0]!r} is supported")

    def rope(self, kind: str = "") -> dict[str, Any]:
        """Returns the `rope_parameters` of a config. A kind such as "_swa" is never scaled."""
        rope = {"rope_type": "default", "rope_theta": self.get(f"rope.freq_base{kind}", _DEFAULT_ROPE_BASE)}
        factor = self.get("rope.scaling.factor") or self.get("rope.scale_linear") or 1.0
        if (scaling := self.get("rope.scaling.type", "linear")) not in ("none", "linear", "yarn"):
            raise self.error("rope.scaling.type", "expected none, linear or yarn")
        if kind or scaling == "none" or factor == 1:
            return rope
        rope |= {"rope_type": scaling, "factor": factor}
        if scaling == "yarn":
            trained = self.get("rope.scaling.original_context_length", self.get("context_length"))
            gain = yarn_gain(factor) * self.get("rope.scaling.attn_factor", 1.0)
            rope |= {"original_max_position_embeddings": trained, "attention_factor": gain}
            rope |= {} if self.get("rope.scaling.yarn_truncate", True) else {"truncate": False}
        return rope
