"""Coverage of a population's coefficients and means, from informative stratified cluster samples.

    uv run python benchmarks/survey_coverage.py [SCENARIO ...] [--replications N]

The population has 2,000 clusters of 40 people, in which `x` and `y` both have cluster effects and
the slope of `x` varies. Its four strata are quartiles of a noisy cluster mean of `y`, and they
contribute 12, 15, 18 and 21 clusters. Within a cluster, a row's probability rises with `y`.
A sample has about 340 rows. `x` is missing in about 35%, more often at high `y` and low weights.

The truth is the population's own regression of `y ~ x + z` and its means. "unweighted" is that
regression on the sample before any value is deleted, which shows how informative the design is.
"""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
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

REPLICATIONS = 400
CLUSTER_COUNT = 2_000
CLUSTER_SIZE = 40
SAMPLED_CLUSTER_COUNTS = (12, 15, 18, 21)
FORMULA = "y ~ x + z"
DESIGN = bi.SurveyDesign(weights="weight", strata="stratum", clusters="psu")


def build_population(is_binary):
    rng = np.random.default_rng(17)
    psu = np.repeat(np.arange(CLUSTER_COUNT), CLUSTER_SIZE)
    x_effects, y_effects, slopes = rng.normal(0, [0.5, 0.5, 0.15], (CLUSTER_COUNT, 3))[psu].T
    z = rng.binomial(1, 0.5, len(psu))
    x = 0.5 * z + x_effects + rng.normal(0, 0.9, len(psu))
    eta = -0.5 + (0.6 + slopes) * x + 0.5 * z + y_effects
    y = (rng.logistic(eta) > 0) * 1.0 if is_binary else rng.normal(eta)
    population = pd.DataFrame({"psu": psu, "y": y, "x": x, "z": z})
    means = population.groupby("psu")["y"].mean()
    strata = pd.qcut(rng.normal(means, means.std()), len(SAMPLED_CLUSTER_COUNTS), labels=False)
    score = (y - y.mean()) / y.std()
    probability = 0.04 + 0.18 * expit(rng.normal(score, 0.7))
    return population.assign(stratum=strata[psu], score=score, probability=probability)


def generate(population, seed):
    """`x_complete` is for the unweighted reference, and `analyse_survey` drops it."""
    rng = np.random.default_rng(seed)
    parts = []
    for (_, stratum), count in zip(
        population.groupby("stratum"), SAMPLED_CLUSTER_COUNTS, strict=True
    ):
        ids = stratum["psu"].unique()
        rows = stratum[stratum["psu"].isin(rng.choice(ids, count, replace=False))]
        rows = rows[rng.random(len(rows)) < rows["probability"]]
        parts.append(rows.assign(weight=len(ids) / count / rows["probability"]))
    sample = pd.concat(parts, ignore_index=True)
    log_weight = np.log(sample["weight"] / sample["weight"].mean())
    is_missing = rng.random(len(sample)) < expit(-1.1 + 0.6 * sample["score"] - 0.5 * log_weight)
    sample = sample.assign(x_complete=sample["x"], x=sample["x"].mask(is_missing))
    return sample.drop(columns=["score", "probability"])


def fit_regression(data, is_binary):
    return smf.logit(FORMULA, data).fit(disp=0) if is_binary else smf.ols(FORMULA, data).fit()


def compute_truth(population, is_binary):
    means = {f"mean({name})": population[name].mean() for name in ("y", "x")}
    domain_mean = population.loc[population["z"] == 1, "x"].mean()
    return {**fit_regression(population, is_binary).params, **means, "mean(x | z)": domain_mean}


def analyse_survey(data, seed):
    fit = fit_model(bi.Model(FORMULA, data.drop(columns="x_complete"), survey=DESIGN), seed)
    means = [fit.marginal("y"), fit.marginal("x"), fit.marginal("x", where={"z": 1})]
    labelled = pd.concat(means).set_axis(["mean(y)", "mean(x)", "mean(x | z)"])
    return attach_notes(fit, pd.concat([fit.summary(), labelled]))


def analyse_unweighted(data, seed, is_binary):
    data = data.assign(x=data["x_complete"])
    regression = fit_regression(data, is_binary)
    rows = {name: (value, regression.bse[name]) for name, value in regression.params.items()}
    columns = {"y": data["y"], "x": data["x"], "x | z": data.loc[data["z"] == 1, "x"]}
    rows |= {f"mean({name})": (values.mean(), values.sem()) for name, values in columns.items()}
    table = pd.DataFrame(rows, COLUMNS[:2]).T
    margin = 1.96 * table["sd"]
    table = table.assign(lower=table["mean"] - margin, upper=table["mean"] + margin)
    table.loc["converged"] = [1, 0, 1, 1]
    return table


def main():
    args = parse_arguments(__doc__, ["continuous", "binary"], REPLICATIONS, ["continuous"])
    tables = {}
    for name in args.scenarios:
        is_binary = name == "binary"
        population = build_population(is_binary)
        methods = {
            "survey": analyse_survey,
            "unweighted": partial(analyse_unweighted, is_binary=is_binary),
        }
        truth = compute_truth(population, is_binary)
        results = run_scenario(args, name, partial(generate, population), methods, truth, notes=[])
        table = format_table(results.table)
        unweighted = {"unweighted coverage": table.loc["unweighted", "coverage"]}
        tables[name] = table.loc["survey"].assign(**unweighted)
    print_tables(args, tables)


if __name__ == "__main__":
    main()
