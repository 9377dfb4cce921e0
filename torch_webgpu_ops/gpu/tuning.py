"""What is kept for each adapter and back end: the winners of `torch-webgpu tune`, and its cores."""

import contextlib
import hashlib
import json
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from ..planner.profile import Tuning
from .adapter import Adapter
from .disk import cache_folder, write_whole

_VERSION = 1
_SECONDS_TO_WAKE = 0.4


def tuning_path(adapter: Adapter) -> Path:
    name = re.sub(r"\W+", "-", str(adapter.info), flags=re.ASCII).strip("-")[:80]
    digest = hashlib.sha256(str(adapter.info).encode()).hexdigest()[:8]
    return cache_folder() / "tuning" / f"{name}-{digest}.json"


def load_tunings(adapter: Adapter) -> dict[str, Tuning]:
    """Returns the saved tunings by each manifest's full name, or none if the file cannot be used."""
    path = tuning_path(adapter)
    try:
        content = json.loads(path.read_bytes())
        if (content["version"], content["driver"]) != (_VERSION, adapter.driver):
            raise ValueError("it is for another driver or release")
        entries = content["manifests"].items()
        return {name: Tuning(str(entry["digest"]), dict(entry["tunables"])) for name, entry in entries}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as fault:
        warnings.warn(f"{path} is ignored ({fault!r}); run `torch-webgpu tune` again", stacklevel=2)
        return {}


def save_tunings(adapter: Adapter, tunings: dict[str, Tuning]) -> None:
    header = {"version": _VERSION, "adapter": str(adapter.info), "driver": adapter.driver}
    content = header | {"manifests": {name: tuning._asdict() for name, tuning in tunings.items()}}
    write_whole(tuning_path(adapter), json.dumps(content, indent=2).encode())


def steady_cores(adapter: Adapter, measured: int, measure_again: Callable[[], int]) -> int:
    """Returns the most that any process has measured.

    Plans depend on it, and the last bits of results on plans, so a GPU that is busy must not change it.
    The first process keeps measuring for a while, since an idle GPU may run at a sixth of its speed.
    """
    path = tuning_path(adapter).with_suffix(".cores")
    try:
        if (kept := int(path.read_bytes())) >= measured:
            return kept
    except FileNotFoundError:
        end = time.perf_counter() + _SECONDS_TO_WAKE
        while time.perf_counter() < end:
            measured = max(measured, measure_again())
    except (OSError, ValueError):
        pass
    with contextlib.suppress(OSError):
        write_whole(path, str(measured).encode())
    return measured
