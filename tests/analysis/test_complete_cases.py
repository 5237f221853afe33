import numpy as np
import pandas as pd
import pytest
from examples import (
    assert_moments,
    assert_same_draws,
    fit_quickly,
    get_summary_draws,
    make_clinic_data,
    solve_least_squares,
)
from monte_carlo import assert_agree, estimate_mean

import bayesimp as bi
from bayesimp.formula.expression import evaluate_expr

LINEAR = {"conditionals": "linear"}


def test_it_is_least_squares_on_the_complete_rows_with_the_knots_of_all():
    data = make_clinic_data(300)
    data.loc[data.age > 0.5, "weight"] = np.nan
    fit = fit_quickly("score ~ ns(age, df=2) + weight", data, auxiliary=["creat"], **LINEAR)
    rows = data.dropna(subset=["score", "weight"])
    complete = fit.complete_cases()
    values = {name: rows[name].to_numpy() for name in ("age", "weight")}
    terms = [
        evaluate_expr(feature.expr, values)
        for feature in fit._draws.joint.plan.outcomes[0].features
    ]
    assert_moments(get_summary_draws(complete)[:-1], *solve_least_squares(rows.score, *terms))
    assert list(complete.summary().index) == list(fit.summary().index)
    assert f"{len(rows)} of its 300 rows" in str(complete)
    assert (
        fit.sensitivity({"weight": bi.Delta(1)})
        .complete_cases()
        .summary()
        .equals(complete.summary())
    )


def test_given_priors_hold_and_censored_rows_are_incomplete():
    data = make_clinic_data()
    censored = {"weight": bi.Censored(below=0)}
    fit = fit_quickly(
        "proxy ~ age + weight", data, priors={"weight": 2}, censored=censored, **LINEAR
    )
    rows = data.dropna(subset="weight")
    expected = solve_least_squares(rows.proxy - 2 * rows.weight, rows.age)
    assert_moments(get_summary_draws(fit.complete_cases(), ["Intercept", "age"]), *expected)


def test_with_no_formula_it_gives_the_means_of_the_complete_rows():
    data = make_clinic_data()[["score", "weight", "age"]]
    complete = fit_quickly(None, data, **LINEAR).complete_cases()
    assert_agree(estimate_mean(get_summary_draws(complete)), data.dropna().mean().to_numpy())


def test_clusters_with_a_missing_cluster_level_value_are_dropped(rng):
    group = np.repeat(np.arange(40), 5)
    w = rng.normal(size=40)[group]
    x = rng.normal(size=200)
    y = w + x + rng.normal(size=40)[group] + rng.normal(size=200)
    data = pd.DataFrame({"g": group, "y": y, "x": x, "w": np.where(group % 5, w, np.nan)})
    data.loc[::7, "y"] = np.nan
    formula = "y ~ x + w + (1 | g)"
    complete = fit_quickly(formula, data, **LINEAR).complete_cases(ess=400)
    assert "32 clusters" in str(complete)
    assert_same_draws(
        get_summary_draws(complete), get_summary_draws(fit_quickly(formula, data.dropna()))
    )


def test_repeated_measures_keep_the_subjects_with_every_visit():
    data = bi.datasets.beat_the_blues_long().dropna()
    fit = fit_quickly("bdi ~ 0 + visit + us(visit | patient)", data)
    means = data.pivot(index="patient", columns="visit", values="bdi").dropna().mean()
    assert "52 clusters" in str(fit.complete_cases())
    assert_agree(estimate_mean(get_summary_draws(fit.complete_cases())[:4]), means.to_numpy())


def test_a_term_that_the_complete_rows_lack_is_refused():
    data = make_clinic_data(missing=0)
    data.loc[data.site == "west", "weight"] = np.nan
    fit = fit_quickly("score ~ site + weight", data, ess=50, priors={"site[west]": 0}, **LINEAR)
    with pytest.raises(bi.DataError, match=r"complete rows cannot be fitted.*site\[west\]"):
        fit.complete_cases()


def test_a_complete_case_fit_is_recognised_after_saving(tmp_path):
    fit = fit_quickly("score ~ weight", make_clinic_data(), ess=50, **LINEAR)
    fit.complete_cases(ess=50).save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    assert "complete cases of another fit" in str(loaded)
    assert not fit._draws.joint.plan.is_complete_cases
    with pytest.raises(bi.ModelError, match="Report the fit that these complete cases came from"):
        loaded.report(tmp_path / "report.html")
