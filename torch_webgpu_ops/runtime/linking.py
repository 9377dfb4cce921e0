"""Links the launches that share a dispatch into one."""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ..planner.plan import Launch, Window
from ..planner.templates.shader import FIRST_OF_RUN, Binding, Declaration, Module, Shader
from ..planner.templates.syntax import renamed, without_attributes, workgroup_variables
from ..symbolic.numbers import fingerprint, traced

MOST_MEMBERS = 4
_pack = traced(struct.pack)


class Links(NamedTuple):
    windows: tuple[Window, ...]
    uniforms: tuple[bytes, ...]
    firsts: tuple[int, ...]  # For each binding of each member, the first of them all that is alike.
    follows: tuple[bool, ...]  # For each member, whether it reads what the one before it writes.


def find_links(launches: Sequence[Launch]) -> Links | None:
    """Binds what is alike once. Returns None if a buffer that is written is also needed in another form."""
    windows, uniforms, keys = list[Window](), list[bytes](), list[object]()
    firsts, follows, written = list[int](), list[bool](), set[int]()
    for launch in launches:
        earlier, needed = keys.copy(), written.copy()
        follows.append(any(window.tensor in needed for window in launch.windows))
        next_windows, next_uniforms = iter(launch.windows), iter(launch.uniforms)
        for binding in launch.shader.module.bindings:
            if binding.access == "Uniform":
                keys.append((fingerprint(content := next(next_uniforms)), binding.members))
                uniforms += [content] * (keys[-1] not in earlier)
            else:
                keys.append((window := next(next_windows), binding.type))
                if keys[-1] not in earlier:
                    if window.tensor in needed:
                        return None
                    windows.append(window)
                if binding.access == "Storage":
                    written.add(window.tensor)
            firsts.append(earlier.index(keys[-1]) if keys[-1] in earlier else len(firsts))
    return Links(tuple(windows), tuple(uniforms), tuple(firsts), tuple(follows))


def joined(launches: Sequence[Launch]) -> Launch:
    links = find_links(launches)
    assert links
    leaders = [launch for launch, follows in zip(launches, links.follows, strict=True) if not follows]
    ends = list(itertools.accumulate(launch.grid[0] for launch in leaders))
    stretches = _pack(f"<{len(ends)}I{4 * (MOST_MEMBERS - len(ends))}x", *ends)
    return Launch(
        _linked(tuple(launch.shader for launch in launches), links.firsts, links.follows),
        links.windows,
        (*links.uniforms, stretches),
        (ends[-1], 1, 1),
        sum(launch.cost for launch in launches),
    )


@functools.lru_cache(maxsize=256)
def _linked(shaders: tuple[Shader, ...], firsts: tuple[int, ...], follows: tuple[bool, ...]) -> Shader:
    assert shaders[0].sharing
    modules, stretches = [shader.module for shader in shaders], list[list[str]]()
    bindings, declarations = list[Binding](), list[Declaration]()
    bound_names, shared_names = list[str](), dict[object, str]()
    for number, module in enumerate(modules):
        # WGSL has no namespaces, so all that a member declares gets a name of its own.
        declared = {"main", *module.names, *(binding.name for binding in module.bindings)}
        declared.update(binding.type for binding in module.bindings if binding.members)
        names = {name: f"member{number}_{name}" for name in declared}
        for binding in module.bindings:
            if (alike := firsts[len(bound_names)]) < len(bound_names):
                names[binding.name] = bound_names[alike]
            else:
                bindings.append(binding._replace(name=names[binding.name], type=renamed(binding.type, names)))
            bound_names.append(names[binding.name])
        # A core runs as many workgroups as fit its memory, so members that declare the same use the same.
        variables = workgroup_variables(module)
        reused = {name: shared_names[form] for name, form in variables.items() if form in shared_names}
        names |= reused
        shared_names |= {form: names[name] for name, form in variables.items()}
        for name, text in (*module.declarations, ("main", without_attributes(module.body))):
            if name not in reused:
                declarations.append(Declaration(names[name], renamed(text, names)))
        if follows[number]:
            stretches[-1].append("    workgroupBarrier();\n")
        else:
            stretches.append([])
        first = f"stretch_ends[{len(stretches) - 2}]" if len(stretches) > 1 else "0u"
        stretches[-1].append(f"    {names['main']}(vec3u(index - {first}, 0u, 0u), thread);\n")
    branches = (
        f"if (index < stretch_ends[{n}]) {{\n{''.join(calls)}  }}" for n, calls in enumerate(stretches)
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
