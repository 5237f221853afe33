"""PyMC's samplers, which share no code with the library's, give the posterior of `fit`."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from monte_carlo import assert_same_posterior, get_imputed_draws, get_parameter_draws

import bayesimp as bi
from bayesimp.inference.strategies import ImputationStrategy

ROW_COUNT = 80
# One model has every strategy, since PyTensor takes far longer to compile than to sample.
STRATEGIES = {
    "x": ImputationStrategy.LATENT,
    "z": ImputationStrategy.GIBBS,
    "smoker": ImputationStrategy.MARGINALIZED,
    "y": ImputationStrategy.ANCESTRAL,
}


@pytest.mark.slow
def test_pymc_samples_the_posterior_of_fit(rng):
    x, z = rng.normal(size=(2, ROW_COUNT))
    smoker = rng.integers(2, size=ROW_COUNT) * 1.0
    y = rng.normal(x + 0.3 * z**2 + smoker, 1)
    table = pd.DataFrame({"x": x, "z": z, "smoker": smoker, "y": y})
    for index, name in enumerate(STRATEGIES):
        table.loc[6 * index : 6 * index + 5, name] = np.nan
    conditionals = ["x ~ 1", "z ~ 1", "smoker ~ x"]
    model = bi.Model("y ~ x + I(z**2) + smoker", table, "gaussian", conditionals)
    for name, strategy in STRATEGIES.items():
        assert name in model._layout.strategies.get_masks(strategy)
    fit = model.fit(seed=1, ess=1000, progress=False)
    with model.pymc:
        trace = pm.sample(1000, tune=400, chains=2, cores=1, random_seed=1, quiet=True)
    expected = get_parameter_draws(fit)
    actual = {name: trace.posterior[name].to_numpy() for name in model.plan.parameter_names}
    assert_same_posterior(actual, expected)
    for name in STRATEGIES:
        is_missing = table[name].isna().to_numpy()
        cells = trace.posterior[f"{name}_completed"].to_numpy()[..., is_missing]
        expected_cells = get_imputed_draws(fit, name, 1000)[is_missing]
        assert_same_posterior(
            dict(enumerate(np.moveaxis(cells, -1, 0))), dict(enumerate(expected_cells))
        )
