"""A convergence warning names the cause that the draws and the plan show."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import bayesimp as bi
from bayesimp.inference.convergence_causes import describe_causes

pytestmark = pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")


@pytest.fixture
def data(rng):
    frame = pd.DataFrame(rng.normal(size=(60, 3)), columns=["y", "a", "b"])
    return (frame - frame.mean()).assign(event=rng.integers(0, 2, 60), group=np.arange(60) // 6)


def draw_slow_chains(rng):
    return lfilter([0.2], [1, -0.98], rng.normal(size=(4, 1000)))


def find_causes(formula, data, rng, replacements):
    """The causes for the first of `replacements`, with independent draws of other parameters."""
    model = bi.Model(formula, data, conditionals="linear")
    draws = model.fit(seed=1, draws=10, tune=10, progress=False)._draws
    parameters = rng.uniform(0.9, 1.1, (4, 1000, draws.joint.size))
    for name, values in replacements.items():
        parameters[..., model.plan.parameter_names.index(name)] = values
    return describe_causes(replace(draws, parameters=parameters), next(iter(replacements)))


def test_no_cause_is_named_without_evidence(data, rng):
    assert find_causes("y ~ a + b", data, rng, {"a": draw_slow_chains(rng)}) == ()


def test_a_short_run_that_mixes_well_has_no_cause(data, rng):
    values = rng.normal(size=(4, 1000))
    assert find_causes("y ~ a + b", data, rng, {"a": values, "b": -values}) == ()


def test_correlated_parameters(data, rng):
    values = draw_slow_chains(rng)
    (cause,) = find_causes("y ~ a + b", data, rng, {"a": values, "b": -values})
    assert cause.startswith("a and b have a posterior correlation of -1.00")


def test_different_modes(data, rng):
    values = rng.normal(0, 0.1, (4, 1000)) + np.array([[-2], [2], [2], [-2]])
    (cause,) = find_causes("y ~ a + b", data, rng, {"a": values})
    assert cause.startswith("The chains are in different modes of a, with means from -2")


def test_separation(data, rng):
    (cause,) = find_causes("event ~ a", data, rng, {"a": 5 + 1.5 * draw_slow_chains(rng)})
    assert cause.startswith("Only the prior bounds a, as under separation")


def test_a_group_sd_near_zero(data, rng):
    replacements = {"sd(Intercept|group)": np.abs(draw_slow_chains(rng))}
    (cause,) = find_causes("y ~ a + (1 | group)", data, rng, replacements)
    assert cause.startswith("sd(Intercept|group) may be near zero")


def test_a_residual_sd_near_zero(data, rng):
    replacements = {"sigma": 0.01 * np.exp(draw_slow_chains(rng))}
    (cause,) = find_causes("y ~ a", data, rng, replacements)
    assert cause.startswith("sigma is near zero: y is almost a function of its predictors")


def test_the_warning_names_mostly_missing_columns(rng):
    data = pd.DataFrame({"x": rng.normal(size=500)})
    data["y"] = data.x + rng.normal(size=500)
    data.loc[10:, "x"] = np.nan
    model = bi.Model("y ~ x", data, conditionals="linear")
    with pytest.warns(bi.ConvergenceWarning, match=r"missing information.*x \(98%\).*max_draws"):
        model.fit(seed=1, max_draws=300, progress=False)
