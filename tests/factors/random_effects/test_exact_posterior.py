"""Missing values of both kinds at both levels, against an independently computed posterior.

Given the binary cells, a cluster's `w`, `x` and `y` are jointly normal. So the group effects and
the continuous values integrate out in closed form, and the binary values are enumerated.
"""

from itertools import product
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from brute_force import Reference, log_prior
from examples import fit_quickly
from known_families import PRIORS
from monte_carlo import (
    Estimate,
    assert_agree,
    assert_same_posterior,
    compute_ess,
    estimate_mean,
    expect_proportion,
    get_imputed_draws,
    get_parameter_draws,
)
from scipy import stats
from scipy.special import expit, log_expit, logsumexp, ndtr

import bayesimp as bi

CLUSTERS = 40
TIMES = np.arange(-2.0, 3)
FORMULA = "y ~ x + s + w + b * t + (t | g)"
CONDITIONALS = ["b ~ 1", "w ~ b", "s ~ 1", "x ~ w + (1 | g)"]
# A cluster's cells: the binary ones, and then the normal ones.
CELLS = np.array(["b", *"sssss", "w", *"xxxxx", *"yyyyy"])
CUT = 0.5


def simulate_data():
    """The first clusters lack both `b` and `w`. Some have one outcome or none, and some all."""
    rng = np.random.default_rng(1)
    g = np.repeat(np.arange(CLUSTERS), 5)
    t = np.tile(TIMES, CLUSTERS)
    b = rng.integers(2, size=CLUSTERS)
    s = rng.integers(2, size=len(g))
    w = rng.normal(b, 1)
    x = rng.normal(0.5 * w[g] + rng.normal(size=CLUSTERS)[g], 1)
    level, slope = rng.multivariate_normal([0, 0], [[1, 0.2], [0.2, 0.36]], CLUSTERS)[g].T
    y = rng.normal(level + 0.7 * x + 1.2 * s + w[g] + 1.5 * b[g] + (0.8 * b[g] + slope) * t, 1)
    data = pd.DataFrame({"g": g, "t": t, "b": b[g], "w": w[g], "s": s, "x": x, "y": y})
    hidden = {
        "b": g < 10,
        "w": (g < 5) | (g >= 35),
        "s": rng.random(len(g)) < 0.1,
        "x": rng.random(len(g)) < 0.3 * expit(y - y.mean()),
        "y": (g == 0) | (np.isin(g, [1, 6, 36]) & (t != 0)) | (rng.random(len(g)) < 0.05),
    }
    return data.assign(**{name: data[name].mask(mask) for name, mask in hidden.items()})


def by_cluster(b, s, w, x, y):
    """From columns with rows on their first axis, (clusters, cells, ...)."""
    b, s, w, x, y = (np.reshape(c, (CLUSTERS, 5, *np.shape(c)[1:])) for c in (b, s, w, x, y))
    return np.concatenate([b[:, :1], s, w[:, :1], x, y], axis=1)


def covariance(p):
    """Of the normal cells, from their loadings on independent standard normals."""
    q = {name: values[:, None, None] for name, values in p.items()}
    basis = np.eye(14)
    t = TIMES[:, None]
    w = q["w~sigma"] * basis[:1]
    x = q["x~w"] * w + q["x~sd(Intercept|g)"] * basis[1] + q["x~sigma"] * basis[4:9]
    cor = q["cor(Intercept,t|g)"]
    slope = q["sd(t|g)"] * (cor * basis[2] + np.sqrt(1 - cor**2) * basis[3])
    y = q["x"] * x + q["w"] * w + q["sd(Intercept|g)"] * basis[2] + slope * t
    loadings = np.concatenate([w, x, y + q["sigma"] * basis[9:]], axis=1)
    return loadings @ loadings.mT


def mean(p, b, s):
    q = {name: values[:, None] for name, values in p.items()}
    w = q["w~Intercept"] + q["w~b"] * b
    x = (q["x~Intercept"] + q["x~w"] * w) * np.ones(5)
    y = q["Intercept"] + q["x"] * x + q["s"] * s + q["w"] * w + q["b"] * b
    return np.hstack([w, x, y + (q["t"] + q["b:t"] * b) * TIMES])


def integrate_cluster(p, joint_covariance, cells):
    """The log likelihood, and each missing value's probability of exceeding `CUT`."""
    binary = cells[:6]
    normal = cells[6:]
    observed_mask = ~np.isnan(normal)
    block = joint_covariance[:, observed_mask][:, :, observed_mask]
    inverse = np.linalg.inv(block)
    cross = joint_covariance[:, ~observed_mask][:, :, observed_mask]
    conditional_covariance = (
        joint_covariance[:, ~observed_mask][:, :, ~observed_mask] - cross @ inverse @ cross.mT
    )
    logp = []
    probabilities = []
    for filled in map(np.array, product(*([0, 1] if np.isnan(v) else [v] for v in binary))):
        centre = mean(p, filled[0], filled[1:])
        signs = 2 * filled - 1
        residual = normal[observed_mask] - centre[:, observed_mask]
        scaled_residual = np.matvec(inverse, residual)
        prior = log_expit(signs[0] * p["b~Intercept"])
        prior += log_expit(signs[1:, None] * p["s~Intercept"]).sum(axis=0)
        logp.append(prior - np.vecdot(residual, scaled_residual) / 2)
        above = centre[:, ~observed_mask] + np.matvec(cross, scaled_residual) - CUT
        binary_values = np.tile(filled[np.isnan(binary)], (len(centre), 1))
        probabilities.append(
            np.hstack(
                [binary_values, ndtr(above / np.sqrt(np.linalg.diagonal(conditional_covariance)))]
            )
        )
    total = logsumexp(logp, axis=0)
    probability = (np.exp(logp - total)[..., None] * probabilities).sum(axis=0)
    return total - np.linalg.slogdet(block)[1] / 2, probability.T


class Exact(Reference):
    """Importance sampling of the parameters alone. A fit only suggests where to look."""

    def __init__(self, data, size=6000):
        plan = bi.Model(FORMULA, data, conditionals=CONDITIONALS).plan
        self.names = list(plan.parameter_names)
        self.cells = by_cluster(*(data[c] for c in "bswxy"))
        self.set_fit(fit_quickly(FORMULA, data, conditionals=CONDITIONALS))
        positive = ["sigma" in name or "sd(" in name for name in self.names]
        cor = self.names.index("cor(Intercept,t|g)")
        unconstrained = self.draws.reshape(len(self.names), -1).copy()
        unconstrained[positive], unconstrained[cor] = (
            np.log(unconstrained[positive]),
            np.arctanh(unconstrained[cor]),
        )
        proposal = stats.multivariate_t(unconstrained.mean(axis=1), np.cov(unconstrained), df=8)
        self.values = values = proposal.rvs(size, random_state=1).T
        log_weights = values[positive].sum(axis=0) - proposal.logpdf(values.T)
        values[positive], values[cor] = np.exp(values[positive]), np.tanh(values[cor])
        p = dict(zip(self.names, values, strict=True))
        with mock.patch.dict(PRIORS, Correlation=lambda alpha: stats.beta(alpha, alpha, -1, 2)):
            log_weights += np.log1p(-(values[cor] ** 2)) + log_prior(plan, p)
        joint_covariance = covariance(p)
        logp, probabilities = zip(
            *(integrate_cluster(p, joint_covariance, cells) for cells in self.cells), strict=True
        )
        log_weights += sum(logp)
        self.weights = np.exp(log_weights - logsumexp(log_weights))
        self.probabilities = np.vstack(probabilities)
        assert 1 / (self.weights**2).sum() > size / 10, "the fit is far from the posterior"

    def set_fit(self, fit):
        draws = get_parameter_draws(fit)
        self.fit = fit
        self.draws = np.array([draws[name] for name in self.names])

    def assert_imputations(self):
        """How often the imputed value exceeds `CUT`, for each cell and over each column."""
        missing_mask = np.isnan(self.cells)
        columns = np.broadcast_to(CELLS, missing_mask.shape)[missing_mask]
        frames = self.fit.imputations(400)
        with mock.patch.object(self.fit, "imputations", return_value=frames):
            exceeds_cut = (
                by_cluster(*(get_imputed_draws(self.fit, name) for name in "bswxy"))[missing_mask]
                > CUT
            )
        for name in "bswxy":
            column_mask = columns == name
            assert_agree(
                estimate_mean(exceeds_cut[column_mask].mean(axis=0)),
                self.mean(self.probabilities[column_mask].mean(0)),
            )
        sizes = np.minimum(compute_ess(exceeds_cut), exceeds_cut[0].size)
        assert sizes.min() > 30, "a missing value has an ESS of at most 30"
        expected = self.mean(self.probabilities)
        standard_error = expect_proportion(np.clip(expected.value, 0, 1), sizes).error
        assert_agree(Estimate(exceeds_cut.mean(axis=(1, 2)), standard_error), expected, columns)


@pytest.fixture(scope="module")
def exact():
    return Exact(simulate_data())


@pytest.mark.parametrize("suffix", ["", "+discrete_gibbs", "+gibbs"])
@pytest.mark.parametrize("kernel", ["nuts", "block_hmc"])
@pytest.mark.slow
def test_each_sampler_gives_the_exact_posterior(exact, kernel, suffix):
    fit = fit_quickly(FORMULA, simulate_data(), conditionals=CONDITIONALS, sampler=kernel + suffix)
    output = " ".join(repr(fit).split())
    assert ("sampled by Gibbs updates" in output) == bool(suffix)
    assert ("marginalized" in output) == (not suffix)
    assert ("sampled with the parameters" in output) == (suffix != "+gibbs")
    exact.set_fit(fit)
    exact.assert_parameters()
    exact.assert_imputations()


@pytest.mark.parametrize("dependence", ["(1 | school) + (1 | pupil)", "us(visit | pupil)"])
def test_blocks_match_nuts_with_nested_groups_and_with_visits(dependence, rng):
    school = np.arange(360) // 9
    pupil = np.arange(360) // 3
    visit = np.arange(360) % 3
    w = rng.lognormal(0, 0.4, 120)[pupil]
    y = rng.normal(np.log(w) + rng.normal(size=40)[school] + rng.normal(size=120)[pupil])
    data = pd.DataFrame({"y": y, "w": w, "school": school, "pupil": pupil, "visit": visit})
    data = data.assign(w=data.w.mask(pupil % 5 == 0), y=data.y.mask(rng.random(360) < 0.1))
    formula = f"y ~ log(w) + {dependence}"
    nuts = fit_quickly(formula, data, conditionals=["w ~ 1"], sampler="nuts")
    blocks = fit_quickly(formula, data, conditionals=["w ~ 1"], sampler="block_hmc")
    assert not np.array_equal(nuts.summary(), blocks.summary())
    assert_same_posterior(get_parameter_draws(nuts), get_parameter_draws(blocks))
