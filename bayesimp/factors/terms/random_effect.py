"""Coefficients that vary between the clusters of a group."""

from copy import copy

import numpy as np

from bayesimp.data.table import Table
from bayesimp.factors.rows import RowData
from bayesimp.factors.terms.base import FactorState
from bayesimp.families.parameters import LinearPredictor
from bayesimp.formula.expression import ONE, apply_operation, make_constant
from bayesimp.numerics import triangular
from bayesimp.numerics.namespace import Array
from bayesimp.planning.records import Effects


class RandomEffectTerm:
    """The effects of one group on one linear predictor, for its centred terms.

    The state holds the effects, term by term and then cluster by cluster. In a copy from
    `with_centering`, it holds each effect plus `centering_weight` times its `centered_terms`.
    """

    def __init__(self, record: Effects, table: Table, start: int, predictor_count: int) -> None:
        self._predictor_count = predictor_count
        self.record = record
        self.clusters = table.groups[record.group]
        self.size = len(record.terms)
        self.predictor = record.predictor
        self.span = slice(start, start + self.size * len(self.clusters))
        self.terms = [
            apply_operation("add", term, make_constant(-centre)) if centre else term
            for term, centre in zip(record.terms, record.centres, strict=True)
        ]
        # The centred intercept includes each slope's coefficient times that slope's centre.
        intercept_terms: LinearPredictor = tuple(
            (apply_operation("multiply", make_constant(centre), expr), index)
            for centre, fixed_terms in zip(record.centres, record.cluster_level_terms, strict=True)
            for expr, index in fixed_terms
            if centre
        )
        self.centered_terms = [
            record.cluster_level_terms[0] + intercept_terms,
            *record.cluster_level_terms[1:],
        ]
        self.centering_weight = np.zeros((self.size, len(self.clusters)))

    def with_centering(self, weight: np.ndarray) -> RandomEffectTerm:
        """A partially centered copy. `weight` is shaped (effects, clusters)."""
        centered = copy(self)
        centered.centering_weight = weight
        return centered

    def compute_cholesky(self, parameters: Array) -> triangular.LowerTriangle:
        """The Cholesky factor of the covariance, with entries that broadcast against rows."""
        span = self.record.parameter_slice
        entries = [parameters[..., index, None] for index in range(span.start, span.stop)]
        partial_correlations = dict(zip(self.record.pairs, entries[self.size :], strict=True))
        return triangular.build_cholesky(entries[: self.size], partial_correlations)

    def compute_cholesky_matrix(self, parameters: np.ndarray) -> np.ndarray:
        """The Cholesky factor of the covariance, on the last two axes."""
        return triangular.to_dense(self.compute_cholesky(parameters))[..., 0, :, :]

    def compute_row_effects(self, state: Array, parameters: Array, rows: RowData) -> list[Array]:
        """The effect on each term in each row's cluster."""
        codes = self.clusters.codes[rows.indices]
        effects = []
        for k, fixed_terms in enumerate(self.centered_terms):
            effect = rows.xp.gather(state, self.span.start + k * len(self.clusters) + codes)
            if fixed_terms:
                effect = effect - self.centering_weight[k, codes] * rows.evaluate_predictor(
                    fixed_terms, parameters
                )
            effects.append(effect)
        return effects

    def compute_contribution(self, state: FactorState, rows: RowData, preceding: Array) -> Array:
        effects = self.compute_row_effects(state.joint, state.parameters, rows)
        first, *others = (
            effect if term == ONE else effect * rows.evaluate_term(term)
            for effect, term in zip(effects, self.terms, strict=True)
        )
        total = sum(others, first)
        return rows.xp.stack_predictors(
            [total if k == self.predictor else 0.0 for k in range(self._predictor_count)]
        )

    def logp(self, state: Array, parameters: Array, rows: RowData) -> Array:
        """Each cluster's log prior density, less its log determinant, at its first row."""
        scores = triangular.solve_lower(
            self.compute_cholesky(parameters), self.compute_row_effects(state, parameters, rows)
        )
        is_first = self.clusters.first[self.clusters.codes[rows.indices]] == rows.indices
        return -0.5 * is_first * sum(score**2 for score in scores)

    def to_reported(self, parameters: np.ndarray) -> np.ndarray:
        """The SDs and correlations for the terms as the analyst wrote them."""
        cholesky = self.compute_cholesky_matrix(parameters)
        cholesky[..., 0, :] -= np.vecmat(np.array(self.record.centres), cholesky)
        return triangular.get_sds_and_correlations(cholesky, self.record.pairs)
