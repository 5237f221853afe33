"""The calls after a fit under other links, and with binomial trials."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly, get_table_means
from families.glm.glm_data import simulate_complete_data
from monte_carlo import Estimate, assert_agree, assert_follows, get_parameter_draws
from scipy import special, stats

import bayesimp as bi
from bayesimp.cli import main
from bayesimp.sensitivity.binomial_shift import shift_successes


def make_data():
    data = simulate_complete_data().head(240)
    data["answer"] = np.where(data.event, "yes", "no")
    data["successes"] = data.successes.mask(data.index % 4 == 0)
    return data


@cache
def get_fit(formula, link=None, family=None):
    options = {"link": link, "family": family, "conditionals": "linear"}
    return fit_quickly(formula, make_data(), ess=200, **options)


def get_binomial_fit():
    return get_fit("p(successes, trials) ~ x + z", "probit")


def compute_probit_probabilities(fit, x, z):
    """Shaped (draws, rows)."""
    draws = {name: values.reshape(-1, 1) for name, values in get_parameter_draws(fit).items()}
    return special.ndtr(draws["Intercept"] + draws["x"] * np.array(x) + draws["z"] * np.array(z))


def test_a_probit_fit_is_never_described_by_odds():
    fit = get_fit("answer ~ x + z", "probit")
    assert "Coefficients are for the probit of answer = yes against no." in repr(fit)
    with pytest.raises(bi.ModelError, match="No coefficient of this model is the log of a ratio"):
        fit.ratios()
    assert fit.ratios("risk").measure.iloc[0] == "marginal risk ratio of yes"
    assert fit.plot_effect("x").get_ylabel() == "probability of answer = yes"
    assert fit.plot_coefficients().get_supxlabel() == "Probit of answer = yes against no"


@pytest.mark.parametrize(
    ("formula", "link", "measure"),
    [
        ("answer ~ x + z", "cloglog", "hazard ratio of yes"),
        ("rare ~ x + z", "log", "risk ratio"),
        ("amount ~ x + z", "log", "ratio of means"),
        ("p(successes, trials) ~ x + z", None, "odds ratio"),
    ],
)
def test_ratios_are_named_by_the_link(formula, link, measure):
    fit = get_fit(formula, link)
    ratios = fit.ratios()
    assert list(ratios.measure) == [measure] * 2
    assert ratios["median"]["x"] == pytest.approx(np.exp(np.median(get_parameter_draws(fit)["x"])))


def test_the_curves_of_an_ordinal_probit_fit_are_the_probabilities_of_the_levels():
    ax = get_fit("grade ~ x + z", "probit", "ordinal").plot_effect("x")
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == [f"grade = {level}" for level in range(4)]
    np.testing.assert_allclose(sum(line.get_ydata() for line in ax.lines), 1)


def test_binomial_effects_are_differences_in_risk_averaged_over_trials():
    fit = get_binomial_fit()
    data = make_data()
    after, before = (compute_probit_probabilities(fit, data.x, z) for z in (1, 0))
    effects = fit.effects("z")
    expected = np.average(after - before, axis=1, weights=data.trials).mean()
    assert_agree(get_table_means(effects), expected)
    assert effects.columns.name == "successes per trial"
    assert fit.ratios("risk").measure.iloc[0] == "marginal risk ratio"
    assert fit.plot_effect("x").get_ylabel() == "fitted successes per trial"


def test_binomial_predictions_are_counts_out_of_the_trials_of_each_row():
    fit = get_binomial_fit()
    rows = pd.DataFrame({"x": [0.5, 0.5], "z": 1, "trials": [1, 40]})
    expected = compute_probit_probabilities(fit, rows.x, rows.z).mean(axis=0) * rows.trials
    np.testing.assert_allclose(fit.predict(rows, kind="expected")["mean"], expected, rtol=0.005)
    assert fit.predict(rows).upper[0] == 1
    with pytest.raises(bi.DataError, match="Trials are not imputed"):
        fit.predict(rows.assign(trials=np.nan))


def test_imputed_successes_lie_within_the_trials():
    fit = get_binomial_fit()
    rows = pd.DataFrame({"x": [3, np.nan, 0], "z": 0, "trials": [1, 2, 0], "successes": np.nan})
    frames = pd.concat([*fit.imputations(20), *fit.impute(rows, m=20)])
    assert frames.successes.between(0, frames.trials).all()
    assert (frames.successes % 1 == 0).all()


def test_the_link_and_trials_are_saved_and_inherited(tmp_path):
    fit = get_binomial_fit()
    fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.effects(), fit.effects())
    summary = fit.summary()
    secondary = loaded.analyse("p(successes, trials) ~ x + z", m=60)
    expected = Estimate(summary["mean"].to_numpy(), summary.sd.to_numpy() / np.sqrt(200))
    assert_agree(get_table_means(secondary), expected)
    logistic = fit.analyse("p(successes, trials) ~ x + z", link="logit", m=20)
    assert logistic["mean"]["x"] > 1.4 * summary["mean"]["x"]


def test_binomial_loo_and_checks():
    fit = get_binomial_fit()
    data = make_data().dropna(subset="successes")
    probabilities = compute_probit_probabilities(fit, data.x, data.z)
    masses = stats.binom.pmf(data.successes.to_numpy(), data.trials.to_numpy(), probabilities)
    assert fit.loo().elpd == pytest.approx(-np.log((1 / masses).mean(axis=0)).sum(), abs=0.5)
    assert list(fit.check().verdict) == ["ok"]


@pytest.mark.parametrize("delta", [-1.5, 0.7])
def test_a_shifted_count_is_binomial_with_shifted_log_odds(delta, rng):
    successes = rng.binomial(9, 0.3, 5000)
    shifted = shift_successes(successes, 9, 0.3, np.array(delta), rng.random(5000))
    expected = stats.binom(9, special.expit(special.logit(0.3) + delta))
    assert_follows(shifted, expected.cdf, np.arange(10))


def test_a_delta_is_a_log_odds_ratio_under_any_link():
    fit = get_binomial_fit()
    missing = make_data().query("successes.isna()")
    shifted = fit.sensitivity({"successes": 1.0})
    assert "log odds ratio of a success" in repr(shifted)
    totals = np.array([frame.successes[missing.index].sum() for frame in shifted.imputations(200)])
    log_odds = special.logit(compute_probit_probabilities(fit, missing.x, missing.z))
    expected = (special.expit(log_odds + 1) @ missing.trials).mean()
    assert_agree(Estimate(totals.mean(), totals.std() / np.sqrt(len(totals) / 2)), expected)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("amount ~ x", {"link": "probit"}, "'identity' or 'log', not 'probit'.*bernoulli"),
        ("trials ~ x", {"family": "poisson", "link": "identity"}, "whose link is 'log'"),
        ("event ~ x", {"link": {"mu": "probit"}}, "In link: There is no column 'mu'"),
        ("x ~ z", {"link": "log"}, "needs a positive mean"),
        ("successes ~ x", {"family": "binomial"}, r'"p\(successes, trials\) ~'),
        ("p(successes, trials) ~ x", {"family": "poisson"}, "takes the binomial family"),
        ("p(successes, trials) ~ x", {"bounds": {"successes": (0, 20)}}, "Remove its bounds"),
        ("p(successes, 3) ~ x", {}, "out of 3 trials in row"),
        ("p(successes, amount) ~ x", {}, "must be whole numbers"),
        ("p(event, successes) ~ x", {}, "Trials are not imputed"),
        ("p(successes, answer) ~ x", {}, "must be numbers"),
        ("p(amount, trials) ~ x", {}, "takes only whole numbers"),
        ("p(successes) ~ x", {}, r"Write p\(successes, trials\)"),
    ],
)
def test_invalid_links_and_trials(formula, options, message):
    data = make_data().assign(x=lambda frame: frame.x - 1)
    with pytest.raises(bi.Error, match=message):
        bi.Model(formula, data, conditionals="linear", **options)


def test_the_command_line_takes_a_link_and_trials(tmp_path, capsys):
    make_data().to_csv(tmp_path / "data.csv", index=False)
    formula = "p(successes, trials) ~ x"
    options = ["--link", "cloglog", "--auxiliary", "none", "--ess", "100", "--seed", "1"]
    assert main(["fit", str(tmp_path / "data.csv"), "--formula", formula, *options]) == 0
    assert "binomial, cloglog link" in capsys.readouterr().out
