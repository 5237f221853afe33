"""What the timing scripts share: the clock, peak memory and the large tables."""

import resource
import sys
import time

import numpy as np
import pandas as pd
from scipy.special import expit


def measure_seconds(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def get_peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def report_time(label, function):
    result, seconds = measure_seconds(function)
    megabytes = get_peak_megabytes()
    print(f"{label:36} {seconds:8.1f} s  peak memory so far {megabytes:7,.0f} MB", flush=True)
    return result


def generate_wide_table(rows=5000, seed=1, covariate_count=40):
    """Correlated covariates of four kinds, of which every other one is 11% missing."""
    rng = np.random.default_rng(seed)
    lags = np.abs(np.subtract.outer(range(covariate_count), range(covariate_count)))
    scores = rng.multivariate_normal(np.zeros(covariate_count), 0.5**lags, rows)
    columns, y = {}, rng.normal(size=rows)
    for j, x in enumerate(scores.T):
        cuts = [None, None, [0.3], [-0.8, 0, 0.8], [-0.5, 0.5]][j // 2 % 5]
        x = x if cuts is None else np.digitize(x, cuts)
        y += 0.2 * (-1) ** j * x
        if cuts is not None:
            x = pd.Categorical.from_codes(x, list("abcd")[: len(cuts) + 1], len(cuts) == 3)
        missing_mask = (rng.random(rows) < expit(-2.2 + 0.5 * scores[:, 0])) & bool(j % 2)
        columns[f"x{j}"] = pd.Series(x).mask(missing_mask)
    return pd.DataFrame({"y": y, **columns})
