"""Lets independent kernels that read one tensor share a dispatch, as the projections of attention do.

Each is too small to fill a GPU, and a dispatch waits for the one before it. Their shaders are joined as text,
and each gets a stretch of the grid.
"""

import functools
import itertools
import re
import struct
from collections.abc import Mapping, Sequence

from ..gpu.native import DYNAMIC_UNIFORMS
from ..ir.step import Step
from ..planner.call import FOLD_WIDTH
from ..planner.late import traced
from ..planner.plan import Launch, Plan, Shader
from .pieces import WHOLE_RUN

_MOST_MEMBERS = 4
_REACH = 4  # The dispatches that a kernel may overtake. Its result takes memory that much sooner.
_DECLARED = re.compile(r"^(?:fn|const|struct|alias|.*\bvar<[^>]*>) (\w+)", re.MULTILINE)
_DIRECTIVE = re.compile(r"^enable .*\n", re.MULTILINE)
_OF_ENTRY_POINT = re.compile(r"@compute .*|@builtin\(\w+\) ")
_BINDING = re.compile(r"(?<=@binding\()\d+")
_NAME = re.compile(r"(?<![.\w])\w+")
_STRUCT, _FIELD = re.compile(r"\bstruct \w+ \{[^}]*"), re.compile(r"\w+:")
_pack = traced(struct.pack)


def in_groups(
    steps: Sequence[Step], plans: Sequence[Plan | None], limits: Mapping[str, int]
) -> list[list[int]]:
    """The steps' places, in an order of the same effect. Those of a group share a dispatch."""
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
        _joined_shader(tuple(launch.shader for launch in launches)),
        tuple(window for launch in launches for window in launch.windows),
        (*(content for launch in launches for content in launch.uniforms), stretches),
        (ends[-1], 1, 1),
        sum(launch.cost for launch in launches),
    )


@functools.lru_cache(maxsize=64)
def _joined_shader(shaders: tuple[Shader, ...]) -> Shader:
    assert shaders[0].sharing
    directives = sorted({line for shader in shaders for line in _DIRECTIVE.findall(shader.source)})
    parts, branches, access = list[str](), list[str](), list[str]()
    for number, shader in enumerate(shaders):
        parts.append(_as_member(shader.source, number, len(access)))
        first = f"stretch_ends[{number - 1}]" if number else "0u"
        branches.append(
            f"if (index < stretch_ends[{number}]) {{\n"
            f"    member{number}_main(vec3u(index - {first}, 0u, 0u), thread);\n  }}"
        )
        access += shader.access
    main = f"""@group(0) @binding({len(access)}) var<uniform> stretch_ends: vec4u;
{WHOLE_RUN}

@compute @workgroup_size({shaders[0].sharing.threads})
fn main(@builtin(workgroup_id) workgroup: vec3u, @builtin(local_invocation_index) thread: u32) {{
  let index = UNFOLD_FIRST_OF_RUN + workgroup.x;
  {" else ".join(branches)}
}}
"""
    name = " + ".join(shader.name for shader in shaders)
    is_builtin = all(shader.is_builtin for shader in shaders)
    is_whole = all(shader.takes_whole_buffers for shader in shaders)
    return Shader(
        name, "\n".join([*directives, *parts, main]), (*access, "Uniform"), is_builtin, is_whole, True
    )


def _as_member(source: str, number: int, first_binding: int) -> str:
    """All that it declares gets a name of its own, and its entry point becomes a function."""
    declared = set(_DECLARED.findall(source))
    source = _OF_ENTRY_POINT.sub("", _DIRECTIVE.sub("", source))
    source = _BINDING.sub(lambda binding: str(first_binding + int(binding[0])), source)
    fields = {
        word.start()
        for body in _STRUCT.finditer(source)
        for word in _FIELD.finditer(source, body.start(), body.end())
    }

    def renamed(word: re.Match[str]) -> str:
        return f"member{number}_{word[0]}" if word[0] in declared and word.start() not in fields else word[0]

    return _NAME.sub(renamed, source)
