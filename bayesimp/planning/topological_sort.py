"""A stable topological order of the columns of a joint model."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from bayesimp.errors import ModelError


def sort_topologically(parents: Mapping[str, Collection[str]]) -> list[str]:
    """The keys in their own order, except that each follows its parents."""
    sorter = TopologicalSorter({n: [p for p in ps if p in parents] for n, ps in parents.items()})
    try:
        sorter.prepare()
    except CycleError as error:
        raise ModelError(
            f"The formulas and order form a cycle: {' -> '.join(error.args[1])}. "
            "Each variable may be regressed only on those before it: break one of these links."
        ) from None
    rank = {name: index for index, name in enumerate(parents)}
    ready: list[str] = []
    ordered = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=rank.__getitem__)
        ordered.append(ready.pop(0))
        sorter.done(ordered[-1])
    return ordered
