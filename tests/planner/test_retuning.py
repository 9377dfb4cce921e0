"""A few lines retune one of our manifests, and what a manifest can do is what it declares."""

import json
import shutil

import pytest
import torch
from support import REFERENCE_MANIFESTS, ROOT, check_on_device, needs_reference_manifests, ops

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest, builtin_ops, open_catalog

pytestmark = pytest.mark.kernels


def retune(folder, op, **keys):
    ours = builtin_manifest(op)
    manifest = {"name": ours.name, "domain": ours.domain, "extends": {"manifest": op}} | keys
    (folder / f"my_{op}.json").write_text(json.dumps(manifest))
    return folder


def submits_of(function, monkeypatch):
    """On a GPU so slow that its work would take many times the budget."""
    monkeypatch.setattr(current_gpu().stream, "budget", 4e5)
    x = torch.randn(1 << 16)
    moved, before = x.to("webgpu"), current_gpu().stream.submits
    assert function(moved).cpu().equal(function(x))
    return current_gpu().stream.submits - before


def test_the_manuals_lines_change_the_shader_and_keep_long_work_cut(tmp_path, monkeypatch):
    (tmp_path / "mine.json").write_text(
        (ROOT / "docs/kernels.md").read_text().split("```jsonc")[1].split("```")[0]
    )
    (tmp_path / "add.wgsl.jinja").write_text("A stale copy, which is not to be read.")
    with wg.options(specs=tmp_path):
        assert "= 64u" in wg.explain(ops.add, torch.ones(8), torch.ones(8)).shaders[0]
        assert submits_of(lambda x: ops.add(x, x), monkeypatch) > 10


def test_a_tile_is_retuned_by_its_value_alone(tmp_path):
    tile = {"M": 24, "N": 32, "K": 16, "threadM": 4, "threadN": 4}
    with wg.options(specs=retune(tmp_path, "fused_matmul", tunables={"MEDIUM_TILE": tile})):
        assert "TILE_M = 24u" in wg.explain(ops.fused_matmul, *torch.ones(2, 40, 40)).shaders[0]


def test_each_of_ours_can_be_extended_whole(tmp_path):
    for op in builtin_ops():
        retune(tmp_path, op, tunables={})
    for op in builtin_ops():
        heir, ours = open_catalog(tmp_path).manifest(op), builtin_manifest(op)
        assert heir is not ours and (heir.op, heir.capabilities, heir.tunables) == (
            op,
            ours.capabilities,
            ours.tunables,
        )
    with wg.options(specs=tmp_path):
        check_on_device(lambda x: (x @ x).softmax(0).cumsum(1).sort().values + x, torch.randn(9, 9))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"tunables": {"WORKGROUP_SIZ": 64}}, "WORKGROUP_SIZE"), ({"inputs": {}}, "inputs")],
)
def test_a_mistake_in_such_a_manifest_is_named(keys, cause, tmp_path):
    with pytest.raises(wg.WebGPUError, match=f"my_add.json.*{cause}"):
        open_catalog(retune(tmp_path, "add", **keys))


@pytest.mark.filterwarnings("ignore:.*is taken")
@pytest.mark.parametrize("capabilities", [[], ["cutting"]])
def test_a_users_kernel_is_cut_only_if_it_says_so(capabilities, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples" / "reverse", tmp_path, dirs_exist_ok=True)
    manifest = json.loads((path := tmp_path / "reverse.json").read_text())
    path.write_text(json.dumps(manifest | {"name": "Mirror", "capabilities": capabilities}))
    assert (submits_of(wg.load_kernel(path), monkeypatch) > 10) == bool(capabilities)


def test_an_old_copy_that_does_not_fit_is_refused_with_the_form_to_use(tmp_path):
    shutil.copy(ROOT / "specs" / "elementwise.json", tmp_path)
    (tmp_path / "elementwise.wgsl.jinja").write_text('{% from "jobs/code.jinja" import expression %}')
    with pytest.raises(wg.WebGPUError, match="in this form") as caught:
        open_catalog(tmp_path)
    (tmp_path / "elementwise.json").write_text(str(caught.value).partition("form: ")[2])
    with wg.options(specs=tmp_path):
        check_on_device(torch.sin, torch.randn(5), kernels=["elementwise"])


@needs_reference_manifests
def test_a_product_that_cannot_widen_its_result_still_serves_addmm():
    with wg.options(specs=REFERENCE_MANIFESTS):
        check_on_device(lambda x: torch.addmm(x, x, x), torch.randint(-3, 4, (4, 4)).half())


@pytest.mark.parametrize(("depth", "op"), [(8, "attention"), (16, "fused_matmul")])
def test_a_manifest_decides_which_heads_are_too_deep_for_it(depth, op, tmp_path):
    with wg.options(specs=retune(tmp_path, "attention", tunables={"MAX_DEPTH": 8})):
        calls = check_on_device(
            torch.nn.functional.scaled_dot_product_attention, *torch.randn(3, 2, 4, depth)
        )
    assert {call.op for call in calls} & {"attention", "fused_matmul"} == {op}


@pytest.mark.parametrize(("decision", "op"), [("isPointwise", "fused_matmul"), ("false", "convolution")])
def test_a_manifest_decides_which_convolutions_are_products(decision, op, tmp_path):
    manifest = json.loads((ROOT / "specs/convolution.json").read_text())
    manifest["decisions"]["runsAsProduct"] = decision
    (tmp_path / "convolution.json").write_text(json.dumps(manifest))
    with wg.options(specs=tmp_path):
        calls = check_on_device(torch.conv2d, torch.randn(1, 4, 3, 3), torch.randn(8, 4, 1, 1))
    assert calls[-1].op == op


def test_an_alias_names_a_sibling_that_has_passes(tmp_path):
    text = (ROOT / "specs/add.json").read_text()
    (tmp_path / "add.json").write_text(text.replace('"passes": "broadcast"', '"passes": "broadcst"', 1))
    with pytest.raises(wg.WebGPUError, match=r"variants\[0\].passes: unknown variant 'broadcst'; did you"):
        open_catalog(tmp_path)
