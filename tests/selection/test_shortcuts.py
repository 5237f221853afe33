"""The bounds, exclusions and stopping rules that spare fits during the choice of conditionals."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.inference import initialization
from bayesimp.inference.initialization import BURN_IN_SWEEPS, SWEEPS_PER_ROUND
from bayesimp.planning.choices import ConditionalChoice, Distribution
from bayesimp.selection import conditional, distributions, joint_model
from bayesimp.selection.scoring import CandidateScorer

ROW_COUNT = 300
SHAPES = {
    "fan": lambda rng, z: rng.normal(z, np.exp(0.5 * z)),
    "modes": lambda rng, z: rng.normal(z + 5 * rng.integers(2, size=len(z))),
    "lognormal": lambda rng, z: rng.lognormal(0.3 * z, 0.7),
    "skew": lambda rng, z: z - rng.exponential(1.5, len(z)),
}


def simulate_data(rng, shape, missing_count):
    z = rng.normal(size=ROW_COUNT)
    x = SHAPES[shape](rng, z)
    y = rng.normal(x + z)
    x[:missing_count] = np.nan
    return pd.DataFrame({"y": y, "z": z, "x": x})


def record_calls(monkeypatch, owner, name):
    """A list that receives the positional arguments and the result of each call."""
    calls = []
    function = getattr(owner, name)

    def record_call(*arguments, **options):
        calls.append((arguments, function(*arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.mark.parametrize("shape", SHAPES)
def test_screening_spares_fits_and_changes_no_choice(shape, rng, monkeypatch):
    data = simulate_data(rng, shape, 30)
    fits = record_calls(monkeypatch, CandidateScorer, "score_candidate")
    screened = bi.Model("y ~ z + x", data)
    screened_count = len(fits)
    fits.clear()
    monkeypatch.setattr(distributions, "SCREENING_MARGIN", np.inf)
    monkeypatch.setattr(conditional, "MAX_SCORE_DEFICIT", np.inf)
    assert str(bi.Model("y ~ z + x", data)) == str(screened)
    assert screened_count < len(fits)


def test_modes_that_least_squares_hides_are_found(rng):
    z = rng.normal(size=1000)
    x = rng.normal(0.5 * z + 9 * (rng.logistic(z) > 1.5))
    x[:20] = np.nan
    assert bi.Model(None, pd.DataFrame({"z": z, "x": x})).plan.responses["x"].family == "mixture"


@pytest.mark.parametrize("shape", [*SHAPES, "floor", "steps", "box"])
def test_a_direct_fit_scores_as_the_planned_conditional_does(shape, rng, monkeypatch):
    data = simulate_data(rng, shape if shape in SHAPES else "fan", 5)
    if shape not in SHAPES:
        x = data.x
        data["x"] = {"floor": x.clip(-1), "steps": x.clip(-4, 5).round(), "box": x % 1}[shape]
    fits = record_calls(monkeypatch, CandidateScorer, "score_candidate")
    bi.Model(None, data[["z", "x"]])
    monkeypatch.undo()
    monkeypatch.setattr(CandidateScorer, "_fit_directly", lambda *_: None)
    assert "transformation" in {fit.distribution.family for _, fit in fits}
    for (scorer, *arguments), fit in fits:
        # A difference of 1 in the score is less than the penalty of one parameter.
        assert fit.score == pytest.approx(scorer.score_candidate(*arguments).score, abs=1)


def test_a_scale_on_which_the_terms_leave_no_residual_is_no_candidate(rng):
    z = rng.normal(size=200)
    data = pd.DataFrame({"y": rng.normal(z), "z": z, "x": np.exp(z)})
    data.loc[:4, "x"] = np.nan
    assert bi.Model("y ~ z + x", data).plan.responses["x"].family != "lognormal"


@pytest.mark.parametrize(("missing_count", "is_completed"), [(10, False), (20, True)])
def test_data_are_completed_only_for_enough_imputed_rows(
    missing_count, is_completed, rng, monkeypatch
):
    completions = record_calls(monkeypatch, joint_model, "run_stochastic_em")
    bi.Model("y ~ z + x", simulate_data(rng, "skew", missing_count))
    assert bool(completions) == is_completed


def test_a_few_censored_values_are_completed(rng, monkeypatch):
    data = simulate_data(rng, "lognormal", 0)
    limit = data.x.quantile(0.02)
    completions = record_calls(monkeypatch, joint_model, "run_stochastic_em")
    data = data.assign(x=data.x.where(data.x > limit))
    bi.Model("y ~ z + x", data, censored={"x": bi.Censored(below=limit)})
    assert completions


@pytest.mark.parametrize(
    ("family", "reasons", "gain", "expected"),
    [
        ("skewed", ("a curve in z",), 0, False),
        ("skewed", (), 0, False),
        ("skewed", ("a curve in w",), 0, True),
        ("mixture", (), 1, False),
        ("mixture", (), 10, True),
        ("gaussian", (), 10, False),
    ],
)
def test_only_a_new_term_or_a_large_gain_is_decisive(family, reasons, gain, expected):
    previous = ConditionalChoice(("a curve in z",), distribution=Distribution("skewed", None))
    revised = ConditionalChoice(
        reasons, distribution=Distribution(family, None), score_deficits={"skewed": gain}
    )
    assert joint_model._is_decisive_change(previous, revised, "gaussian") == expected


def test_em_takes_more_rounds_for_more_missing_values(rng, monkeypatch):
    sweeps = record_calls(monkeypatch, initialization.ImputationSampler, "run_gibbs_sweep")
    round_counts = []
    for missing_count in (2, 170):
        model = bi.Model(
            "y ~ z + x", simulate_data(rng, "fan", missing_count), conditionals="linear"
        )
        sweeps.clear()
        initialization.run_stochastic_em(initialization.JointModel(model.plan, model._table), 6)
        round_counts.append((len(sweeps) - BURN_IN_SWEEPS) / SWEEPS_PER_ROUND)
    assert round_counts[0] <= 2
    assert round_counts[1] == 6


def test_em_continues_from_a_copy_of_completed_columns(rng):
    model = bi.Model("y ~ z + x", simulate_data(rng, "fan", 100), conditionals="linear")
    joint = initialization.JointModel(model.plan, model._table)
    first = initialization.run_stochastic_em(joint, 2)
    imputed = first.columns["x"].copy()
    refitted = initialization.run_stochastic_em(joint, 0, first.columns)
    np.testing.assert_allclose(refitted.state, first.state, atol=0.01)
    continued = initialization.run_stochastic_em(joint, 1, first.columns)
    assert (continued.columns["x"] != imputed).sum() > 50
    np.testing.assert_array_equal(first.columns["x"], imputed)


def test_the_choice_does_not_depend_on_row_order(rng):
    data = simulate_data(rng, "modes", 60)
    shuffled = data.sample(frac=1, random_state=rng)
    names = [bi.Model("y ~ z + x", each).plan.parameter_names for each in (data, shuffled)]
    assert names[0] == names[1]
