"""The evaluator on its own: expressions, selection on other devices, and both dialects."""

import dataclasses
import json

import pytest
import torch
from support import REFERENCE_MANIFESTS, needs_reference_manifests, on_gpu, ops

import torch_webgpu_ops as wg
from torch_webgpu_ops.planner.fitting import FittedCall, decide
from torch_webgpu_ops.planner.layout import Layout
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest, open_catalog
from torch_webgpu_ops.planner.profile import MINIMUM_LIMITS, DeviceProfile, MatrixConfig
from torch_webgpu_ops.planner.selection import plan_call
from torch_webgpu_ops.planner.templates.expression import Expression, Scope
from torch_webgpu_ops.planner.templates.functions import FUNCTIONS

ROOMY = MINIMUM_LIMITS | {
    "maxStorageBufferBindingSize": 2**31,
    "maxComputeWorkgroupStorageSize": 32768,
    "maxComputeInvocationsPerWorkgroup": 1024,
    "maxComputeWorkgroupSizeX": 1024,
}
HALF = frozenset({"shader-f16", "subgroups"})
APPLE = DeviceProfile(
    HALF | {"chromium-experimental-subgroup-matrix"},
    ROOMY,
    (32, 32),
    (MatrixConfig("f16", "f16", 8, 8, 8), MatrixConfig("f32", "f32", 8, 8, 8)),
)
NVIDIA = DeviceProfile(APPLE.features, ROOMY, (32, 32), (MatrixConfig("f16", "f32", 16, 16, 16),))
AMD = DeviceProfile(HALF, ROOMY, (32, 64))
MINIMUM = DeviceProfile()


def plan(manifest, profile, dtype, *shapes, **attrs):
    return plan_call(
        FittedCall.fit(manifest, profile, [Layout.dense(dtype, shape) for shape in shapes], attrs)
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("[7 / 2, 8 / 2, 7 // 2]", [3.5, 4, 3]),
        ("'vec' ~ (8 / 2)", "vec4"),
        ("[dim([2, 3], -1), dim([2, 3], 2), numel([])]", [3, 2, 1]),
        ("prefix([1, 2, 3], 2) + suffix([1, 2, 3], 2)", [1, 2, 3]),
        ("moveAxis([1, 2, 3, 4], 0, -2)", [2, 3, 1, 4]),
        ("matmulShape([5, 1, 2, 3], [4, 3, 6]) + matmulShape([3], [3])", [5, 4, 2, 6]),
        ("[broadcastable([1, 3], [2, 3]), broadcastable([2, 3], [1, 3])]", [True, False]),
        ("[pow2ceil(0), pow2ceil(5), log2ceil(1), log2ceil(9), ceilDiv(7, 2)]", [1, 8, 0, 4, 4]),
        (
            "collapse([2, 1, 3, 4], [[12, 0, 4, 1], [0, 0, 0, 1]])",
            {"shape": [6, 4], "strides": [[4, 1], [0, 1]]},
        ),
    ],
)
def test_expressions(source, expected):
    scope = Scope({}, None, dict(FUNCTIONS))
    assert Expression(source)(scope) == expected


def test_a_function_refuses_what_is_no_number():
    with pytest.raises(wg.WebGPUError, match="is not a number"):
        Expression("floatBits([])")(Scope({}, None, dict(FUNCTIONS)))


def test_derived_names_are_lazy_and_may_shadow():
    outer = Scope({"broken": Expression("1 / 0"), "size": Expression("4 if true else broken")}, None)
    assert Scope({"size": Expression("size * 2")}, outer)["size"] == 8


@pytest.mark.parametrize(
    ("profile", "dtype", "variant"),
    [
        (APPLE, "float32", "subgroup_matrix"),
        (APPLE, "bfloat16", "subgroup_matrix"),
        (NVIDIA, "float16", "subgroup_matrix"),
        (NVIDIA, "float32", "plain_rank2_tiled_reg"),  # Its matrix units would round the operands.
        (AMD, "float32", "plain_rank2_tiled_reg"),
        (MINIMUM, "float32", "plain_rank2_tiled_reg"),
    ],
)
def test_every_device_has_a_fast_linear_layer(profile, dtype, variant):
    chosen = plan(builtin_manifest("fused_matmul"), profile, dtype, (8, 512, 768), (3072, 768), transB=1)
    assert chosen.variant == variant


def test_the_minimum_device_refuses_what_it_cannot_hold():
    dtype, shape = "float32", (40_000_000,)
    with pytest.raises(wg.NoVariantError, match="maxStorageBufferBindingSize"):
        plan(builtin_manifest("add"), MINIMUM, dtype, shape, shape)
    assert plan(builtin_manifest("add"), AMD, dtype, shape, shape).variant == "same_shape_vec4"


@needs_reference_manifests
@pytest.mark.parametrize(
    ("op", "profile", "dtype", "shapes", "variant"),
    [
        ("fused_matmul", APPLE, "float32", [(512, 64), (64, 512)], "subgroup_matrix"),
        ("fused_matmul", APPLE, "float16", [(512, 70), (70, 512)], "subgroup_matrix_tail_broadcast"),
        ("fused_matmul", APPLE, "float16", [(8, 4096), (4096, 64)], "subgroup_matrix_splitk"),
        ("fused_matmul", AMD, "float32", [(512, 64), (64, 512)], "plain_rank2_tiled_reg"),
        ("fused_matmul", MINIMUM, "float32", [(5, 6), (6, 7)], "tiled"),
        ("grid_sample", APPLE, "float32", [(1, 4, 8, 8), (1, 2, 2, 2)], "nchw_rank4_channel_vector"),
        ("grid_sample", AMD, "float32", [(1, 4, 8, 8), (1, 2, 2, 2)], "nchw_rank4"),
    ],
)
def test_the_reference_manifests_choose_by_device(op, profile, dtype, shapes, variant):
    assert plan(open_catalog(REFERENCE_MANIFESTS).manifest(op), profile, dtype, *shapes).variant == variant


def test_a_manifest_in_the_older_dialect_replaces_ours(tmp_path):
    def storage(name, semantic, access="read-only-storage"):
        return {"name": name, "semantic": semantic, "buffer": {"type": access}, "elementType": "$T"}

    def step(inputs, bindings):
        source = {"shader": "sum.wgsl.jinja", "inputs": inputs}
        return {
            "source": source,
            "bindings": bindings,
            "dispatch": {"threads": "constants.n", "workgroupSize": 1},
        }

    manifest = {
        "domain": "ai.onnx",
        "name": "Add",
        "inputs": [{"role": "A", "dtype": "T"}, {"role": "B", "dtype": "T"}],
        "outputs": [{"role": "C", "dtype": "T", "shape": "shapes.A"}],
        "typeConstraints": {"T": ["int8"]},
        "tunables": {"SCALE": 2},
        "bindingSets": {"first": [storage("x", "A"), storage("y", "B"), storage("out", "twice", "storage")]},
        "variants": [
            {"id": "faulty_guard", "priority": 2, "when": ["1 / 0"], "passes": []},
            {"id": "demoted", "priority": 1, "demoteWhen": ["true"], "passes": []},
            {"id": "two_passes", "passes": []},
        ],
    }
    for variant in manifest["variants"]:
        variant["constants"] = {"n": "numel(shapes.C)"}
        variant["intermediates"] = [{"id": "twice", "dtype": "int32", "shape": "[n]"}]
        variant["passes"] = [
            step({"scale": "tunables.SCALE"}, "first"),
            step({"scale": -1}, [storage("x", "twice"), storage("y", "B"), storage("out", "C", "storage")]),
        ]
    (tmp_path / "add.json").write_text(json.dumps(manifest))
    (tmp_path / "sum.wgsl.jinja").write_text(
        "{{ env.wgsl.resourceDeclarations }}\n@compute @workgroup_size(1)\n"
        "fn main(@builtin(workgroup_id) id: vec3u) { out[id.x] = x[id.x] + {{ source.scale }} * y[id.x]; }"
    )
    a, b = torch.tensor([127, -3, 5], dtype=torch.int8), torch.tensor([1, -4, 9], dtype=torch.int8)
    with wg.options(specs=tmp_path):
        assert on_gpu(ops.add, a, b, variant="two_passes").tolist() == [-128, -7, 14]


@pytest.mark.parametrize(
    ("profile", "dtype", "variant", "uses_products_for_the_gradient"),
    [
        (APPLE, "bfloat16", "subgroup_matrix", True),
        (APPLE, "float32", "subgroup_matrix", True),
        (NVIDIA, "float16", "subgroup_matrix", True),
        (NVIDIA, "bfloat16", "subgroup_matrix_scaled", True),
        (NVIDIA, "float32", "tiled", False),
        (AMD, "bfloat16", "tiled", False),
    ],
)
def test_attention_gets_the_matrix_units_that_there_are(
    profile, dtype, variant, uses_products_for_the_gradient
):
    manifest, facts = builtin_manifest("attention"), {"depth": 128, "length": 4608, "dtype": dtype}
    assert plan(manifest, profile, dtype, *[(1, 24, 4608, 128)] * 3).variant == variant
    assert decide(manifest, profile, "gradientRunsAsProducts", facts) == uses_products_for_the_gradient


@pytest.mark.parametrize(
    ("profile", "vendor", "variant"),
    [(AMD, "amd", "tiled"), (NVIDIA, "nvidia", "subgroup_matrix_scaled"), (AMD, "", "split_keys")],
)
def test_only_a_software_drivers_loops_keep_a_long_context_from_tiles(profile, vendor, variant):
    shapes = (1, 8, 256, 128), *[(1, 8, 131072, 128)] * 2
    limits = {**profile.limits, "maxStorageBufferBindingSize": 2**31, "maxBufferSize": 2**31}
    profile = dataclasses.replace(profile, vendor=vendor, limits=limits)
    assert plan(builtin_manifest("attention"), profile, "bfloat16", *shapes).variant == variant


@pytest.mark.parametrize(("cores", "variant"), [(128, "tiled_splitk"), (4, "plain_rank2_tiled_reg")])
def test_k_is_split_only_where_cores_would_idle(cores, variant):
    profile = dataclasses.replace(AMD, cores=cores)
    assert (
        plan(builtin_manifest("fused_matmul"), profile, "float32", (256, 4096), (4096, 256)).variant
        == variant
    )
