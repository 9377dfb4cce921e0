"""Times whole models on the "webgpu" device, eager and compiled, beside eager CUDA, and checks every result.

The weights are random, at the real models' sizes. The rows named "host" time Python's share of small ops.
"""

from .. import budgets, command_line
from . import run, tables
from .rows import all_rows

parser = command_line.make_parser("python -m benchmarks.models", __doc__, "'dawn compiled|cpu eager'")
results = run.run(all_rows, command_line.settings(parser, parser.parse_args()))
print(tables.markdown(results), budgets.markdown(results), sep="\n\n")
results.exit_on_faults()
