"""The Fisher scoring fits of the forward search, against their closed forms for two groups."""

import numpy as np
import pytest
from scipy.special import logit

from bayesimp.selection.forward_search import (
    LOGISTIC_FITTER,
    POISSON_FITTER,
    _fit_scale_factors,
)

GROUP = np.repeat([0.0, 1.0], 500)
BASIS = np.linalg.qr(np.c_[np.ones(len(GROUP)), GROUP])[0]


@pytest.mark.parametrize(("fitter", "link"), [(LOGISTIC_FITTER, logit), (POISSON_FITTER, np.log)])
def test_the_linear_predictor_is_the_link_of_each_groups_mean(fitter, link):
    y = np.repeat([1.0, 0.0, 1.0, 0.0], [100, 400, 350, 150])
    eta = fitter(BASIS, y)[2]
    np.testing.assert_allclose(eta[[0, -1]], link([0.2, 0.7]), atol=1e-3)


@pytest.mark.parametrize("ratio", [1.0, 3.0, 1e3])
def test_scale_factors_are_proportional_to_mean_absolute_residuals(rng, ratio):
    residuals = rng.uniform(-1, 1, len(GROUP)) * ratio**GROUP
    factors = _fit_scale_factors(residuals, GROUP[:, None])
    expected = np.abs(residuals[500:]).mean() / np.abs(residuals[:500]).mean()
    assert factors[-1] / factors[0] == pytest.approx(expected, rel=1e-3)


def test_a_group_that_is_fitted_exactly_gets_a_bounded_scale(rng):
    factors = _fit_scale_factors(rng.normal(size=len(GROUP)) * GROUP, GROUP[:, None])
    assert 1e3 < factors[-1] / factors[0] < 1e5
