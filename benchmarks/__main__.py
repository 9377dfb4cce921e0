"""Times the five ops beside ONNX Runtime WebGPU and torch, and checks every result."""

import argparse
import json
import re
import sys
from pathlib import Path

from . import ops, report
from .workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", default="", metavar="REGEX", help="run the rows whose names match")
parser.add_argument("--resident", action="store_true", help="skip the times with CPU tensors in and out")
parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures here")
parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios to ORT WebGPU here")
args = parser.parse_args()

rows = [row for row in WORKLOADS if re.search(args.only, row.name)]
results = ops.run(rows, ["resident"] if args.resident else ["resident", "round_trip"])
if args.json:
    args.json.write_text(json.dumps(results, indent=1))
print(report.markdown(results))
if args.chart:
    report.draw_chart(results, args.chart)
if wrong := [row["name"] for row in results["rows"] if set(row["wrong"]) & set(ops.OURS)]:
    sys.exit(f"Our results are wrong in: {', '.join(wrong)}")
