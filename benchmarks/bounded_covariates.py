"""Coverage and bias under "auto" and "linear" conditionals, for covariates with a limited range.

    uv run python benchmarks/bounded_covariates.py [SCENARIO ...] [--replications N]

The model is `y ~ x + z` on 500 rows, with both slopes 1, an intercept of 0 and noise of SD 1. `x`
has an SD near 1, and about 40% of it is missing, more often at high `y`. In the scenarios named
`thinned`, the noise has SD 0.5 and the log odds of missingness rise twice as fast, so that few of
the largest values are observed. The figures are for the slope of `x`.
"""

from functools import partial

import numpy as np
import pandas as pd
from replications import (
    attach_notes,
    fit_model,
    format_table,
    parse_arguments,
    print_tables,
    run_scenario,
)
from scipy.special import expit, ndtr

import bayesimp as bi

ROW_COUNT = 500
REPLICATIONS = 60
TRUTH = {"x": 1}


def draw_amount(rng):
    """Zero in half of the rows, and otherwise log-normal."""
    z = rng.normal(size=ROW_COUNT)
    return rng.lognormal(0.2 * z, 0.6) * (rng.logistic(z) > 0), z


def draw_age(rng):
    """Whole years from 18 to 65, centred and scaled. Its link to z is not linear either way."""
    score = rng.normal(size=ROW_COUNT)
    return (np.floor(18 + 48 * ndtr(score)) - 41.5) / 14, rng.normal(0.5 * score, 0.85)


def draw_criterion(rng):
    """Only those above the median of a normal measure are enrolled."""
    x = np.abs(rng.normal(0, 1.7, ROW_COUNT)) - 1.4
    return x, rng.normal(0.5 * x, 0.85)


def draw_independent_pair(draw, rng):
    return draw(rng), rng.normal(0, 0.25, ROW_COUNT)


THINNED = {
    "flat": lambda rng: rng.uniform(18, 65, ROW_COUNT) / 13.5 - 3,
    "exponential": lambda rng: rng.exponential(size=ROW_COUNT),
    "gamma": lambda rng: rng.gamma(20, 20**-0.5, ROW_COUNT),
}


def generate(draw_covariates, seed, strength=1):
    rng = np.random.default_rng(seed)
    x, z = draw_covariates(rng)
    y = rng.normal(x + z, 1 / strength)
    missing = rng.random(ROW_COUNT) < expit(-0.5 + strength * (y - y.mean()) / y.std())
    return pd.DataFrame({"y": y, "z": z, "x": np.where(missing, np.nan, x)})


SCENARIOS = {
    "amount": partial(generate, draw_amount),
    "age": partial(generate, draw_age),
    "criterion": partial(generate, draw_criterion),
} | {
    f"thinned-{name}": partial(generate, partial(draw_independent_pair, draw), strength=2)
    for name, draw in THINNED.items()
}


def analyse(data, seed, conditionals):
    fit = fit_model(bi.Model("y ~ x + z", data, conditionals=conditionals), seed)
    return attach_notes(fit, fit.summary())


def main():
    args = parse_arguments(__doc__, SCENARIOS, REPLICATIONS)
    tables = {}
    methods = {kind: partial(analyse, conditionals=kind) for kind in ("auto", "linear")}
    for name in args.scenarios:
        results = run_scenario(args, name, SCENARIOS[name], methods, TRUTH, notes=[])
        table = results.table.droplevel("row").rename_axis("conditionals")
        tables[name] = format_table(table, ["bias", "coverage"])
    print_tables(args, tables)


if __name__ == "__main__":
    main()
