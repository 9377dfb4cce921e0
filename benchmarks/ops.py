"""Runs the op rows for every contender that this machine has."""

import functools
import itertools
import platform
import sys
from collections.abc import Sequence
from typing import Any

import torch

import torch_webgpu_ops as wg
from torch_webgpu_ops.gpu.native import Copy
from torch_webgpu_ops.ops.registry import OPS
from torch_webgpu_ops.runtime.host import uploaded_layouts
from torch_webgpu_ops.runtime.planning import cached_plan
from torch_webgpu_ops.spec.catalog import builtin_manifest

from .contenders import OrtCpu, OrtWebGpu, Ours, TorchCpu, TorchCuda, Unsupported
from .timing import median_seconds, queued_seconds
from .workloads import SINGLE, TINY_ADD, Workload, grid_sample, is_right, matmul, ngram

Report = dict[str, Any]
OURS = ("wgpu", "dawn")


def find_contenders() -> dict[str, Any]:
    makers: dict[str, Any] = {name: functools.partial(Ours, name) for name in OURS}
    makers |= {"ort-webgpu": OrtWebGpu, "cpu": TorchCpu, "ort-cpu": OrtCpu}
    if torch.cuda.is_available():
        makers["cuda"] = TorchCuda
    contenders = {}
    for name, make in makers.items():
        try:
            contenders[name] = make()
        except (ImportError, wg.WebGPUError) as fault:
            print(f"left out {name}: {fault}", file=sys.stderr)
    return contenders


def measure_ceilings(ours: Ours) -> Report:
    """The best copy bandwidth that anything here reaches, and CUDA's rate on a large product."""
    size, gpu = 256 << 20, ours.gpu
    source, target = gpu.pool.acquire(size), gpu.pool.acquire(size)
    gpu.staging.upload(torch.randn(size // 4), source.handle)
    copy = [Copy(source.handle, 0, target.handle, 0, size)]
    seconds = queued_seconds(lambda: gpu.stream.enqueue(copy), gpu.synchronize)
    flops = {}
    if torch.cuda.is_available():
        values = torch.randn(8192, 8192, device="cuda")
        copy_on_cuda = functools.partial(torch.empty_like(values).copy_, values)
        seconds = min(seconds, queued_seconds(copy_on_cuda, torch.cuda.synchronize))
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            product = functools.partial(torch.mm, values.to(dtype), values.to(dtype))
            flops[str(dtype)] = 2 * 8192**3 / queued_seconds(product, torch.cuda.synchronize)
    return {"bytes_per_second": 2 * size / seconds, "flops": flops}


def measure_planning(ours: Ours) -> Report:
    """The slowest op's time to find a cached plan, and to plan a shape that it has not seen."""
    cached, fresh = [], []
    for row in (TINY_ADD, matmul(8, 64, 64, SINGLE), grid_sample((1, 4, 8, 8), "bilinear"), ngram(1, 1)):
        manifest, request = builtin_manifest(row.op), OPS[row.op].request(*row.make(), **row.kwargs)
        sizes = itertools.count(2)

        def plan(tensors: Sequence[Any], manifest: Any = manifest, attrs: Any = request.attrs) -> None:
            cached_plan(manifest, ours.gpu.profile, uploaded_layouts(manifest, tensors), attrs)

        def plan_new_shape(request: Any = request, sizes: Any = sizes) -> None:
            first, *others = request.tensors
            shape = [*first.shape[:-1], next(sizes)]
            if request.op in ("add", "fused_matmul"):  # Their last axes are tied to the other operand's.
                shape = [shape[-1], first.shape[-1]]
            plan([torch.empty(shape, dtype=first.dtype, device="meta"), *others])

        cached.append(median_seconds(functools.partial(plan, request.tensors)))
        fresh.append(median_seconds(plan_new_shape))
    return {"cached": max(cached), "new_shape": max(fresh)}


def measure_scaling(ours: Ours) -> Report:
    """How many times the time and the GPU memory grow from an add of 64 MB to one of 640 MB, CPU to CPU."""
    costs, pool = [], ours.gpu.pool
    for count in (16_000_000, 160_000_000):
        tensor = torch.ones(count)
        pool.empty()
        seconds = ours.round_trip(TINY_ADD, [tensor, tensor]).seconds
        costs.append((seconds, pool.reserved_bytes))
    return {"time": costs[1][0] / costs[0][0], "memory": costs[1][1] / costs[0][1]}


def measure_row(row: Workload, contenders: dict[str, Any], ceilings: Report, ways: Sequence[str]) -> Report:
    torch.manual_seed(0)
    tensors = row.make()
    exact = row.exact(*tensors)
    moved = sum(tensor.nbytes for tensor in tensors) + exact.numel() * tensors[0].element_size()
    peak = ceilings["flops"].get(str(tensors[0].dtype), float("inf"))
    floor = max(moved / ceilings["bytes_per_second"], row.flops / peak)
    report: Report = {"name": row.name, "in_table": row.in_table, "floor": floor, "variants": {}, "wrong": []}
    for way in ways if row.in_table else ["resident"]:
        report[way] = {}
        for name, contender in contenders.items():
            wanted = name in OURS or (row.in_table and (name != "ort-cpu" or row.op == "ngram_hash_mapping"))
            if not wanted or not hasattr(contender, way):
                continue
            try:
                timed = getattr(contender, way)(row, tensors)
            except (Unsupported, NotImplementedError, wg.NoVariantError):
                continue
            report[way][name] = timed.seconds
            if timed.variant:
                report["variants"][name] = timed.variant
            if not is_right(timed.result, exact):
                report["wrong"].append(name)
    return report


def require_hardware(found: Sequence[Ours]) -> Ours:
    if not found or found[0].gpu.info.is_software:
        sys.exit("No hardware GPU was found, and a software adapter's times say nothing about speed.")
    return found[0]


def describe_machine(ours: Ours) -> Report:
    cpu = f"{platform.machine()}, {torch.get_num_threads()} threads"
    return {"gpu": ours.gpu.info.name, "cpu": cpu, "torch": torch.__version__}


def run(rows: Sequence[Workload], ways: Sequence[str]) -> Report:
    contenders = find_contenders()
    ours = require_hardware([contenders[name] for name in OURS if name in contenders])
    report: Report = describe_machine(ours) | {
        "ceilings": measure_ceilings(ours),
        "planning": measure_planning(ours),
        "scaling": measure_scaling(ours),
        "rows": [],
    }
    for index, row in enumerate(rows, 1):
        print(f"[{index}/{len(rows)}] {row.name}", file=sys.stderr, flush=True)
        report["rows"].append(measure_row(row, contenders, report["ceilings"], ways))
    return report
