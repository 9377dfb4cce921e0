"""Passes that turn a list of steps into a shorter one with the same effect. Each has a file."""

from ..graph import Graph
from ..step import Step
from .dead import drop_dead_work
from .flow import Flow
from .forward import forward_copies
from .in_place import write_in_place
from .inline import inline_into_elementwise, inline_producers
from .input_ports import fill_input_ports, fill_ports_with_norms
from .merge import merge_small_steps
from .output_ports import fill_output_ports
from .overwrites import rename_overwritten

_PASSES = (
    rename_overwritten,
    drop_dead_work,
    inline_into_elementwise,
    inline_into_elementwise,  # A shared producer may have become cheap by taking in its own.
    forward_copies,
    drop_dead_work,
    write_in_place,
    fill_output_ports,  # It precedes the inputs', because a kernel stores each element only once.
    fill_input_ports,
    inline_producers,  # It comes late, because a reduction computes what it takes in once for each phase.
    fill_ports_with_norms,  # Only now is a norm one job.
    drop_dead_work,
    merge_small_steps,
)


def fuse(graph: Graph, kept: set[int], doubted: frozenset[str] = frozenset()) -> list[Step]:
    """Returns the fused steps. `kept` are the storages that others see afterwards.

    Planning every candidate would be slow, so only those for the `doubted` manifests are planned.
    """
    flow = Flow(graph, kept, doubted)
    for rewrite in _PASSES if len(graph.steps) > 1 else [drop_dead_work]:
        rewrite(flow)
    return list(flow.steps.values())
