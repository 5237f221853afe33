"""Cox models with episodes, events at time 0 and time-varying effects, against R's coxph.

    uv run python benchmarks/coxph.py [estimates] [proportional] [crossing] [--replications N]

The last two scenarios compare the proportionality check with cox.zph, in simulated cohorts of 300
subjects. All need R with the survival package, which has heart, flchain and veteran.
"""

import argparse
import io
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
from r_tables import has_r_package, read_r_table
from replications import (
    format_mean,
    get_results_path,
    parse_arguments,
    print_markdown,
    resume_records,
)

import bayesimp as bi

VETERAN_SPLIT = "survSplit(Surv(time, status) ~ ., veteran, cut = c(90, 180))"
# By data set: the formula and options of bayesimp, and the call of coxph.
CASES = {
    "heart": (
        "Surv(start, stop, event) ~ age + year + surgery + transplant",
        {"id": "id"},
        "coxph(Surv(start, stop, event) ~ age + year + surgery + transplant, heart)",
    ),
    "flchain": (
        "Surv(futime, death) ~ age + sex + kappa + `lambda`",
        {},
        "coxph(Surv(futime, death) ~ age + sex + kappa + lambda, flchain)",
    ),
    "veteran": (
        "Surv(time, status) ~ trt + prior + tve(karno, breaks=[90, 180])",
        {},
        "coxph(Surv(tstart, time, status) ~ trt + prior + karno + I(karno * (tstart >= 90))"
        f" + I(karno * (tstart >= 180)), {VETERAN_SPLIT})",
    ),
}

REPLICATIONS = 100
# The Weibull shape of the treated arm, where that of the controls is 1.
SHAPES = {"proportional": 1.0, "crossing": 1.5}
ZPH_P_VALUES = (
    "data.frame(p = sapply(split(d, d$replication), function(each) "
    "cox.zph(coxph(Surv(time, event) ~ x + treated, each))$table['GLOBAL', 'p']))"
)


def evaluate_in_r(expression: str, data: pd.DataFrame | None = None) -> pd.DataFrame:
    """The data frame `expression`, which may read `data` as d."""
    reading = "" if data is None else "d <- read.csv(file('stdin')); "
    script = f"library(survival); {reading}write.csv({expression}, row.names = FALSE)"
    text = "" if data is None else data.to_csv(index=False)
    output = subprocess.check_output(["Rscript", "-e", script], input=text, text=True)
    return pd.read_csv(io.StringIO(output))


def simulate_cohort(rng: np.random.Generator, shape: float, size: int = 300) -> pd.DataFrame:
    x = rng.normal(size=size)
    treated = rng.integers(2, size=size)
    true = rng.exponential(np.exp(0.5 * treated - 0.7 * x)) ** np.where(treated, 1 / shape, 1)
    end = rng.uniform(0.5, 2.5, size)
    columns = {"x": x, "treated": treated, "time": np.minimum(true, end), "event": (true < end) * 1}
    return pd.DataFrame(columns)


def check_proportionality(cohorts: list[pd.DataFrame], index: int) -> dict:
    model = bi.Model("Surv(time, event) ~ x + treated", cohorts[index])
    verdict = model.fit(seed=1, ess=100, progress=False).check()["verdict"].iloc[0]
    return {"is_flagged": "tve" in verdict}


def compare_proportionality_tests(args: argparse.Namespace, name: str) -> dict:
    rng = np.random.default_rng([args.seed, list(SHAPES).index(name)])
    indices = range(args.replications)
    cohorts = [simulate_cohort(rng, SHAPES[name]) for _ in indices]
    path = get_results_path(args, name)
    records = resume_records(path, indices, partial(check_proportionality, cohorts))
    stacked = pd.concat(cohorts, keys=indices, names=["replication", None])
    p_values = evaluate_in_r(ZPH_P_VALUES, stacked.reset_index("replication"))["p"]
    return {
        "trials": len(cohorts),
        "flagged by `check()`": format_mean([each["is_flagged"] for each in records], 2),
        "`cox.zph` p < 0.05": format_mean(p_values < 0.05, 2),
        "`cox.zph` p < 0.01": format_mean(p_values < 0.01, 2),
    }


def compare_estimates(name: str) -> dict:
    formula, options, call = CASES[name]
    data = read_r_table("survival", name)
    summary = bi.Model(formula, data, **options).fit(seed=1, progress=False).summary()
    estimates, errors = evaluate_in_r(f"coef(summary({call}))").iloc[:, [0, 2]].to_numpy().T
    ratios = summary["sd"] / errors
    return {
        "largest difference, in SEs": f"{((summary['mean'] - estimates) / errors).abs().max():.2f}",
        "posterior SD over SE": f"{ratios.min():.2f} to {ratios.max():.2f}",
    }


def main() -> None:
    args = parse_arguments(__doc__, ["estimates", *SHAPES], REPLICATIONS)
    if not has_r_package("survival"):
        sys.exit("This comparison needs R with the survival package.")
    if "estimates" in args.scenarios:
        rows = {f"`{name}`": compare_estimates(name) for name in CASES}
        print_markdown(pd.DataFrame(rows).T.rename_axis("data"))
    if names := [name for name in args.scenarios if name in SHAPES]:
        rows = {name: compare_proportionality_tests(args, name) for name in names}
        print_markdown(pd.DataFrame(rows).T.rename_axis("hazards"))


if __name__ == "__main__":
    main()
