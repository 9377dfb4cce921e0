"""Declares, for a copy of one of our older manifests, what fusion used to assume from the op's name."""

from dataclasses import replace

from .manifest import Manifest


def migrated(manifest: Manifest) -> Manifest:
    inputs, outputs = manifest.inputs, manifest.outputs
    if any(tensor.port for tensor in (*inputs, *outputs)):
        return manifest
    if manifest.name == "FusedMatMul" and "jobs" in manifest.attributes and manifest.templates.fill_ports:
        outputs = tuple(replace(tensor, port=True) for tensor in outputs)  # It took an epilogue as `jobs`.
    if (manifest.domain, manifest.name) == ("torch_webgpu_ops", "Attention"):
        inputs = tuple(replace(t, grouped_axis=1) if t.name in ("key", "value") else t for t in inputs)
    return replace(manifest, inputs=inputs, outputs=outputs)
