import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter

from bayesimp.inference.diagnostics import ess_bulk, ess_tail, r_hat


def autoregressive(noise, correlation):
    return lfilter([1], [1, -correlation], noise)


def chain_number(noise):
    return np.arange(noise.shape[1])[:, None]


KINDS = {
    "independent": lambda noise: noise,
    "autocorrelated": lambda noise: autoregressive(noise, 0.9),
    "antithetic": lambda noise: autoregressive(noise, -0.7),
    "drifting": lambda noise: noise.cumsum(axis=-1),
    "tied": lambda noise: np.round(autoregressive(noise, 0.5)),
    "binary": lambda noise: (noise > 0.5).astype(float),
    "heavy-tailed": lambda noise: np.sinh(3 * noise),
    "apart": lambda noise: noise + 2 * chain_number(noise),
    "unequally wide": lambda noise: noise * (1 + chain_number(noise)),
}


def from_arviz(function, draws, **options):
    return function(xr.Dataset({"x": (("row", "chain", "draw"), draws)}), **options).x


@pytest.mark.filterwarnings("ignore::RuntimeWarning:arviz_stats")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(4, 250), (3, 101), (2, 11), (4, 10)], ids=str)
def test_equal_to_arviz(kind, shape, rng):
    draws = KINDS[kind](rng.normal(size=(6, *shape)))
    np.testing.assert_allclose(r_hat(draws), from_arviz(az.rhat, draws))
    np.testing.assert_allclose(ess_bulk(draws), from_arviz(az.ess, draws, method="bulk"))
    tail = from_arviz(az.ess, draws, method="tail", prob=(0.05, 0.95))
    np.testing.assert_allclose(ess_tail(draws), tail)


def test_one_chain_is_compared_with_itself(rng):
    draws = rng.normal(size=(2, 1, 2000))
    draws[1, :, 1000:] += 1
    np.testing.assert_allclose(ess_bulk(draws), from_arviz(az.ess, draws, method="bulk"))
    steady, shifted = r_hat(draws)
    assert steady < 1.01
    assert shifted > 1.1


def test_a_constant_counts_every_draw():
    draws = np.full((1, 4, 50), 0.3)
    assert ess_bulk(draws) == ess_tail(draws) == 200
