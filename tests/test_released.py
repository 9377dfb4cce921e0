"""What a release offered, and what users stored with it, still works.

released/c1003ba.zip has that commit's specs/, wgsl/ and examples/scale, and checkpoints that it saved.
"""

import dataclasses
import inspect
import shutil
import zipfile

import oracles
import pytest
import safetensors.torch
import samples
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


@pytest.fixture(params=["manifests", "and the templates that they name", "and all that those include"])
def copies(request, released, tmp_path):
    """A user's folder. What it lacks comes from today's wgsl/."""
    shutil.copytree(released / "specs", tmp_path, dirs_exist_ok=True)
    named = "".join(path.read_text() for path in tmp_path.glob("*.json"))
    for path in (released / "wgsl").rglob("*.jinja") if request.param != "manifests" else ():
        name = path.relative_to(released / "wgsl")
        if "all" in request.param or f'"{name.as_posix()}"' in named:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copy(path, tmp_path / name)
    with wg.options(specs=tmp_path):
        yield request.param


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
    specs, scale = released / "specs", released / "scale" / "scale.json"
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


@pytest.mark.usefixtures("copies")
@pytest.mark.parametrize("op", FIRST_OPS)
def test_copies_of_the_manifests_run_the_five_ops(op):
    for args, kwargs in list(getattr(samples, op)())[::7]:
        getattr(oracles, f"check_{op}")(on_gpu(getattr(ops, op), *args, **kwargs), *args, **kwargs)


def test_copies_of_the_manifests_run_a_model(copies):
    def layer(ids, table, weight):
        hidden = F.gelu(F.layer_norm(table[ids], (8,)) @ weight).view(1, 4, 3, 8)
        keys = hidden[:, :2, None].expand(1, 2, 2, 3, 8).reshape(1, 4, 3, 8)
        return F.scaled_dot_product_attention(hidden, keys, keys).cumsum(2).softmax(-1).max(-1)[:]

    args = torch.randint(5, (12,)), torch.randn(5, 8), torch.randn(8, 8) / 3
    check_on_device(layer, *args)
    kernels = check_compiled(layer, *args)
    # An older common/storage.wgsl.jinja knows no ports, so there the activation is a kernel of its own.
    activation = ["elementwise"] * ("all" in copies)
    assert kernels[kernels.index("fused_matmul") :][: 2 + len(activation)] == [
        "fused_matmul",
        *activation,
        "attention",
    ]


def test_every_template_still_has_its_name(released, tmp_path):
    names = [path.relative_to(released / "wgsl").as_posix() for path in (released / "wgsl").rglob("*.jinja")]
    shutil.copytree(released / "scale", tmp_path, dirs_exist_ok=True)
    with (tmp_path / "scale.wgsl.jinja").open("a") as template:
        template.writelines(f'{{% if false %}}{{% include "{name}" %}}{{% endif %}}' for name in names)
    assert main(["check", str(tmp_path / "scale.json")]) == 0
