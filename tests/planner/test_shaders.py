"""A shader is a structure, so the layout and the comments of its template mean nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import check_compiled

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.templates import syntax
from torch_webgpu_ops.planner.templates.rendering import Templates
from torch_webgpu_ops.planner.templates.shader import Binding

DECOYS = "/* enable f16; /* fn main() { @binding(0) var<uniform> } */ struct A { */"
LAYOUTS = {
    "one line": lambda space: " " * bool(space),
    "a word a line": lambda space: "\r\n\t" * bool(space),
    "comments": lambda space: f" {DECOYS} // f16 }} const UNFOLD_FIRST_OF_RUN = 0u;\n" * bool(space),
}


@pytest.mark.kernels
@pytest.mark.usefixtures("programs_made")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_reformatted_kernels_are_still_fused_shared_and_cut(layout, monkeypatch):
    render, sent = Templates.render, current_gpu().stream.submits

    def reformatted(*args):
        return "".join(LAYOUTS[layout](space) + word for space, word in syntax._tokens(render(*args)))

    def projections(x, *weights):
        return [F.linear(x, weight) + index for index, weight in enumerate(weights)]

    monkeypatch.setattr(Templates, "render", reformatted)
    monkeypatch.setattr(current_gpu().stream, "budget", 20_000)
    weights = [torch.randn(rows, 16) for rows in (40, 28)]
    assert check_compiled(projections, torch.randn(2, 16), *weights, rtol=1e-4, atol=1e-3) == ["fused_matmul"]
    assert current_gpu().stream.submits - sent > 5


@pytest.mark.parametrize(
    ("text", "binding_type", "extensions"),
    [
        (f"{DECOYS} fn f16_like() {{}} // f16", "u32", set()),
        ("fn f() { let x = f16\n(1); }", "u32", {"f16"}),
        ("", "array<vec4h>", {"f16"}),
        ("enable\n  subgroups ,f16 ;", "u32", {"subgroups", "f16"}),
    ],
)
def test_extensions_follow_from_the_code_alone(text, binding_type, extensions):
    module = syntax.parse(text, (Binding("x", "Storage", binding_type),))
    assert module.extensions == extensions
    assert module.wgsl(["subgroups"]).startswith("enable f16;\n") == ("f16" in extensions)
    assert "subgroups" not in module.wgsl(["subgroups"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("const A = 8.0u + 2.0i + 1.0;", "const A = 8u + 2i + 1.0;"),
        ("var<workgroup> a: array <vec4<f32>,\n 8.0 >;", "var<workgroup> a: array <vec4<f32>,\n 8 >;"),
        ("const A = array<f32, 2.0>(1.0, 2.0);", "const A = array<f32, 2>(1.0, 2.0);"),
        (
            "@workgroup_size ((8.0), 4.0) fn main() { f(1.0); }",
            "@workgroup_size ((8), 4) fn main() { f(1.0); }",
        ),
    ],
)
def test_whole_floats_become_integers_only_where_no_float_can_stand(text, expected):
    assert syntax.parse(text, ()).wgsl().strip() == expected


def test_a_members_names_change_but_not_those_of_fields():
    names = {"a": "m_a", "S": "m_S", "u32x": "wrong"}
    assert syntax.renamed("struct S {a : u32, b: S}", names) == "struct m_S {a : u32, b: m_S}"
    assert syntax.renamed("fn f(a: S) { a . a = 1; } ", names) == "fn f(m_a: m_S) { m_a . a = 1; }"


@pytest.mark.kernels
def test_a_template_may_declare_its_bindings_by_hand(tmp_path):
    (tmp_path / "by_hand.json").write_text(
        """{"name": "ByHand", "inputs": {"x": {"dtype": "float32"}},
        "outputs": {"y": {"dtype": "float32", "shape": "shapes.x"}},
        "variants": [{"id": "only", "passes": [
            {"shader": "by_hand.wgsl", "bindings": ["x", "y"], "dispatch": {"x": "numel(shapes.x)"}}]}]}"""
    )
    (tmp_path / "by_hand.wgsl").write_text(
        """@group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> result: array<f32>;
        @compute @workgroup_size(1) fn main(@builtin(workgroup_id) i: vec3u) { result[i.x] = -x[i.x]; }"""
    )
    assert wg.load_kernel(tmp_path / "by_hand.json")(torch.tensor([1.0, -2.0])).tolist() == [-1.0, 2.0]
