"""Bias and coverage under each kind of measurement error, with default settings.

    uv run python benchmarks/measurement_error.py [SCENARIO ...] [--replications N]

The model is `y ~ x + z` on 400 rows, with slopes of 1 and 0.5. A numeric `x` has an SD near 1.1 and
an error of SD 0.6. About 15% of its recordings are missing, more often at high `y`. The method
"naive" takes the first recording as exact. The figures are for the slope of `x`.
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
from scipy.special import expit

import bayesimp as bi

ROW_COUNT = 400
REPLICATIONS = 50
ERROR_SD = 0.6
TRUTH = {"x": 1}
ERRORS = {
    "sd": bi.MeasurementError(sd=ERROR_SD),
    "skewed": bi.MeasurementError(sd=ERROR_SD),
    "replicates-logistic": bi.MeasurementError(replicates=["x_2"]),
    "validation": bi.MeasurementError(validation="x_true"),
    "misclassified": bi.MeasurementError(validation="x_true"),
}


def generate(name, seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=ROW_COUNT)
    noise = rng.gamma(2, 0.5**0.5, ROW_COUNT) if name == "skewed" else rng.normal(size=ROW_COUNT)
    x = 0.5 * z + noise
    recorded = rng.normal(x, ERROR_SD)
    if name == "misclassified":
        x = 1.0 * (x > 0)
        recorded = np.where(rng.random(ROW_COUNT) < 0.15, 1 - x, x)
    y = 1.0 * (rng.logistic(x + 0.5 * z) > 0) if "logistic" in name else rng.normal(x + 0.5 * z)
    is_missing = rng.random(ROW_COUNT) < expit(-2 + (y - y.mean()) / y.std())
    data = pd.DataFrame({"y": y, "z": z, "x": np.where(is_missing, np.nan, recorded)})
    is_sampled = rng.random(ROW_COUNT) < 0.25
    if ERRORS[name].replicates:
        data["x_2"] = np.where(is_sampled, rng.normal(x, ERROR_SD), np.nan)
    if ERRORS[name].validation:
        data["x_true"] = np.where(is_sampled, x, np.nan)
    if name == "validation":
        data["x"] = 1 + 1.5 * data["x"]
    return data


def analyse(data, seed, error):
    if error is None:
        model = bi.Model("y ~ x + z", data, conditionals="linear")
    else:
        model = bi.Model("y ~ x + z", data, measurement_error={"x": error})
    fit = fit_model(model, seed)
    return attach_notes(fit, fit.summary())


def main():
    args = parse_arguments(__doc__, ERRORS, REPLICATIONS)
    tables = {}
    for name in args.scenarios:
        methods = {
            "corrected": partial(analyse, error=ERRORS[name]),
            "naive": partial(analyse, error=None),
        }
        results = run_scenario(args, name, partial(generate, name), methods, TRUTH, notes=[])
        tables[name] = format_table(results.table.droplevel("row"), ["bias", "coverage"])
    print_tables(args, tables)


if __name__ == "__main__":
    main()
