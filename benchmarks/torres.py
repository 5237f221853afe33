"""Torres's design: the proportions of three smoking statuses among 16,249, with 5% or 15% missing.

    uv run python benchmarks/torres.py [SCENARIO ...] [--replications N]

The margins are from Torres Munguía, "Comparison of Imputation Methods for
Handling Missing Categorical Data with Univariate Pattern" (2014). He amputes, once, Mexico's
2011 National Addictions Survey. Here the model is `bi.Model(None, data)`, on a simulated survey.

Choices where the paper is silent:

- Each replication draws a new survey from a population with his margins, which are the truth. The
  number of missing values is his in expectation.
- He gives age group, sex and marital status by smoking status, and the regions' shares. Here the
  first three are independent given smoking status, and region is independent of everything. Marital
  statuses other than single and married are one level.
- Under MAR he says only that adolescents and women are missing more often. Here the log odds are
  additive in the two, with the coefficients that give, in expectation, the number of each status
  that is missing in his Table 1.
"""

from functools import partial

import numpy as np
import pandas as pd
from replications import fit_model, format_table, parse_arguments, print_tables, run_scenario
from scipy.special import expit, logit

import bayesimp as bi

COUNTS = pd.Series({"current": 3180, "former": 3722, "never": 9347})
ROW_COUNT = COUNTS.sum()
REPLICATIONS = 50
TRUTH = (COUNTS / ROW_COUNT).rename("smoke[{}]".format)

# The percentage in each level, among current, former and never smokers.
MARGINS = {
    "age": {"adult": [86.67, 91.16, 66.88], "adolescent": [13.33, 8.84, 33.12]},
    "sex": {"man": [66.19, 54.76, 33.15], "woman": [33.81, 45.24, 66.85]},
    "marital": {
        "single": [36.98, 27.65, 47.43],
        "married": [36.16, 47.10, 34.57],
        "other": [26.86, 25.25, 18.00],
    },
    "region": {
        "north central": [19.73] * 3,
        "south": [13.10] * 3,
        "western": [12.84] * 3,
        "northwestern": [12.39] * 3,
        "south central": [12.13] * 3,
        "central": [11.53] * 3,
        "northeastern": [9.46] * 3,
        "mexico city": [8.82] * 3,
    },
}

# The log odds of missingness: for an adult man, and what being an adolescent and a woman add.
SCENARIOS = {
    "mcar-5": (logit(0.05), 0, 0),
    "mcar-15": (logit(0.15), 0, 0),
    "mar-5": (-7.728, 6.119, 0.435),
    "mar-15": (-2.125, 0.758, 0.295),
}


def generate(seed):
    rng = np.random.default_rng(seed)
    status = rng.choice(len(COUNTS), ROW_COUNT, p=TRUTH)
    columns = {"smoke": pd.Categorical.from_codes(status, COUNTS.index)}
    for name, levels in MARGINS.items():
        cuts = np.cumsum(list(levels.values()), axis=0)[:-1, status]
        codes = (rng.uniform(0, 100, ROW_COUNT) > cuts).sum(axis=0)
        columns[name] = pd.Categorical.from_codes(codes, list(levels))
    return pd.DataFrame(columns)


def ampute(data, seed, log_odds):
    base, adolescent, woman = log_odds
    probability = expit(
        base + adolescent * (data.age == "adolescent") + woman * (data.sex == "woman")
    )
    return data.assign(
        smoke=data.smoke.mask(np.random.default_rng(seed).random(ROW_COUNT) < probability)
    )


def fit_joint_model(data, seed):
    return fit_model(bi.Model(None, data), seed)


def report_scenario(args, name):
    methods = {"bayesimp": fit_joint_model, "complete cases": bi.baselines.complete_cases(None)}
    ampute_scenario = partial(ampute, log_odds=SCENARIOS[name])
    table = run_scenario(args, name, generate, methods, TRUTH, ampute_scenario).table
    return format_table(table, digits=4).assign(coverage=format_table(table)["coverage"])


def main():
    args = parse_arguments(__doc__, SCENARIOS, REPLICATIONS, ["mar-15"])
    print_tables(args, {name: report_scenario(args, name) for name in args.scenarios})


if __name__ == "__main__":
    main()
