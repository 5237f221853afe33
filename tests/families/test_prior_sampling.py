"""The samplers of joint priors, against rejection sampling from the densities themselves."""

import numpy as np
import pytest
from monte_carlo import Estimate, assert_agree, assert_follows
from scipy import stats

from bayesimp.families.prior_sampling import (
    build_horseshoe_sampler,
    build_ordered_sampler,
    build_penalized_sampler,
    build_truncated_sampler,
)
from bayesimp.families.priors import Prior, horseshoe_logp, smoothness_logp
from bayesimp.numerics.namespace import NUMPY

DRAW_COUNT = 3000


def assert_matches_rejection_sampler(draw_values, proposals, log_weights, rng):
    """The proportions below each quartile agree, for the values and their differences."""
    is_accepted = np.log(rng.random(len(proposals))) < log_weights - log_weights.max()
    samples = [np.array([draw_values(rng) for _ in range(DRAW_COUNT)]), proposals[is_accepted]]
    assert len(samples[1]) > 1000
    samples = [np.c_[sample, np.diff(sample), np.diff(abs(sample))] for sample in samples]
    quartiles = np.quantile(samples[1], [0.25, 0.5, 0.75], axis=0)
    estimates = [
        Estimate((sample[:, None] < quartiles).mean(axis=0).ravel(), 0.5 / np.sqrt(len(sample)))
        for sample in samples
    ]
    assert_agree(*estimates)


def test_ordered_values(rng):
    means = np.array([1.0, -1.0, 0.5])
    sds = np.array([2.0, 1.0, 3.0])
    priors = [
        Prior.from_arguments("Normal", mu=mu, sigma=sd) for mu, sd in zip(means, sds, strict=True)
    ]
    proposals = rng.normal(means, sds, (100_000, 3))
    log_weights = np.where((np.diff(proposals) > 0).all(axis=1), 0, -np.inf)
    assert_matches_rejection_sampler(build_ordered_sampler(priors), proposals, log_weights, rng)


@pytest.mark.parametrize("matrix", [np.diff(np.eye(4), 2, axis=0), np.diag([0.5, 1, 0.3, 0.2])])
def test_penalized_normal(matrix, rng):
    mean = np.array([0.0, 1.0, -0.5, 0.3])
    sd = np.array([1.0, 0.5, 2.0, 1.0])
    proposals = rng.normal(mean, sd, (300_000, 4))
    log_weights = smoothness_logp(NUMPY, ((proposals @ matrix.T) ** 2).sum(axis=1), len(matrix))
    draw_values = build_penalized_sampler(mean, sd, matrix)
    assert_matches_rejection_sampler(draw_values, proposals, log_weights, rng)


def test_horseshoe(rng):
    sd = np.array([1.0, 4.0])
    units = np.array([0.1, 0.3])
    proposals = rng.normal(0, sd, (100_000, 2))
    log_weights = horseshoe_logp(NUMPY, proposals / units)[:, 0]
    assert_matches_rejection_sampler(
        build_horseshoe_sampler(sd, units), proposals, log_weights, rng
    )


def test_truncated_prior(rng):
    draw_value = build_truncated_sampler(Prior.from_arguments("Cauchy", alpha=1, beta=2), 0, np.inf)
    cauchy = stats.cauchy(1, 2)
    sample = np.array([draw_value(rng) for _ in range(500)])
    assert_follows(sample, lambda x: 1 - cauchy.sf(x) / cauchy.sf(0), np.array([0, 0.5, 2, 10]))
