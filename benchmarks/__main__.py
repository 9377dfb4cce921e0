"""Times single ops beside ONNX Runtime WebGPU and torch, and checks every result."""

from pathlib import Path

from . import command_line
from .ops import run, tables
from .ops.rows import all_rows

parser = command_line.make_parser("python -m benchmarks", __doc__, "'dawn|cuda'")
parser.add_argument("--resident", action="store_true", help="skip the times with CPU tensors in and out")
parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios to ORT WebGPU here")
args = parser.parse_args()

results = run.run(all_rows, command_line.settings(parser, args), args.resident)
print(tables.markdown(results), flush=True)
if args.chart:
    tables.draw_chart(results, args.chart)
results.exit_on_faults()
