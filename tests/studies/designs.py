"""A small study whose functions other processes can import."""

import time
from functools import partial

import numpy as np
import pandas as pd

import bayesimp as bi

TRUTH = {"Intercept": 1.0, "x": 0.5}
ampute_x = partial(bi.ampute, patterns="x", share=0.4, mechanism="MAR", strength=2)


def generate(seed, row_count=100):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    return pd.DataFrame({"y": 1 + 0.5 * x + rng.normal(size=row_count), "x": x})


def generate_until_stalled(path, record_count, seed):
    """`generate`, until the file holds `after` replications. Then it waits to be killed."""
    if path.exists() and path.read_text().count("\n") > record_count:
        time.sleep(120)
    return generate(seed)


def fit_unreliably(data, seed):
    if seed % 3 == 0:
        raise np.linalg.LinAlgError("singular")
    return bi.baselines.complete_cases("y ~ x")(data)


def run_study(**overrides):
    methods = {"hot deck": bi.baselines.hot_deck("y ~ x", m=2), "unreliable": fit_unreliably}
    arguments = {"generate": generate, "methods": methods, "truth": TRUTH, "ampute": ampute_x}
    return bi.evaluate(**arguments | {"replications": 12, "seed": 5, "progress": False} | overrides)


def assert_studies_equal(first, second):
    for attribute in ("table", "estimates", "failures"):
        pd.testing.assert_frame_equal(
            getattr(first, attribute), getattr(second, attribute), check_exact=True
        )
