"""Time a mixed model with missing values at both levels: 50,000 rows in 5,000 clusters.

    uv run python benchmarks/large_groups.py [--clusters 5000] [--size 10] [--ess 1000]

Run it with nothing else on the machine. Compiling is timed apart, on a small table.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import expit
from timing import report_time

import bayesimp as bi

FORMULA = "y ~ x + b + w * t + (1 + t | g)"
TRUTH = {
    "Intercept": 1.0,
    "x": 0.5,
    "b": 0.7,
    "w": 0.8,
    "t": 0.4,
    "w:t": 0.3,
    "sigma": 1.0,
    "sd(Intercept|g)": 1.0,
    "sd(t|g)": 0.5,
    "cor(Intercept,t|g)": 0.4,
}


def simulate_data(clusters, size):
    """About 15% of each of `b` and `w` (by cluster) and of `x` and `y` (by row) are missing."""
    rng = np.random.default_rng(1)
    g = np.repeat(np.arange(clusters), size)
    t = np.tile(np.linspace(0, 3, size), clusters)
    b = rng.integers(2, size=clusters)
    w = rng.normal(0.5 * b, 1)
    x = rng.normal(0.5 * w[g] + rng.normal(0, 0.7, clusters)[g], 1)
    intercept, slope = rng.multivariate_normal([0, 0], [[1, 0.2], [0.2, 0.25]], clusters)[g].T
    y = rng.normal(
        1 + intercept + 0.5 * x + 0.7 * b[g] + 0.8 * w[g] + (0.4 + 0.3 * w[g] + slope) * t
    )
    data = pd.DataFrame({"g": g, "t": t, "b": b[g], "w": w[g], "x": x, "y": y})
    # Missingness is likelier where the first outcome, which is always observed, is high.
    first_outcome = y[t == 0]
    probability = expit(-2 + (first_outcome - first_outcome.mean()) / first_outcome.std())
    for name in ("b", "w"):
        data[name] = data[name].mask((rng.random(clusters) < probability)[g])
    data["x"] = data["x"].mask(rng.random(len(g)) < probability[g])
    data["y"] = data["y"].mask((rng.random(len(g)) < probability[g]) & (t > 0))
    return data


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clusters", type=int, default=5000)
    parser.add_argument("--size", type=int, default=10, help="rows in each cluster")
    parser.add_argument("--ess", type=int, default=1000)
    args = parser.parse_args()

    def fit(data, ess):
        return bi.Model(FORMULA, data).fit(seed=1, ess=ess, progress=False)

    report_time("load or compile, small fit", lambda: fit(simulate_data(100, 6), 100))
    data = simulate_data(args.clusters, args.size)
    print(f"{FORMULA}: {len(data):,} rows in {args.clusters:,} clusters")
    result = report_time(f"fit to an ESS of {args.ess:,}", lambda: fit(data, args.ess))
    report_time("20 completed frames", result.imputations)
    report_time("a delta on y", lambda: result.sensitivity({"y": bi.Delta(1.0)}).summary())
    summary = result.summary()[["mean", "sd", "ess_bulk", "r_hat"]]
    print(summary.assign(truth=pd.Series(TRUTH)).round(3).to_string())
    print(f"Converged: {result.converged}")


if __name__ == "__main__":
    main()
