"""Gives a temporary a new storage where it is overwritten whole, as by `x /= total`.

The other passes move only the work of a storage's sole writer.
"""

from dataclasses import replace

from .flow import Flow


def rename_overwritten(flow: Flow) -> None:
    for place in list(flow.steps):
        step = flow.steps[place]
        if not step.job or len(step.job.stores) > 1:
            continue
        (store,) = step.job.stores
        old = store.view.slot
        if store.scatter or store.combines or min(flow.writers[old], default=place) == place:
            continue
        if flow.is_whole_temporary(store.view):
            new = flow.add_storage(flow.sizes[old])
            for later in [at for at in flow.users(old) if at > place]:
                flow.put(later, flow.steps[later].renamed({old: new}))
            job = replace(step.job, stores=(replace(store, view=store.view._replace(slot=new)),))
            outputs = tuple(view._replace(slot=new) for view in step.outputs)
            flow.put(place, replace(step, jobs=(job,), outputs=outputs))
