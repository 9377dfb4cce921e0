"""Users' own kernels, and their mistakes."""

import json
import re
import shutil

import pytest
import torch
from support import ROOT, check_compiled, check_on_device, on_gpu, ops

import torch_webgpu_ops as wg

SCALE = ROOT / "examples" / "scale"
pytestmark = pytest.mark.filterwarnings("ignore:.*is taken")


@pytest.fixture
def edited(tmp_path):
    """Loads the example with some of its text replaced."""

    def load(*changes, prefix=""):
        for source in SCALE.iterdir():
            text = source.read_text()
            for old, new in changes:
                text = text.replace(old, new)
            (tmp_path / source.name).write_text(text if source.suffix == ".json" else prefix + text)
        return wg.load_kernel(tmp_path / "scale.json")

    return load


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_a_kernel_is_an_op_with_variants(device):
    scale, x = wg.load_kernel(SCALE / "scale.json"), torch.randn(6, 4)
    assert scale is wg.load_kernel(str(SCALE / "scale.json"))
    assert torch.equal(on_gpu(scale, x.to(device), factor=2.0, variant="vec4").cpu(), x * 2)
    assert torch.equal(scale(x.to(device).t()[1:, 1:]).cpu(), x.t()[1:, 1:])
    with pytest.raises(wg.NoVariantError, match="float64"), wg.options(fallback="allow"):
        scale(x.double().to(device))
    with pytest.raises(wg.WebGPUError, match="has no gradient"):
        scale(x.requires_grad_()).sum().backward()


def test_a_whole_float_counts_as_an_integer_only_where_one_is_needed(edited):
    scale = edited(
        ('{"default": 256}', '{"default": 256.0}, "HALVES": {"default": 2.0}'),
        ("@workgroup_size(WORKGROUP_SIZE)", "@workgroup_size({{ tunables.WORKGROUP_SIZE }})"),
        (
            "params.factor;",
            "array<f32, {{ tunables.HALVES }}>(1 / {{ tunables.HALVES }}, 0)[0] * params.factor;",
        ),
        prefix="{% for _ in range(tunables.HALVES) %}{% endfor %}",
    )
    assert scale(torch.ones(300), factor=3).tolist() == [1.5] * 300


@pytest.mark.parametrize("default", ['"1.5"', '{"a": 1}'])
def test_a_default_that_is_no_number_is_named(edited, default):
    with pytest.raises(wg.WebGPUError, match=r"attributes\.factor: the default is .*expected a number"):
        edited(('{"default": 1.0}', f'{{"default": {default}}}'))


def test_our_manifests_run_with_every_tunable_written_as_a_float(tmp_path):
    for path in (ROOT / "specs").glob("*.json"):
        manifest = json.loads(path.read_text())
        manifest["tunables"] = json.loads(json.dumps(manifest.get("tunables", {})), parse_int=float)
        (tmp_path / path.name).write_text(json.dumps(manifest))

    def work(x):
        attended = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        return x @ x.mT, x[0, :1] @ x[0].mT, attended, x.cumsum(1), x.softmax(1), x.sort().values, x + x

    with wg.options(specs=tmp_path):
        check_on_device(work, torch.randn(2, 40, 16))


def test_a_kernel_joins_compiled_graphs(edited):
    scale = edited(('"Scale"', '"TimesTwo"'))
    assert scale is ops.times_two
    assert check_compiled(lambda x: scale(x + 1, factor=2).relu(), torch.randn(8)) == [
        "elementwise",
        "times_two",
        "elementwise",
    ]
    run = torch.compile(lambda x: scale(x, factor=3), backend="aot_eager", fullgraph=True)
    for length in (3, 4):
        torch._dynamo.mark_dynamic(x := torch.randn(length), 0)
        assert torch.equal(run(x), x * 3)


def test_an_edited_kernel_leaves_the_older_one_as_it_was(edited):
    older = edited(('"Scale"', '"Edited"'))
    with pytest.warns(UserWarning, match="becomes edited_2"):
        newer = edited(('"Scale"', '"Edited"'), ("* params", "+ params"))
    assert (older(torch.ones(1), factor=3).item(), newer(torch.ones(1), factor=3).item()) == (3, 4)


def test_a_whole_number_may_have_a_point(edited):
    assert wg.explain(edited(('"priority": 10', '"priority": -10.0')), torch.ones(4)).variant == "scalar"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_a_bom_and_crlf_change_nothing(tmp_path, encoding):
    for source in SCALE.iterdir():
        (tmp_path / source.name).write_text(source.read_text(), encoding=encoding, newline="\r\n")
    kernels = [wg.load_kernel(folder / "scale.json") for folder in (SCALE, tmp_path)]
    assert len({wg.explain(kernel, torch.ones(4)).shaders for kernel in kernels}) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"priority"', '"priorty"', "variants[0].priorty: unknown key 'priorty'; did you mean 'priority'?"),
        ("count % 4", "cuont % 4", "variants[0].when[0]: unknown name 'cuont'; did you mean 'count'?"),
        ("attrs.factor", "attrs.facter", "did you mean 'factor'?"),
        ("count % 4", "count %% 4", "variants[0].when[0]: bad expression"),
        ("count % 4", "count | absolute", "unknown filter 'absolute'"),
        ('"numel(shapes.x)"', '"half * 2", "half": "count / 2"', "form a cycle"),
        ('"scale.wgsl', '"missing.wgsl', "passes[0].shader: no template 'missing.wgsl.jinja'"),
        ('"scale.wgsl.jinja', '"../pyproject.toml', "no template"),
        ("{{ DISPATCH_FOLD_WIDTH", "{{ DISPATCH_FOLD_WITH", "did you mean 'DISPATCH_FOLD_WIDTH'?"),
        ("{{ DISPATCH_FOLD_WIDTH }}", "{% if %}", "scale.wgsl.jinja, line 7"),
        ('"priority": 10', '"priority": 10, "priority": 1', "'priority' is there twice"),
        ('"name": "Scale",', '"name": "Scale"', "line 3"),
        (', "shape": "shapes.x"', "", "outputs.y: the key 'shape' is missing"),
        ('"Scale"', "[" * 70 + "]" * 70, "deeper than the limit of 64"),
        ("count % 4", "-" * 70 + "count", "deeper than the limit of 64"),
        ('"Scale"', '"' + "a" * 2**20 + '"', "past the limit of 1,048,576"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_reported_at_load(edited, old, new, message):
    with pytest.raises(wg.WebGPUError, match=r"scale\.json.*" + re.escape(message)):
        edited((old, new))


@pytest.mark.kernels
def test_a_shader_error_shows_the_rendered_line(edited):
    scale = edited(("{{ DISPATCH_FOLD_WIDTH }}u", "{{ DISPATCH_FOLD_WIDTH }}u + missing"))
    with pytest.raises(wg.WebGPUError, match=r"65535u \+ missing"), wg.options(fallback="allow"):
        scale(torch.ones(4))


@pytest.mark.kernels
def test_a_shader_that_outgrows_its_binding_loses_no_other_work(edited):
    scale, queued = edited(('"$element"}', '"$element", "length": 9999}')), torch.ones(4, device="webgpu")
    with pytest.raises(wg.WebGPUError, match="does not fit its bindings"):
        scale(queued)
    assert queued.tolist() == [1] * 4


@pytest.mark.parametrize(
    "text",
    [
        "{{ ''.__class__ }}",
        "{{ numel.__globals__ }}",
        "{{ range(3)['__class__'] }}",
        "{{ '{0.__class__}'.format(1) }}",
        "{{ self._TemplateReference__context.environment }}",
        "{% include '../scale.json' %}",
        "{% include 'sc' ~ 'ale.json' %}",
        "{% include 'scale.wgsl.jinja' %}",
        "{{ 'a' * 10**10 }}",
        "{{ 9 ** 99 ** 99 }}",
        "{{ (9 ** 80) ** 80 }}",
        "{{ '%999999999d' % 1 }}",
        "{{ 'a' | center(10**10) }}",
        "{{ ('a' * 10**5) | replace('a', 'a' * 10**5) }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='ab') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=1) %}{% for i in range(60) %}{% set n.s = [n.s, n.s] %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_reaches_no_python_no_other_file_and_no_endless_work(edited, text):
    with pytest.raises(wg.WebGPUError, match=r"scale\.json"):
        edited(prefix=f"// {text}\n")(torch.ones(4))


def test_text_is_checked_and_never_becomes_code(edited):
    constraint = '"attributeConstraints": {"sign": {"required": true, "values": ["*", "+"]}}, "tunables"'
    kernel = edited(('"tunables"', constraint), ("* params", "{{ attrs.sign }} params"))
    assert kernel(torch.ones(1), sign="+").item() == 2
    with pytest.raises(wg.WebGPUError, match=r"sign is '- 1\.0 \*'; expected one of"):
        kernel(torch.ones(1), sign="- 1.0 *")


def test_a_manifest_in_the_older_dialect_with_narrow_types_loads(tmp_path):
    manifest = {
        "name": "Twice",
        "inputs": [{"role": "X", "dtype": "T"}],
        "outputs": [{"role": "Y", "dtype": "T", "shape": "shapes.X"}],
        "typeConstraints": {"T": ["uint8", "int8"]},
        "variants": [{"id": "only", "passes": [{
            "source": {"shader": "twice.wgsl"}, "bindings": ["X", "Y"], "dispatch": {"x": "numel(shapes.X)"},
        }]}],
    }  # fmt: skip
    (tmp_path / "twice.json").write_text(json.dumps(manifest))
    (tmp_path / "twice.wgsl").write_text(
        "{{ env.wgsl.resourceDeclarations }}\n"
        "@compute @workgroup_size(1) fn main(@builtin(workgroup_id) id: vec3u) { Y[id.x] = 2 * X[id.x]; }"
    )
    twice, x = wg.load_kernel(tmp_path / "twice.json"), torch.tensor([-100, 3, 127], dtype=torch.int8)
    shutil.rmtree(tmp_path)  # What was loaded stays.
    assert twice(x).tolist() == twice(x.to("webgpu")).tolist() == (x * 2).tolist()


def heir(folder, name="twice", base="scale", like="scalar"):
    manifest = json.loads((SCALE / "scale.json").read_text())
    manifest = {key: manifest[key] for key in ("inputs", "outputs")} | {
        "name": name.title(),
        "extends": {"manifest": base},
        "attributes": {"factor": {"default": 2.0}},
        "variants": [{"id": "scalar", "like": like}],
    }
    shutil.copytree(SCALE, folder, dirs_exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(manifest))
    return folder / f"{name}.json"


def test_a_manifest_takes_variants_from_the_one_that_it_extends(tmp_path):
    assert on_gpu(wg.load_kernel(heir(tmp_path)), torch.ones(4), variant="scalar").tolist() == [2.0] * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [({"base": "absent"}, "no absent.json"), ({"like": "vec8"}, "vec8"), ({"base": "circle"}, "4 ancestors")],
)
def test_a_broken_inheritance_is_named(tmp_path, options, words):
    heir(tmp_path, "circle", "twice")
    with pytest.raises(wg.WebGPUError, match=words):
        wg.load_kernel(heir(tmp_path, **options))
