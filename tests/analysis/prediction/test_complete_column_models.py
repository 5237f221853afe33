"""The posterior of the models for columns that are missing only in new rows."""

import numpy as np
import pandas as pd
from monte_carlo import assert_agree, estimate_mean, estimate_sd
from scipy import stats
from scipy.special import softmax

import bayesimp as bi
from bayesimp.analysis.prediction.complete_column_models import fit_added_conditionals
from bayesimp.families.priors import prior_logp
from bayesimp.numerics.namespace import NUMPY


def test_a_wide_model_is_sampled_under_its_stated_priors(rng):
    """The priors of the initialization would double sigma here."""
    values = rng.normal(size=(16, 1)) + 0.3 * rng.normal(size=(16, 10))
    data = pd.DataFrame(values).add_prefix("x")
    predictors = list(data.columns[1:])
    joint = bi.Model(f"x0 ~ {' + '.join(predictors)}", data)._layout.joint
    (conditional,), draws = fit_added_conditionals(joint, ["x1"], predictors, rng)
    assert conditional.family.name == "gaussian"
    assert 2 * conditional.coefficient_count > len(data)

    # Given sigma, the coefficients integrate out. Importance sampling from their posterior under a
    # flat prior corrects for their own priors.
    design = data[[feature.name for feature in conditional.features]].to_numpy()
    design = np.c_[np.ones(len(data)), design - conditional.centres]
    estimate, (residual_squares,), *_ = np.linalg.lstsq(design, data.x1)
    sigma = np.sqrt(residual_squares / rng.chisquare(len(data) - len(estimate) - 1, 200_000))
    errors = stats.multivariate_normal(cov=np.linalg.inv(design.T @ design)).rvs(len(sigma), rng)
    candidates = np.c_[estimate + sigma[:, None] * errors, sigma]
    weights = softmax(
        sum(
            prior_logp(NUMPY, column, parameter.prior.kernel)
            for column, parameter in zip(candidates.T, conditional.parameters, strict=True)
        )
    )
    assert 1 / (weights @ weights) > 4000
    expected_mean = weights @ sigma
    expected_sd = np.sqrt(weights @ (sigma - expected_mean) ** 2)
    assert_agree(estimate_mean(draws[None, :, -1]), expected_mean)
    assert_agree(estimate_sd(draws[None, :, -1]), expected_sd)
