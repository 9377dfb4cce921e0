"""Our kernels run without bounds checks, so each must keep to its tensors by itself."""

import functools

import pytest
import torch
from support import OPS, ops, oracles, require_variant, samples, variants_of

import torch_webgpu_ops as wg
from torch_webgpu_ops.planner.manifest.catalog import builtin_manifest
from torch_webgpu_ops.runtime import executor

pytestmark = [pytest.mark.kernels, pytest.mark.dawn]

GUARD = 1 << 16
POISON = 0xFF  # NaN in every float type, so it survives even a product with zero.


def run_between_guards(guarded, gpu, call, table, is_timed, host):
    """Stands in for the executor, with poison up to each tensor's first and last byte."""
    transfers = {step.staged.slot: step for stage in call.stages for step in stage.transfers}
    images, contents, buffers = {}, {}, {}
    for place, size in enumerate(call.scratch, len(table)):
        images[place] = torch.full((2 * GUARD + size,), POISON, dtype=torch.uint8)
        if place in transfers:
            is_upload, part, staged = transfers[place]
            content = images[place][GUARD:-GUARD].view(host[part.slot].dtype)
            contents[place] = content.as_strided(staged.shape, staged.strides)
            if is_upload:
                contents[place].copy_(host[part.slot])
        buffers[place] = gpu.pool.acquire(images[place].nbytes)
        gpu.staging.upload(images[place], buffers[place].handle)
    handles = {place: buffer.handle for place, buffer in buffers.items()}
    for launch in call.launches:
        windows = tuple(window._replace(start=window.start + GUARD) for window in launch.windows)
        gpu.stream.enqueue([gpu.kernels.bind(launch._replace(windows=windows), handles)])
    gpu.staging.download([(handles[place], 0, image) for place, image in images.items()])
    for image in images.values():
        assert bool((image[:GUARD] == POISON).all() and (image[-GUARD:] == POISON).all())
    for place, (is_upload, part, _) in transfers.items():
        if not is_upload:
            host[part.slot].copy_(contents[place])
    guarded.append(call)
    return call.program.kernels


@pytest.mark.parametrize(("op", "variant"), variants_of(builtin_manifest, OPS))
def test_no_kernel_writes_outside_its_output_or_uses_what_is_outside_its_inputs(
    op, variant, monkeypatch, request
):
    require_variant(variant)
    guarded = []
    monkeypatch.setattr(executor, "run", functools.partial(run_between_guards, guarded))
    with wg.options(variant=variant.id), wg.trace() as calls:
        for args, kwargs in getattr(samples, op)():
            if wg.explain(op, *args, **kwargs).variant:
                getattr(oracles, f"check_{op}")(getattr(ops, op)(*args, **kwargs), *args, **kwargs)
                if wg.adapter_info().backend == "dawn" and not request.config.getoption("--thorough"):
                    break
    assert {call.variant for call in calls} == {variant.id}
    assert len(guarded) == len(calls)
