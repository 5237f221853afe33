"""Time every call after a fit against that fit, with default settings.

    uv run python benchmarks/after_the_fit.py [CASE ...] [--calls NAME ...]

A call should take no longer than the fit or 1 s, and a 5 x 5 tipping grid no longer than 3 fits.
Each call runs on a newly loaded fit, so it reuses no result of another, with imports already made.
Each command runs in a new process, and is compared with `bayesimp fit`. The case `columns` times
`predict` and `report` at 10 times the columns. A case's `optional_calls`, which are long or repeat
those of another case, run only if `--calls` names them. Run it with nothing else on the machine.
"""

import argparse
import inspect
import io
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from joint_models import HAZARDS, MARKER_FORMULA, simulate_cohort
from scipy.special import expit
from timing import measure_seconds

import bayesimp as bi

MIN_LIMIT_SECONDS = 1.0
GRID_LIMIT_FITS = 3
GRID = np.linspace(-0.5, 0.5, 5)
GRID_CALL = "tipping_point, 5 x 5"
LONG_CALLS = ("compare", "extend", "plot_rank", "plot_trace", "report", "tipping_point")
COLUMN_COUNTS = (10, 100)
ENTRY_POINT = [sys.executable, "-c", "from bayesimp.cli import main; raise SystemExit(main())"]


@dataclass
class Case:
    """`covariates` are incomplete and numeric, and `target` is a row of the summary."""

    formula: str | list[str]
    create_data: Callable[[], pd.DataFrame]
    outcome: str
    covariates: list[str]
    target: str
    options: dict = field(default_factory=dict)
    excluded_calls: tuple[str, ...] = ()
    build_own_calls: Callable[[pd.DataFrame], dict] = lambda data: {}
    optional_calls: tuple[str, ...] = ("compare", "plot_rank", "plot_trace")

    def fit_model(self, data):
        fit = bi.Model(self.formula, data, **self.options).fit(seed=1)
        fit.summary()
        return fit


def simulate_regression(row_count, column_count=8, incomplete_count=4):
    """Correlated covariates. The last is binary, and 15% of each incomplete one is missing."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(row_count, column_count)) + 0.6 * rng.normal(size=(row_count, 1))
    x[:, -1] = x[:, -1] > 0
    y = x @ np.resize([0.3, -0.2], column_count) + rng.normal(size=row_count)
    data = pd.DataFrame(x, columns=[f"x{index}" for index in range(column_count)]).assign(y=y)
    for name in data.columns[-incomplete_count - 1 :]:
        data.loc[rng.random(row_count) < expit(-1.9 + 0.5 * x[:, 0]), name] = np.nan
    return data


def simulate_survey():
    data = simulate_regression(1_000)
    psu = data.index // 25
    return data.assign(weight=np.exp(0.3 * data["x1"]), stratum=psu // 4, psu=psu)


def load_pbc():
    data = bi.datasets.pbc()[["time", "status", "age", "sex", "bili", "copper", "platelet"]]
    return data.reset_index(drop=True)


def build_survival_calls(data):
    profiles = {"age": [40, 60], "sex": "f", "bili": 1.4, "copper": 70, "platelet": 250}
    return {
        "predict": lambda fit: fit.predict(data[:100].drop(columns=["time", "status"]), times=1825),
        "effects": lambda fit: fit.effects("age", times=1825),
        "rmst": lambda fit: fit.rmst(3650, by="sex"),
        "survival": lambda fit: fit.survival(profiles),
        "plot_survival": lambda fit: fit.plot_survival(profiles),
        "ratios": lambda fit: fit.ratios(),
    }


def build_time_effect_calls(data):
    return {
        "hazard_ratios": lambda fit: fit.hazard_ratios(),
        "plot_hazard_ratios": lambda fit: fit.plot_hazard_ratios(),
    }


def build_incidence_calls(data):
    profiles = {"age": [40, 60], "copper": 70}
    return {
        "cumulative_incidence": lambda fit: fit.cumulative_incidence(profiles),
        "plot_cumulative_incidence": lambda fit: fit.plot_cumulative_incidence(profiles),
    }


def build_cluster_calls(group):
    return {
        "group_effects": lambda fit: fit.group_effects(group),
        "plot_group_effects": lambda fit: fit.plot_group_effects(group),
    }


def build_forecast_calls(data):
    history = data.loc[data["id"].isin(range(5)) & (data["year"] < 2), ["id", "year", "x", "m"]]
    return {
        "forecast": lambda fit: fit.forecast(history, [2, 3, 4]),
        "plot_forecast": lambda fit: fit.plot_forecast(history[history["id"] == 0]),
    }


REGRESSION_FORMULA = "y ~ " + " + ".join(f"x{index}" for index in range(8))
CASES = {
    "airquality": Case(
        "Ozone ~ Solar.R + Wind",
        bi.datasets.airquality,
        "Ozone",
        ["Solar.R"],
        "Wind",
        optional_calls=(),
    ),
    **{
        f"regression_{row_count}": Case(
            REGRESSION_FORMULA, partial(simulate_regression, row_count), "y", ["x4", "x5"], "x4"
        )
        for row_count in (500, 5_000)
    },
    "mixed": Case(
        "math ~ class_type + free_lunch + reading + (1 | teacher)",
        bi.datasets.star,
        "math",
        ["reading"],
        "reading",
        build_own_calls=lambda data: build_cluster_calls("teacher"),
    ),
    "survival": Case(
        "Surv(time, status == 'dead') ~ age + sex + log(bili) + copper + platelet",
        load_pbc,
        "time",
        ["copper", "platelet"],
        "copper",
        excluded_calls=("means",),
        build_own_calls=build_survival_calls,
    ),
    "time_varying": Case(
        "Surv(time, dead) ~ tve(age) + copper",
        lambda: load_pbc().eval("dead = status == 'dead'")[["time", "dead", "age", "copper"]][::3],
        "time",
        ["copper"],
        "copper",
        excluded_calls=("means", "predict", "effects", "plot_effect"),
        build_own_calls=build_time_effect_calls,
        optional_calls=LONG_CALLS,
    ),
    "competing_risks": Case(
        "Surv(time, status) ~ age + copper",
        lambda: load_pbc()[["time", "status", "age", "copper"]],
        "time",
        ["copper"],
        "dead~copper",
        excluded_calls=("means", "predict", "effects", "plot_effect"),
        build_own_calls=build_incidence_calls,
        optional_calls=LONG_CALLS,
    ),
    "joint": Case(
        [MARKER_FORMULA, "Surv(end, dropout) ~ x + value(m)"],
        partial(simulate_cohort, HAZARDS["value"], seed=1),
        "m",
        ["x"],
        "end~x",
        {"time": "year"},
        (
            *("loo", "compare", "means", "predict", "effects", "plot_effect", "impute"),
            *("missing_information", "sensitivity, outcome"),
        ),
        build_forecast_calls,
        LONG_CALLS,
    ),
    "survey": Case(
        REGRESSION_FORMULA,
        simulate_survey,
        "y",
        ["x4", "x5"],
        "x4",
        {"survey": bi.SurveyDesign(weights="weight", strata="stratum", clusters="psu")},
        ("loo", "compare", "impute"),
        lambda data: {
            "design_effects": lambda fit: fit.design_effects(),
            "predict": lambda fit: fit.predict(data.dropna()[:100].drop(columns="y")),
        },
    ),
}


def build_calls(case, data):
    """By label, a function of a fit. A label starts with the name of the method."""
    covariate = case.covariates[0]
    sd = data[covariate].std()
    grids = {name: GRID * data[name].std() for name in case.covariates}
    if len(grids) == 1:
        is_even = np.arange(len(data)) % 2 == 0 if "id" not in data else data["id"] % 2 == 0
        grids = {covariate: [bi.Delta(GRID * sd, np.array(mask)) for mask in (is_even, ~is_even)]}
    no_arguments = "summary describe imputations to_long check missing_information loo"
    no_arguments += " complete_cases plot_imputed plot_coefficients plot_model plot_trace"
    no_arguments += " plot_rank plot_check"
    calls = {name: lambda fit, name=name: getattr(fit, name)() for name in no_arguments.split()}
    calls |= {
        "repr": repr,
        "idata": lambda fit: fit.idata,
        "compare": lambda fit: bi.compare({"first": fit, "second": bi.load("fit.nc")}),
        "contrast": lambda fit: fit.contrast({case.target: 2}),
        "marginal": lambda fit: fit.marginal(covariate),
        "imputed_cells": lambda fit: fit.imputed_cells(covariate),
        "means": lambda fit: fit.means({covariate: data[covariate].quantile([0.2, 0.8]).tolist()}),
        "effects": lambda fit: fit.effects(),
        "plot_effect": lambda fit: fit.plot_effect(covariate),
        "predict": lambda fit: fit.predict(data[:100].drop(columns=case.outcome)),
        "impute": lambda fit: fit.impute(data[:100]),
        "analyse": lambda fit: fit.analyse(f"{covariate} ~ 1"),
        "statistic": lambda fit: fit.statistic(lambda frame: frame[covariate].median()),
        "extend": lambda fit: fit.extend(ess=int(1.5 * fit.summary()["ess_bulk"].min())),
        "save": lambda fit: fit.save("copy.nc", overwrite=True),
        "load": lambda fit: bi.load("fit.nc"),
        "export": lambda fit: fit.export("long.csv", overwrite=True),
        "report": lambda fit: fit.report("report.html", overwrite=True),
        "sensitivity, outcome": lambda fit: fit.sensitivity(
            {case.outcome: bi.Delta(0.5)}
        ).summary(),
        "sensitivity, covariate": lambda fit: fit.sensitivity(
            {covariate: bi.Delta(0.5 * sd)}
        ).summary(),
        GRID_CALL: lambda fit: fit.tipping_point(case.target, grids),
    }
    calls = {label: call for label, call in calls.items() if label not in case.excluded_calls}
    return calls | case.build_own_calls(data)


def run_call(call, fit):
    """A plot includes its rendering."""
    result = call(fit)
    if isinstance(result, plt.Axes | plt.Figure):
        result.figure.savefig(io.BytesIO(), format="png")
        plt.close("all")
    return result


def print_row(case_name, label, seconds, fit_seconds):
    fit_count = GRID_LIMIT_FITS if label == GRID_CALL else 1
    mark = "  MISS" if seconds > max(fit_count * fit_seconds, MIN_LIMIT_SECONDS) else ""
    ratio = seconds / fit_seconds
    print(f"{case_name:16} {label:26} {seconds:7.2f} s {ratio:6.2f} fits{mark}", flush=True)


def time_calls(case_name, call_names):
    case = CASES[case_name]
    data = case.create_data()
    bi.Model(case.formula, data, **case.options).fit(seed=0, draws=20)  # compiles the model
    fit, fit_seconds = measure_seconds(partial(case.fit_model, data))
    print_row(case_name, "the fit", fit_seconds, fit_seconds)
    fit.save("fit.nc", keep_columns="all", overwrite=True)
    for label, call in build_calls(case, data).items():
        name = label.split(",")[0]
        if name in call_names if call_names else name not in case.optional_calls:
            _, seconds = measure_seconds(partial(run_call, call, bi.load("fit.nc")))
            print_row(case_name, label, seconds, fit_seconds)


def time_commands():
    simulate_regression(500).to_csv("data.csv", index=False)
    arguments_by_command = {
        "fit": ["data.csv", "--formula", REGRESSION_FORMULA, "--save", "shell.nc"],
        "inspect": ["data.csv"],
        "impute": ["shell.nc", "-o", "imputed.csv"],
        "sensitivity": ["shell.nc", "--delta", "x4=0.5"],
        "report": ["shell.nc", "-o", "shell.html"],
    }
    timings = {}
    for name, arguments in arguments_by_command.items():
        command = [*ENTRY_POINT, name, *arguments]
        run_command = partial(subprocess.run, command, check=True, capture_output=True)
        timings[name] = measure_seconds(run_command)[1]
        print_row("shell", f"bayesimp {name}", timings[name], timings["fit"])


def time_column_scaling():
    """A fifth of the covariates are incomplete. The count includes imputation models."""
    timings = []
    for column_count in COLUMN_COUNTS:
        data = simulate_regression(1_000, column_count, column_count // 5)
        fit = bi.Model("y ~ .", data).fit(seed=1, draws=100)
        calls = {
            "predict": partial(fit.predict, data[:100].drop(columns="y")),
            "report": partial(fit.report, "report.html", overwrite=True),
        }
        timings.append({label: measure_seconds(call)[1] for label, call in calls.items()})
        timings[-1]["coefficients"] = len(fit._draws.joint.plan.parameter_names)
    narrow, wide = timings
    limit = wide["coefficients"] / narrow["coefficients"]
    for label in calls:
        growth = wide[label] / narrow[label]
        print(
            f"{'columns':16} {label:26} {narrow[label]:7.2f} s to {wide[label]:.2f} s: {growth:.1f}"
            f" times, for {limit:.1f} times the coefficients{'  MISS' * (growth > limit)}",
            flush=True,
        )


def list_untimed_methods():
    labels = [label for case in CASES.values() for label in build_calls(case, case.create_data())]
    methods = {name for name, _ in inspect.getmembers(bi.Fit, callable) if name[0] != "_"}
    return sorted(methods - {label.split(",")[0] for label in labels})


def import_lazy_modules():
    """Make every call once on a small fit."""
    case = CASES["regression_500"]
    data = simulate_regression(100)
    fit = bi.Model(case.formula, data).fit(seed=0, draws=50)
    fit.save("fit.nc", keep_columns="all", overwrite=True)
    for call in build_calls(case, data).values():
        run_call(call, fit)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    case_names = [*CASES, "shell", "columns"]
    parser.add_argument("cases", nargs="*", choices=case_names, metavar="CASE")
    parser.add_argument("--calls", nargs="+", metavar="NAME")
    args = parser.parse_args()
    if untimed_methods := list_untimed_methods():
        sys.exit(f"No case times these methods of Fit: {', '.join(untimed_methods)}")
    bi.set_progress(False)
    warnings.simplefilter("ignore")
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        import_lazy_modules()
        for name in args.cases or case_names:
            if name == "shell":
                time_commands()
            elif name == "columns":
                time_column_scaling()
            else:
                time_calls(name, args.calls)


if __name__ == "__main__":
    main()
