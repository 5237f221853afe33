"""The likelihood of a transformation model, without a loop over the pairs of its slopes."""

from functools import cached_property

import numpy as np

from bayesimp.families.transformation import RegressionDerivatives, SplineFamily
from bayesimp.inference.complete_data.independent_likelihood import (
    IndependentLikelihood,
    QuadraticExpansion,
)


class SplineLikelihood(IndependentLikelihood):
    """A batch of data sets or parameters, an offset or a condition takes the general path."""

    @cached_property
    def _differentiate_regression(self) -> RegressionDerivatives:
        family = self.factor.distribution
        assert isinstance(family, SplineFamily)
        return family.bind_regression(self.design, self.y, self.row_counts)

    def compute_derivatives(self, centred: np.ndarray) -> QuadraticExpansion:
        compute_pairwise = super().compute_derivatives
        is_single = (centred.ndim, self.y.ndim, self.design.ndim) == (1, 1, 2)
        has_other_parameters = self.factor.auxiliary_span.stop < self.factor.size
        is_plain = self.offset is None and self.factor.condition is None
        if has_other_parameters or not (is_single and is_plain):
            return compute_pairwise(centred)
        gradient, hessian = self._differentiate_regression(centred)
        return gradient, -hessian, lambda: compute_pairwise(centred)[2]()
