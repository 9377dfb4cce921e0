"""Lets independent kernels that read one tensor share a dispatch, as the projections of attention do.

Each is too small to fill a GPU, and a dispatch waits for the one before it. Their shaders are linked into
one, and each gets a stretch of the grid.
"""

import functools
import itertools
import struct
from collections.abc import Mapping, Sequence

from ..gpu.native import DYNAMIC_UNIFORMS
from ..ir.step import Step
from ..planner.fitting import FOLD_WIDTH
from ..planner.plan import Launch, Plan
from ..planner.templates.shader import FIRST_OF_RUN, Binding, Declaration, Module, Shader
from ..planner.templates.syntax import renamed, without_attributes
from ..symbolic.numbers import traced

_MOST_MEMBERS = 4
_REACH = 4  # The dispatches that a kernel may overtake. Its result takes memory that much sooner.
_pack = traced(struct.pack)


def in_groups(
    steps: Sequence[Step], plans: Sequence[Plan | None], limits: Mapping[str, int]
) -> list[list[int]]:
    """Returns the steps' places in groups that share a dispatch, in an order of the same effect."""
    groups: list[list[int]] = []
    sharers = [_sharer(plan) for plan in plans]

    def group_to_join(place: int) -> list[int] | None:
        step = steps[place]
        for group in reversed(groups[-_REACH:]):
            if any(step.depends_on(steps[other]) for other in group):
                return None
            launches = [sharers[member] for member in (*group, place)]
            if step.reads & steps[group[0]].reads and _fit_together(launches, limits):
                return group
        return None

    for place, sharer in enumerate(sharers):
        if sharer and (group := group_to_join(place)):
            group.append(place)
        else:
            groups.append([place])
    return groups


def _sharer(plan: Plan | None) -> Launch | None:
    is_willing = plan and len(plan.launches) == 1 and plan.launches[0].shader.sharing
    return plan.launches[0] if plan and is_willing else None


def _fit_together(members: Sequence[Launch | None], limits: Mapping[str, int]) -> bool:
    launches = list(filter(None, members))
    needs = [launch.shader.sharing for launch in launches if launch.shader.sharing]
    return (
        len(launches) == len(members) <= _MOST_MEMBERS
        and len({need.threads for need in needs}) == 1
        and sum(need.memory for need in needs) <= limits["maxComputeWorkgroupStorageSize"]
        and sum(len(launch.windows) for launch in launches) <= limits["maxStorageBuffersPerShaderStage"]
        and sum(len(launch.uniforms) for launch in launches) < DYNAMIC_UNIFORMS
        and sum(launch.grid[0] for launch in launches) <= FOLD_WIDTH
    )


def joined(launches: Sequence[Launch]) -> Launch:
    ends = list(itertools.accumulate(launch.grid[0] for launch in launches))
    stretches = _pack(f"<{len(ends)}I{4 * (_MOST_MEMBERS - len(ends))}x", *ends)
    return Launch(
        _linked(tuple(launch.shader for launch in launches)),
        tuple(window for launch in launches for window in launch.windows),
        (*(content for launch in launches for content in launch.uniforms), stretches),
        (ends[-1], 1, 1),
        sum(launch.cost for launch in launches),
    )


@functools.lru_cache(maxsize=256)
def _linked(shaders: tuple[Shader, ...]) -> Shader:
    assert shaders[0].sharing
    modules, branches = [shader.module for shader in shaders], list[str]()
    bindings, declarations = list[Binding](), list[Declaration]()
    for number, module in enumerate(modules):
        # WGSL has no namespaces, so all that a member declares gets a name of its own.
        declared = {"main", *module.names, *(binding.name for binding in module.bindings)}
        declared.update(binding.type for binding in module.bindings if binding.members)
        names = {name: f"member{number}_{name}" for name in declared}
        bindings += [b._replace(name=names[b.name], type=renamed(b.type, names)) for b in module.bindings]
        for name, text in (*module.declarations, ("main", without_attributes(module.body))):
            declarations.append(Declaration(names[name], renamed(text, names)))
        first = f"stretch_ends[{number - 1}]" if number else "0u"
        branches.append(
            f"if (index < stretch_ends[{number}]) {{\n"
            f"    {names['main']}(vec3u(index - {first}, 0u, 0u), thread);\n  }}"
        )
    body = f"""
@compute @workgroup_size({shaders[0].sharing.threads})
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {{
  let index = {FIRST_OF_RUN} + workgroup.x;
  {" else ".join(branches)}
}}"""
    linked = Module(
        frozenset(name for module in modules for name in module.extensions),
        frozenset(directive for module in modules for directive in module.directives),
        (*bindings, Binding("stretch_ends", "Uniform", "vec4u")),
        (*declarations, Declaration(FIRST_OF_RUN, f"\n\nconst {FIRST_OF_RUN} = 0u;")),
        body,
    )
    is_builtin = all(shader.is_builtin for shader in shaders)
    is_whole = all(shader.takes_whole_buffers for shader in shaders)
    name = " + ".join(shader.name for shader in shaders)
    return Shader(name, linked, is_builtin, is_whole, can_be_cut=True)
