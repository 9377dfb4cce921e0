"""`device_map="auto"` and its like, in transformers and diffusers."""

import math
from typing import Any

from ..device.displaced import is_the_default
from ..device.paging import modules_of, move_together
from ..device.storage import is_ours
from .table import T, Theirs, replaces, wrapped

_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def _loaded(theirs: Theirs[T], *args: object, **kwargs: Any) -> T:
    """Loads onto the CPU, where weights stay mapped from their files, and then moves or pages them."""
    if kwargs.get("device_map") not in _AUTOMATIC or not is_the_default():
        return theirs(*args, **kwargs)
    max_memory = kwargs.get("max_memory") or {}
    limits = [limit for device, limit in max_memory.items() if device == 0 or is_ours(device)]
    if max_memory and not limits:  # The GPU is not to be used.
        return theirs(*args, **kwargs)
    from accelerate.utils import convert_file_size_to_int  # type: ignore[import-untyped]

    model = theirs(*args, **kwargs | {"device_map": None, "max_memory": None})
    move_together(modules_of(model), convert_file_size_to_int(limits[0]) if limits else math.inf)
    return model


@replaces(
    "transformers.modeling_utils:PreTrainedModel.from_pretrained",
    "diffusers.models.modeling_utils:ModelMixin.from_pretrained",
    "diffusers.pipelines.pipeline_utils:DiffusionPipeline.from_pretrained",
    reason="They would leave this GPU out or take it for CUDA's, and offload through slow hooks.",
)
def automatic_device_map(method: Any) -> object:
    return classmethod(wrapped(_loaded, method.__func__))
