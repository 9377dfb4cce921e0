"""Counts the entries of torch's OpInfo that stay on the GPU in a dtype, and names the others."""

import argparse
import itertools
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

import torch_webgpu_ops as wg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from conformance.test_opinfo import comparable
from support.parity import Mismatch, compare_with_cpu

SAMPLES = 5
# Their values are random or unset, so only their shapes can be compared.
UNCOMPARABLE = """
    rand empty dropout normal uniform bernoulli multinomial exponential cauchy geometric rrelu resize
    fractional_max_pool scaled_dot_product_attention multi_head_attention _lowrank
""".split()


def verdict(info, dtype) -> tuple[str, str]:
    """Returns what becomes of the entry, and why."""
    function = comparable(info, info.op)
    if any(word in info.name for word in UNCOMPARABLE):

        def function(*args, **kwargs):
            results = info.op(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs)
            return tree_map_only(torch.Tensor, lambda own: own.new_zeros(own.shape), results)

    for sample in itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), SAMPLES):
        with wg.trace() as calls:
            try:
                compare_with_cpu(function, sample.input, *sample.args, **sample.kwargs)
            except (Mismatch, RuntimeError) as fault:
                if all(call.variant for call in calls):
                    return "wrong" if str(fault).startswith("value") else "refused", str(fault)
        for call in calls:
            if not call.variant:
                return "falls back", f"{call.op}: {call.reason}"
    return "on the GPU", ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", nargs="?", default="float32")
    parser.add_argument("--only", default="", help="a regular expression for the entries' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    wg.register_device()
    dtype, found = getattr(torch, options.dtype), defaultdict(list)
    entries = [
        i for i in op_db if dtype in i.supported_dtypes("cpu") and re.search(options.only, i.full_name)
    ]
    for info in tqdm(entries, disable=None):
        kind, cause = verdict(info, dtype)
        found[kind].append(f"\n  {info.full_name}: {cause.partition(chr(10))[0][:150]}" if cause else "")
    for kind, lines in found.items():
        print(f"{kind}: {len(lines)} of {len(entries)}", *lines, sep="")
    sys.exit("wrong" in found)
