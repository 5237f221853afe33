"""A family's distribution for some cells of its response, as a PyMC random variable."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesimp.families import FAMILIES, Family
from bayesimp.families.base import NumericFamily
from bayesimp.families.counts import MAX_LOG_MEAN
from bayesimp.families.distributional import DistributionalFamily
from bayesimp.families.truncated import TruncatedFamily
from bayesimp.formula.expression import Expr, evaluate_expr, make_column
from bayesimp.formula.expression_analysis import REAL_LINE, invert_expr
from bayesimp.inference.backends.pymc_model.tensors import (
    PYTENSOR,
    evaluate_tensor,
    to_float_tensor,
)
from bayesimp.inference.backends.pymc_model.transforms import create_transform
from bayesimp.numerics.namespace import HUGE, Array
from bayesimp.planning.records import Response

# Random generators refuse a mean that has underflowed to 0 or overflowed.
MAX_PREDICTOR = 300.0
MAX_COUNT = 2.0**62
_VALUE = make_column("")

type Arguments = dict[str, Array]


def _get_normal_arguments(eta: Array, extra: Array) -> Arguments:
    return {"mu": eta[0], "sigma": extra[0]}


def _compute_poisson_arguments(eta: Array, extra: Array) -> Arguments:
    return {"mu": pt.exp(pt.clip(eta[0], -MAX_PREDICTOR, MAX_LOG_MEAN))}


def _compute_negative_binomial_arguments(eta: Array, extra: Array) -> Arguments:
    return _compute_poisson_arguments(eta, extra) | {"alpha": extra[0]}


def _compute_gamma_arguments(eta: Array, extra: Array) -> Arguments:
    mean = pt.exp(pt.clip(eta[0], -MAX_PREDICTOR, MAX_PREDICTOR))
    return {"alpha": extra[0], "beta": extra[0] / mean}


def _compute_beta_arguments(eta: Array, extra: Array) -> Arguments:
    log_odds = pt.clip(eta[0], -MAX_PREDICTOR, MAX_PREDICTOR)
    return {"alpha": extra[0] * pt.sigmoid(log_odds), "beta": extra[0] * pt.sigmoid(-log_odds)}


def _compute_binomial_arguments(eta: Array, extra: Array) -> Arguments:
    return {"n": PYTENSOR.stop_gradient(eta[1]).astype("int64"), "p": pt.sigmoid(eta[0])}


def _add_psi(compute_arguments: Callable[..., Arguments]) -> Callable[..., Arguments]:
    return lambda eta, extra: compute_arguments(eta, extra) | {"psi": extra[-1]}


# PyMC's distribution and its arguments, for a family under its default link. Any other family takes
# the general path of `CellDistribution`, which needs no code for it. So do the hurdle counts, whose
# rejection sampler in PyMC fails at the small means that a prior can give.
_PYMC_DISTRIBUTIONS: Mapping[str, tuple[Any, Callable[..., Arguments]]] = {
    "gaussian": (pm.Normal, _get_normal_arguments),
    "lognormal": (pm.LogNormal, _get_normal_arguments),
    "varying": (pm.Normal, lambda eta, extra: {"mu": eta[0], "sigma": extra[0] * pt.exp(eta[1])}),
    "student": (pm.StudentT, lambda eta, extra: {"mu": eta[0], "sigma": extra[0], "nu": extra[1]}),
    "gamma": (pm.Gamma, _compute_gamma_arguments),
    "beta": (pm.Beta, _compute_beta_arguments),
    "bernoulli": (pm.Bernoulli, lambda eta, extra: {"logit_p": eta[0]}),
    "binomial": (pm.Binomial, _compute_binomial_arguments),
    "poisson": (pm.Poisson, _compute_poisson_arguments),
    "negativebinomial": (pm.NegativeBinomial, _compute_negative_binomial_arguments),
    "zero_inflated_poisson": (pm.ZeroInflatedPoisson, _add_psi(_compute_poisson_arguments)),
    "zero_inflated_negativebinomial": (
        pm.ZeroInflatedNegativeBinomial,
        _add_psi(_compute_negative_binomial_arguments),
    ),
    "zero_inflated_binomial": (pm.ZeroInflatedBinomial, _add_psi(_compute_binomial_arguments)),
    "hurdle_gamma": (pm.HurdleGamma, _add_psi(_compute_gamma_arguments)),
    "hurdle_lognormal": (pm.HurdleLogNormal, _add_psi(_get_normal_arguments)),
}


def get_variable_expr(response: Response) -> Expr:
    """What the response's variables hold: the formula's left side, or the index of its level."""
    family = response.untruncated_family
    return response.expr if family.has_finite_support else family.get_left_side(response.expr)


def to_transformed_tensor(response: Response, values: Array) -> Array:
    """The transformed response, given the values of its variable."""
    return evaluate_tensor(response.expr, get_variable_expr(response), to_float_tensor(values))


def to_variable_values(response: Response, transformed: np.ndarray) -> np.ndarray:
    """The inverse of `to_transformed_tensor`, in NumPy."""
    if get_variable_expr(response) == response.expr:
        return transformed
    inverse = invert_expr(response.untruncated_family.build_response_expr(_VALUE), _VALUE)
    assert inverse is not None
    return evaluate_expr(inverse, {"": transformed})


def get_support(response: Response, family: Family) -> np.ndarray:
    """The ends of the values that `family` gives the transformed response."""
    ends = np.array(response.untruncated_family.support, float)
    if isinstance(family, TruncatedFamily):
        return np.clip(ends, family.lower, family.upper)
    return ends


@dataclass(frozen=True)
class CellDistribution:
    """`family` at `eta`, shaped (predictors, cells), and `extra`, shaped (auxiliaries, 1).

    `limits`, shaped (2, cells), are known ends of the transformed response. The density is zero
    outside them and is not normalised, so that their probability is part of the likelihood.
    """

    response: Response
    family: Family
    eta: Array
    extra: Array
    limits: np.ndarray | None = None

    def add_variable(self, name: str, values: np.ndarray, is_observed: bool, dims: str) -> Array:
        """`values` are the data if `is_observed`, and otherwise initial values."""
        options: dict[str, Any] = {"dims": dims, "shape": values.shape}
        if is_observed:
            options["observed"] = values
        if match := self._find_pymc_distribution():
            distribution, arguments = match
            return distribution(name, **arguments, **options)
        if not (is_observed or self.family.is_discrete):
            bounds = to_variable_values(self.response, self.get_bounds())
            options["default_transform"] = create_transform(*bounds)
        return self.add_custom_variable(name, self.logp, self.draw_values, values, **options)

    def get_bounds(self) -> np.ndarray:
        return get_support(self.response, self.family) if self.limits is None else self.limits

    def _find_pymc_distribution(self) -> tuple[Any, Arguments] | None:
        if self.limits is not None:
            return None
        family = self.family
        base = self.response.base_family
        name = base.name if base is FAMILIES.get(base.name) else ""
        eta, extra = self.eta, self.extra
        if isinstance(regression := self.response.untruncated_family, DistributionalFamily):
            eta, extra = regression.to_base_arguments(PYTENSOR, eta, extra)
        if isinstance(family, TruncatedFamily):
            if name not in ("gaussian", "bounded"):
                return None
            bounds = {"lower": np.float64(family.lower), "upper": np.float64(family.upper)}
            assert isinstance(base, NumericFamily)
            eta = base.compute_untruncated_eta(PYTENSOR, eta, extra, **bounds)
            return pm.TruncatedNormal, _get_normal_arguments(eta, extra) | bounds
        if name in _PYMC_DISTRIBUTIONS:
            distribution, compute_arguments = _PYMC_DISTRIBUTIONS[name]
            return distribution, compute_arguments(eta, extra)
        if not base.has_finite_support:
            return None
        levels = to_float_tensor(np.arange(len(self.response.levels))[:, None])
        logp = family.logp(PYTENSOR, levels, self.eta, self.extra)
        if len(self.response.levels) == 2:
            return pm.Bernoulli, {"logit_p": logp[1] - logp[0]}
        return pm.Categorical, {"logit_p": logp.T}

    def logp(self, value: Array, eta: Array, extra: Array) -> Array:
        y = to_transformed_tensor(self.response, value)
        logp = self.family.logp(PYTENSOR, y, eta, extra)
        if get_variable_expr(self.response) != self.response.expr:
            logp = logp + pt.log(abs(pt.grad(y.sum(), value)))
        lower, upper = self.get_bounds()
        if tuple(self.get_bounds().ravel()) == REAL_LINE:
            return logp
        # An observed value may differ from an end of the support by a rounding error.
        margin = 1e-9 * (1 + abs(y))
        return pt.where((y + margin >= lower) & (y - margin <= upper), logp, -np.inf)

    def draw_values(self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray) -> Array:
        if self.limits is None:
            y = self.family.draw_response(rng, eta, extra)
        else:
            y = self.draw_between(rng, eta, extra, *self.limits)
        return to_variable_values(self.response, y)

    def draw_between(
        self,
        rng: np.random.Generator,
        eta: np.ndarray,
        extra: np.ndarray,
        lower: np.ndarray,
        upper: np.ndarray,
    ) -> np.ndarray:
        """Draws of the transformed response, given that it lies between `lower` and `upper`."""
        family = self.family
        start, stop = (
            np.where(np.isfinite(end), family.cdf(np.nan_to_num(end), eta, extra), end > 0)
            for end in (lower - family.is_discrete, upper)
        )
        probability = np.clip(start + rng.random(eta.shape[-1]) * (stop - start), 1e-16, 1 - 1e-16)
        return np.clip(family.quantile(probability, eta, extra), lower, upper)

    def add_custom_variable(
        self,
        name: str,
        compute_logp: Callable[..., Array],
        draw_values: Callable[..., np.ndarray],
        initial_values: np.ndarray,
        *inputs: Array,
        **options: Any,
    ) -> Array:
        """`compute_logp` takes the value, `eta`, `extra` and the further `inputs` of each cell."""
        is_discrete = self.family.is_discrete

        def compute_cell_logp(value: Array, eta: Array, extra: Array, *others: Array) -> Array:
            return compute_logp(value, eta.mT, extra.mT, *others)

        def draw_cells(eta: Array, extra: Array, *_: Any, rng: Any, size: Any) -> np.ndarray:
            eta = np.clip(np.nan_to_num(eta), -HUGE, HUGE)
            eta = np.broadcast_to(eta, (*size, eta.shape[-1]))
            with np.errstate(all="ignore"):
                values = draw_values(rng, eta.mT, extra.mT)
            return np.clip(values, -MAX_COUNT, MAX_COUNT).astype(int) if is_discrete else values

        dtype = "int64" if is_discrete else "float64"
        return pm.CustomDist(
            name,
            self.eta.T,
            self.extra.T,
            *inputs,
            logp=compute_cell_logp,
            random=draw_cells,
            support_point=lambda *_: pt.constant(initial_values.astype(dtype)),
            signature=f"(p),(a){',()' * len(inputs)}->()",
            dtype=dtype,
            class_name=format_class_name(self.response, self.family),
            **options,
        )


def format_class_name(response: Response, family: Family) -> str:
    """The name of a custom distribution in the model's graph."""
    name = response.family.title().replace("_", "")
    return f"Truncated{name}" if isinstance(family, TruncatedFamily) else name
