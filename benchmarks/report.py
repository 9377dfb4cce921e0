"""Prints the tables for saved results. Where files hold the same cell, the last one counts."""

import argparse
from pathlib import Path

from . import budgets, summary
from .language import tables as language_tables
from .models import tables as model_tables
from .ops import tables as op_tables
from .results import load

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="what --json wrote")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ops' ratios to ORT WebGPU here")
    parser.add_argument("--summary", type=Path, metavar="FILE", help="draw the README's chart here")
    args = parser.parse_args()
    results = load(args.files)
    parts = (tables.markdown(results) for tables in (language_tables, model_tables, budgets, op_tables))
    print("\n\n".join(filter(None, parts)))
    if args.chart:
        op_tables.draw_chart(results, args.chart)
    if args.summary:
        summary.draw(results, args.summary)
