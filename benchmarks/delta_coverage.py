"""How often 95% intervals cover the whole-population coefficients, given the true delta.

    uv run python benchmarks/delta_coverage.py [SCENARIO ...] [--replications N]

Each data set has 400 rows, and 24% to 33% of one column is missing. The model is `y ~ arm + x`,
with linear conditionals. The last column is the coverage of the same fits with no delta.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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
REPLICATIONS = 300
POPULATION_SIZE = 4_000_000
TERMS = ["Intercept", "arm", "x"]


class Family(NamedTuple):
    """Each link is canonical, so `variance` is also the slope of `mean`."""

    name: str
    mean: Callable
    variance: Callable
    draw: Callable


LINEAR = Family("gaussian", lambda eta: eta, np.ones_like, lambda rng, mu: rng.normal(mu))
LOGISTIC = Family("bernoulli", expit, lambda mu: mu * (1 - mu), lambda rng, mu: rng.binomial(1, mu))
POISSON = Family("poisson", np.exp, lambda mu: mu, lambda rng, mu: rng.poisson(mu))


class Scenario(NamedTuple):
    family: Family
    column: str
    delta: float


SCENARIOS = {
    "linear-outcome": Scenario(LINEAR, "y", -2.0),
    "linear-covariate": Scenario(LINEAR, "x", -1.0),
    "logistic-outcome": Scenario(LOGISTIC, "y", np.log(4)),
    "logistic-covariate": Scenario(LOGISTIC, "x", -1.0),
    "poisson-outcome": Scenario(POISSON, "y", np.log(2)),
    "poisson-covariate": Scenario(POISSON, "x", -1.0),
}


def generate(rng, scenario, rows):
    """The whole table, and the rows in which the scenario's column is missing.

    Which rows those are depends on cells that stay observed. Their values are then moved by delta,
    so they differ by exactly that from what MAR predicts given the rest of the row.
    """
    family, column, delta = scenario
    arm = rng.integers(2, size=rows)
    x = rng.normal(0.3 * arm)
    eta = 0.5 * arm + 0.5 * x
    if column == "y":
        missing = rng.random(rows) < expit(-1.5 + 0.8 * arm + 0.5 * x)
        y = family.draw(rng, family.mean(eta + delta * missing))
    else:
        y = family.draw(rng, family.mean(eta))
        missing = rng.random(rows) < expit(-1.8 + 0.6 * arm + 1.0 * (y >= 1))
        x = x + delta * missing
    return pd.DataFrame({"y": y, "arm": arm, "x": x}, dtype=float), missing


def compute_population_truth(name):
    """The analysis model's estimates in a very large complete table."""
    family = SCENARIOS[name].family
    rng = np.random.default_rng([zlib.crc32(name.encode()), 0])
    data, _ = generate(rng, SCENARIOS[name], POPULATION_SIZE)
    design = np.column_stack([np.ones(len(data)), data.arm, data.x])
    y = data.y.to_numpy()
    coefficients = np.zeros(len(TERMS))
    step = np.inf
    while np.abs(step).max() > 1e-8:
        mean = family.mean(design @ coefficients)
        step = np.linalg.solve(design.T * family.variance(mean) @ design, design.T @ (y - mean))
        coefficients += step / max(1, np.abs(step).max())
    return pd.Series(coefficients, TERMS)


def generate_incomplete(seed, scenario):
    data, missing = generate(np.random.default_rng(seed), scenario, ROW_COUNT)
    return data.assign(**{scenario.column: data[scenario.column].mask(missing)})


def analyse(data, seed, scenario):
    family, column, delta = scenario
    fit = fit_model(bi.Model("y ~ arm + x", data, family=family.name, conditionals="linear"), seed)
    shifted = fit.sensitivity({column: bi.Delta(delta)}).summary()
    return attach_notes(fit, pd.concat([shifted, fit.summary().add_prefix("MAR ", axis=0)]))


def report_scenario(args, name):
    scenario = SCENARIOS[name]
    truth = compute_population_truth(name)
    all_truths = pd.concat([truth, truth.add_prefix("MAR ")])
    methods = {"bayesimp": partial(analyse, scenario=scenario)}
    results = run_scenario(
        args, name, partial(generate_incomplete, scenario=scenario), methods, all_truths, notes=[]
    )
    table = results.table.loc["bayesimp"]
    mar = table.loc[[f"MAR {term}" for term in TERMS]].set_axis(TERMS)
    table = format_table(table.loc[TERMS])
    return table.assign(**{"under MAR": format_table(mar)["coverage"]})


def main():
    args = parse_arguments(__doc__, SCENARIOS, REPLICATIONS)
    print_tables(args, {name: report_scenario(args, name) for name in args.scenarios})


if __name__ == "__main__":
    main()
