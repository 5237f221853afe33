"""A normal distribution with known moments, as a compiled density."""

import numpy as np
from monte_carlo import assert_agree, estimate_mean, estimate_sd

from bayesimp.inference.backends.native import NativeProgram

MEAN = np.array([1.0, -2.0, 0.5])
SD = np.array([0.7, 1.0, 1.5])


def compute_logp(position):
    return -0.5 * (((position - MEAN) / SD) ** 2).sum(axis=-1)


def create_density():
    def compute_components(xp, position, inputs):
        (components,) = xp.materialize(-0.5 * ((position - MEAN) / SD) ** 2)
        return xp.scatter_add(1, [(0, components)]), components

    return NativeProgram(compute_components, len(MEAN), []).create_density()


def assert_moments(positions):
    """`positions` is one chain, shaped (draws, coordinates)."""
    draws = np.array(positions).T[:, None]
    assert_agree(estimate_mean(draws), MEAN)
    assert_agree(estimate_sd(draws), SD)
