"""Table 1 of Salfrán, Jordan and Spiess at n = 200: the slope of a covariate that is 40% missing.

    uv run python benchmarks/salfran.py [SCENARIO ...] [--replications N]

The design and the published figures are from "Missing data: On criteria to evaluate imputation
methods" (2016), section 5. The analysis is `y ~ x1 + x2 + x3`, and only x3 is incomplete.

Choices where the paper is silent:

- Under MAR, response depends on a latent linear function of y that is not given. Here that is y
  itself, with no noise, cut at its sample quantile. So x3 is more often missing at high y.
- In the mixed condition, x1, x2 and x3 take the three distributions in the order listed, so x3 is
  the uniform one, and the intercept is 0.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from replications import fit_model, format_table, parse_arguments, print_tables, run_scenario

import bayesimp as bi

ROW_COUNT = 200
REPLICATIONS = 100
FORMULA = "y ~ x1 + x2 + x3"


def generate_normal(seed, correlation):
    covariance = correlation + (1 - correlation) * np.eye(4)
    rng = np.random.default_rng(seed)
    values = rng.multivariate_normal(np.full(4, 10), covariance, ROW_COUNT, method="cholesky")
    return pd.DataFrame(values, columns=["x1", "x2", "x3", "y"])


def generate_mixed(seed):
    rng = np.random.default_rng(seed)
    x1 = rng.standard_t(3, ROW_COUNT)
    x2 = rng.chisquare(4, ROW_COUNT)
    x3 = rng.random(ROW_COUNT)
    return pd.DataFrame({"x1": x1, "x2": x2, "x3": x3, "y": rng.normal(-2 * x1 - x2 + 4 * x3)})


class Scenario(NamedTuple):
    generate: Callable
    slope: float
    quantile: float
    # The probability of observing x3 below that quantile of y, and above.
    response: tuple[float, float]


SCENARIOS = {
    "normal-0.2": Scenario(partial(generate_normal, correlation=0.2), 0.2 / 1.4, 0.5, (0.9, 0.3)),
    "normal-0.7": Scenario(partial(generate_normal, correlation=0.7), 0.7 / 2.4, 0.5, (0.9, 0.3)),
    "mixed-mcar": Scenario(generate_mixed, 4, 0.6, (0.6, 0.6)),
    "mixed-mar": Scenario(generate_mixed, 4, 0.6, (0.9, 0.15)),
}

# The coverage in 1,000 replications.
PUBLISHED = {
    "normal-0.2": {"mice": 0.933, "irmi": 0.897},
    "normal-0.7": {"mice": 0.951, "irmi": 0.914},
    "mixed-mcar": {"mice": 0.955, "irmi": 0.902},
    "mixed-mar": {"mice": 0.950, "irmi": 0.464},
}


def ampute(data, seed, scenario):
    probability = np.where(data.y < data.y.quantile(scenario.quantile), *scenario.response)
    return data.assign(
        x3=data.x3.where(np.random.default_rng(seed).random(len(data)) < probability)
    )


def fit_joint_model(data, seed):
    return fit_model(bi.Model(FORMULA, data), seed)


def report_scenario(args, name):
    scenario = SCENARIOS[name]
    methods = {"bayesimp": fit_joint_model}
    ampute_scenario = partial(ampute, scenario=scenario)
    table = run_scenario(
        args, name, scenario.generate, methods, {"x3": scenario.slope}, ampute_scenario
    ).table
    published = {f"published: {peer}": f"{value:.3f}" for peer, value in PUBLISHED[name].items()}
    return format_table(table.droplevel("row")).assign(**published)


def main():
    args = parse_arguments(__doc__, SCENARIOS, REPLICATIONS)
    print_tables(args, {name: report_scenario(args, name) for name in args.scenarios})


if __name__ == "__main__":
    main()
