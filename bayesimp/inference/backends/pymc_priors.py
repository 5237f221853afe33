"""Any scalar, continuous PyMC distribution as a `TabulatedDensity`."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from bayesimp.families.density_tabulation import TabulationError, locate_sample, tabulate_density
from bayesimp.families.tabulated_density import TabulatedDensity
from bayesimp.inference.backends.pymc import get_distribution_name

# isort: split
# This import comes first, since it makes PyTensor importable in a read-only home directory.
import bayesimp.inference.backends.pytensor_directory  # noqa: F401

# isort: split
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import continuous
from pymc.distributions.distribution import support_point
from pymc.printing import str_for_dist
from pymc.pytensorf import rvs_in_graph

SAMPLE_SIZE = 4_000
# PyTensor's Python implementations need no compiler.
_MODE = pytensor.compile.Mode(linker="py", optimizer="fast_compile")


def get_continuous_distributions() -> dict[str, Any]:
    """By name, the classes that a table in a model file may name."""
    return {name: getattr(continuous, name) for name in continuous.__all__}


def create_distribution(name: str, arguments: Mapping[str, Any]) -> Any:
    """`name` is one of `get_continuous_distributions`, whose `dist` gets only numbers."""
    create = get_continuous_distributions()[name].dist
    parameters = inspect.signature(create).parameters.values()
    variadic_kinds = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    names = [each.name for each in parameters if each.kind not in variadic_kinds]
    error = TabulationError(f"takes one number for each of its parameters: {', '.join(names)}")
    for key, value in arguments.items():
        if key not in names or not isinstance(value, Real) or isinstance(value, bool):
            raise error
    try:
        return create(**{key: float(value) for key, value in arguments.items()})
    except TypeError, ValueError, AttributeError:
        raise error from None


def tabulate_distribution(variable: Any) -> TabulatedDensity:
    """Raise `TabulationError` unless `variable` has a proper density with fixed parameters."""
    if not rvs_in_graph(variable):
        raise TabulationError("is not random")
    if variable.type.ndim:
        raise TabulationError("is not a scalar. It must have single, fixed numbers as parameters")
    if not variable.type.dtype.startswith("float"):
        raise TabulationError("is discrete")
    value = pt.dvector("value")
    with warnings.catch_warnings(action="ignore"), pytensor.config.change_flags(floatX="float64"):
        try:
            graph = pm.logp(variable, value, warn_rvs=False)
        except NotImplementedError, ValueError, RuntimeError:
            raise TabulationError("has no log density in PyMC") from None
        if rvs_in_graph(graph):
            raise TabulationError("must have single, fixed numbers as parameters")
        function = pm.pytensorf.compile([value], graph, mode=_MODE)

        def compute_logp(values: np.ndarray) -> np.ndarray:
            return np.asarray(function(values), float)

        try:
            sample = _draw_sample(variable)
        except NotImplementedError:
            sample = locate_sample(compute_logp, float(support_point(variable).eval(mode=_MODE)))
        except ValueError:
            raise TabulationError("has invalid parameters") from None
        density = tabulate_density(compute_logp, sample)
    return replace(density, label=_format_label(variable, density))


def _draw_sample(variable: Any) -> np.ndarray:
    if hasattr(variable.owner.op, "dist_params"):
        resized = pm.distributions.shape_utils.change_dist_size(variable, (SAMPLE_SIZE,))
        return np.asarray(pm.draw(resized, random_seed=0, mode=_MODE), float)
    return np.asarray(pm.draw(variable, SAMPLE_SIZE, random_seed=0, mode=_MODE), float)


def _format_label(variable: Any, density: TabulatedDensity) -> str:
    """A plain distribution with its parameters, and any other with its quantiles."""
    name = get_distribution_name(variable) or "Transformed"
    if name in continuous.__all__ and "<" not in (text := str_for_dist(variable)):
        return text.rpartition(" ~ ")[2]
    lower, median, upper = density.quantile(np.array([0.025, 0.5, 0.975]))
    return f"{name}(median {median:.3g}, 95% from {lower:.3g} to {upper:.3g})"
