"""Torch's private names stay in one module, and only the feature that needs one fails without it."""

import ast
import re

import pytest
from support import ROOT, STRICT, run_command

PACKAGE = ROOT / "torch_webgpu_ops"
OURS = {"self", "cls", "aten", "torch.ops.webgpu"}  # The names of ops may begin with an underscore.
NOT_TORCHS = {"_replace", "_asdict"}


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            dotted = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            yield from (name for name in dotted if "._" in name)
        elif isinstance(node, ast.Attribute) and re.fullmatch("_[^_].*", node.attr):
            yield from [node.attr] * (ast.unparse(node.value) not in OURS and node.attr not in NOT_TORCHS)


def test_one_module_for_each_library_has_them_all():
    # gpu/ has wgpu's, and the pure layers may not import torch.
    files = [
        path
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).parts[0] not in ("gpu", "ir", "planner", "symbolic")
    ]
    found = {path.name for path in files if any(private_names(ast.parse(path.read_text())))}
    assert found == {"torch_private.py", "transformers_private.py", "file.py"}


@pytest.mark.parametrize(
    ("removal", "feature"),
    [
        ("del torch._C._acc", "wg.register_device()"),
        ("del torch._C._dynamo.guards", "wg.register_device()"),
        (
            "torch.compiler.list_backends(); del torch._dynamo.backends.common.aot_autograd",
            "torch.compile(torch.relu, backend='webgpu')(x)",
        ),
        ("del torch._C._dynamo.eval_frame.set_code_exec_strategy", None),
    ],
)
def test_without_one_the_ops_work_and_the_feature_names_the_versions(removal, feature):
    output = run_command(
        "-c",
        f"""
import runpy, sys, torch
{removal}
import torch_webgpu_ops as wg
sys.path.append("examples")
runpy.run_path("examples/quickstart.py")
x = torch.ones(1)
try:
    {feature}
except wg.WebGPUError as error:
    print(error)
""",
        env=STRICT,
    )
    assert "ngram_hash_mapping: fresh" in output
    assert ("supports torch 2.11 to" in output) == bool(feature)


def test_importing_calls_nothing_of_dynamos():
    code = """
import sys, torch
torch._C._dynamo.eval_frame.set_code_exec_strategy = lambda *args: print("called")
import torch_webgpu_ops
print("torch._dynamo" in sys.modules)
torch.ops.webgpu.add(torch.ones(1), torch.ones(1))
"""
    assert run_command("-c", code).split()[:2] == ["False", "called"]
