import functools
import os
import sys
import zlib

import numpy as np
import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from bayesimp.progress import display as progress_display

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
# Hypothesis also draws the constants of imported modules, so its examples would depend on the tests
# that ran earlier in the process. It has no setting for that.
providers.is_local_module_file = lambda _: False
pytest.register_assert_rewrite("brute_force", "monte_carlo")

# BAYESIMP_TEST_SEED_OFFSET=1000 pytest runs the tests with other data and other chains, to find
# those that pass only by their seed. A test that asserts the value of a seed fails under it.
SEED_OFFSET = int(os.environ.get("BAYESIMP_TEST_SEED_OFFSET", "0"))


def pytest_configure():
    os.environ["MPLBACKEND"] = "agg"
    # The xdist workers, which inherit these, already use every core. Idle BLAS threads would spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # JAX gets CPU devices to shard over, and compiles in half the time.
    os.environ["XLA_FLAGS"] = (
        "--xla_force_host_platform_device_count=3 --xla_backend_optimization_level=0"
    )
    # No test's output may depend on whether a call took over two seconds.
    progress_display.DELAY_SECONDS = 86_400
    if SEED_OFFSET:
        offset_fit_seeds()


def offset_fit_seeds():
    from bayesimp import Model

    original_fit = Model.fit

    @functools.wraps(original_fit)
    def fit_with_offset(self, seed=None, *arguments, **options):
        if type(seed) is int and 0 <= seed < 2**32:
            seed += SEED_OFFSET
        return original_fit(self, seed, *arguments, **options)

    Model.fit = fit_with_offset


@pytest.fixture(autouse=True)
def close_figures():
    """No test may see the figures of an earlier one."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def rng(request):
    """Random numbers that are the same in every run of a test, and differ between tests."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()) + SEED_OFFSET)
