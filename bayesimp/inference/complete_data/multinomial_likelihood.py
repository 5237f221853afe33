"""The likelihood of a response with many unordered levels, without a loop over their pairs."""

import numpy as np

from bayesimp.inference.complete_data.independent_likelihood import (
    IndependentLikelihood,
    QuadraticExpansion,
)

# With more linear predictors than this, one matrix product beats a product for each pair of them.
MAX_PAIRWISE_PREDICTORS = 12


class MultinomialLikelihood(IndependentLikelihood):
    """The information is block diagonal, less the outer products of the rows' expected scores."""

    def _expand_by_terms(self, by_level: np.ndarray) -> np.ndarray:
        """From (..., predictors, rows) to (..., coefficients, rows)."""
        products = by_level[..., None, :] * self.design[..., None, :, :]
        return products.reshape(*products.shape[:-3], -1, products.shape[-1])

    def compute_derivatives(self, centred: np.ndarray) -> QuadraticExpansion:
        eta = self.compute_fixed_eta(centred)
        probabilities = self.factor.distribution.link.invert(eta)[..., 1:, :]
        level_count = probabilities.shape[-2]
        indicators = self.y[..., None, :] == np.arange(1, level_count + 1)[:, None]
        scores = self._expand_by_terms(indicators - probabilities)
        expected = self._expand_by_terms(probabilities)
        weighted = expected * self.row_counts
        information = -weighted @ expected.mT
        blocks = weighted @ self.design.mT
        indices = np.arange(self.factor.size).reshape(level_count, -1)
        columns = np.repeat(indices, indices.shape[1], axis=0)
        information[..., indices.reshape(-1, 1), columns] += blocks
        compute_pairwise = super().compute_derivatives
        return scores @ self.row_counts, information, lambda: compute_pairwise(centred)[2]()
