"""Threads, and jobs too large for memory."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from examples import make_clinic_data

import bayesimp as bi


@pytest.mark.slow
def test_fits_from_several_threads_equal_those_made_in_turn():
    shared = bi.Model("score ~ weight + smoker", make_clinic_data(), conditionals="linear")

    def summary(seed):
        separate = bi.Model("score ~ I(weight**2)", make_clinic_data(), conditionals="linear")
        return (shared if seed % 2 else separate).fit(seed=seed, ess=200, progress=False).summary()

    with ThreadPoolExecutor(4) as pool:
        for seed, actual in enumerate(pool.map(summary, range(6))):
            pd.testing.assert_frame_equal(actual, summary(seed))


@pytest.mark.parametrize("term", ["weight", "I(weight**2)"])
def test_a_fit_leaves_nothing_behind(term):
    threads = set(threading.enumerate())
    model = bi.Model(f"score ~ {term}", make_clinic_data(), conditionals="linear")
    model.fit(seed=1, ess=200, progress=False)
    layout = weakref.ref(model._layout)
    del model
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()
    assert layout() is None


def test_a_fit_too_large_for_memory_is_refused_with_the_estimate(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8e9))
    model = bi.Model("score ~ age + weight", make_clinic_data(), conditionals="linear")
    with pytest.raises(bi.ModelError, match=r"about 22 GB .* has 8 GB.* fewer chains"):
        model.fit(draws=1_000_000, chains=64)
