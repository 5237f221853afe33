"""Fischer's simulations in which each of two variables is missing depending on the other.

    uv run python benchmarks/fischer.py [SCENARIO ...] [--replications N]

The designs and the published figures are from his dissertation on selecting imputation methods
(2023). `linear`, `quadratic` and `spline` are those of Table 2.4 (mechanism MXY), and `mnar` is
that of Table 4.1 at strength 2. A name ending in `-selection` adds the true selection model, on the
same data sets. One ending in `-baselines` runs his imputation methods on them instead, and needs
the extra `bart`. As in his equations 2.10 and 2.14, the RMSE and the coverage of 95% intervals are
those of each coefficient, about its true value. The estimate is the posterior mean. The published
figures in a row are those of the same method, or else of his best one for that row.

Choices where the text is unclear or silent:

- Chapter 2 sets the "logit" of each response intercept to 0.05 and 0.15. These are taken as the
  chances of response where the predictors are 0, which comes close to his complete-case rows.
- Chapter 4 gives response intercepts of 0.5, and says that half of each variable is missing. Only a
  chance of 0.5, so an intercept of 0, gives that and his MI-NORM row. x4 has no part, and is left
  out.
- In the spline design the intercept is 0, as in Table 2.4, where Table 2.1 has 1.
- His spline is not described. Here it is a natural one with a knot every 0.25 and no penalty.
  Knots at quantiles of the observed x1 would leave none below 0.7, and miss the first wave.
- The intercept beside a spline is taken to be the one that additive models report: the mean of y at
  x2 = 0, averaged over x1. Its true value is 0.037, the mean of the wave, but his table gives 0.
  The row `Intercept` is scored against 0.037.
- `curve` is Table 2.6: the absolute bias, RMSE and coverage of predictions, averaged over 28 values
  of x1. Here those are the midpoints of equal parts of (0, 2), with x2 at its mean of 1.
- The baselines make 5 imputations in chapter 2 and 10 in chapter 4, as he does. In the spline
  design they are scored on x2 only. His tables omit SIIMS and the random indicator method.
"""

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
from scipy.special import expit, logit

import bayesimp as bi

ROW_COUNT = 1000
REPLICATIONS = 50
MIN_COVERAGE = 0.9
POINTS = {f"curve[{index}]": (index + 0.5) / 14 for index in range(28)}
COVARIANCE = np.array([[1, 0.3, 0.4], [0.3, 1, 0.3], [0.4, 0.3, 1]])


def compute_wave(x1):
    return np.sin(5 * x1) / 5


def apply_nonresponse(rng, values, log_odds):
    return np.where(rng.random(ROW_COUNT) < expit(log_odds), values, np.nan)


def generate_chapter_2(seed, curve, slope=0.25, x2_sd=0.3, y_sd=1.0):
    rng = np.random.default_rng(seed)
    x1 = rng.uniform(0, 2, ROW_COUNT)
    x2 = rng.normal(slope * x1, x2_sd)
    y = rng.normal(curve(x1) + 0.5 * x2, y_sd)
    return pd.DataFrame(
        {
            "y": y,
            "x1": apply_nonresponse(rng, x1, logit(0.05) + 1.5 * x2 + 1.5 * y),
            "x2": apply_nonresponse(rng, x2, logit(0.15) + 2 * x1),
        }
    )


def generate_chapter_4(seed, strength=2):
    rng = np.random.default_rng(seed)
    x1, x2, x3 = rng.multivariate_normal(np.zeros(3), COVARIANCE, ROW_COUNT, method="cholesky").T
    return pd.DataFrame(
        {
            "x1": apply_nonresponse(rng, x1, strength * x2 + 0.5 * x3),
            "x2": apply_nonresponse(rng, x2, strength * x1 + 0.5 * x3),
            "x3": x3,
        }
    )


class Design(NamedTuple):
    generate: Callable
    formula: str
    truth: dict[str, float]
    selection: tuple[str, ...] = ("missing(x1) ~ x2 + y", "missing(x2) ~ x1")


DESIGNS = {
    "linear": Design(
        partial(generate_chapter_2, curve=lambda x1: 1 + 0.5 * x1),
        "y ~ x1 + x2",
        {"Intercept": 1, "x1": 0.5, "x2": 0.5},
    ),
    "quadratic": Design(
        partial(generate_chapter_2, curve=lambda x1: 1 + x1**2),
        "y ~ x1 + x2 + I(x1**2)",
        {"Intercept": 1, "x1": 0, "x2": 0.5, "I(x1**2)": 1},
    ),
    "spline": Design(
        partial(generate_chapter_2, curve=compute_wave, slope=1, x2_sd=0.1, y_sd=0.05),
        f"y ~ ns(x1, knots={[index / 4 for index in range(1, 8)]}) + x2",
        {"Intercept": (1 - np.cos(10)) / 50, "x2": 0.5}
        | {row: compute_wave(x1) + 0.5 for row, x1 in POINTS.items()},
    ),
    "mnar": Design(
        generate_chapter_4,
        "x1 ~ x2 + x3",
        {"Intercept": 0, "x2": 0.18 / 0.91, "x3": 0.31 / 0.91},
        ("missing(x1) ~ x2 + x3", "missing(x2) ~ x1 + x3"),
    ),
}
SCENARIOS = [f"{name}{end}" for name in DESIGNS for end in ("", "-selection", "-baselines")]
SCENARIOS.remove("mnar")

# For each of the rows named, 1,000 times the bias and the RMSE, and 100 times the coverage. They
# rest on 100 replications in chapter 2, and on 200 in chapter 4. BM: Bayesian linear model. E1, E2:
# elastic nets. PM: predictive mean matching. CT: a tree. RF: random forest. BA: BART. CC: complete
# cases.
PUBLISHED_ROWS = {
    "linear": ["Intercept", "x1", "x2"],
    "quadratic": ["Intercept", "x1", "x2", "I(x1**2)"],
    "spline": ["Intercept", "x2", "curve"],
    "mnar": ["Intercept", "x2", "x3"],
}
PUBLISHED = {
    "linear": {
        "BM": [(3, 102, 92), (-2, 110, 95), (-134, 210, 90)],
        "E1": [(59, 204, 95), (-24, 193, 96), (-240, 305, 67)],
        "E2": [(69, 155, 86), (-58, 179, 83), (-175, 264, 89)],
        "PM": [(7, 101, 90), (-5, 115, 94), (-133, 206, 90)],
        "CT": [(55, 135, 88), (-66, 165, 83), (-99, 216, 89)],
        "RF": [(42, 127, 88), (-62, 154, 79), (-68, 190, 89)],
        "BA": [(-175, 262, 65), (141, 288, 89), (46, 336, 92)],
        "CC": [(744, 760, 1), (-104, 154, 85), (-386, 418, 40)],
    },
    "quadratic": {
        "BM": [(-312, 323, 11), (726, 746, 22), (-108, 193, 91), (-310, 322, 30)],
        "E1": [(-315, 328, 15), (726, 749, 21), (-100, 234, 81), (-310, 324, 39)],
        "E2": [(-314, 326, 13), (784, 812, 23), (-173, 261, 76), (-333, 350, 31)],
        "PM": [(29, 196, 89), (-137, 514, 87), (-47, 179, 92), (73, 238, 85)],
        "CT": [(129, 231, 94), (-376, 608, 91), (-57, 205, 93), (173, 273, 87)],
        "RF": [(154, 228, 80), (-449, 613, 74), (2, 182, 90), (191, 271, 75)],
        "BA": [(-117, 248, 96), (158, 559, 100), (-30, 309, 94), (-14, 228, 100)],
        "CC": [(877, 927, 16), (-502, 712, 86), (-221, 265, 72), (57, 210, 93)],
    },
    "spline": {
        "BM": [(145, 156, 55), (-156, 164, 49), (112, 121, 55)],
        "E1": [(147, 154, 37), (-156, 161, 16), (112, 120, 49)],
        "E2": [(183, 196, 63), (-190, 200, 52), (110, 124, 64)],
        "PM": [(327, 333, 13), (-327, 331, 12), (188, 196, 32)],
        "CT": [(244, 251, 46), (-246, 253, 38), (124, 134, 47)],
        "RF": [(354, 355, 0), (-350, 352, 0), (209, 211, 6)],
        "BA": [(17, 72, 97), (-31, 72, 97), (22, 60, 92)],
        "CC": [(92, 103, 57), (-54, 63, 64), (32, 65, 88)],
    },
    "mnar": {
        "MI-CART": [(12, 51, 86), (264, 269, 0), (-115, 125, 34)],
        "MI-CART-R": [(73, 107, 68), (-98, 149, 56), (-27, 70, 82)],
        "MI-NORM": [(12, 45, 96), (189, 197, 11), (-78, 91, 60)],
        "MI-NORM-OFFSET": [(81, 94, 70), (0, 52, 98), (-45, 64, 88)],
    },
}


def fit_joint_model(data, seed, formula, selection):
    return fit_model(bi.Model(formula, data, selection=selection), seed)


def fit_joint_spline(data, seed, formula, selection):
    fit = fit_joint_model(data, seed, formula, selection)
    estimates = [
        fit.means({"x2": [0]}).set_axis(["Intercept"]),
        fit.summary().loc[["x2"]],
        fit.means({"x1": list(POINTS.values()), "x2": [1]}).set_axis(list(POINTS)),
    ]
    return attach_notes(fit, pd.concat(estimates))


def average_over_curve(estimates, truth):
    """Measures averaged over the points, with errors that allow for the points' correlation."""
    wide = estimates.pivot(index="replication", columns="row")
    mean, lower, upper = (wide[name][list(POINTS)] for name in ("mean", "lower", "upper"))
    truth = pd.Series(truth)[list(POINTS)]
    error = mean - truth
    rmse = np.sqrt((error**2).mean())
    # Each averages to its measure, and varies as that measure's influence values do.
    parts = {
        "bias": error * np.sign(error.mean()),
        "rmse": (rmse + error**2 / rmse) / 2,
        "coverage": (lower <= truth) & (upper >= truth),
        "width": upper - lower,
    }
    means = pd.DataFrame({name: part.mean(axis=1) for name, part in parts.items()})
    return pd.concat([means.mean(), means.sem().add_suffix("_se")])


def build_published_table(name):
    rows_by_key = {
        (method, row): np.divide(figures, [1000, 1000, 100])
        for method, method_figures in PUBLISHED[name].items()
        for row, figures in zip(PUBLISHED_ROWS[name], method_figures, strict=True)
    }
    return pd.DataFrame(rows_by_key, ["bias", "rmse", "coverage"]).T


def compare_with_published(table, name):
    """Each row of `table` beside his figures for its method, or else for his best method.

    The best has the least RMSE among those that reach `MIN_COVERAGE`, or else the highest coverage.
    """
    published = build_published_table(name)
    comparison = format_table(table, ["bias", "coverage", "rmse"])
    for method, row in table.index:
        candidates = published.xs(row, level=1)
        eligible = candidates[candidates["coverage"] >= MIN_COVERAGE]
        best = eligible["rmse"].idxmin() if len(eligible) else candidates["coverage"].idxmax()
        figures = candidates.loc[method if method in candidates.index else best]
        comparison.loc[(method, row), "published coverage"] = f"{figures['coverage']:.2f}"
        comparison.loc[(method, row), "published RMSE"] = f"{figures['rmse']:.3f}"
    return comparison


def build_baselines(name):
    """His imputation methods, by the names in his tables."""
    formula = DESIGNS[name].formula
    if name == "mnar":
        return {
            "MI-CART": bi.baselines.trees(formula, m=10),
            "MI-CART-R": bi.baselines.trees(formula, m=10, response_indicators=True),
            "MI-NORM": bi.baselines.regression(formula, m=10),
            "MI-NORM-OFFSET": bi.baselines.regression(formula, m=10, response_offsets=True),
            "random indicator": bi.baselines.random_indicator(formula, m=10),
        }
    return {
        "BM": bi.baselines.regression(formula, m=5),
        "PM": bi.baselines.pmm(formula, m=5),
        "CT": bi.baselines.trees(formula, m=5),
        "RF": bi.baselines.random_forest(formula, m=5),
        "BA": bi.baselines.bart(formula, m=5),
        "SIIMS": bi.baselines.siims(formula, m=5),
    }


def report_baselines(args, scenario, name):
    design = DESIGNS[name]
    truth = {"x2": design.truth["x2"]} if name == "spline" else design.truth
    methods = build_baselines(name)
    results = run_scenario(args, scenario, design.generate, methods, truth, data_of=name)
    return compare_with_published(results.table, name)


def report_scenario(args, scenario):
    name, _, variant = scenario.partition("-")
    if variant == "baselines":
        return report_baselines(args, scenario, name)
    selected = variant == "selection"
    design = DESIGNS[name]
    spline = name == "spline"
    method = partial(
        fit_joint_spline if spline else fit_joint_model,
        formula=design.formula,
        selection=design.selection if selected else None,
    )
    methods = {"bayesimp": method}
    notes = [] if spline else None
    if not (spline or selected):
        methods["complete cases"] = bi.baselines.complete_cases(design.formula)
    results = run_scenario(
        args, scenario, design.generate, methods, design.truth, notes=notes, data_of=name
    )
    table = results.table
    if spline:
        table = table.drop(list(POINTS), level="row")
        table.loc[("bayesimp", "curve"), :] = average_over_curve(results.estimates, design.truth)
    return compare_with_published(table, name)


def main():
    selection_scenarios = [f"{name}-selection" for name in DESIGNS]
    args = parse_arguments(__doc__, SCENARIOS, REPLICATIONS, selection_scenarios)
    print_tables(args, {name: report_scenario(args, name) for name in args.scenarios})


if __name__ == "__main__":
    main()
