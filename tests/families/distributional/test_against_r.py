"""Zero-inflated, hurdle and distributional models against the stored fits of pscl and glmmTMB."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from monte_carlo import LIMIT, estimate_mean, estimate_sd, get_parameter_draws

import bayesimp as bi
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView

DATA = pd.read_csv(Path(__file__).with_name("data.csv"))
ESTIMATES = pd.read_csv(Path(__file__).with_name("estimates.csv"), index_col=["model", "row"])
MODELS = {
    "zero_inflated_poisson": ("count ~ x", {"psi": "w"}),
    "zero_inflated_negativebinomial": ("overdispersed ~ x", {"psi": "w"}),
    "zero_inflated_binomial": ("p(successes, trials) ~ x", {"psi": "w"}),
    "hurdle_poisson": ("count ~ x", {"psi": "w"}),
    "hurdle_negativebinomial": ("overdispersed ~ x", {"psi": "w"}),
    "hurdle_gamma": ("amount ~ x", {"psi": "w", "shape": "x"}),
    "hurdle_lognormal": ("amount ~ x", {"psi": "w"}),
    "beta": ("proportion ~ x", {"precision": "w"}),
    "grouped_zero_inflated_poisson": ("grouped_count ~ x + (1 | g)", {"psi": "w"}),
    "grouped_gaussian": ("grouped_score ~ x + (1 | g)", {"sigma": "x + w"}),
    "grouped_negativebinomial": ("grouped_overdispersed ~ x + (1 | g)", {"shape": "w"}),
}
# In standard errors, how far a posterior mean may lie from the maximum. The difference is of order
# one over the root of the sample size, which for a group's SD is the 40 clusters.
MAX_MEAN_OFFSET = 0.25
MAX_GROUP_SD_OFFSET = 0.5
MAX_RELATIVE_SD_OFFSET = 0.1


def build_model(name):
    formula, parameter_formulas = MODELS[name]
    family = name.removeprefix("grouped_")
    return bi.Model(formula, DATA, family, "linear", parameter_formulas=parameter_formulas)


@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith("grouped")])
def test_the_log_likelihood_at_the_stored_estimates(name):
    model = build_model(name)
    estimates = ESTIMATES.loc[name, "estimate"]
    (factor,) = JointModel(model.plan, model._table).factors
    rows = RowView(model._table.values, np.arange(len(DATA)))
    logp = factor.logp(estimates[list(model.plan.parameter_names)].to_numpy(), rows)
    assert logp.sum() == pytest.approx(estimates["log_likelihood"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_posterior_matches_the_estimates_and_standard_errors(name):
    fit = build_model(name).fit(seed=1, chains=2, ess=1000, progress=False)
    expected = ESTIMATES.loc[name].drop("log_likelihood")
    assert set(fit.summary().index) == set(expected.index)
    draws = np.array([get_parameter_draws(fit)[row] for row in expected.index])
    mean = estimate_mean(draws)
    sd = estimate_sd(draws)
    offsets = np.where(expected.index.str.startswith("sd("), MAX_GROUP_SD_OFFSET, MAX_MEAN_OFFSET)
    np.testing.assert_array_less(
        abs(mean.value - expected.estimate), offsets * expected.se + LIMIT * mean.error
    )
    np.testing.assert_array_less(
        abs(sd.value - expected.se), MAX_RELATIVE_SD_OFFSET * expected.se + LIMIT * sd.error
    )
