"""Whole fits against posteriors worked out by brute force, and against the truth."""

import numpy as np
import pandas as pd
import pytest
from brute_force import Reference
from known_families import KNOWN, log_density, midpoints
from monte_carlo import (
    assert_agree,
    assert_recovers,
    assert_same_posterior,
    estimate_mean,
    estimate_sd,
    expect_proportion,
    get_imputed_draws,
    get_parameter_draws,
)
from scipy import stats
from scipy.special import expit

import bayesimp as bi

NORMAL = KNOWN["gaussian"]
BINARY = KNOWN["bernoulli"]
ORDINAL = KNOWN["ordinal"]
GIBBS_DESCRIPTION = "sampled by Gibbs updates"


def fit_to_convergence(model, ess=400, sampler="auto"):
    fit = model.fit(seed=1, ess=ess, progress=False, sampler=sampler)
    assert fit.converged, fit.problems
    return fit


def has_gibbs_updates(fit):
    return GIBBS_DESCRIPTION in " ".join(repr(fit).split())


def mask_at_random(rng, values, cause, odds=-1.3):
    """Missingness is more likely where `cause` is high, so that complete cases are biased."""
    probability = expit(odds + (cause - cause.mean()) / cause.std())
    return np.where(rng.random(len(values)) < probability, np.nan, values)


@pytest.mark.slow
@pytest.mark.parametrize("known", KNOWN.values(), ids=str)
def test_each_family_as_an_outcome(known, rng):
    x = rng.normal(size=200)
    truth = known.truth("y", {"x": 0.6})
    y = known.given(truth, "y", {"x": x}).rvs(random_state=rng)
    data = pd.DataFrame({"y": known.column(y), "x": mask_at_random(rng, x, y, -2)})
    model = bi.Model("y ~ x", data, family=known.name, conditionals="linear")

    def factors(p, d):
        return {
            "x": NORMAL.given(p, "x", {}, True).logpdf(d.x),
            "y": log_density(known.given(p, "y", {"x": d.x}), d.y),
        }

    fit = fit_to_convergence(model)
    assert_recovers(fit, truth)
    reference = Reference(rng, model, fit, data, factors, {"x": midpoints(-6, 6, 48)})
    reference.assert_parameters()
    reference.assert_imputations("x", above=0.5)


def assert_conditional(rng, known, bounds=None, sampler="auto"):
    """Missing values of `x` are informed by `y`, except in the last rows, which lack that too."""
    rows = 160
    ends = bounds or (-np.inf, np.inf)
    z = rng.normal(size=rows)
    truth = known.truth("x", {"z": 0.3}, True)
    law = known.given(truth, "x", {"z": z}, True)
    x = law.ppf(rng.uniform(*map(law.cdf, bounds))) if bounds else law.rvs(random_state=rng)

    def terms(x, z):
        if known.name in ("ordinal", "categorical"):
            return {"z": z} | {f"x[{'abcd'[k]}]": x == k for k in known.grid[1:]}
        return {"z": z, "x": x}

    slopes = {name: 0.7 / values.std() for name, values in terms(x, z).items()}
    truth |= NORMAL.truth("y", slopes)
    y = NORMAL.given(truth, "y", terms(x, z)).rvs(random_state=rng)
    hidden = mask_at_random(rng, x, y, -2)
    hidden[-3:] = y[-3:] = np.nan
    data = pd.DataFrame({"y": y, "x": known.column(hidden), "z": z})
    options = {"family": {"x": known.name}, "bounds": bounds and {"x": bounds}}
    model = bi.Model("y ~ x + z", data, conditionals="linear", **options)

    def factors(p, d):
        return {
            "x": log_density(known.given(p, "x", {"z": d.z}, True), d.x, *ends),
            "y": NORMAL.given(p, "y", terms(d.x, d.z)).logpdf(d.y),
        }

    fit = fit_to_convergence(model, sampler=sampler)
    assert_recovers(fit, truth)
    grid = known.grid if bounds is None else midpoints(*np.clip(bounds, -5, 5), 100)
    reference = Reference(rng, model, fit, data, factors, {"x": grid})
    reference.assert_parameters()
    edges = (grid[1:] + grid[:-1]) / 2
    reference.assert_imputations("x", above=edges[np.abs(edges - x.mean()).argmin()])
    return get_imputed_draws(fit, "x", 100)


@pytest.mark.slow
@pytest.mark.parametrize("known", KNOWN.values(), ids=str)
def test_each_family_as_a_conditional(known, rng):
    values = assert_conditional(rng, known)
    if known.grid.dtype == int:
        assert (values == np.round(values)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "bounds"),
    [("gaussian", (-0.5, np.inf)), ("gaussian", (-1, 2)), ("lognormal", (0, 2.5))],
    ids=str,
)
def test_a_bounded_conditional(name, bounds, rng):
    values = assert_conditional(rng, KNOWN[name], bounds)
    assert ((values > bounds[0]) & (values < bounds[1])).all()


def test_complete_data_give_the_textbook_posterior(rng):
    """With flat priors, the coefficients are Student's t about least squares."""
    x = rng.normal(5, 2, 15)
    rows = 15
    data = pd.DataFrame({"y": rng.normal(1 + 2 * x, 3), "x": x})
    flat = {"distribution": "Normal", "mu": 0, "sigma": 1e6}
    priors = {"Intercept": flat, "x": flat, "sigma": {"distribution": "HalfNormal", "sigma": 1e6}}
    draws = get_parameter_draws(
        fit_to_convergence(bi.Model("y ~ x", data, priors=priors), ess=2000)
    )
    line = stats.linregress(x, data.y)
    freedom = rows - 3
    inflation = np.sqrt((rows - 2) / (freedom - 2))
    squares = ((data.y - line.intercept - line.slope * x) ** 2).sum()
    coefficients = np.array([draws["Intercept"], draws["x"]])
    assert_agree(estimate_mean(coefficients), np.array([line.intercept, line.slope]))
    assert_agree(
        estimate_sd(coefficients), inflation * np.array([line.intercept_stderr, line.stderr])
    )
    assert_agree(estimate_mean(draws["sigma"] ** -2), freedom / squares)


@pytest.mark.parametrize("sampler", ["auto", "discrete_gibbs"])
def test_a_missing_binary_follows_bayes_rule(sampler):
    """y = 2g + N(0, 1), with the noise laid out by quantiles so that the estimates are exact."""
    noise = stats.norm.ppf(midpoints(0, 1, 2000))
    y = np.r_[noise, 2 + noise, 0, 1, 2]
    g = np.r_[np.repeat([0, 1], 2000), [np.nan] * 3]
    fit = fit_to_convergence(bi.Model("y ~ g", pd.DataFrame({"y": y, "g": g})), sampler=sampler)
    assert has_gibbs_updates(fit) == (sampler == "discrete_gibbs")
    draws = get_imputed_draws(fit, "g")[-3:]
    assert_agree(
        draws.mean(axis=(1, 2)), expect_proportion(np.array([0.12, 0.50, 0.88]), draws[0].size)
    )


@pytest.mark.slow
def test_two_modes(rng):
    """Given y, a missing x lies near one of the two roots of a parabola."""
    truth = {"Intercept": 1, "x": 0.3, "I(x**2)": 1, "sigma": 0.5, "x~Intercept": 0.5, "x~sigma": 1}

    def outcome(p, x):
        return NORMAL.given(p, "y", {"x": x, "I(x**2)": x**2})

    def factors(p, d):
        return {"x": NORMAL.given(p, "x", {}, True).logpdf(d.x), "y": outcome(p, d.x).logpdf(d.y)}

    x = rng.normal(0.5, 1, 200)
    y = outcome(truth, x).rvs(random_state=rng)
    data = pd.DataFrame({"y": y, "x": mask_at_random(rng, x, y, -0.4)})
    model = bi.Model("y ~ x + I(x**2)", data, conditionals="linear")
    fit = fit_to_convergence(model)
    assert_recovers(fit, truth)
    reference = Reference(rng, model, fit, data, factors, {"x": midpoints(-5, 5, 100)})
    reference.assert_parameters()
    reference.assert_imputations("x", above=0)


@pytest.mark.slow
@pytest.mark.parametrize("distance", [3, 4.5, 12])
def test_a_row_that_lacks_a_binary_and_the_covariate_that_it_splits(distance, rng):
    g = rng.integers(2, size=150)
    x = rng.normal(distance * g, 1)
    y = rng.normal(0.5 * g + 0.05 * x, 1)
    data = pd.DataFrame({"y": y, "g": g, "x": x})
    data.loc[:19, ["g", "x"]] = np.nan
    model = bi.Model("y ~ g + x", data, conditionals="linear", order=["g", "x"])

    def factors(p, d):
        return {
            "g": BINARY.given(p, "g", {}, True).logpmf(d.g),
            "x": NORMAL.given(p, "x", {"g": d.g}, True).logpdf(d.x),
            "y": NORMAL.given(p, "y", {"g": d.g, "x": d.x}).logpdf(d.y),
        }

    grids = {"g": range(2), "x": midpoints(-6, 18, 48)}
    reference = Reference(rng, model, fit_to_convergence(model), data, factors, grids)
    reference.assert_parameters()
    reference.assert_imputations("g", above=0.5)
    reference.assert_imputations("x", above=2)


@pytest.mark.slow
def test_both_factors_of_a_product_are_missing(rng):
    """Given y, the two are both positive or both negative."""
    u, v = rng.normal(0.2, 1, (2, 120))
    data = pd.DataFrame({"y": rng.normal(u * v + 0.2 * u, 0.7), "u": u, "v": v})
    data.loc[data.y.nlargest(4).index, ["u", "v"]] = np.nan
    data.loc[data.y.nsmallest(3).index, "u"] = np.nan
    model = bi.Model("y ~ u * v", data, conditionals="linear", order=["u", "v"])

    def factors(p, d):
        return {
            "u": NORMAL.given(p, "u", {}, True).logpdf(d.u),
            "v": NORMAL.given(p, "v", {"u": d.u}, True).logpdf(d.v),
            "y": NORMAL.given(p, "y", {"u": d.u, "v": d.v, "u:v": d.u * d.v}).logpdf(d.y),
        }

    grids = dict.fromkeys("uv", midpoints(-5, 5, 40))
    # The row with the largest outcome changes its mode in about 6% of the sweeps.
    fit = fit_to_convergence(model, ess=1200)
    reference = Reference(rng, model, fit, data, factors, grids)
    reference.assert_parameters()
    reference.assert_imputations("u", above=0)


def mixed_data(rng, rows=120):
    x = rng.normal(size=rows)
    b = rng.random(rows) < expit(x)
    o = np.digitize(x + b + rng.logistic(size=rows), [-1, 0.5, 2])
    y = rng.normal(0.5 * x + b + 0.5 * o)
    hidden = {
        name: mask_at_random(rng, values, y) for name, values in {"x": x, "b": b, "o": o}.items()
    }
    return pd.DataFrame({"y": y, **hidden, "o": ORDINAL.column(hidden["o"])})


@pytest.mark.slow
def test_the_sweep_matches_summing_out(rng):
    data = mixed_data(rng)
    marginalized = fit_to_convergence(bi.Model("y ~ x + b + o", data, conditionals="linear"))
    gibbs = fit_to_convergence(
        bi.Model("y ~ x + b + o", data, conditionals="linear"), sampler="discrete_gibbs"
    )
    assert (has_gibbs_updates(marginalized), has_gibbs_updates(gibbs)) == (False, True)
    assert_same_posterior(get_parameter_draws(marginalized), get_parameter_draws(gibbs))
    cells = [
        {name: get_imputed_draws(fit, name)[data[name].isna()].mean(axis=0) for name in "xbo"}
        for fit in (marginalized, gibbs)
    ]
    assert_same_posterior(*cells)


@pytest.mark.slow
def test_rows_with_too_many_completions_to_list(rng):
    """Eight five-level items make 390,625 completions, which only their sum tells apart."""
    items = [f"q{k}" for k in range(8)]
    rows = 150
    blank = 10
    answers = rng.integers(5, size=(rows, len(items))).astype(float)
    y = rng.normal(0.3 * answers.sum(axis=1), 1)
    answers[:blank] = np.nan
    data = pd.DataFrame(answers, columns=items).assign(y=y)
    model = bi.Model(
        f"y ~ I({' + '.join(items)})",
        data,
        family=dict.fromkeys(items, "ordinal"),
        conditionals=[f"{item} ~ 1" for item in items],
    )
    fit = fit_to_convergence(model)
    assert has_gibbs_updates(fit)
    p = {name: draws.reshape(-1, 1, 1) for name, draws in get_parameter_draws(fit).items()}
    # The total's distribution is the convolution of the items', a product of Fourier transforms.
    totals = np.arange(33)
    transform = 1
    for item in items:
        cuts = [value for name, value in p.items() if name.startswith(f"{item}~")]
        probabilities = np.exp(ORDINAL.law(0, *cuts).logpmf(np.arange(5)))
        transform = transform * np.fft.rfft(probabilities, len(totals))
    mean = p["Intercept"] + p[model.plan.reported_names[1]] * totals
    weights = np.fft.irfft(transform, len(totals)) * stats.norm.pdf(
        y[:blank, None], mean, p["sigma"]
    )
    expected = (weights @ totals / weights.sum(axis=-1)).T.reshape(blank, 4, -1)
    frames = fit.imputations(400)
    actual = np.array([frame[items][:blank].sum(axis=1) for frame in frames])
    assert_agree(estimate_mean(actual.reshape(-1, 4, blank).T), estimate_mean(expected))
    assert_recovers(fit, dict(zip(model.plan.reported_names, [0, 0.3, 1], strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gaussian", "lognormal", "gamma", "beta", "student"])
def test_latents_under_nuts(name, rng):
    assert_conditional(rng, KNOWN[name], sampler="nuts")


@pytest.mark.slow
def test_bounded_latents_under_nuts(rng):
    assert (assert_conditional(rng, NORMAL, (-0.5, np.inf), sampler="nuts") > -0.5).all()


@pytest.mark.slow
def test_row_by_row_matches_nuts_with_several_missing_values_in_a_row(rng):
    """Two nearly equal columns and a marginalized binary, often missing together."""
    w = rng.normal(size=150)
    x = w + 0.1 * rng.normal(size=150)
    g = rng.binomial(1, expit(w))
    y = rng.normal(x + w + g)
    data = pd.DataFrame(
        {"y": y, **{n: mask_at_random(rng, v, y) for n, v in {"w": w, "x": x, "g": g}.items()}}
    )
    model = bi.Model("y ~ w + x + g", data, conditionals="linear")
    fits = []
    for sampler in ("nuts", "block_hmc"):
        fit = fit_to_convergence(model, ess=1500, sampler=sampler)
        cells = get_imputed_draws(fit, "x", 1000)[data.x.isna() & data.w.isna()]
        fits.append(get_parameter_draws(fit) | {"cells": cells})
    assert_same_posterior(*(dict(enumerate(draws.pop("cells"))) for draws in fits))
    assert_same_posterior(*fits)
