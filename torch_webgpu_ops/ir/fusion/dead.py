"""Drops steps and stores whose results nobody reads."""

from dataclasses import replace

from ..step import Step
from .flow import Flow


def drop_dead_work(flow: Flow) -> None:
    live = set(flow.kept)
    for place, step in reversed(list(flow.steps.items())):
        if step.writes.isdisjoint(live):
            flow.remove(place)
            continue
        if step.job and not step.writes <= live:
            stores = tuple(store for store in step.job.stores if store.view.slot in live)
            step = Step.generated([replace(step.job, stores=stores)], step.sources)
            flow.put(place, step)
        live |= step.reads
