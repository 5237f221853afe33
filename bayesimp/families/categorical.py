"""Families with a finite list of levels. The response is a level's index, from 0."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import expit, logit

from bayesimp.families.base import (
    Derivatives,
    Family,
    declare_parameters,
    get_first,
)
from bayesimp.families.links import (
    CUMULATIVE_LOGIT,
    LOGIT,
    MULTINOMIAL_LOGIT,
)
from bayesimp.families.parameters import (
    AuxiliaryParameter,
    Constraint,
    Predictor,
    Ratio,
    ResponseSummary,
)
from bayesimp.families.priors import Prior
from bayesimp.formula.expression import Expr
from bayesimp.numerics.namespace import HUGE, NUMPY, Array, ArrayNamespace, log_sigmoid

# A compiled loop of the categorical density covers this many levels.
LEVELS_PER_PASS = 12


def _count_levels(y: np.ndarray, labels: Sequence[str]) -> np.ndarray:
    return np.bincount(y.astype(int), minlength=len(labels)) + 0.5


def _take_by_index(xp: ArrayNamespace, stacked: Array, index: Array) -> Array:
    """Each row's entry of `stacked` at `index`, or 0 where there is none."""
    is_selected = xp.equal(index[..., None, :], xp.arange(stacked.shape[-2])[:, None])
    return (is_selected * stacked).sum(axis=-2)


class FiniteFamily(Family):
    is_discrete = True
    has_finite_support = True
    support_description = "levels"
    delta_description = "log odds ratio"
    max_level_count = np.inf

    def get_left_side(self, response_expr: Expr) -> Expr:
        return response_expr.args[0]

    def select_levels(self, observed: np.ndarray, declared_count: int) -> np.ndarray:
        """The column's possible values, given the distinct `observed` ones."""
        return observed

    def describe_levels(self, label: str, levels: Sequence[str]) -> str:
        if len(levels) == 2:
            return f"{label} = {levels[1]} against {levels[0]}"
        return f"each {label} against {levels[0]}"

    @abstractmethod
    def cumulative_probabilities(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        """P(y <= k) for every level k but the last, shaped like `eta`."""

    @abstractmethod
    def shift_log_odds(self, probabilities: np.ndarray, delta: np.ndarray) -> np.ndarray:
        """P(y <= k) after a shift. Both arguments have an axis of levels before the rows."""

    def cdf(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        cumulative = self.cumulative_probabilities(eta, extra)
        return np.where(y < cumulative.shape[-2], _take_by_index(NUMPY, cumulative, y), 1.0)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return self.quantile(rng.random(get_first(eta).shape), eta, extra)

    def quantile(self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return (
            (probability[..., None, :] > self.cumulative_probabilities(eta, extra))
            .sum(axis=-2)
            .astype(float)
        )


class _LogitFamily(FiniteFamily):
    """Each level after the first has a log odds against the first."""

    def shift_log_odds(self, probabilities: np.ndarray, delta: np.ndarray) -> np.ndarray:
        """Multiply each level's odds by exp(delta)."""
        totals = probabilities * np.exp(delta - delta.max(axis=-2, keepdims=True))
        for level in range(1, totals.shape[-2]):  # much faster than cumsum over so short an axis
            totals[..., level, :] += totals[..., level - 1, :]
        return totals[..., :-1, :] / totals[..., -1:, :]

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        counts = _count_levels(y, labels)
        return ResponseSummary(tuple(MULTINOMIAL_LOGIT.apply(counts[:, None])[:, 0].tolist()), 1.0)


class Categorical(_LogitFamily):
    name = "categorical"
    description = "multinomial logistic regression"
    predictors = declare_parameters(
        mu=Predictor(MULTINOMIAL_LOGIT, Ratio("odds", "odds ratio against {}"))
    )
    is_multinomial = True

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        if xp.is_traced and eta.shape[-2] > LEVELS_PER_PASS:
            return self._compute_logp_in_passes(xp, y, eta)
        maximum = xp.stop_gradient(xp.maximum(eta.max(axis=-2), 0.0))
        total = xp.exp(-maximum) + xp.exp(eta - maximum[..., None, :]).sum(axis=-2)
        return _take_by_index(xp, eta, y - 1) - maximum - xp.log(total)

    def _compute_logp_in_passes(self, xp: ArrayNamespace, y: Array, eta: Array) -> Array:
        """`logp` by a few levels at a time, so that the code to compile does not grow with them."""
        starts = range(0, eta.shape[-2], LEVELS_PER_PASS)
        parts = [eta[..., start : start + LEVELS_PER_PASS, :] for start in starts]
        maximum: Array = 0.0
        for part in parts:
            (maximum,) = xp.materialize(xp.stop_gradient(xp.maximum(part.max(axis=-2), maximum)))
        total = xp.exp(-maximum)
        selected = -maximum
        for start, part in zip(starts, parts, strict=True):
            (total,) = xp.materialize(total + xp.exp(part - maximum[..., None, :]).sum(axis=-2))
            (selected,) = xp.materialize(
                selected + _take_by_index(xp, part, y - np.array([start + 1.0]))
            )
        return selected - xp.log(total)

    def cumulative_probabilities(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return self.link.invert(eta)[..., :-1, :].cumsum(axis=-2)

    def count_predictors(self, level_count: int) -> int:
        return level_count - 1

    def build_predictor_prefixes(self, prefix: str, label: str, levels: Sequence[str]) -> list[str]:
        return [f"{label}[{level}]~" for level in levels[1:]]

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        p = np.moveaxis(self.link.invert(eta), -2, 0)[1:]
        pairs = [(i, j) for j in range(len(p)) for i in range(j + 1)]
        gradient = [(y == k + 1) - probability for k, probability in enumerate(p)]
        return gradient, {(i, j): p[i] * (p[j] - (i == j)) for i, j in pairs}


class Bernoulli(_LogitFamily):
    name = "bernoulli"
    description = "logistic regression"
    predictors = declare_parameters(mu=Predictor(LOGIT, Ratio("odds", "odds ratio")))
    max_level_count = 2

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        return log_sigmoid(xp, (2 * y - 1) * get_first(eta))

    def cumulative_probabilities(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return self.link.invert(-eta)

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        # In place, this takes a third of the time of SciPy's expit.
        with np.errstate(over="ignore"):
            q = np.exp(get_first(eta))
        q += 1
        minus_p = np.reciprocal(q, out=q) - 1
        return [y + minus_p], {(0, 0): np.multiply(q, minus_p, out=q)}


class Ordinal(FiniteFamily):
    """logit P(y <= k) = cut_k - eta."""

    name = "ordinal"
    description = "proportional-odds regression"
    delta_description = "log odds ratio of a higher level"
    predictors = declare_parameters(
        mu=Predictor(CUMULATIVE_LOGIT, Ratio("odds", "odds ratio of a higher level"))
    )
    indexed_auxiliaries = declare_parameters(cut=Constraint.ORDERED)
    is_ordinal = True

    def select_levels(self, observed: np.ndarray, declared_count: int) -> np.ndarray:
        """A declared level stays possible though it is never observed."""
        return np.arange(declared_count, dtype=float) if declared_count else observed

    def describe_levels(self, label: str, levels: Sequence[str]) -> str:
        if len(levels) == 2:
            return super().describe_levels(label, levels)
        shown = levels if len(levels) <= 5 else (*levels[:2], "...", levels[-1])
        return f"a higher {label} ({' < '.join(shown)})"

    def has_single_linear_mean(self, predictor_count: int) -> bool:
        return False

    def _get_adjacent_cutpoints(
        self, xp: ArrayNamespace, y: Array, extra: Array
    ) -> tuple[Array, Array]:
        below = xp.where(y > 0, _take_by_index(xp, extra, y - 1), -HUGE)
        return below, xp.where(y < extra.shape[-2], _take_by_index(xp, extra, y), HUGE)

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        below, above = self._get_adjacent_cutpoints(xp, y, extra)
        log_tails = log_sigmoid(xp, above - get_first(eta)) + log_sigmoid(
            xp, get_first(eta) - below
        )
        return log_tails + xp.log(1 - xp.exp(below - above))

    def cumulative_probabilities(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return self.link.invert(extra - eta)

    def shift_log_odds(self, probabilities: np.ndarray, delta: np.ndarray) -> np.ndarray:
        """Multiply the odds of lying at or above each level by its exp(delta)."""
        below = np.minimum(probabilities[..., :-1, :].cumsum(axis=-2), 1)
        return expit(logit(below) - delta[..., 1:, :])

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        counts = _count_levels(y, labels)
        cuts = self.link.apply(counts.cumsum()[:-1] / counts.sum())
        cutpoints = tuple(
            AuxiliaryParameter(
                f"cut[{low}|{high}]", float(cut), Prior.from_arguments("Normal", mu=cut, sigma=5)
            )
            for (low, high), cut in zip(pairwise(labels), cuts, strict=True)
        )
        return ResponseSummary((0.0,), 1.0, cutpoints)

    def compute_derivatives(self, y: np.ndarray, eta: np.ndarray, extra: np.ndarray) -> Derivatives:
        below, above = self._get_adjacent_cutpoints(NUMPY, y, extra)
        lower_tail = expit(below - get_first(eta))
        upper_tail = expit(get_first(eta) - above)
        width_gradient = np.exp(below - above) / -np.expm1(below - above)
        lower_curvature = lower_tail * (lower_tail - 1)
        upper_curvature = upper_tail * (upper_tail - 1)
        width_curvature = width_gradient * (1 + width_gradient)
        gradient = [lower_tail - upper_tail]
        hessian = {(0, 0): lower_curvature + upper_curvature}
        for k in range(1, extra.shape[-2] + 1):
            is_above = y == k - 1
            is_below = y == k
            gradient.append(
                is_above * (upper_tail + width_gradient) - is_below * (lower_tail + width_gradient)
            )
            hessian[0, k] = -(is_above * upper_curvature + is_below * lower_curvature)
            hessian[k, k] = -hessian[0, k] - (is_above | is_below) * width_curvature
            if k > 1:
                hessian[k - 1, k] = is_above * width_curvature
        return gradient, hessian
