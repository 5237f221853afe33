import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bayesimp as bi
from bayesimp.selection.exponential_curve import fit_exponential_term


def simulate_proxy(rng, curve, row_count=2000):
    """`y` is missing wherever `proxy` is large, so that its largest values are never observed."""
    x = rng.normal(size=row_count)
    y = 1 + x + rng.normal(size=row_count)
    proxy = curve(y) + 0.3 * rng.normal(size=row_count)
    is_missing = rng.random(row_count) < expit(2 * (proxy - np.median(proxy)) / proxy.std())
    return pd.DataFrame({"y": np.where(is_missing, np.nan, y), "x": x, "proxy": proxy}), y


@pytest.mark.parametrize(("rate", "mean", "sd"), [(0.7, 0, 1), (-2e-3, 1.7e9, 400), (90, -3, 0.01)])
def test_an_exact_exponential_is_recovered_in_any_units(rng, rate, mean, sd):
    x = rng.normal(mean, sd, 300)
    y = np.exp(rate * (x - mean))
    basis = np.full((300, 1), 300**-0.5)
    text = fit_exponential_term("x", x, basis, y - y.mean())
    assert float(text.removeprefix("exp(").split()[0]) == pytest.approx(rate, rel=1e-3)


def test_the_curve_does_not_rise_towards_a_long_tail(rng):
    x = rng.lognormal(size=300)
    basis = np.full((300, 1), 300**-0.5)
    assert fit_exponential_term("x", x, basis, x**2 - np.mean(x**2)).startswith("exp(-")


@pytest.mark.slow
def test_a_curve_with_two_bends_keeps_its_spline(rng):
    data, _ = simulate_proxy(rng, lambda y: 4 * expit(2 * y))
    model = bi.Model("y ~ x", data, family="gaussian", auxiliary=["proxy"])
    assert "ns(y" in model.plan.conditionals[-1].formula


@pytest.mark.slow
def test_a_convex_auxiliary_variable_gives_the_complete_data_estimates(rng):
    data, y = simulate_proxy(rng, lambda y: np.exp(0.5 * y), 4000)
    fit = bi.Model("y ~ x", data, auxiliary=["proxy"]).fit(seed=1, ess=200, progress=False)
    slope, intercept = np.polyfit(data.x, y, 1)
    expected = [intercept, slope, np.std(y - intercept - slope * data.x)]
    summary = fit.summary()
    # Given the observed data, the complete-data estimate varies by about half of a posterior SD.
    assert (np.abs(summary["mean"] - expected) < 2 * summary["sd"]).all()
