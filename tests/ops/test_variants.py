"""Every variant that this adapter can run is run, and checked."""

import dataclasses

import pytest
from support import (
    FIRST_OPS,
    OPS,
    REFERENCE_MANIFESTS,
    needs_reference_manifests,
    on_gpu,
    ops,
    oracles,
    require_variant,
    samples,
    variants_of,
)

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.context import current_gpu
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest, open_catalog

pytestmark = pytest.mark.kernels


def run_variant(op_name, variant):
    require_variant(variant)
    op, executed = getattr(ops, op_name), 0
    with wg.options(variant=variant.id):
        for args, kwargs in getattr(samples, op_name)():
            if wg.explain(op, *args, **kwargs).variant == variant.id:
                result = on_gpu(op, *args, **kwargs, variant=variant.id)
                getattr(oracles, f"check_{op_name}")(result, *args, **kwargs)
                executed += 1
    assert executed, f"no sample fits {variant.id}, so it never ran"


@pytest.mark.parametrize(("op", "variant"), variants_of(builtin_manifest, OPS))
def test_each_of_our_variants_matches_the_oracle(op, variant):
    run_variant(op, variant)


REFERENCE = (
    variants_of(open_catalog(REFERENCE_MANIFESTS).manifest, FIRST_OPS) if REFERENCE_MANIFESTS.is_dir() else []
)


@needs_reference_manifests
@pytest.mark.parametrize(("op", "variant"), REFERENCE)
def test_each_reference_variant_matches_the_oracle(op, variant, monkeypatch):
    # Some are guarded on 32-wide subgroups. Our shaders assume no width, so narrower ones may claim it.
    profile = current_gpu().profile
    if profile.subgroup_sizes and profile.subgroup_sizes[1] < 32:
        monkeypatch.setattr(current_gpu(), "profile", dataclasses.replace(profile, subgroup_sizes=(32, 32)))
    with wg.options(specs=REFERENCE_MANIFESTS):
        run_variant(op, variant)
