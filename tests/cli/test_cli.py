import json
import shlex

import pytest
from support import NO_DRIVER, ROOT, run_command

import torch_webgpu_ops as wg
from torch_webgpu_ops.cli import main

SCALE = ROOT / "examples" / "scale" / "scale.json"


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        assert main(shlex.split(line)) == status
        return "".join(capsys.readouterr())

    return run


def test_info_names_the_adapter_and_tests_it(command):
    assert f"{wg.adapter_info()}  <- chosen" in command("info")
    report = json.loads(command("info --json"))
    assert (set(report["self_test"].values()), report["variants"]["add"]["broadcast"]) == ({"ok"}, "ok")


def test_info_says_what_to_install():
    assert "mesa-vulkan-drivers" in run_command("-m", "torch_webgpu_ops", "info", env=NO_DRIVER, status=1)


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        (
            "explain fused_matmul 1x64 --dtype float16 32x64 trans_b=True bias=32",
            0,
            "fused_matmul: gemv_transposed",
        ),
        ("explain bitshift 8:uint8 scalar:uint8 LEFT --wgsl", 0, "@compute"),
        (f"explain {SCALE} 7 factor=2", 0, ": scalar"),
        ("explain add 4:float64 4:float64 --json", 1, '"variant": null'),
        ("explain add 3 4", 2, "to broadcast"),
        ("explain ad 3 4", 2, "did you mean 'add'"),
        ("explain add 3", 2, "b is missing"),
        ("explain add 3 4:flaot32", 2, "did you mean 'float32'"),
        ("explain fused_matmul 3x3 3x3 alpha=two --json", 2, '"error": "alpha is'),
        (f"check {SCALE}", 0, "vec4: compiles\n  scalar: compiles"),
        (f"check {SCALE} 7 --json", 0, '"vec4": "not reached'),
        ("check missing.json", 1, "no such file"),
    ],
)
def test_output_and_exit_status(command, line, status, text):
    assert text in command(line, status)


def test_check_compiles_the_shader(command, tmp_path):
    for source in SCALE.parent.iterdir():
        (tmp_path / source.name).write_text(source.read_text().replace("params.factor;", "params.fctor;"))
    assert "params.fctor" in command(f"check {tmp_path / SCALE.name}", 1)


@pytest.mark.parametrize("name", ["", "info", "explain", "check"])
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    assert f"usage: torch-webgpu {name}" in capsys.readouterr().out
