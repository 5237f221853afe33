"""Coverage of reference-based imputation, in simulated trials that follow each strategy.

    uv run python benchmarks/reference_coverage.py [SCENARIO ...] [--replications N]

A strategy says nothing about the observed data, so one fit serves all of them. The truth for each
is the contrast between the arms in a population whose outcomes after dropout follow that strategy.

Repeated outcomes: 60 subjects, three visits and a random intercept. Dropout depends on the last
outcome and on the arm. The estimand is the difference at the last visit: in the mean, the risk, or
the probability of the highest level. `large_binary` has 200 subjects, and only MAR and the delta.

Recurrent events: 120 subjects with a gamma frailty, and exponential dropout within a planned year.
The estimand is the log rate ratio.
"""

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
from scipy import special, stats

import bayesimp as bi

SUBJECT_COUNT = 60
LARGE_SUBJECT_COUNT = 200
POPULATION_SIZE = 200_000  # for each arm, on common random numbers
SAMPLER_OPTIONS = {"chains": 2, "ess": 100}
ACTIVE = {"arm": "T"}
VISITS = ["v1", "v2", "v3"]
VISIT_COUNT = len(VISITS)
CUTPOINTS = np.array([-0.7, 0.7])
BASELINE_SLOPE = 0.6
# The log odds ratio, or log rate ratio, of the active arm's outcomes after dropout.
DELTA = 1.0
EFFECT_GRID = np.linspace(-5, 5, 51)  # in SDs


class Design(NamedTuple):
    """`means` has the linear predictor of the reference arm, and then of the active one."""

    means: np.ndarray
    effect_sd: float
    formula: str
    strategies: tuple[str, ...]


TERMS = "y ~ 0 + visit + visit:arm"
MIXED_FORMULA = "y ~ visit * arm + (1 | id)"
CONTINUOUS_MEANS = np.array([[-0.2, -0.5, -0.8], [-0.7, -1.3, -1.9]])
LOG_ODDS = np.array([[0.5, 0.3, 0.1], [-0.1, -0.7, -1.2]])
LOG_RATES = np.array([[1.0, 0.9, 0.8], [0.7, 0.4, 0.1]])
ARM_STRATEGIES = ("J2R", "CR", "CIR")
DESIGNS = {
    "us": Design(CONTINUOUS_MEANS, 1, f"{TERMS} + base + us(visit | id)", ("LMCF", "RTB")),
    "gaussian": Design(
        CONTINUOUS_MEANS, 1, f"{TERMS} + base + (1 | id)", (*ARM_STRATEGIES, "LMCF", "RTB")
    ),
    "binary": Design(LOG_ODDS, 1.2, MIXED_FORMULA, (*ARM_STRATEGIES, "delta")),
    "ordinal": Design(LOG_ODDS, 1.2, MIXED_FORMULA, ARM_STRATEGIES),
    "count": Design(LOG_RATES, 0.5, MIXED_FORMULA, ARM_STRATEGIES),
}
CONTINUOUS = ("us", "gaussian")

RECURRENT_SUBJECT_COUNT = 120
EVENT_RATES = np.array([2.0, 1.1])
DROPOUT_RATES = np.array([0.4, 0.7])
FRAILTY_SHAPE = 1.5
RECURRENT_STRATEGIES = (*ARM_STRATEGIES, "delta")


def draw_outcomes(rng, kind, eta):
    if kind in CONTINUOUS:
        return eta + rng.normal(size=eta.shape)
    if kind == "count":
        return rng.poisson(np.exp(eta))
    latent = eta + rng.logistic(size=eta.shape)
    return np.digitize(latent, CUTPOINTS if kind == "ordinal" else [0])


def compute_log_likelihood(kind, y, eta):
    if kind in CONTINUOUS:
        return -((y - eta) ** 2) / 2
    if kind == "count":
        return y * eta - np.exp(eta)
    limits = np.r_[-np.inf, CUTPOINTS if kind == "ordinal" else 0, np.inf]
    return np.log(special.expit(limits[y + 1] - eta) - special.expit(limits[y] - eta))


def compute_expected_score(kind, eta):
    """The mean of the quantity that the estimand compares."""
    if kind in CONTINUOUS:
        return eta
    if kind == "count":
        return np.exp(eta)
    return special.expit(eta - (CUTPOINTS[-1] if kind == "ordinal" else 0))


def simulate_subjects(rng, kind, arm):
    """Each subject's baseline, effect, outcomes on treatment, and count of observed visits."""
    design = DESIGNS[kind]
    base = rng.normal(size=len(arm)) * (kind in CONTINUOUS)
    effect = design.effect_sd * rng.normal(size=len(arm))
    uniforms = rng.random((len(arm), VISIT_COUNT - 1))
    y = draw_outcomes(rng, kind, design.means[arm] + (BASELINE_SLOPE * base + effect)[:, None])
    is_high = y[:, :-1] > {"ordinal": 1, "count": 2}.get(kind, 0)
    is_retained = uniforms > special.expit(-2 + 0.8 * is_high + 0.5 * arm[:, None])
    return base, effect, y, 1 + is_retained.cumprod(axis=1).sum(axis=1)


def generate_repeated_trial(kind, subject_count, seed):
    arm = np.arange(subject_count) % 2
    base, _, y, observed_counts = simulate_subjects(np.random.default_rng(seed), kind, arm)
    subjects, visits = np.indices(y.shape).reshape(2, -1)
    outcomes = pd.Series(y.ravel()).where(visits < observed_counts[subjects])
    if kind == "ordinal":
        outcomes = pd.Categorical.from_codes(outcomes.fillna(-1).astype(int), list("abc"), True)
    arms = np.take(["C", "T"], arm[subjects])
    trial = pd.DataFrame(
        {"id": subjects, "visit": np.take(VISITS, visits), "arm": arms, "y": outcomes}
    )
    return trial.assign(base=base[subjects]) if kind in CONTINUOUS else trial


def compute_arm_means(kind, arm):
    """By strategy, the population's mean at the last visit."""
    design = DESIGNS[kind]
    arms = np.full(POPULATION_SIZE, arm)
    base, effect, y, observed_counts = simulate_subjects(np.random.default_rng(0), kind, arms)
    is_dropout = observed_counts < VISIT_COUNT
    covariate = BASELINE_SLOPE * base
    own, reference = design.means[[arm, 0]]
    last = observed_counts - 1
    assumed_means = {
        "MAR": own[-1] + covariate,
        "J2R": reference[-1] + covariate,
        "CIR": own[last] + reference[-1] - reference[last] + covariate,
        "LMCF": own[last] + covariate,
        "RTB": base,
        "delta": own[-1] + covariate + DELTA * arm,
    }
    scores = {
        name: compute_expected_score(kind, mean + effect)[is_dropout]
        for name, mean in assumed_means.items()
    }
    # Under CR, the effect has its posterior given the observed visits and the reference's means.
    grid = covariate[is_dropout, None] + design.effect_sd * EFFECT_GRID
    log_weights = stats.norm.logpdf(EFFECT_GRID) + sum(
        compute_log_likelihood(kind, y[is_dropout, visit, None], reference[visit] + grid)
        * (visit < observed_counts[is_dropout, None])
        for visit in range(VISIT_COUNT - 1)
    )
    grid_scores = compute_expected_score(kind, reference[-1] + grid)
    scores["CR"] = np.vecdot(special.softmax(log_weights, axis=1), grid_scores)
    completer_total = compute_expected_score(kind, own[-1] + covariate + effect)[~is_dropout].sum()
    return {name: (completer_total + each.sum()) / POPULATION_SIZE for name, each in scores.items()}


def compute_repeated_truth(kind, strategies):
    reference, active = (compute_arm_means(kind, arm) for arm in (0, 1))
    return {name: active[name] - reference[name] for name in strategies}


def build_assumption(name, **options):
    if name == "delta":
        delta = bi.Delta(DELTA, where=ACTIVE)
        return [bi.ReferenceBased("MAR", **options), delta] if options else delta
    baseline = "base" if name == "RTB" else None
    return bi.ReferenceBased(name, arm="arm", reference="C", baseline=baseline, **options)


def estimate_contrast(kind, result):
    if kind in CONTINUOUS:
        return result.summary().loc["visit[v3]:arm[T]"]
    return result.effects("arm", where={"visit": VISITS[-1]}).iloc[-1]


def analyse_repeated_trial(kind, strategies, trial, seed):
    design = DESIGNS[kind]
    model = bi.Model(design.formula, trial, family="poisson" if kind == "count" else None)
    fit = fit_model(model, seed, **SAMPLER_OPTIONS)
    rows = {}
    for name in strategies:
        result = fit if name == "MAR" else fit.sensitivity({"y": build_assumption(name)})
        rows[name] = estimate_contrast(kind, result)
    return attach_notes(fit, pd.DataFrame(rows).T)


def generate_recurrent_trial(seed):
    rng = np.random.default_rng(seed)
    arm = np.arange(RECURRENT_SUBJECT_COUNT) % 2
    years = np.minimum(rng.exponential(1 / DROPOUT_RATES[arm]), 1)
    frailty = rng.gamma(FRAILTY_SHAPE, 1 / FRAILTY_SHAPE, len(arm))
    y = rng.poisson(frailty * EVENT_RATES[arm] * years)
    return pd.DataFrame({"arm": np.take(["C", "T"], arm), "years": years, "y": y})


def compute_recurrent_truth():
    """By the midpoint rule over the quantiles of the active arm's exposure."""
    probabilities = (np.arange(POPULATION_SIZE) + 0.5) / POPULATION_SIZE
    years = np.minimum(stats.expon.ppf(probabilities) / DROPOUT_RATES[1], 1)
    reference, own = EVENT_RATES
    copied_frailty = (FRAILTY_SHAPE + own * years) / (FRAILTY_SHAPE + reference * years)
    later_rates = {
        "J2R": reference,
        "CR": reference * copied_frailty,
        "CIR": own,
        "delta": own * np.exp(DELTA),
    }
    return {
        name: np.log(np.mean(own * years + rate * (1 - years)) / reference)
        for name, rate in later_rates.items()
    }


def analyse_recurrent_trial(trial, seed):
    model = bi.Model("y ~ arm + offset(log(years))", trial)
    fit = fit_model(model, seed, **SAMPLER_OPTIONS)
    rows = {
        name: fit.sensitivity({"y": build_assumption(name, planned_exposure=1)})
        .summary()
        .loc["arm[T]"]
        for name in RECURRENT_STRATEGIES
    }
    return attach_notes(fit, pd.DataFrame(rows).T)


def build_scenario(name):
    """The generator of trials, their analysis, and the true values."""
    if name == "recurrent":
        return generate_recurrent_trial, analyse_recurrent_trial, compute_recurrent_truth()
    if name == "large_binary":
        kind, subject_count, strategies = "binary", LARGE_SUBJECT_COUNT, ("MAR", "delta")
    else:
        kind, subject_count, strategies = name, SUBJECT_COUNT, DESIGNS[name].strategies
    return (
        partial(generate_repeated_trial, kind, subject_count),
        partial(analyse_repeated_trial, kind, strategies),
        compute_repeated_truth(kind, strategies),
    )


def main():
    reported = ["us", "binary", "large_binary", "ordinal", "count", "recurrent"]
    args = parse_arguments(__doc__, [*reported, "gaussian"], 400, reported)
    tables = {}
    for name in args.scenarios:
        generate, analyse, truth = build_scenario(name)
        results = run_scenario(args, name, generate, {"bayesimp": analyse}, truth, notes=[])
        tables[name] = format_table(results.table)
    print_tables(args, tables)


if __name__ == "__main__":
    main()
