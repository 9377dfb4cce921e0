"""The options that both benchmarks take."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    only: str = ""
    runners: str = ""
    baseline: Path | None = None
    baseline_backends: tuple[str, ...] = ("dawn",)
    jobs: int = 1
    timeout: float = 300
    json: Path | None = None
    allow_software: bool = False  # For tests of the benchmarks themselves, so it has no option.


def make_parser(program: str, description: str, example_runners: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=program, description=description)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="run the rows whose names match")
    add(
        "--runners",
        default="",
        metavar="REGEX",
        help=f"run these, as in {example_runners}; the peer that checks results always runs",
    )
    add("--baseline", type=Path, metavar="DIR", help="also time the checkout in DIR, as 'dawn-before'")
    add("--baseline-backends", nargs="+", choices=("dawn", "wgpu"), default=["dawn"], help="default: dawn")
    add("--jobs", type=int, default=os.cpu_count() or 1, metavar="N", help="workers that prepare at once")
    add("--timeout", type=float, default=Settings.timeout, metavar="SECONDS", help="for a worker's one step")
    add("--json", type=Path, metavar="FILE", help="write all figures here, after each row")
    return parser


def settings(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Settings:
    if args.baseline and not (args.baseline / "torch_webgpu_ops").is_dir():
        parser.error(f"--baseline: {args.baseline} holds no torch_webgpu_ops folder")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    return Settings(
        only=args.only,
        runners=args.runners,
        baseline=args.baseline and args.baseline.resolve(),
        baseline_backends=tuple(args.baseline_backends),
        jobs=args.jobs,
        timeout=args.timeout,
        json=args.json,
    )
