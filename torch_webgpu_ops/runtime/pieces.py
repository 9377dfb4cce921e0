"""Cuts a launch that would keep the GPU too long. Windows resets one after two seconds."""

import functools
import math
import struct

from ..planner.call import FOLD_WIDTH
from ..planner.plan import Launch, Shader

BYTE_COST = 16  # The operations that a GPU does while it moves a byte.
WHOLE_RUN = "const UNFOLD_FIRST_OF_RUN = 0u;"  # In common/storage.wgsl.jinja.


@functools.lru_cache(maxsize=256)
def _starting_anywhere(shader: Shader) -> Shader:
    uniform = f"@group(0) @binding({len(shader.access)}) var<uniform> UNFOLD_FIRST_OF_RUN: u32;"
    return shader._replace(
        source=shader.source.replace(WHOLE_RUN, uniform), access=(*shader.access, "Uniform")
    )


def in_pieces(launch: Launch, budget: float) -> list[tuple[Launch, float]]:
    """Each with its cost. Workgroups are independent, so a piece is a run of them."""
    cost = launch.cost + BYTE_COST * sum(window.size for window in launch.windows)
    workgroups = math.prod(launch.grid)
    if cost <= budget or not launch.shader.can_be_cut or workgroups == 1:
        return [(launch, cost)]
    shader, length = _starting_anywhere(launch.shader), -(-workgroups // math.ceil(cost / budget))
    length, pieces = min(length, FOLD_WIDTH), []
    for first in range(0, workgroups, length):
        count, uniforms = min(length, workgroups - first), (*launch.uniforms, struct.pack("<I12x", first))
        pieces.append((Launch(shader, launch.windows, uniforms, (count, 1, 1)), cost * count / workgroups))
    return pieces
