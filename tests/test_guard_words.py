"""Dawn runs without bounds checks, so every kernel must keep to its tensors by itself."""

import dataclasses

import oracles
import pytest
import samples
import torch
from support import ops, require_variant, variants_of

import torch_webgpu_ops as wg
from torch_webgpu_ops.planner.catalog import builtin_manifest
from torch_webgpu_ops.planner.plan import Window
from torch_webgpu_ops.runtime import execute
from torch_webgpu_ops.runtime.planning import torch_dtype

pytestmark = pytest.mark.kernels

GUARD = 1 << 16
POISON = 0xFF  # NaN in every float type, so it survives even a product with zero.


def behind_guard(binding):
    return (
        dataclasses.replace(binding, start=binding.start + GUARD) if isinstance(binding, Window) else binding
    )


def run_between_guards(gpu, plan, tensors):
    """Stands in for the usual round trip, with poison up to each tensor's first and last byte."""
    passes = [dataclasses.replace(p, bindings=tuple(map(behind_guard, p.bindings))) for p in plan.passes]
    images, buffers = {}, {}
    for index, layout in enumerate(plan.tensors):
        if layout is not None:
            dtype = torch_dtype(layout.dtype)
            image = torch.full((2 * GUARD + layout.span * dtype.itemsize,), POISON, dtype=torch.uint8)
            content = image[GUARD:-GUARD].view(dtype).as_strided(layout.shape, layout.strides)
            if index < len(plan.inputs):
                content.copy_(tensors[index])
            images[index], buffers[index] = (image, content), gpu.pool.acquire(image.nbytes)
            gpu.staging.upload(image, buffers[index].handle)
    handles = [buffers[index].handle if index in buffers else None for index in range(len(plan.tensors))]
    gpu.stream.enqueue(gpu.kernels.bind(dataclasses.replace(plan, passes=tuple(passes)), handles))
    gpu.staging.download([(handles[index], 0, image) for index, (image, _) in images.items()])
    for image, _ in images.values():
        assert bool((image[:GUARD] == POISON).all() and (image[-GUARD:] == POISON).all())
    return [images[len(plan.inputs) + index][1].clone() for index in range(len(plan.outputs))]


@pytest.mark.parametrize(("op", "variant"), variants_of(builtin_manifest))
def test_no_kernel_writes_outside_its_output_or_uses_what_is_outside_its_inputs(op, variant, monkeypatch):
    require_variant(variant)
    monkeypatch.setattr(execute, "run_on_host_tensors", run_between_guards)
    with wg.options(variant=variant.id), wg.trace() as calls:
        for args, kwargs in getattr(samples, op)():
            if wg.explain(op, *args, **kwargs).variant:
                getattr(oracles, f"check_{op}")(getattr(ops, op)(*args, **kwargs), *args, **kwargs)
    assert {call.variant for call in calls} == {variant.id}
