"""Coverage of sensitivity analyses for censoring, in trials that follow their assumptions.

    uv run python benchmarks/informative_censoring.py [SCENARIO ...] [--replications N]

Each trial has 120 patients in two arms, a binary prognostic factor, Weibull event times,
exponential dropout, and a planned end of follow-up between months 18 and 36. After a treated
patient drops out, the hazard doubles ("delta") or becomes that of the control arm ("jump"). The
observed data are the same under both, so one fit serves both.

The true log hazard ratio is the model's limit if dropouts are followed to their planned end. The
true difference in restricted means, up to month 24, is that of the true survival curves.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from replications import attach_notes, format_table, parse_arguments, print_tables, run_scenario
from scipy.optimize import minimize

import bayesimp as bi

PATIENT_COUNT = 120
SCALE = 22.0
SHAPE = 1.25
LOG_HAZARD_RATIOS = np.array([-0.6, 0.7])  # of the arm and the prognostic factor
MEAN_DROPOUT_TIME = 45.0
PLANNED_ENDS = (18.0, 36.0)
HORIZON = 24
TIME_STEP = 0.02
EFFECT = "arm[treated]"
RMST_DIFFERENCE = "arm[treated] - arm[control]"
TREATED_DROPOUTS = {"dropout": True, "arm": "treated"}
# Each assumption, and its true log hazard ratio after a treated patient drops out.
ASSUMPTIONS = {
    "delta": (bi.Delta(np.log(2), TREATED_DROPOUTS, until="planned_end"), np.log(2)),
    "jump": (
        bi.ReferenceBased(
            "J2R", arm="arm", reference="control", where={"dropout": True}, until="planned_end"
        ),
        -LOG_HAZARD_RATIOS[0],
    ),
}


def simulate_trial(seed):
    rng = np.random.default_rng(seed)
    design = np.c_[np.arange(PATIENT_COUNT) % 2, rng.random(PATIENT_COUNT) < 0.5]
    hazards = rng.exponential(size=PATIENT_COUNT) / np.exp(design @ LOG_HAZARD_RATIOS)
    event_time = SCALE * hazards ** (1 / SHAPE)
    dropout_time = rng.exponential(MEAN_DROPOUT_TIME, PATIENT_COUNT)
    planned_end = rng.uniform(*PLANNED_ENDS, PATIENT_COUNT)
    time = np.min([event_time, dropout_time, planned_end], axis=0)
    return pd.DataFrame(
        {
            "time": time,
            "event": time == event_time,
            "dropout": time == dropout_time,
            "planned_end": planned_end,
            "arm": np.where(design[:, 0], "treated", "control"),
            "high_risk": design[:, 1],
        }
    )


def compute_truth(family, log_ratio):
    """The log hazard ratio and the difference in restricted means, by numerical integration."""
    design = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    edges = np.arange(0, PLANNED_ENDS[1] + TIME_STEP / 2, TIME_STEP)
    times = (edges[1:] + edges[:-1]) / 2
    before = np.exp(design @ LOG_HAZARD_RATIOS)[:, None] * (edges / SCALE) ** SHAPE
    after = before * np.exp(log_ratio * design[:, :1])
    retained = np.exp(-edges / MEAN_DROPOUT_TIME)
    excess = np.exp(after - before)
    dropped = np.cumsum(-np.diff(retained) * (excess[:, 1:] + excess[:, :-1]) / 2, axis=1)
    survival = retained * np.exp(-before) + np.c_[np.zeros(4), dropped] * np.exp(-after)
    areas = (survival[:, 1:] + survival[:, :-1]) / 2 * TIME_STEP
    followed = np.interp(times, PLANNED_ENDS, [1, 0])
    events = -np.diff(survival) * followed
    exposures = areas * followed

    def compute_loss(parameters):
        eta = (design @ parameters[:2])[:, None]
        if family == "cox":
            baseline = np.log(events.sum(axis=0) / (exposures * np.exp(eta)).sum(axis=0))
        else:
            baseline = parameters[2] + parameters[3] * np.log(times)
        return (exposures * np.exp(eta + baseline) - events * (eta + baseline)).sum()

    means = areas[:, times < HORIZON].sum(axis=1)
    return minimize(compute_loss, [0, 0, -3, 0]).x[0], means[2:].mean() - means[:2].mean()


def analyse_trial(family, data, seed):
    model = bi.Model("Surv(time, event) ~ arm + high_risk", data, family=family)
    with warnings.catch_warnings(action="ignore", category=bi.ConvergenceWarning):
        fit = model.fit(seed=seed, ess=100, progress=False)
    rows = {}
    for name, (assumption, _) in ASSUMPTIONS.items():
        shifted = fit.sensitivity({"time": assumption})
        posterior = shifted.idata["posterior"]
        draws = posterior[EFFECT] * (1 if family == "cox" else -posterior["shape"])
        lower, upper = np.quantile(draws, [0.025, 0.975])
        rows[f"{name}: log hazard ratio"] = pd.Series(
            {"mean": float(draws.mean()), "sd": float(draws.std()), "lower": lower, "upper": upper}
        )
        rows[f"{name}: RMST difference"] = shifted.rmst(HORIZON, by="arm").loc[RMST_DIFFERENCE]
    return attach_notes(fit, pd.DataFrame(rows).T)


def main():
    args = parse_arguments(__doc__, ["cox", "weibull"], replications=400)
    tables = {}
    for family in args.scenarios:
        truth = {}
        for name, (_, log_ratio) in ASSUMPTIONS.items():
            labels = f"{name}: log hazard ratio", f"{name}: RMST difference"
            truth |= zip(labels, compute_truth(family, log_ratio), strict=True)
        methods = {"bayesimp": partial(analyse_trial, family)}
        table = run_scenario(args, family, simulate_trial, methods, truth, notes=[]).table
        tables[family] = format_table(table)
    print_tables(args, tables)


if __name__ == "__main__":
    main()
