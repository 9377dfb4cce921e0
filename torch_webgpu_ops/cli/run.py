"""Run a command so that, in it and in its child processes, "cuda" means this device.

Its arguments, streams, signals and exit status are its own.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..compat import cuda, patches
from ..compat.table import IN_LAYERS

_NOT_RUNNABLE, _NOT_FOUND = 126, 127  # A shell's statuses.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="a program or a Python file, and its arguments"
    )


def _environment() -> dict[str, str]:
    packages = {target.replace(":", ".").split(".")[0] for patch in patches() for target in patch.targets}
    awaited = packages - sys.stdlib_module_names - {IN_LAYERS} | {"torch_webgpu_ops"}
    startup, path = str(Path(cuda.__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    folders = dict.fromkeys([startup, *(path.split(os.pathsep) if path else ())])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(folders),
        "TORCH_WEBGPU_RUN": " ".join(sorted(awaited)),
    }


def start(command: Sequence[str]) -> int:
    """On POSIX the command takes this process's place. Windows cannot do that, so there it is a child."""
    is_script = command[0].endswith(".py") and Path(command[0]).is_file()
    program, *arguments = [sys.executable, *command] if is_script else command
    found = shutil.which(program) or shutil.which(program, path=Path(sys.executable).parent)
    if not found and not Path(program).exists():
        print(f"error: {program}: command not found", file=sys.stderr)
        return _NOT_FOUND
    try:
        if os.name == "nt":
            signal.signal(signal.SIGINT, lambda *_: None)  # The console sends Ctrl-C to the child as well.
            return subprocess.call([found or program, *arguments], env=_environment())
        environment = _environment()
        for ignored in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
        ):  # The command would inherit that Python ignores them.
            signal.signal(ignored, signal.SIG_DFL)
        os.execve(found or program, [found or program, *arguments], environment)
    except OSError as fault:
        print(f"error: {program}: {fault.strerror}", file=sys.stderr)
        return _NOT_RUNNABLE
