"""Counts the entries of torch's OpInfo that stay on the GPU in float32, and names any that are wrong."""

import itertools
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
from support.parity import Mismatch, compare_with_cpu
from test_opinfo import comparable

SAMPLES = 5
# Their values are random or unset, so only their shapes can be compared.
UNCOMPARABLE = """
    rand empty dropout normal uniform bernoulli multinomial exponential cauchy geometric rrelu resize
    fractional_max_pool scaled_dot_product_attention multi_head_attention _lowrank
""".split()


def verdict(info) -> str:
    function = comparable(info, info.op)
    if any(word in info.name for word in UNCOMPARABLE):

        def function(*args, **kwargs):
            results = info.op(*tree_map_only(torch.Tensor, torch.clone, args), **kwargs)
            return tree_map_only(torch.Tensor, lambda own: own.new_zeros(own.shape), results)

    for sample in itertools.islice(info.sample_inputs_func(info, "cpu", torch.float32, False), SAMPLES):
        with wg.trace() as calls:
            try:
                compare_with_cpu(function, sample.input, *sample.args, **sample.kwargs)
            except (Mismatch, RuntimeError) as fault:
                if all(call.variant for call in calls):
                    return "wrong" if str(fault).startswith("value") else "refused"
        if not all(call.variant for call in calls):
            return "falls back"
    return "on the GPU"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    wg.register_device()
    entries, names = [i for i in op_db if torch.float32 in i.supported_dtypes("cpu")], defaultdict(list)
    for info in tqdm(entries, disable=None):
        names[verdict(info)].append(info.full_name)
    for kind, own in names.items():
        print(f"{kind}: {len(own)} of {len(entries)}", *([] if kind == "on the GPU" else own))
    sys.exit("wrong" in names)
