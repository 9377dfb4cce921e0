"""Matrix units of 8 x 8 float32 in plain WGSL, since no adapter here has those.

Each of a subgroup's eight threads holds one row of a left operand or of sums, and all of a right operand.
"""

import dataclasses
import re

from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.profile import MatrixConfig
from torch_webgpu_ops.planner.templates.syntax import parse

_SUBGROUP = 8
_COMMON = """
var<private> lane: u32;
fn subgroupMatrixMultiplyAccumulate(a: Left, b: Right, c: Sums) -> Sums {
  return c + mat2x4f(b[0] * a[0] + b[2] * a[1], b[1] * a[0] + b[3] * a[1]);
}
fn store_sums(first: u32, sums: Sums, pitch: u32) {
  MEMORY[first + lane * pitch] = bitcast<vec4u>(sums[0]);
  MEMORY[first + lane * pitch + 1u] = bitcast<vec4u>(sums[1]);
}"""


def _load(kind, order, memory):
    def quad(row, column):
        return f"bitcast<vec4f>({memory}[first + {row} * pitch + {column}])"

    def block(rows, column):
        return f"mat4x4f({', '.join(quad(4 * rows + row, column) for row in range(4))})"

    if kind != "Right":
        assert order == "row_major"
        parts = [quad("lane", half) for half in range(2)]
    elif order == "row_major":
        parts = [block(k, n) for k in range(2) for n in range(2)]
    else:
        parts = [f"transpose({block(n, k)})" for k in range(2) for n in range(2)]
    head = f"fn {kind}_{order}_{memory}(first: u32, pitch: u32) -> {kind}"
    return f"{head} {{ return {kind}({', '.join(parts)}); }}"


def _emulated(module):
    if "chromium_experimental_subgroup_matrix" not in module.extensions:
        return module
    text = "".join(declaration.text for declaration in module.declarations) + module.body
    load, store = r"subgroupMatrixLoad<(\w+), (\w+)>\(&(\w+), ", r"subgroupMatrixStore<row_major>\(&(\w+), "
    text += _COMMON.replace("MEMORY", re.search(store, text)[1])
    text += "\n".join(_load(*form) for form in sorted(set(re.findall(load, text))))
    start = f") {{ lane = invocation % {_SUBGROUP}u; let subgroup = invocation / {_SUBGROUP}u;"
    for pattern, replacement in (
        (r"subgroup_matrix_right<f32, 8, 8>", "array<mat4x4f, 4>"),
        (r"subgroup_matrix_\w+<f32, 8, 8>", "mat2x4f"),
        (load, r"\1_\2_\3("),
        (store, "store_sums("),
        (r"@builtin\(subgroup_id\) subgroup: u32,\s*\) \{", start),
    ):
        text = re.sub(pattern, replacement, text)
    return parse(text, module.bindings)


def pretend_float32_fragments(monkeypatch):
    """Gives the adapter what Apple's GPUs have: fragments of float16 that sum in float16, and of float32."""
    gpu, create = current_gpu(), current_gpu().native.create_pipeline
    changes = {
        "features": gpu.profile.features | {"subgroups", "chromium-experimental-subgroup-matrix"},
        "subgroup_sizes": (_SUBGROUP, _SUBGROUP),
        "matrix_configs": (MatrixConfig("f16", "f16", 8, 8, 8), MatrixConfig("f32", "f32", 8, 8, 8)),
    }
    monkeypatch.setattr(gpu, "profile", dataclasses.replace(gpu.profile, **changes))
    monkeypatch.setattr(gpu.native, "create_pipeline", lambda module, *rest: create(_emulated(module), *rest))
