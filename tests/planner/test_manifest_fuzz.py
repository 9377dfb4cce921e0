"""Seeded mutations of specs/ load, and plan, or raise one of our errors."""

import contextlib
import json
import random

import pytest
from support import ROOT

import torch_webgpu_ops as wg
from torch_webgpu_ops.planner.fitting import FittedCall
from torch_webgpu_ops.planner.layout import Layout
from torch_webgpu_ops.planner.manifest.loader import load_manifest
from torch_webgpu_ops.planner.profile import DeviceProfile
from torch_webgpu_ops.planner.selection import judge, plan_call

TEXTS = {path.stem: path.read_text() for path in sorted((ROOT / "specs").glob("*.json"))}
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    10**30,
    0.5,
    "",
    "x",
    "$",
    "\0",
    "\ud800",
    [],
    [[]],
    {},
    {"default": {}},
    "1 / 0",
    "9**9**9",
    "shapes",
    "min",
]
CALLS = {
    "add": ("float32", [(4, 8), (8,)], {}),
    "bitshift": ("uint8", [(4, 8), (8,)], {"direction": "LEFT"}),
    "fused_matmul": ("float32", [(5, 8), (8, 8)], {}),
    "grid_sample": ("float32", [(1, 2, 4, 4), (1, 3, 3, 2)], {}),
    "ngram_hash_mapping": (
        "int32",
        [(1, 4), (2,), (1,)],
        {"max_ngram_size": 2, "n_head_per_ngram": 1, "pad_id": 0},
    ),
    "attention": ("float32", [(1, 2, 3, 8)] * 3, {}),
    "sort": ("float32", [(1, 9000)], {"count": 5}),
    "cumsum": ("float32", [(1, 9, 1)], {}),
}
SHARES = 4


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


def mutated(rng, text):
    if rng.random() < 0.15:
        at = rng.randrange(len(text))
        return (
            text[:at].encode()
            + rng.randbytes(rng.randrange(3))
            + text[at + rng.choice([0, 1, 9, len(text)]) :].encode()
        )
    manifest = json.loads(text)
    everywhere = list(places(manifest))
    (parent, key), (other, other_key) = rng.sample(everywhere, 2)
    value, choice = parent[key], rng.randrange(5)
    if choice == 0:
        del parent[key]
    elif choice == 1:
        parent[key] = json.loads(json.dumps(other[other_key]))
    elif choice == 2 and isinstance(value, str) and value:
        at = rng.randrange(len(value))
        parent[key] = value[:at] + rng.choice(["", *"()[]{}.,'|~*%-0 "]) + value[at + 1 :]
    elif choice == 3 and isinstance(parent, dict):
        parent[rng.choice([key[:-1], key + "s", str(other_key), "if"])] = parent.pop(key)
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return json.dumps(manifest).encode()


def try_mutation(seed, path):
    """Returns whether it loaded."""
    rng, manifest = random.Random(seed), None
    op = rng.choice(list(TEXTS))
    path.write_bytes(mutated(rng, TEXTS[op]))
    with contextlib.suppress(wg.WebGPUError):
        manifest = load_manifest(path)
        if op in CALLS:
            dtype, shapes, attrs = CALLS[op]
            call = FittedCall.fit(
                manifest, DeviceProfile(), [Layout.dense(dtype, shape) for shape in shapes], attrs
            )
            judge(call)
            plan_call(call)
    return manifest is not None


@pytest.mark.parametrize("share", range(SHARES))
def test_mutated_manifests_raise_only_our_errors(share, tmp_path, pytestconfig):
    seeds = range(share, pytestconfig.getoption("--fuzz"), SHARES)
    assert {try_mutation(seed, tmp_path / "mutated.json") for seed in seeds} == {False, True}
