"""Which parameters the stopping rule covers."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from factors.survival.cohorts import cohort

import bayesimp as bi
from bayesimp.analysis.estimands.marginals import compute_summary_draws
from bayesimp.inference.convergence import assess_convergence


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
@pytest.mark.parametrize("terms", ["1", "x"])
def test_the_baseline_hazard_must_reach_the_target_ess(terms, rng):
    model = bi.Model(f"Surv(time, event) ~ {terms}", cohort(60), family="cox")
    draws = model.fit(seed=1, draws=10, tune=10, progress=False)._draws
    parameters = rng.lognormal(size=(4, 2000, draws.joint.size))

    def find_problems():
        synthetic = replace(draws, parameters=parameters.copy())
        return assess_convergence(*compute_summary_draws(synthetic), synthetic, 3000).problems

    assert not find_problems()
    index = model.plan.parameter_names.index("baseline[2]")
    parameters[..., index] = np.repeat(parameters[:, ::5, index], 5, axis=1)
    (problem,) = find_problems()
    assert problem.startswith("baseline[2] has a bulk ESS")


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
def test_the_tail_ess_must_reach_half_the_target(rng):
    model = bi.Model("y ~ 1", pd.DataFrame({"y": rng.normal(size=20)}))
    draws = model.fit(seed=1, draws=10, tune=10, progress=False)._draws
    values = rng.normal(size=(1, 4, 2000))
    names = model.plan.parameter_names
    assert not assess_convergence(names, values.repeat(2, axis=0), draws, 3000).problems
    # Each half chain has the same values, with those of the lower tail in runs of 10.
    half = np.sort(rng.normal(size=1000))
    for part in values.reshape(8, 1000):
        others = rng.permutation(half[50:])
        part[:] = np.insert(others, np.repeat(rng.choice(950, 5), 10), half[:50])
    report = assess_convergence(names, values.repeat(2, axis=0), draws, 2000)
    (problem,) = report.problems
    assert re.fullmatch(r"Intercept has a tail ESS of \d+, under 1000", problem)
    assert report.required_draw_ratio > 1
