"""Cuts launches that would keep the GPU too long. Windows resets one after two seconds."""

import functools
import math
import struct
from collections.abc import Iterator
from dataclasses import replace

from ..planner.fitting import FOLD_WIDTH
from ..planner.plan import Launch
from ..planner.templates.shader import FIRST_OF_RUN, Binding, Shader
from .program import BYTE_COST, Call, Stage


def in_pieces(call: Call, budget: float) -> tuple[Call, list[int]]:
    """Returns the call with a stage for each piece of each launch, and the kernel of each piece."""
    launches, stages, kernels = list[Launch](), list[Stage](), list[int]()
    for stage in call.stages:
        stages += [stage] if stage.transfers else []
        for index in range(stage.start, stage.end):
            for piece, cost in _pieces(call.launches[index], budget):
                stages.append(Stage((), len(launches), len(launches) + 1, int(cost // BYTE_COST), cost))
                launches.append(piece)
                kernels.append(call.program.kernel_of[index])
    return call._replace(is_cached=False, launches=tuple(launches), stages=tuple(stages)), kernels


def _pieces(launch: Launch, budget: float) -> Iterator[tuple[Launch, float]]:
    """Yields runs of workgroups with their costs. So no plan or result changes, and any kernel can be cut."""
    cost = launch.cost + BYTE_COST * sum(window.size for window in launch.windows)
    workgroups = math.prod(launch.grid)
    if cost <= budget or not launch.shader.can_be_cut or workgroups == 1:
        yield launch, cost
        return
    length = min(-(-workgroups // math.ceil(cost / budget)), FOLD_WIDTH)
    for first in range(0, workgroups, length):
        count, uniforms = min(length, workgroups - first), (*launch.uniforms, struct.pack("<I12x", first))
        piece = Launch(_starting_anywhere(launch.shader), launch.windows, uniforms, (count, 1, 1))
        yield piece, cost * count / workgroups


@functools.lru_cache(maxsize=256)
def _starting_anywhere(shader: Shader) -> Shader:
    """The shader with a uniform in place of the constant that says where its run of workgroups starts."""
    others = tuple(item for item in shader.module.declarations if item.name != FIRST_OF_RUN)
    bindings = (*shader.module.bindings, Binding(FIRST_OF_RUN, "Uniform", "u32"))
    return shader._replace(module=replace(shader.module, bindings=bindings, declarations=others))
