"""The shared assertions fail for the posteriors that they are meant to reject."""

from types import SimpleNamespace

import pytest
import xarray as xr
from monte_carlo import assert_recovers

TRUTH, MAX_SD = {"a": 1, "b": -2}, [0.15, 1.5]


def build_fit(rng, mean, sd):
    draws = {"a": rng.normal(mean, sd, (4, 500)), "b": rng.normal(-2, 1, (4, 500))}
    posterior = xr.Dataset({name: (("chain", "draw"), values) for name, values in draws.items()})
    return SimpleNamespace(idata={"posterior": posterior})


def test_assert_recovers_accepts_a_calibrated_posterior(rng):
    assert_recovers(build_fit(rng, mean=1.1, sd=0.1), TRUTH, MAX_SD)


def test_assert_recovers_rejects_a_biased_posterior(rng):
    with pytest.raises(AssertionError, match="errors"):
        assert_recovers(build_fit(rng, mean=1.6, sd=0.1), TRUTH, MAX_SD)


@pytest.mark.parametrize("mean", [1, 1.6])
def test_assert_recovers_rejects_a_posterior_that_is_twice_too_wide(rng, mean):
    with pytest.raises(AssertionError, match="too wide"):
        assert_recovers(build_fit(rng, mean, sd=0.2), TRUTH, MAX_SD)
