"""Times this package beside its peers, through its public API only.

`python -m benchmarks` times the ops, `python -m benchmarks.models` whole models and the host's costs, and
`python -m benchmarks.report` prints saved results. Each takes `--help`.
"""
