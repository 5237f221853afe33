"""The likelihood of completed rows that are independent of each other."""

from collections.abc import Callable

import numpy as np

from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import RowView
from bayesimp.numerics.design_products import DesignBlock, DesignProducts, multiply_coefficients
from bayesimp.numerics.namespace import NUMPY

# Below this, the square of a leverage changes no variance by over 0.1%.
NEGLIGIBLE_LEVERAGE = 0.03

# The gradient, the negative Hessian, and a function for the variance of the gradient.
type QuadraticExpansion = tuple[np.ndarray, np.ndarray, Callable[[], np.ndarray]]


def stack_design(terms: list[np.ndarray], row_count: int) -> np.ndarray:
    """Broadcast `terms` into one design of shape (..., terms, rows)."""
    return np.stack(np.broadcast_arrays(np.ones(row_count), *terms), axis=-2)[..., 1:, :]


class IndependentLikelihood:
    """Its methods take centred parameters. `row_counts` are frequency weights."""

    step_tolerance = 0.4  # posterior SDs: a Newton step that is shorter than this is the last

    def __init__(self, factor: Factor, rows: RowView, row_counts: np.ndarray) -> None:
        self.factor = factor
        self.rows = rows
        self.row_counts = row_counts
        conditional = factor.conditional
        row_count = len(row_counts)
        pairs = zip(conditional.features, factor.centres, strict=True)
        terms = [rows.evaluate_term(feature.expr) - centre for feature, centre in pairs]
        if conditional.intercept:
            terms.insert(0, np.ones(1))
        self.design = stack_design(terms, row_count)
        self.y = rows.evaluate_term(factor.response.expr)
        # A follow-up counts where it applies, which can differ between data sets.
        self._applicable_mask = None
        if factor.condition is not None and not (factor.effects or factor.lags):
            self._applicable_mask = rows.evaluate_term(factor.condition) == 1
        self.offset = (
            np.atleast_1d(rows.evaluate_term(conditional.offset)) if conditional.offset else None
        )
        indices = np.arange(factor.size)
        self.design_blocks = [
            DesignBlock(self.design, coefficient_indices)
            for coefficient_indices in factor.split_parameters(indices)[0]
        ]
        self._further_blocks = [
            DesignBlock(
                stack_design([rows.evaluate_term(expr) for expr, _ in predictor], row_count),
                np.array([index for _, index in predictor], int),
            )
            for predictor in factor.centred_predictors
        ]
        self.design_blocks += self._further_blocks
        self.design_blocks += [
            DesignBlock(np.ones((1, row_count)), index)
            for index in indices[factor.auxiliary_span, None]
        ]
        self.products = DesignProducts(self.design_blocks, row_counts, factor.size)

    def compute_fixed_eta(self, centred: np.ndarray) -> np.ndarray:
        eta = multiply_coefficients(self.factor.split_parameters(centred)[0], self.design)
        return eta if self.offset is None else eta + self.offset[..., None, :]

    def build_family_arguments(
        self, centred: np.ndarray, eta: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The response, linear predictors and auxiliary parameters."""
        factor = self.factor
        if 0 < len(self._further_blocks) == len(factor.conditional.further_predictors):
            further = [
                multiply_coefficients(centred[..., None, indices], design)
                for design, indices in self._further_blocks
            ]
            eta = NUMPY.stack_predictors([each[..., 0, :] for each in (eta, *further)])
        else:
            eta = factor.append_predictors(eta, centred, self.rows, is_centred=True)
        return self.y, eta, factor.split_parameters(centred)[1]

    def logp(self, centred: np.ndarray) -> np.ndarray:
        arguments = self.build_family_arguments(centred, self.compute_fixed_eta(centred))
        return self._mask_rows(self.factor.distribution.logp(NUMPY, *arguments)) @ self.row_counts

    def _mask_rows(self, values: np.ndarray) -> np.ndarray:
        mask = self._applicable_mask
        return values if mask is None else np.where(mask, values, 0.0)

    def _differentiate_rows(
        self, centred: np.ndarray
    ) -> tuple[list[np.ndarray], dict[tuple[int, int], np.ndarray]]:
        y, eta, auxiliary = self.build_family_arguments(centred, self.compute_fixed_eta(centred))
        gradients, hessians = self.factor.distribution.compute_scoring_derivatives(
            y, eta, auxiliary, self.row_counts
        )
        masked_hessians = {pair: self._mask_rows(each) for pair, each in hessians.items()}
        return list(map(self._mask_rows, gradients)), masked_hessians

    def compute_gradient(self, centred: np.ndarray) -> np.ndarray:
        gradients, _ = self._differentiate_rows(centred)
        return self.products.assemble_gradient(gradients)

    def compute_derivatives(self, centred: np.ndarray) -> QuadraticExpansion:
        products = self.products
        gradients, hessians = self._differentiate_rows(centred)

        def compute_score_variance() -> np.ndarray:
            pairs = [(i, j) for j in range(len(gradients)) for i in range(j + 1)]
            squares = {(i, j): gradients[i] * gradients[j] for i, j in pairs}
            # A leverage h shrinks a squared residual by 1 - h. Like HC2 these weights are unbiased
            # under the model, and they keep the variance of a small group above 0.
            leverage = products.compute_leverage()
            if leverage.max() >= NEGLIGIBLE_LEVERAGE:
                for pair, hessian in hessians.items():
                    squares[pair] = squares[pair] - hessian * (leverage**2 / (1 + leverage))
            return products.assemble_matrix(squares, 1 + leverage)

        return (
            products.assemble_gradient(gradients),
            -products.assemble_matrix(hessians),
            compute_score_variance,
        )

    def compute_row_scores(self, centred: np.ndarray) -> np.ndarray:
        """The gradient of each row's log density, shaped (..., parameters, rows)."""
        gradients, _ = self._differentiate_rows(centred)
        scores = np.zeros((*centred.shape, len(self.row_counts)))
        for (design, indices), gradient in zip(self.design_blocks, gradients, strict=True):
            scores[..., indices, :] += design * gradient[..., None, :]
        return scores

    def count_degrees_of_freedom(self, centred: np.ndarray, influence: np.ndarray) -> np.ndarray:
        """For one data set, those of the sandwich variance of each of `influence @ score`.

        This is Satterthwaite's approximation, from the kurtosis of the rows' contributions.
        """
        contributions = influence @ self.compute_row_scores(centred)
        squares = contributions**2 * (1 + self.products.compute_leverage())
        squares /= (squares @ self.row_counts)[:, None]
        return np.fmin(3 / (squares**2 @ self.row_counts) - 2, self.row_counts.sum())
