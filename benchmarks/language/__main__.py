"""Times `wg.load_gguf(file).generate()` beside llama.cpp on the same files, and checks our tokens.

The weights are random, at the real models' sizes. The files take 21 GB. What a step, a call and
a new process cost is timed too, and so is a compiled SmolLM2 beside eager CUDA.
"""

from pathlib import Path

from .. import budgets, command_line
from ..models import tables as model_tables
from . import run, tables
from .rows import TASKS, compiled_rows

parser = command_line.make_parser("python -m benchmarks.language", __doc__, "'dawn'")
parser.add_argument("tools", type=Path, help="the folder with llama.cpp's programs")
parser.add_argument("folder", type=Path, help="where the GGUF files are written and kept")
args = parser.parse_args()
for program in ("llama-bench", "llama-batched-bench", "llama-quantize"):
    if not list(args.tools.glob(f"{program}*")):
        parser.error(f"{args.tools} holds no {program}")
results = run.run(TASKS, args.folder, args.tools, command_line.settings(parser, args), compiled_rows)
print("\n\n".join(filter(None, (part.markdown(results) for part in (tables, model_tables, budgets)))))
results.exit_on_faults()
