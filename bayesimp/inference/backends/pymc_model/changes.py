"""Detects a change to a PyMC model, which the library's own samplers would not see."""

from collections.abc import Mapping
from typing import Any

import pymc as pm

from bayesimp.errors import ModelError, format_name_list

type Structure = Mapping[str, tuple[Any, ...]]


def record_structure(model: pm.Model) -> Structure:
    """The objects that define each of the model's variables, to be compared by identity."""
    return {
        name: (
            variable,
            model.rvs_to_values.get(variable),
            model.rvs_to_transforms.get(variable),
            model.rvs_to_initial_values.get(variable),
        )
        for name, variable in model.named_vars.items()
    }


def check_structure(model: pm.Model, recorded: Structure) -> None:
    """Raise ModelError if a variable was added, removed or changed since `recorded`."""
    current = record_structure(model)
    changed = [
        name
        for name in {**current, **recorded}
        if list(map(id, current.get(name, ()))) != list(map(id, recorded.get(name, ())))
    ]
    if changed:
        raise ModelError(
            f"model.pymc was changed ({format_name_list(map(repr, changed))}), and "
            "this method would ignore the change. Sample the changed model with pm.sample, or "
            "discard the change with `del model.pymc`. model.build_pymc() gives a separate copy "
            "to extend."
        )
