"""`selftest` finds a wrong variant, and `tune` keeps only what is faster and right."""

import dataclasses
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, ops

import torch_webgpu_ops as wg
from torch_webgpu_ops.cli import main, probes, search, workloads
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.gpu.tuning import load_tunings, save_tunings, tuning_path
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest, builtin_ops
from torch_webgpu_ops.planner.profile import Tuning

ADD = builtin_manifest("add")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_WEBGPU_CACHE", str(tmp_path / "cache"))


def restart(monkeypatch, **changes):
    """What a new process would read."""
    gpu = current_gpu()
    monkeypatch.setattr(
        gpu, "profile", dataclasses.replace(gpu.profile, tunings=load_tunings(gpu.adapter), **changes)
    )


def test_every_manifest_has_probes():
    assert sorted(probes.PROBES) == builtin_ops()


def test_a_wrong_variant_is_named_and_can_be_turned_off(tmp_path, capsys, monkeypatch):
    (specs := tmp_path / "specs").mkdir()
    shutil.copy(ADD.path, specs)
    faulty = (
        (ROOT / "wgsl" / "add.wgsl.jinja")
        .read_text()
        .replace('"left + right"', '("left" if lanes == 1 else "left + right")')
    )
    (specs / "add.wgsl.jinja").write_text(faulty)
    command = [
        "selftest",
        "--only",
        "add.broadcast",
        "--quick",
        "--specs",
        str(specs),
        "--json",
        str(tmp_path / "report"),
    ]
    assert main(command) == 1
    assert capsys.readouterr().out.endswith("TORCH_WEBGPU_DISABLE=add.broadcast\n")
    outcomes = json.loads((tmp_path / "report").read_text())["variants"]["add"]
    assert [own["outcome"] for own in outcomes.values()] == ["right", "wrong"]
    restart(monkeypatch, disabled=frozenset(["add.broadcast"]))
    assert main(command) == 0
    assert "TORCH_WEBGPU_DISABLE turns it off" in str(wg.explain(ops.add, torch.ones(3, 3), torch.ones(3)))


@pytest.fixture
def tuning(tmp_path, monkeypatch):
    """A manifest whose choices are a wrong size, a slow one and a fast one. No clock is read."""
    (specs := tmp_path / "specs").mkdir()
    manifest = json.loads(ADD.path.read_text())
    manifest["tunables"]["WORKGROUP_SIZE"] = {"default": 64, "choices": [16, 32, 128, 256]}
    (specs / "add.json").write_text(json.dumps(manifest))
    faulty = (
        (ROOT / "wgsl" / "add.wgsl.jinja")
        .read_text()
        .replace('"left + right"', '("left" if tunables.WORKGROUP_SIZE == 16 else "left + right")')
    )
    (specs / "add.wgsl.jinja").write_text(faulty)
    work = workloads.Workload("add", 0, lambda: probes.Probe(ops.add, tuple(torch.randn(2, 4096))))
    monkeypatch.setattr(workloads, "workloads", lambda: [work])
    times = {16: 1, 32: 9, 64: 8, 128: 4, 256: 4}
    monkeypatch.setattr(
        search.Trial, "seconds", lambda _, tunables: times[tunables.get("WORKGROUP_SIZE", 64)]
    )
    return specs, times


def test_a_winner_is_saved_used_and_explained_and_a_wrong_one_dropped(tuning, capsys, monkeypatch):
    assert main(["tune", "--specs", str(tuning[0]), "--only", "add"]) == 0
    output = capsys.readouterr().out
    assert "add: WORKGROUP_SIZE = 128: 2.00x" in output and "= 16 is dropped: its result is wrong" in output
    restart(monkeypatch)
    x = torch.ones(8)
    with wg.options(specs=tuning[0]):
        explanation = wg.explain(ops.add, x, x)
    assert "tuned for this adapter: WORKGROUP_SIZE = 128" in str(explanation)
    assert "WORKGROUP_SIZE = 128u" in explanation.shaders[0]


@pytest.mark.parametrize(
    ("after", "is_kept"), [((1.1, 5), True), ((1.1, 9.5), False), ((0.5, 10.5), False), ((1.6, 2), False)]
)
def test_a_choice_may_slow_one_call_only_by_less_than_all_gain(after, is_kept):
    def trial(*seconds):
        return SimpleNamespace(work=len, is_right=bool, seconds=lambda tunables: seconds[len(tunables)])

    trials = [trial(*times) for times in zip((1, 10), after, strict=True)]
    assert bool(search.compare(trials, {}, {"A": 1}, lambda: None).calls) == is_kept


def test_ctrl_c_keeps_what_was_found(tuning, capsys, monkeypatch):
    def seconds(_, tunables):
        if tunables.get("WORKGROUP_SIZE") == 256:
            raise KeyboardInterrupt
        return tuning[1][tunables.get("WORKGROUP_SIZE", 64)]

    monkeypatch.setattr(search.Trial, "seconds", seconds)
    assert main(["tune", "--specs", str(tuning[0]), "--only", "add"]) == 0
    assert "interrupted" in capsys.readouterr().out
    assert load_tunings(current_gpu().adapter)[ADD.full_name].tunables == {"WORKGROUP_SIZE": 128}


def test_it_ends_when_its_time_is_up(capsys):
    assert main(["tune", "--seconds", "1e-9"]) == 0
    assert "the time was up" in capsys.readouterr().out
    assert main(["tune", "--seconds", "0"]) == 2


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"version": 2, "driver": ""}', "\xff" * 9, "[" * 100_000], ids=len
)
def test_a_damaged_file_is_ignored_with_one_warning(content):
    save_tunings(adapter := current_gpu().adapter, {})
    tuning_path(adapter).write_bytes(content.encode("latin-1"))
    with pytest.warns(UserWarning, match="is ignored") as caught:
        assert load_tunings(adapter) == {}
    assert len(caught) == 1


@pytest.mark.parametrize(("digest", "value"), [("old", 2), (None, "1u; // text")])
def test_an_outdated_or_foreign_value_is_ignored_with_one_warning(digest, value, monkeypatch):
    manifest, x = builtin_manifest("fused_matmul"), torch.ones(9, 9)
    save_tunings(
        current_gpu().adapter,
        {manifest.full_name: Tuning(digest or manifest.digest, {"LARGE_TILES_A_CORE": value})},
    )
    restart(monkeypatch)
    with pytest.warns(UserWarning, match="is ignored") as caught:
        assert [wg.explain(ops.fused_matmul, x, x).tuned for _ in range(2)] == [{}, {}]
    assert len(caught) == 1
