"""What a release offered, and what users stored with it, still works.

released/c1003ba.zip has that commit's examples/scale, and checkpoints that it saved.
"""

import dataclasses
import inspect
import zipfile

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import FIRST_OPS, ROOT, check_compiled, check_on_device, on_gpu, ops

import torch_webgpu_ops as wg
from torch_webgpu_ops.cli import main

SCHEMAS = [
    "add(Tensor a, Tensor b) -> Tensor",
    "bitshift(Tensor x, Tensor y, str direction) -> Tensor",
    "fused_matmul(Tensor a, Tensor b, float alpha=1., bool trans_a=False, bool trans_b=False, "
    "bool trans_batch_a=False, bool trans_batch_b=False, Tensor? bias=None) -> Tensor",
    'grid_sample(Tensor input, Tensor grid, str mode="bilinear", str padding_mode="zeros", '
    "bool align_corners=False) -> Tensor",
    "ngram_hash_mapping(Tensor input_ids, Tensor multipliers, Tensor vocab_sizes, Tensor? past_ids=None, "
    "Tensor? head_offsets=None, Tensor? segment_ids=None, *, int max_ngram_size, int n_head_per_ngram, "
    "int pad_id, int? eos_token_id=None, bool reset_on_eos=False) -> (Tensor, Tensor)",
]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    zipfile.ZipFile(ROOT / "tests" / "released" / "c1003ba.zip").extractall(folder)
    return folder


def test_the_ops_keep_their_schemas():
    assert [str(getattr(ops, op).default._schema) for op in FIRST_OPS] == [
        f"webgpu::{text}" for text in SCHEMAS
    ]


def test_the_functions_keep_their_arguments():
    for name, (args, kwargs) in {
        "adapter_info": ((), {}),
        "explain": ((ops.add, 1, 2), {"keyword": 3}),
        "load_kernel": ((), {"path": ""}),
        "options": ((), {"fallback": "warn", "variant": "tiled", "specs": "."}),
        "register_device": ((), {}),
        "synchronize": ((), {}),
        "trace": ((), {}),
    }.items():
        assert name in wg.__all__
        inspect.signature(getattr(wg, name)).bind(*args, **kwargs)
    assert issubclass(wg.NoVariantError, wg.WebGPUError) and issubclass(wg.WebGPUError, RuntimeError)
    for name in "memory_allocated memory_reserved max_memory_allocated".split():
        assert getattr(torch.webgpu, name)(0) >= 0
    for name in "synchronize empty_cache reset_peak_memory_stats".split():
        assert getattr(torch.webgpu, name)() is None


def test_what_the_functions_return_keeps_its_fields():
    x = torch.ones(2, 2, device="webgpu")
    with wg.trace() as calls:
        F.linear(x, x, x[0])
    explanation = wg.explain(ops.add, x, x)
    for value, fields in (
        (calls[0], "op variant reason sources"),
        (explanation, "op variant reason verdicts shaders"),
        (explanation.verdicts[0], "variant outcome reason"),
        (wg.adapter_info(), "name backend api is_software features limits"),
    ):
        assert set(fields.split()) <= {field.name for field in dataclasses.fields(value)}
    assert (calls[0].op, calls[0].sources) == ("fused_matmul", ("aten.addmm",))


def test_the_command_line_keeps_its_flags(released, capsys):
    specs, scale = ROOT / "specs", released / "scale" / "scale.json"
    for command in (
        "info --json",
        f"explain add 8 8 --dtype int32 --variant broadcast --specs {specs} --wgsl --json",
        f"check {scale} 8 factor=2 --dtype float32 --json",
    ):
        assert main(command.split()) == 0
        assert '"ok": true' in capsys.readouterr().out


@pytest.mark.parametrize("name", ["checkpoint.pt", "checkpoint_legacy.pt", "checkpoint.safetensors"])
def test_a_checkpoint_opens_whole(released, name):
    weight = torch.arange(12.0).view(3, 4)
    expected = {"weight": weight, "column": weight[:, 1], "half": (weight / 4).half().t()}
    expected |= {"ids": torch.tensor([2**40, -1]), "mask": weight > 5, "brain": weight.bfloat16()}
    if name.endswith("safetensors"):
        return torch.testing.assert_close(safetensors.torch.load_file(released / name), expected)
    state = torch.load(released / name, weights_only="legacy" not in name)  # Newer torch refuses that format.
    assert {tensor.device.type for tensor in state.values()} == {"webgpu"}
    torch.testing.assert_close(state, expected, check_device=False, check_stride=True)
    state["column"].zero_()
    assert state["weight"][:, 1].tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:.*is taken")
def test_the_example_kernel_runs_as_it_was(released):
    scale = wg.load_kernel(released / "scale" / "scale.json")
    for size, variant in ((8, "vec4"), (7, "scalar")):
        x = torch.randn(size)
        assert torch.equal(on_gpu(scale, x, factor=2.0, variant=variant), x * 2)
        check_on_device(lambda x: scale(x, factor=-0.5), x, kernels=[variant])
    check_compiled(lambda x: scale(x + 1, factor=3.0).relu(), x)
