"""Time the 12 reference cases, with linear conditionals and with defaults, beside JointAI.

    uv run python benchmarks/reference_cases.py [CASE ...] [--no-peer] [--no-defaults] [--unscaled]

The tables are simulated or come from R packages. A case whose package is absent is skipped, and
without JointAI only bayesimp is timed. Run it with nothing else on the machine.

A time for bayesimp runs from `Model` to a summary with a bulk ESS of 1,000. It is the median over
up to five seeds, after a short fit that compiles the code. "Linear" has JointAI's joint model.
"Default" names only the formula and the kind of survival model.

JointAI runs two chains in two processes, after an untimed fit that loads its code. Each chain
adapts for 100 iterations, and needs `Case.peer_iterations` more for a smallest bulk ESS of 1,000.
Those counts come from long runs of JointAI 1.1.0 on JAGS 4.3.1. A long run is cut short, and the
time of its sampling phase alone is scaled to the full count. In the survey cases the adaptation is
cut to 10 iterations too, and the other 90 are not counted. `--unscaled` makes the full runs, which
take hours. A run of full length prints its smallest bulk ESS.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from r_tables import has_r_package, read_r_table
from simulated_tables import SURVEY_FORMULAS, generate_survey
from timing import measure_seconds

import bayesimp as bi
from bayesimp.inference.diagnostics import ess_bulk

SURVEY_ROW_COUNT = 10_000
MAX_SEED_COUNT = 5
# No further seed runs once a model's fits have taken this long.
MAX_REPETITION_SECONDS = 4
ADAPTATION_ITERATIONS = 100
MAX_UNSCALED_ITERATIONS = 1_500
SHORT_RUN_ITERATIONS = 400
# Of the adaptation, and of the sampling phase.
SHORT_SURVEY_RUN_ITERATIONS = 10, 20


class Case(NamedTuple):
    """`table` is "survey" or "package::name". `order` is JointAI's, of the incomplete covariates.

    Their conditionals are normal, or follow from their levels, except in `lognormal_columns`.
    """

    table: str
    formula: str
    outcome_family: str
    order: list[str]
    peer_iterations: int
    lognormal_columns: tuple[str, ...] = ()


NHANES = "JointAI::NHANES"
PBC_FORMULA = "Surv(time, dead) ~ age + sex + log(bili) + albumin + log(copper) + platelet + hepato"
PBC_ORDER = ["platelet", "hepato", "copper"]
SURVEY_ORDER = ["x1", "x2", "b", "x5", "x4", "x3"]
CASES = {
    "nhanes_log": Case(
        NHANES,
        "SBP ~ age + gender * log(creat) + WC",
        "gaussian",
        ["WC", "creat"],
        690,
        ("creat",),
    ),
    "nhanes_linear": Case(
        NHANES,
        "SBP ~ gender + age + race + WC + alc + educ + albu + bili",
        "gaussian",
        ["WC", "bili", "albu", "alc"],
        720,
    ),
    "nhanes_ordinal": Case(
        NHANES, "smoke ~ age + gender + WC + alc", "ordinal", ["WC", "alc"], 3_100
    ),
    "nhanes_logistic": Case(
        NHANES,
        "educ ~ age + gender + WC + occup + smoke + uricacid",
        "bernoulli",
        ["WC", "smoke", "uricacid", "occup"],
        5_050,
    ),
    "pbc_weibull": Case("survival::pbc", PBC_FORMULA, "weibull", PBC_ORDER, 46_800, ("copper",)),
    "pbc_cox": Case("survival::pbc", PBC_FORMULA, "cox", PBC_ORDER, 16_000, ("copper",)),
    "boys": Case(
        "mice::boys",
        "hc ~ age + I(age**2) + hgt + wgt + reg",
        "gaussian",
        ["reg", "wgt", "hgt"],
        18_400,
    ),
    "linquad": Case("smcfcs::ex_linquad", "y ~ z + x + I(x**2)", "gaussian", ["x"], 1_430),
    "growth": Case(
        "JointAI::simLong",
        "bmi ~ age + I(age**2) + GESTBIR + ETHN + HEIGHT_M + SMOKE + EDUC + (age | ID)",
        "gaussian",
        ["HEIGHT_M", "ETHN", "EDUC", "SMOKE"],
        59_000,
    ),
    "brandsma": Case(
        "mice::brandsma",
        "lpo ~ lpr + iqv + ses + sex + ssi + (1 | sch)",
        "gaussian",
        ["ssi", "sex", "iqv", "ses", "lpr"],
        2_000,
    ),
    "survey_linear": Case(
        "survey", SURVEY_FORMULAS["survey_linear"], "gaussian", SURVEY_ORDER, 1_630
    ),
    "survey_logistic": Case(
        "survey", SURVEY_FORMULAS["survey_logistic"], "bernoulli", SURVEY_ORDER, 4_760
    ),
}


def load_table(case):
    """The columns that the formula names, with each binary covariate as a categorical."""
    if case.table == "survey":
        data = generate_survey(SURVEY_ROW_COUNT)
    else:
        data = read_r_table(*case.table.split("::"))
    if case.table == "survival::pbc":
        data["dead"] = 1 * (data.status == 2)
    names = re.findall(r"\w+", case.formula)
    data = data[[name for name in data if name in names]]
    return data.astype({name: "category" for name in case.order if data[name].nunique() == 2})


def get_model_options(case, data):
    """The keyword arguments of `Model`, for JointAI's joint model and for the defaults."""
    outcome = re.findall(r"\w+", case.formula.removeprefix("Surv"))[0]
    outcome_family = {outcome: case.outcome_family}
    families = {name: "gaussian" for name in case.order if data[name].dtype != "category"}
    families |= dict.fromkeys(case.lognormal_columns, "lognormal") | outcome_family
    linear = {"family": families, "order": case.order, "conditionals": "linear"}
    return linear, {"family": outcome_family} if case.formula.startswith("Surv") else {}


def time_bayesimp(formula, data, options):
    def fit_model(**sampling_options):
        fit = bi.Model(formula, data, **options).fit(progress=False, **sampling_options)
        return fit.summary()

    with warnings.catch_warnings(action="ignore", category=bi.ConvergenceWarning):
        fit_model(seed=0, chains=1, tune=10, draws=10)
    times = []
    while len(times) < MAX_SEED_COUNT and sum(times) < MAX_REPETITION_SECONDS:
        times.append(measure_seconds(partial(fit_model, seed=len(times) + 1))[1])
    return statistics.median(times)


def count_timed_iterations(case, is_unscaled):
    """The lengths of JointAI's adaptation and of its sampling phase."""
    if is_unscaled or case.peer_iterations <= MAX_UNSCALED_ITERATIONS:
        return ADAPTATION_ITERATIONS, case.peer_iterations
    if case.table == "survey":
        return SHORT_SURVEY_RUN_ITERATIONS
    return ADAPTATION_ITERATIONS, SHORT_RUN_ITERATIONS


def time_jointai(case, data, adaptation_count, iteration_count):
    """The seconds scaled to `case.peer_iterations`, and the run's smallest bulk ESS."""
    factors = data.select_dtypes("category")
    request = {
        "formula": case.formula.replace("**", "^"),
        "family": case.outcome_family,
        "lognormal_columns": case.lognormal_columns,
        "adaptation_count": adaptation_count,
        "iteration_count": iteration_count,
        "is_ordered": {name: column.cat.ordered for name, column in factors.items()},
    }
    codes = {name: column.cat.codes.mask(column.isna()) for name, column in factors.items()}
    with tempfile.TemporaryDirectory() as directory:
        data.assign(**codes).to_csv(Path(directory, "table.csv"), index=False)
        Path(directory, "request.json").write_text(json.dumps(request))
        command = ["Rscript", Path(__file__).with_suffix(".R"), directory]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        result = json.loads(Path(directory, "result.json").read_text())
    omitted_ratio = case.peer_iterations / iteration_count - 1
    seconds = result["total_seconds"] + omitted_ratio * result["sampling_seconds"]
    return seconds, ess_bulk(np.moveaxis(result["draws"], -1, 0)).min()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", choices=CASES, metavar="CASE")
    parser.add_argument("--no-peer", action="store_true", help="do not time JointAI")
    parser.add_argument("--no-defaults", action="store_true", help="do not time default settings")
    parser.add_argument("--unscaled", action="store_true", help="run JointAI to its full length")
    args = parser.parse_args()
    has_peer = not args.no_peer and has_r_package("JointAI")
    default_ratios = []
    peer_ratios = []
    for name in args.names or CASES:
        case = CASES[name]
        package, separator, _ = case.table.partition("::")
        if separator and not has_r_package(package):
            print(f"{name:16} skipped: the R package {package} is not installed", flush=True)
            continue
        data = load_table(case)
        linear_options, default_options = get_model_options(case, data)
        seconds = time_bayesimp(case.formula, data, linear_options)
        line = f"{name:16} {len(data):6,} rows  linear {seconds:5.2f} s"
        if not args.no_defaults:
            default_seconds = time_bayesimp(case.formula, data, default_options)
            default_ratios.append(default_seconds / seconds)
            line += f"  default {default_seconds:6.2f} s {default_ratios[-1]:5.1f}x"
        if has_peer:
            adaptation_count, count = count_timed_iterations(case, args.unscaled)
            peer_seconds, peer_ess = time_jointai(case, data, adaptation_count, count)
            peer_ratios.append(peer_seconds / seconds)
            line += f"  JointAI {peer_seconds:7.1f} s {peer_ratios[-1]:6.1f}x"
            line += f"  (ESS {peer_ess:,.0f})" if count == case.peer_iterations else "  (scaled)"
        print(line, flush=True)
    if default_ratios:
        mean = statistics.geometric_mean(default_ratios)
        print(f"Default over linear: maximum {max(default_ratios):.1f}, geometric mean {mean:.1f}")
    if peer_ratios:
        mean = statistics.geometric_mean(peer_ratios)
        print(f"JointAI over linear: minimum {min(peer_ratios):.1f}, geometric mean {mean:.1f}")


if __name__ == "__main__":
    main()
