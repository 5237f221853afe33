"""From the sampler's coordinates to random effects, through their Gaussian approximation."""

from collections.abc import Sequence

import numpy as np

from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import Columns, RowView
from bayesimp.factors.terms.random_effect import RandomEffectTerm
from bayesimp.inference.random_effect_approximation import RandomEffectApproximation
from bayesimp.numerics import triangular
from bayesimp.numerics.namespace import ALL, Array, ArrayNamespace, Increment


class RandomEffectTransform:
    """With L the prior's Cholesky factor and U U' = I + L' information L, a cluster's effects are
    L U'^-1 (U^-1 L' b + position), where b is the linear coefficient of `approximation`.

    The Jacobian omits det L, which cancels against that of the prior. `columns` holds the
    imputations of the initial fit, at which the centering offsets are taken.
    """

    def __init__(
        self,
        factor: Factor,
        term: RandomEffectTerm,
        approximation: RandomEffectApproximation,
        columns: Columns,
        centering_weight: np.ndarray,
    ) -> None:
        self.term = term
        self._parameter_span = factor.span
        self._approximation = approximation
        self._parameter_matrix = approximation.linear_coefficients[:, 1:] @ factor.to_centred
        first_rows = RowView(columns, term.clusters.first)
        self._offset_matrices = np.zeros((term.size, len(term.clusters), factor.size))
        for matrix, weights, predictor in zip(
            self._offset_matrices, centering_weight, term.centered_terms, strict=True
        ):
            for expression, index in predictor:
                matrix[:, index] += weights * first_rows.evaluate_term(expression)

    def _get_slices(self, start: int = 0) -> list[slice]:
        """The entries of each effect, in a vector that runs effect by effect from `start`."""
        count = len(self.term.clusters)
        return [slice(start + k * count, start + (k + 1) * count) for k in range(self.term.size)]

    def transform_coordinates(
        self, xp: ArrayNamespace, constrained: Array, earlier: dict[RandomEffectTerm, Array]
    ) -> tuple[list[Increment], Array]:
        """Return the term's entries of the joint state, and each cluster's log Jacobian.

        `earlier` has the effects of the coarser groups, and gains those of this one.
        """
        approximation = self._approximation
        parameters = constrained[..., self._parameter_span]
        linear = xp.multiply_matrix(self._parameter_matrix, parameters)
        increments = [linear + approximation.linear_coefficients[:, 0]]
        increments += [
            xp.multiply_matrix(m, earlier[t]) for t, m in approximation.coarser_coefficients.items()
        ]
        size = len(approximation.linear_coefficients)
        linear = xp.scatter_add(size, [(ALL, increment) for increment in increments])
        state_slices = self._get_slices(self.term.span.start)
        *effects, log_jacobian = xp.materialize(
            *self._locate_effects(
                xp,
                self.term.compute_cholesky(parameters),
                [linear[..., part] for part in self._get_slices()],
                [constrained[..., part] for part in state_slices],
            )
        )
        earlier[self.term] = xp.scatter_add(
            size, list(zip(self._get_slices(), effects, strict=True))
        )
        entries: list[Increment] = list(zip(state_slices, effects, strict=True))
        for part, matrix in zip(state_slices, self._offset_matrices, strict=True):
            if matrix.any():
                entries.append((part, xp.multiply_matrix(matrix, parameters)))
        return entries, log_jacobian

    def _locate_effects(
        self,
        xp: ArrayNamespace,
        prior_factor: triangular.LowerTriangle,
        linear: Sequence[Array],
        position: Sequence[Array],
    ) -> list[Array]:
        """The effects, and then the log Jacobian."""
        size = self.term.size
        information = np.moveaxis(self._approximation.information, 0, -1)
        halves = [triangular.multiply_transposed(prior_factor, list(row)) for row in information]
        scaled = [
            triangular.multiply_transposed(prior_factor, [half[i] for half in halves])
            for i in range(size)
        ]
        root = triangular.compute_cholesky(
            [[scaled[j][i] + float(i == j) for i in range(j + 1)] for j in range(size)]
        )
        centre = triangular.solve_lower(root, triangular.multiply_transposed(prior_factor, linear))
        shifted = [a + b for a, b in zip(centre, position, strict=True)]
        effects = triangular.multiply_vector(
            prior_factor, triangular.solve_transposed(root, shifted)
        )
        return [*effects, -sum(xp.log(row[-1]) for row in root)]
