"""Say which variant a call would run, and why the others lose.

Exits with 1 if it would fall back to torch. For example:

  torch-webgpu explain fused_matmul 1x4096 4096x4096 trans_b=true --dtype float16
  torch-webgpu explain bitshift 1024:uint8 scalar:uint8 LEFT --wgsl
  torch-webgpu explain scale.json 1000 factor=2
"""

import argparse
from dataclasses import asdict

from ..errors import InvalidArgumentError, unknown
from ..ops.explanation import explain
from ..ops.registry import name_of
from ..ops.user_kernel import load_kernel
from ..runtime.custom_ops import OPS, public_names
from ..runtime.settings import options
from .arguments import Report, add_call_arguments, parse_call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", help=f"one of {', '.join(public_names())}, or the path of a manifest")
    add_call_arguments(parser)
    parser.add_argument("--wgsl", action="store_true", help="print the shaders too")
    parser.add_argument("--variant", help="force this variant")
    parser.add_argument("--specs", metavar="FOLDER", help="manifests that replace ours")


def run(args: argparse.Namespace) -> Report:
    name = name_of(load_kernel(args.op)) if args.op.lower().endswith(".json") else args.op
    if name not in OPS:
        raise InvalidArgumentError(unknown("op", name, public_names()))
    positional, keywords = parse_call(name, args.arguments, args.dtype)
    with options(variant=args.variant, specs=args.specs):
        explanation = explain(name, *positional, **keywords)
    report = {"ok": explanation.variant is not None, **asdict(explanation), "summary": repr(explanation)}
    return report if args.wgsl else report | {"shaders": []}


def as_text(report: Report) -> str:
    return "\n\n".join([report["summary"], *report["shaders"]])
