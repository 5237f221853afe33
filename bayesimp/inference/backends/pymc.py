"""Creating PyMC distributions, and reading their names and arguments."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# isort: split
# This import comes first, since it makes PyTensor importable in a read-only home directory.
import bayesimp.inference.backends.pytensor_directory  # noqa: F401

# isort: split
import pymc as pm

# PyMC stores these distributions' rates as scales, and gives a half-normal a location.
_ARGUMENT_CONVERTERS: Mapping[str, Callable[..., tuple[float, ...]]] = {
    "Exponential": lambda scale: (1 / scale,),
    "Gamma": lambda alpha, scale: (alpha, 1 / scale),
    "HalfNormal": lambda _, sigma: (sigma,),
}


def create_normal_distribution(mu: float, sigma: float) -> Any:
    return pm.Normal.dist(mu, sigma)


def get_distribution_name(variable: Any) -> str | None:
    """The PyMC name of a random variable's distribution, or None for any other tensor."""
    operation = variable.owner.op
    return operation._print_name[0] if hasattr(operation, "dist_params") else None


def get_distribution_arguments(variable: Any) -> tuple[float, ...] | None:
    """The arguments of a random variable's distribution, or None unless each is a fixed number."""
    parameters = variable.owner.op.dist_params(variable.owner)
    folded = pm.pytensorf.constant_fold(parameters, raise_not_constant=False)
    if not all(isinstance(value, np.ndarray | np.generic) and value.size == 1 for value in folded):
        return None
    values = tuple(float(value.item()) for value in folded)
    converter = _ARGUMENT_CONVERTERS.get(get_distribution_name(variable) or "")
    return converter(*values) if converter else values
