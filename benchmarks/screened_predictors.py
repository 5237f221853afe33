"""Bias and coverage of means and of a regression from `analyse`, after predictor screening.

    uv run python benchmarks/screened_predictors.py [SCENARIO ...] [--replications N]

Each table has x, y, z and many weak indicators of a factor behind x. x is missing according to the
mean of the indicators, and y according to z.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from replications import (
    COLUMNS,
    attach_notes,
    fit_model,
    format_table,
    parse_arguments,
    print_tables,
    run_scenario,
)
from scipy.special import expit

import bayesimp as bi

TRUTH = {"mean of x": 0.0, "mean of y": 0.0, "x": 0.5, "z": 0.5}
LOADING = 0.3


def generate(row_count, column_count, seed):
    rng = np.random.default_rng(seed)
    factor, z = rng.normal(size=(2, row_count))
    indicators = rng.normal(LOADING * factor[:, None], size=(row_count, column_count - 3))
    x = rng.normal(0.8 * factor, 0.6)
    y = rng.normal(0.5 * x + 0.5 * z, 0.7)
    score = indicators.mean(axis=1) / LOADING
    return (
        pd.DataFrame(indicators)
        .add_prefix("w")
        .assign(
            z=z,
            x=np.where(rng.random(row_count) < expit(1.5 * score - 1), np.nan, x),
            y=np.where(rng.random(row_count) < expit(1.5 * z - 2), np.nan, y),
        )
    )


SCENARIOS = {
    "more-columns-than-rows": partial(generate, 150, 200),
    "sixty-columns": partial(generate, 400, 60),
}


def analyse(data, seed):
    with warnings.catch_warnings(action="ignore", category=bi.Notice):
        fit = fit_model(bi.Model(None, data), seed)
        slopes = fit.analyse("y ~ x + z").loc[["x", "z"], COLUMNS]
    means = fit.summary().loc[["x", "y"], COLUMNS].add_prefix("mean of ", axis=0)
    return attach_notes(fit, pd.concat([means, slopes]))


def main():
    args = parse_arguments(__doc__, SCENARIOS, replications=40)
    tables = {}
    for name in args.scenarios:
        results = run_scenario(args, name, SCENARIOS[name], {"auto": analyse}, TRUTH, notes=[])
        tables[name] = format_table(results.table)
    print_tables(args, tables)


if __name__ == "__main__":
    main()
