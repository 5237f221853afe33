"""Time default settings on tables with many columns, or with very few rows.

    python benchmarks/wide_tables.py [--no-fit] [CASE ...]

`hundred` has 100 columns of four kinds, half of them incomplete, and 5,000 rows. It is fitted with
no formula, and `hundred-formula` with a regression on every column. `ames` needs R's modeldata.
`growth` times `Model` alone, at 10 and 100 columns. Every time includes compiling.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
import pandas as pd
from r_tables import read_r_table
from scipy.special import expit
from timing import generate_wide_table, measure_seconds

import bayesimp as bi

AMES_COMPLETE_COLUMNS = """Sale_Price Lot_Area Neighborhood Bldg_Type Year_Built Year_Remod_Add
    Foundation Central_Air First_Flr_SF Gr_Liv_Area Full_Bath TotRms_AbvGrd Fireplaces Year_Sold"""
AMES_INCOMPLETE_COLUMNS = """Lot_Frontage Mas_Vnr_Area Total_Bsmt_SF Garage_Area Wood_Deck_SF
    Bedroom_AbvGr Garage_Finish Heating_QC"""


def remove_values(rng, data, names, driver):
    """About 12% of each column in `names`, more often where `driver` is large."""
    probabilities = expit(-2.1 + 0.5 * (driver - driver.mean()) / driver.std())
    return data.assign(
        **{name: data[name].mask(rng.random(len(data)) < probabilities) for name in names}
    )


def build_ames_table():
    """Every third sale. This copy of the data records a missing frontage as 0."""
    incomplete = AMES_INCOMPLETE_COLUMNS.split()
    data = read_r_table("modeldata", "ames")[::3][AMES_COMPLETE_COLUMNS.split() + incomplete]
    data["Lot_Frontage"] = data["Lot_Frontage"].replace(0, np.nan)
    return remove_values(np.random.default_rng(1), data, incomplete[1:], data["Year_Built"])


def generate_likert_table():
    """Twenty five-point items on two correlated traits, in 300 rows."""
    rng = np.random.default_rng(1)
    traits = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], 300)
    scores = rng.normal(0.7 * traits.repeat(10, axis=1) + rng.normal(0, 0.3, 20), 0.7)
    data = pd.DataFrame(1 + np.digitize(scores, [-1.3, -0.5, 0.3, 1.1])).add_prefix("item")
    return remove_values(rng, data, data.columns[1:], data["item0"])


def generate_short_table():
    """Eleven rows, with a skewed number, a score and a factor incomplete."""
    rng = np.random.default_rng(1)
    z = rng.normal(size=11)
    data = pd.DataFrame(
        {
            "age": (50 + 10 * z).round(),
            "amount": rng.lognormal(0.5 * z).round(2),
            "score": np.clip(rng.normal(3 + z).round(), 1, 5),
            "group": pd.Categorical(np.where(rng.logistic(z) > 0, "a", "b")),
        }
    )
    return data.mask(np.eye(11, 4, k=1, dtype=bool) | np.eye(11, 4, k=-3, dtype=bool))


def generate_regression(column_count, row_count=5000):
    data = generate_wide_table(row_count, covariate_count=column_count - 1)
    return f"y ~ {' + '.join(data.columns[1:])}", data


CASES = {
    "hundred": lambda: (None, generate_regression(100)[1]),
    "hundred-formula": lambda: generate_regression(100),
    "ames": lambda: (None, build_ames_table()),
    "likert": lambda: (None, generate_likert_table()),
    "eleven-rows": lambda: (None, generate_short_table()),
}


def time_case(name, is_fitted):
    formula, data = CASES[name]()
    model, seconds = measure_seconds(lambda: bi.Model(formula, data))
    plan = model.plan.imputation_plan
    families = Counter(response.family for response in plan.responses.values())
    print(f"{name}: {data.shape}, {len(plan.parameter_names)} parameters, {dict(families)}")
    print(f"  Model {seconds:.2f} s", flush=True)
    if is_fitted:
        fit, fit_seconds = measure_seconds(lambda: model.fit(seed=1, progress=False))
        seconds += fit_seconds + measure_seconds(fit.summary)[1]
        print(f"  to the summary {seconds:.1f} s, converged: {fit.converged}", flush=True)


def time_growth():
    results = []
    for column_count in (10, 100):
        formula, data = generate_regression(column_count, 2000)
        model, seconds = measure_seconds(lambda: bi.Model(formula, data))  # noqa: B023
        results.append((seconds, len(model.plan.imputation_plan.parameter_names)))
        print(f"growth: {column_count} columns, {results[-1][1]} parameters, {seconds:.2f} s")
    time_ratio, parameter_ratio = np.divide(results[1], results[0])
    print(f"  {time_ratio:.1f} times the time, for {parameter_ratio:.1f} times the parameters")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*CASES, "growth"]
    parser.add_argument("cases", nargs="*", choices=names, metavar="CASE", help=", ".join(names))
    parser.add_argument("--fit", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    bi.Model("Ozone ~ Wind + Temp", bi.datasets.airquality())  # completes the imports
    for name in args.cases or names:
        if name == "growth":
            time_growth()
        else:
            time_case(name, args.fit)


if __name__ == "__main__":
    main()
