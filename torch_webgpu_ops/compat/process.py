"""Changes to the process. Starting the GPU makes them too, since the ops need no registration."""

from ..gpu.adapter import name_runtime_folder
from ..signals import wrap_handlers
from .table import T, replaces


@replaces(
    "signal:signal",
    reason="A handler's exception must wait for a moment at which torch and the GPU's library survive it, "
    "and be raised again if a finalizer drops it.",
)
def signal_handlers(install: T) -> T:
    wrap_handlers()
    return install


@replaces("os:environ", reason="Mesa prints errors on Linux unless XDG_RUNTIME_DIR is set.")
def runtime_folder(environment: T) -> T:
    name_runtime_folder()
    return environment
