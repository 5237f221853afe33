"""Complete data against the stored results of reference.R."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from families.glm.glm_data import simulate_complete_data
from monte_carlo import LIMIT

REFERENCE = pd.read_csv(Path(__file__).with_name("reference.csv"), index_col=["model", "term"])
# R gives a mode with no prior, and the summary a mean with one. In posterior SDs:
MAX_MODE_DISTANCE = 0.15
MAX_VARIANCE_MODE_DISTANCE = 0.5
# A posterior SD allows for an unknown variance of the sites, and lme4's standard error does not.
MAX_LOG_SD_RATIO = 0.07

MODELS = {
    "bernoulli_probit": ("event ~ x + z", None, "probit"),
    "bernoulli_cloglog": ("event ~ x + z", None, "cloglog"),
    "bernoulli_log": ("rare ~ x + z", None, "log"),
    "binomial_logit": ("p(successes, trials) ~ x + z", None, None),
    "binomial_probit": ("p(successes, trials) ~ x + z", "binomial", "probit"),
    "binomial_cloglog": ("prop(successes, trials) ~ x + z", None, "cloglog"),
    "binomial_log": ("p(few, trials) ~ x + z", None, "log"),
    "ordinal_probit": ("grade ~ x + z", "ordinal", "probit"),
    "ordinal_cloglog": ("grade ~ x + z", "ordinal", "cloglog"),
    "gaussian_log": ("amount ~ x + z", None, "log"),
    "mixed_logit": ("p(clustered, trials) ~ x + z + (1 | site)", None, None),
    "mixed_probit": ("p(clustered, trials) ~ x + z + (1 | site)", None, "probit"),
    "censored": ("censored(reading, upper, status) ~ x + z", None, None),
}


@pytest.mark.parametrize("name", MODELS)
def test_estimates_and_standard_errors(name):
    formula, family, link = MODELS[name]
    fit = fit_quickly(formula, simulate_complete_data(), ess=1000, family=family, link=link)
    expected = REFERENCE.loc[name]
    actual = fit.summary().loc[expected.index]
    has_error = expected.se.notna()
    distance = (actual["mean"] - expected.estimate).abs() / actual.sd
    allowance = np.where(has_error, MAX_MODE_DISTANCE, MAX_VARIANCE_MODE_DISTANCE)
    assert (distance < allowance + LIMIT / np.sqrt(actual.ess_bulk)).all(), distance
    log_ratio = np.log(actual.sd / expected.se).abs()
    limit = MAX_LOG_SD_RATIO + LIMIT / np.sqrt(2 * actual.ess_tail)
    assert (log_ratio < limit)[has_error].all(), log_ratio
