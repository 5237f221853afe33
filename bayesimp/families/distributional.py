"""Distributional regression: any numeric family, with auxiliary parameters that vary by row."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from bayesimp.families.base import Family, MeanIntegrator, NumericFamily, declare_parameters
from bayesimp.families.parameters import Constraint, ResponseSummary
from bayesimp.formula.expression import Expr
from bayesimp.numerics.namespace import NUMPY, Array, ArrayNamespace, log_sigmoid

# A probability stays below this, so that the log of its complement is finite.
MAX_PROBABILITY = 1 - 1e-15
DIFFERENCE_STEP = 1e-3
# What a linear predictor for an auxiliary parameter leaves as it is in the base family.
_INHERITED_ATTRIBUTES = (
    "name",
    "description",
    "support_description",
    "delta_description",
    "support",
    "is_discrete",
    "has_trials",
    "is_multimodal",
    "point_masses",
    "has_composite_mean",
    "has_residual_variance",
    "min_step_limit",
)


@lru_cache(maxsize=256)
def add_predictors(base: Family, names: tuple[str, ...]) -> Family:
    """`base` with a linear predictor for each of the auxiliary parameters `names`."""
    return DistributionalFamily(base, names) if names else base


class DistributionalFamily(NumericFamily):
    """`eta` has the predictors of `base` and then those for `names`. `extra` has the others.

    `planning.parameter_formulas` converts the parameters that `base` plans to this layout.
    """

    def __init__(self, base: Family, names: Sequence[str]) -> None:
        assert isinstance(base, NumericFamily)
        self.base = base
        for attribute in _INHERITED_ATTRIBUTES:
            setattr(self, attribute, getattr(base, attribute))
        added = {name: base.declare_predictor(name) for name in names}
        self.predictors = declare_parameters(**base.predictors, **added)
        self.auxiliaries = declare_parameters(
            **{name: each for name, each in base.auxiliaries.items() if name not in names}
        )

    def to_base_arguments(
        self, xp: ArrayNamespace, eta: Array, extra: Array
    ) -> tuple[Array, Array]:
        """The base family's `eta`, and its `extra` with a value for each row."""
        values = {name: extra[..., index, :] for index, name in enumerate(self.auxiliaries)}
        predictors = {name: eta[..., index, :] for index, name in enumerate(self.predictors)}
        for name, constraint in self.base.auxiliaries.items():
            if name not in predictors:
                continue
            if constraint is Constraint.PROBABILITY:
                values[name] = MAX_PROBABILITY * xp.exp(log_sigmoid(xp, predictors[name]))
            else:
                values[name] = xp.exp(predictors[name])
        return (
            xp.stack_predictors([predictors[name] for name in self.base.predictors]),
            xp.stack_predictors([values[name] for name in self.base.auxiliaries]),
        )

    def logp(self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array) -> Array:
        return self.base.logp(xp, y, *self.to_base_arguments(xp, eta, extra))

    def tail_probability(
        self, xp: ArrayNamespace, y: Array, eta: Array, extra: Array, upper: bool
    ) -> Array:
        return self.base.tail_probability(xp, y, *self.to_base_arguments(xp, eta, extra), upper)

    def draw_response(
        self, rng: np.random.Generator, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray:
        return self.base.draw_response(rng, *self.to_base_arguments(NUMPY, eta, extra))

    def quantile(
        self, probability: np.ndarray, eta: np.ndarray, extra: np.ndarray, upper: bool = False
    ) -> np.ndarray:
        return self.base.quantile(probability, *self.to_base_arguments(NUMPY, eta, extra), upper)

    def residual_sd(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray:
        return self.base.residual_sd(*self.to_base_arguments(NUMPY, eta, extra))

    def compute_mean(
        self, eta: np.ndarray, extra: np.ndarray, integrate_mean: MeanIntegrator
    ) -> np.ndarray:
        def integrate_base_mean(base_eta: np.ndarray, _: np.ndarray) -> np.ndarray:
            added = np.moveaxis(eta, -2, 0)[len(self.base.predictors) :]
            stacked = NUMPY.stack_predictors([*np.moveaxis(base_eta, -2, 0), *added])
            return integrate_mean(stacked, extra)

        base_eta, base_extra = self.to_base_arguments(NUMPY, eta, extra)
        return self.base.compute_mean(base_eta, base_extra, integrate_base_mean)

    def compute_mean_of_exp(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray | None:
        return self.base.compute_mean_of_exp(*self.to_base_arguments(NUMPY, eta, extra))

    def compute_partial_mean(
        self, upper: float, eta: np.ndarray, extra: np.ndarray
    ) -> np.ndarray | None:
        return self.base.compute_partial_mean(upper, *self.to_base_arguments(NUMPY, eta, extra))

    def is_in_support(self, y: np.ndarray) -> np.ndarray:
        return self.base.is_in_support(y)

    def build_response_expr(self, left_side: Expr) -> Expr:
        return self.base.build_response_expr(left_side)

    def get_left_side(self, response_expr: Expr) -> Expr:
        return self.base.get_left_side(response_expr)

    def format_response_label(self, label: str) -> str:
        return self.base.format_response_label(label)

    def accepts_values(self, values: np.ndarray) -> np.ndarray:
        return self.base.accepts_values(values)

    def check_sample(self, label: str, y: np.ndarray) -> None:
        self.base.check_sample(label, y)

    def summarize_response(self, y: np.ndarray, labels: Sequence[str]) -> ResponseSummary:
        return self.base.summarize_response(y, labels)

    def mask_informative_rows(self, name: str, y: np.ndarray) -> np.ndarray:
        return self.base.mask_informative_rows(name, y)

    def describe_parameter(self, name: str) -> str:
        return self.base.describe_parameter(name)

    def has_single_linear_mean(self, predictor_count: int) -> bool:
        return self.base.has_single_linear_mean(predictor_count)

    def compute_noise_scale(self, eta: np.ndarray, extra: np.ndarray) -> np.ndarray | float:
        return self.base.compute_noise_scale(*self.to_base_arguments(NUMPY, eta, extra))

    def get_difference_steps(self, eta: np.ndarray, extra: np.ndarray) -> list[np.ndarray | float]:
        predictor_count = sum(each.constraint is not None for each in self.predictors.values())
        return [
            DIFFERENCE_STEP * self.compute_noise_scale(eta, extra),
            *[DIFFERENCE_STEP] * (predictor_count - 1),
            *self.get_auxiliary_steps(extra, DIFFERENCE_STEP),
        ]
