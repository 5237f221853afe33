"""Means on a column's own scale, against averages of the family's draws."""

import numpy as np
import pytest
from examples import make_clinic_data
from monte_carlo import Estimate, assert_agree

import bayesimp as bi
from bayesimp.analysis.estimands.expectation import compute_expectation


@pytest.mark.parametrize(
    ("left", "family", "bounds", "auxiliary"),
    [
        ("creat", "gamma", None, [3]),
        ("creat", "gamma", (0, 5), [0.7]),
        ("creat", "lognormal", None, [0.8]),
        ("creat", "gaussian", (0, None), [1]),
        ("sqrt(creat)", "gaussian", None, [0.5]),
        ("log10(creat)", "gaussian", None, [0.3]),
        ("share", "beta", None, [4]),
        ("visits", "negativebinomial", None, [2]),
        ("visits", "poisson", (0, 9), []),
        ("score", "skewed", None, [1, 2, 1.2]),
        ("score", "mixture", None, [0.3, 5, 0.5, 2]),
    ],
)
@pytest.mark.parametrize("rows", [3, 61], ids=["integrated", "interpolated"])
def test_means(left, family, bounds, auxiliary, rows, rng):
    limits = {left: bounds} if bounds else None
    data = make_clinic_data()
    model = bi.Model(f"{left} ~ age", data, family=family, bounds=limits, auxiliary=[])
    (factor,) = model._layout.joint.factors
    eta = np.zeros((1, len(factor.conditional.family.predictors), rows))
    eta[0, 0] = np.linspace(-1, 2, rows)
    auxiliary = np.reshape(auxiliary, (1, -1, 1)).astype(float)
    means = compute_expectation(factor, eta, auxiliary)[0, 0]
    indices = [0, rows // 3, -1]
    repeated_eta = np.repeat(eta[..., indices], 20_000, axis=0)
    sample = factor.inverse_transform(
        factor.response.imputation_family.draw_response(rng, repeated_eta, auxiliary)
    )
    assert_agree(Estimate(sample.mean(axis=0), sample.std(axis=0) / 20_000**0.5), means[indices])


def test_a_mean_that_does_not_exist_is_refused():
    model = bi.Model("I(1 / creat) ~ age", make_clinic_data(), conditionals="linear")
    (factor,) = model._layout.joint.factors
    with pytest.raises(bi.ModelError, match="too long for a mean"):
        compute_expectation(factor, np.ones((1, 1, 1)), np.ones((1, 1, 1)))
