"""Check a manifest and its templates, and compile its shaders.

Shaders depend on the call, so a few usual shapes are tried, or the one call that is given.
Exits with 1 if anything is faulty. For example:

  torch-webgpu check scale.json
  torch-webgpu check scale.json 3x1000:float16 factor=2
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import InvalidArgumentError, NoAdapterError, NoVariantError
from ..gpu.context import current_gpu
from ..ops.registry import name_of
from ..ops.user_kernel import load_kernel, signature_of
from ..planner.fitting import FittedCall
from ..planner.layout import Layout
from ..planner.manifest.loader import load_manifest
from ..planner.manifest.model import Manifest
from ..planner.profile import DeviceProfile
from ..planner.selection import plan_call
from ..runtime.custom_ops import OPS
from ..runtime.tensors import dtype_name
from .arguments import Report, add_call_arguments, parse_call

_Sample = tuple[tuple[Layout | None, ...], Mapping[str, object]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path)
    add_call_arguments(parser)


def _usual_calls(manifest: Manifest) -> Iterator[_Sample]:
    declared = manifest.attributes.items()
    attrs = {name: item.values[0] for name, item in declared if item.values and item.default is None}
    attrs |= {name: 1 for name, item in declared if item.required and not item.values}
    choices = max(map(len, manifest.types.values()), default=1)
    for choice, rank, size in itertools.product(range(choices), range(1, 6), (8, 7)):
        layouts = []
        for tensor in manifest.inputs:
            dtypes = manifest.types.get(tensor.dtype) or (tensor.dtype,)
            axes = int(tensor.rank.source) if tensor.rank and tensor.rank.source.isdecimal() else rank
            layout = Layout.dense(dtypes[choice % len(dtypes)], [size] * min(axes, 64))
            layouts.append(None if tensor.optional else layout)
        yield tuple(layouts), attrs


def _parsed_call(manifest: Manifest, args: argparse.Namespace) -> _Sample:
    name = name_of(load_kernel(manifest.path))
    positional, keywords = parse_call(name, args.arguments, args.dtype)
    request = OPS[name].request(*positional, **keywords)
    layouts = (None if t is None else Layout.dense(dtype_name(t.dtype), t.shape) for t in request.tensors)
    return tuple(layouts), request.attrs


def run(args: argparse.Namespace) -> Report:
    manifest, gpu = load_manifest(args.manifest), None
    if not manifest.is_builtin:
        signature_of(manifest)
    with contextlib.suppress(NoAdapterError):
        gpu = current_gpu()
    samples = [_parsed_call(manifest, args)] if args.arguments else list(_usual_calls(manifest))
    variants = dict.fromkeys((variant.id for variant in manifest.variants), "not reached by the calls tried")
    profile = gpu.profile if gpu else DeviceProfile()
    for variant, (layouts, attrs) in itertools.product(variants, samples):
        with contextlib.suppress(NoVariantError, InvalidArgumentError):
            if variants[variant].startswith("not"):
                plan = plan_call(FittedCall.fit(manifest, profile, layouts, attrs), variant)
                for launch in plan.launches if gpu else ():
                    current_gpu().kernels.pipeline(launch.shader)
                variants[variant] = "compiles" if gpu else "renders; there is no adapter to compile it"
    return {"ok": True, "manifest": str(args.manifest), "name": manifest.name, "variants": variants}


def as_text(report: Report) -> str:
    lines = (f"  {variant}: {outcome}" for variant, outcome in report["variants"].items())
    return "\n".join([f"{report['manifest']}: ok", *lines])
