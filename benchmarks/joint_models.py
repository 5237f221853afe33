"""Bias and coverage of a joint model, beside a mixed model that ignores informative dropout.

    uv run python benchmarks/joint_models.py [SCENARIO ...] [--replications N]

Each cohort has 250 subjects with up to six yearly measurements of a marker. The hazard of dropout
depends on a covariate x and on the marker's current value, and in the scenario "slope" on its slope
too. x is missing for about a quarter of the subjects, more often if the first measurement is high.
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

SUBJECT_COUNT = 250
YEARS = np.arange(6.0)
FOLLOW_UP_END = 6.0
TIME_STEP = 0.005
MARKER_FORMULA = "m ~ year + x + (year | id)"
# The terms of the hazard in each scenario, with their log hazard ratios.
HAZARDS = {
    "value": {"x": -0.4, "value(m)": 0.8},
    "slope": {"x": -0.4, "value(m)": 0.6, "slope(m)": 1.5},
}
TRUTH = {
    "m~year": 0.4,
    "m~x": 0.5,
    "m~sigma": 0.7,
    "m~sd(year|id)": 0.4,
}


def simulate_cohort(hazard, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(SUBJECT_COUNT, 1))
    intercepts = rng.normal(1 + TRUTH["m~x"] * x)
    slopes = rng.normal(TRUTH["m~year"], TRUTH["m~sd(year|id)"], x.shape)
    grid = np.arange(TIME_STEP / 2, FOLLOW_UP_END, TIME_STEP)
    eta = hazard["x"] * x + hazard.get("slope(m)", 0) * slopes
    eta = eta + hazard["value(m)"] * (intercepts + slopes * grid)
    cumulative = np.cumsum(0.02 * np.sqrt(grid) * np.exp(eta) * TIME_STEP, axis=1)
    step_counts = (cumulative < rng.exponential(size=x.shape)).sum(axis=1, keepdims=True)
    end = np.minimum(TIME_STEP * (step_counts + rng.random(x.shape)), FOLLOW_UP_END)
    marker = rng.normal(intercepts + slopes * YEARS, TRUTH["m~sigma"])
    is_missing = rng.random(x.shape) < expit(-1.8 + 0.6 * marker[:, :1])
    columns = {
        "id": np.c_[:SUBJECT_COUNT],
        "year": YEARS,
        "x": np.where(is_missing, np.nan, x),
        "m": marker,
        "end": end,
        "dropout": end < FOLLOW_UP_END,
    }
    frame = pd.DataFrame({n: np.broadcast_to(v, marker.shape).ravel() for n, v in columns.items()})
    return frame[frame["year"] <= frame["end"]].reset_index(drop=True)


def fit_joint_model(hazard, data, seed):
    formulas = [MARKER_FORMULA, f"Surv(end, dropout) ~ {' + '.join(hazard)}"]
    fit = fit_model(bi.Model(formulas, data, time="year"), seed, ess=200)
    return attach_notes(fit, fit.summary())


def fit_mixed_model(data, seed):
    model = bi.Model(MARKER_FORMULA, data, conditionals="linear", visit=False)
    fit = fit_model(model, seed, ess=200)
    return attach_notes(fit, fit.summary().rename("m~{}".format))


def main():
    args = parse_arguments(__doc__, list(HAZARDS), replications=200, default_scenarios=["value"])
    tables = {}
    for name in args.scenarios:
        generate = partial(simulate_cohort, HAZARDS[name])
        joint_truth = TRUTH | {f"end~{term}": value for term, value in HAZARDS[name].items()}
        parts = [
            run_scenario(args, f"{name}-{label}", generate, {label: method}, truth, None, [], name)
            for label, method, truth in (
                ("joint", partial(fit_joint_model, HAZARDS[name]), joint_truth),
                ("mixed", fit_mixed_model, TRUTH),
            )
        ]
        tables[name] = format_table(pd.concat(part.table for part in parts))
    print_tables(args, tables)


if __name__ == "__main__":
    main()
