"""What every example prints about its run."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch_webgpu_ops as wg


def report(calls: Iterable[Any], difference: float) -> None:
    print(f"adapter: {wg.adapter_info()}")
    for (op, variant), count in sorted(
        Counter((call.op, call.variant or "fallback") for call in calls).items()
    ):
        print(f"  {op}: {variant} x{count}")
    print(f"largest difference from torch: {difference:.2g}")
