"""Times `wg.load_gguf(file).generate()` beside llama.cpp on the same files, and checks our tokens.

The weights are random, at the real models' sizes. The files take 11 GB.
"""

from pathlib import Path

from .. import command_line
from . import run, tables
from .rows import TASKS

parser = command_line.make_parser("python -m benchmarks.language", __doc__, "'dawn'")
parser.add_argument("tools", type=Path, help="the folder with llama-bench and llama-quantize")
parser.add_argument("folder", type=Path, help="where the GGUF files are written and kept")
args = parser.parse_args()
if not list(args.tools.glob("llama-bench*")):
    parser.error(f"{args.tools} holds no llama-bench")
results = run.run(TASKS, args.folder, args.tools, command_line.settings(parser, args))
print(tables.markdown(results))
results.exit_on_faults()
