"""Coverage and bias under "auto" and "linear" conditionals, for six shapes of a covariate.

    uv run python benchmarks/shaped_covariates.py [SCENARIO ...] [--replications N]

The model is `y ~ x + age + dose + treated` on 500 rows, with all slopes 1 and noise of SD 1. About
half of `x` is missing, more often at high `y`. A scenario names how `x` depends on the other
covariates. "Flagged" is how often `check()` faults the linear conditional.
"""

from functools import partial

import numpy as np
import pandas as pd
from replications import (
    attach_notes,
    fit_model,
    format_estimate,
    format_mean,
    parse_arguments,
    print_tables,
    run_scenario,
)
from scipy import stats
from scipy.special import expit

import bayesimp as bi

ROW_COUNT = 500
REPLICATIONS = 60
TRUTH = {"Intercept": 0, "x": 1, "age": 1, "dose": 1, "treated": 1}
CONDITIONALS = "auto", "linear"
# Each draws x given the other covariates.
SHAPES = {
    "normal": lambda rng, data: rng.normal(0.4 * data.age + 0.4 * data.treated),
    "quadratic": lambda rng, data: rng.normal(0.7 * data.age**2 - 0.2 * data.dose, 0.6),
    "logarithmic": lambda rng, data: rng.normal(1.5 * np.log(data.dose) + 0.2 * data.age, 0.5),
    "interaction": lambda rng, data: rng.normal(np.where(data.treated, 1, -1) * data.age, 0.6),
    "skewed": lambda rng, data: 0.4 * data.age + rng.lognormal(0, 0.7, ROW_COUNT),
    "bimodal": lambda rng, data: rng.normal(
        0.4 * data.age + rng.choice([-1, 2], ROW_COUNT, p=[0.65, 0.35]), 0.5
    ),
}


def generate(shape, seed):
    rng = np.random.default_rng(seed)
    age = rng.normal(size=ROW_COUNT)
    dose = rng.weibull(1.3, ROW_COUNT) * np.exp(0.2 * age)
    data = pd.DataFrame({"age": age, "dose": dose, "treated": 1 * (rng.logistic(0.6 * age) > 0)})
    data["x"] = SHAPES[shape](rng, data)
    data["y"] = rng.normal(data.sum(axis=1))
    is_missing = rng.random(ROW_COUNT) < expit(1.5 * stats.zscore(data.y))
    return data.assign(x=data.x.mask(is_missing))


def analyse(data, seed, conditionals):
    model = bi.Model("y ~ x + age + dose + treated", data, conditionals=conditionals)
    fit = fit_model(model, seed)
    is_flagged = conditionals == "linear" and fit.check().loc["x", "verdict"] != "ok"
    return attach_notes(fit, fit.summary(), flagged=is_flagged)


def summarize_results(results, conditionals):
    table = results.table.loc[conditionals]
    estimates = results.estimates[results.estimates["method"] == conditionals]
    is_covered = estimates["row"].map(TRUTH).between(estimates["lower"], estimates["upper"])
    least_covered = table.loc[table["coverage"].idxmin()]
    most_biased = table.loc[table["bias"].abs().idxmax()]
    flagged = results.notes.loc[conditionals, "flagged"]
    return {
        "mean coverage": format_mean(is_covered.groupby(estimates["replication"]).mean()),
        "least coverage": format_estimate(least_covered["coverage"], least_covered["coverage_se"]),
        "largest bias": format_estimate(abs(most_biased["bias"]), most_biased["bias_se"]),
        "mean width": format_estimate(table["width"].mean()),
        "flagged": format_mean(flagged, digits=2) if conditionals == "linear" else "",
    }


def report_scenario(args, shape):
    methods = {name: partial(analyse, conditionals=name) for name in CONDITIONALS}
    results = run_scenario(args, shape, partial(generate, shape), methods, TRUTH, notes=["flagged"])
    rows = {name: summarize_results(results, name) for name in CONDITIONALS}
    return pd.DataFrame(rows).T.rename_axis("conditionals")


def main():
    args = parse_arguments(__doc__, SHAPES, REPLICATIONS)
    print_tables(args, {shape: report_scenario(args, shape) for shape in args.scenarios})


if __name__ == "__main__":
    main()
