"""Ridge and horseshoe priors, against quadrature over their definitions."""

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_agree, estimate_mean, get_parameter_draws
from scipy import stats

import bayesimp as bi

ROWS = 60
SLOPES = np.array([0.9, -0.3, 0.15, 0.05, 0.0, -0.1])
NAMES = [f"x{k}" for k in range(len(SLOPES))]


def orthogonal(rng):
    """Least squares gives exactly `SLOPES`, each with its own normal likelihood."""
    columns = rng.normal(size=(ROWS, len(SLOPES) + 1))
    *x, noise = np.linalg.qr(columns - columns.mean(axis=0))[0].T * np.sqrt(ROWS)
    return pd.DataFrame(dict(zip(NAMES, x, strict=True))).assign(y=SLOPES @ x + noise)


def ridge(b, count):
    scales = np.geomspace(0.005, 20, 400)
    weights = stats.invgamma(1.5, scale=1.5 * 0.25 / count).pdf(scales**2) * scales**2
    return weights, stats.norm.pdf(b, 0, scales[:, None])


def horseshoe(b, _):
    least = 0.25 / np.sqrt(ROWS)
    ratios = np.geomspace(0.25, 4096, 40)
    spikes = []
    for ratio in ratios:
        ends = least * np.geomspace(1, 1 + ratio, 200)
        middles = np.sqrt(ends[1:] * ends[:-1])
        weights = np.diff(ends) / np.ptp(ends)
        spikes.append(weights @ stats.cauchy.pdf(b, 0, middles[:, None]))
    return stats.halfcauchy(scale=4).pdf(ratios) * ratios, np.array(spikes)


@pytest.mark.parametrize("prior", [ridge, horseshoe])
@pytest.mark.slow
def test_posterior_means_and_an_exempt_slope(prior, rng):
    data = orthogonal(rng)
    flat = {"distribution": "Normal", "mu": 0, "sigma": 1000}
    model = bi.Model("y ~ .", data, shrinkage=prior.__name__, priors={"sigma": 1, "x5": flat})
    fit = model.fit(seed=1, ess=4000, progress=False)
    unit = data.y.std(ddof=0)
    b = np.linspace(-2, 2, 2001)
    weights, each = prior(b, 5)
    likelihood = stats.norm.pdf(SLOPES[:5, None], b * unit, ROWS**-0.5) * stats.norm.pdf(b, 0, 2.5)
    evidence = each @ likelihood.T
    weights = weights * evidence.prod(axis=1)
    means = weights @ (each @ (likelihood * b * unit).T / evidence) / weights.sum()
    draws = get_parameter_draws(fit)
    assert fit.converged
    assert_agree(
        estimate_mean(np.array([draws[name] for name in NAMES])), np.r_[means, SLOPES[5]], NAMES
    )


@pytest.mark.parametrize("kind", ["ridge", "horseshoe"])
@pytest.mark.slow
def test_more_slopes_than_rows_and_a_missing_value(kind, rng):
    data = pd.DataFrame(rng.normal(size=(40, 50))).add_prefix("x")
    data["y"] = 3 * data.x1 + rng.normal(size=40)
    data.loc[:4, "x0"] = np.nan
    priors = {"sigma": {"distribution": "LogNormal", "mu": 0, "sigma": 0.2}}
    fit = bi.Model("y ~ .", data, priors=priors, shrinkage=kind).fit(
        seed=1, ess=100, progress=False
    )
    assert fit.converged
    assert fit.summary()["mean"].filter(like="x").abs().idxmax() == "x1"
    with pytest.raises(bi.ModelError, match="shrinkage prior"):
        fit.sensitivity({"x0": bi.Delta(1)})


@pytest.mark.parametrize(
    ("formula", "kind"), [("y ~ x0", "lasso"), (None, "ridge"), ("y ~ 1", "ridge")]
)
def test_bad_shrinkage(formula, kind, rng):
    with pytest.raises(bi.ModelError, match="shrink"):
        bi.Model(formula, orthogonal(rng), shrinkage=kind)
