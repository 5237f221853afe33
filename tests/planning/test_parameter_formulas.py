"""`parameter_formulas`: linear predictors for an outcome's scale or shape."""

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from monte_carlo import Estimate, assert_agree, assert_recovers, estimate_mean, get_parameter_draws
from scipy import stats

import bayesimp as bi
from bayesimp.cli import main

FIT_OPTIONS = {"seed": 1, "chains": 2, "ess": 100, "progress": False}
TRUTH = {"x": 0.5, "sigma[Intercept]": -2.0, "sigma[age]": 0.3, "sigma[sex[m]]": 0.4}


def simulate_data(rng, row_count=300):
    x = rng.normal(size=row_count)
    age = rng.normal(4 + 0.5 * x)
    sex = rng.choice(["f", "m"], row_count)
    y = rng.normal(1 + 0.5 * x, np.exp(-2 + 0.3 * age + 0.4 * (sex == "m")))
    return pd.DataFrame({"y": y, "amount": np.exp(y), "x": x, "age": age, "sex": sex})


@pytest.mark.parametrize(
    ("family", "name", "build_distribution"),
    [
        ("gaussian", "sigma", lambda eta, value, p: stats.norm(eta, value)),
        ("student", "sigma", lambda eta, value, p: stats.t(p["nu"], eta, value)),
        ("student", "nu", lambda eta, value, p: stats.t(value, eta, p["sigma"])),
        ("gamma", "shape", lambda eta, value, p: stats.gamma(value, scale=np.exp(eta) / value)),
    ],
)
def test_compiled_density(family, name, build_distribution, rng):
    data = simulate_data(rng, 50)

    def compute_factors(p, columns):
        value = np.exp(p[f"{name}[Intercept]"] + p[f"{name}[age]"] * columns.age)
        distribution = build_distribution(p["Intercept"] + p["x"] * columns.x, value, p)
        return {"amount": distribution.logpdf(columns.amount)}

    data = data[["amount", "x", "age"]]
    model = bi.Model("amount ~ x", data, family, parameter_formulas={name: "age"})
    assert_compiled_density(rng, model, data, compute_factors)


@pytest.fixture(scope="module")
def lognormal_fit():
    """With default settings. Both predictors of sigma are missing where the outcome is extreme."""
    rng = np.random.default_rng(3)
    data = simulate_data(rng, 400)
    probability = np.where(abs(data.y - 1) > 0.8, 0.4, 0.1)
    data["age"] = data.age.mask(rng.random(400) < probability)
    data["sex"] = data.sex.mask(rng.random(400) < probability)
    formulas = {"sigma": "age + sex"}
    model = bi.Model("amount ~ x", data.drop(columns="y"), "lognormal", parameter_formulas=formulas)
    return model.fit(**FIT_OPTIONS)


def test_incomplete_predictors_of_sigma_recover_the_truth(lognormal_fit):
    assert list(lognormal_fit.summary().index) == ["Intercept", *TRUTH]
    assert_recovers(lognormal_fit, TRUTH, [0.04, 0.27, 0.06, 0.13])
    assert lognormal_fit.ratios()["measure"]["sigma[age]"] == "ratio of sigma"


def test_sigma_moves_a_lognormal_mean(lognormal_fit):
    p = get_parameter_draws(lognormal_fit)
    sigma = np.exp(p["sigma[Intercept]"] + p["sigma[age]"] * np.reshape([3.0, 6.0], (2, 1, 1)))
    rows = pd.DataFrame({"x": 0.0, "age": [3.0, 6.0], "sex": "f"})
    expected = estimate_mean(np.exp(p["Intercept"] + sigma**2 / 2))
    assert_agree(lognormal_fit.predict(rows, "expected")["mean"].to_numpy(), expected)
    effects = lognormal_fit.effects()
    assert list(effects.index) == ["x", "age", "sex[m]"]
    assert (effects["lower"] > 0).all()


@pytest.mark.slow
def test_the_report_has_the_formula(lognormal_fit, tmp_path):
    lognormal_fit.report(tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "regressed the residual standard deviation on age and sex, with a log link" in report


def test_imputations_and_deltas_use_the_sigma_of_each_row(rng):
    sd = np.repeat([0.1, 10.0], 150)
    data = pd.DataFrame({"y": rng.normal(0, sd), "arm": np.where(sd > 1, "b", "a")})
    is_missing = data.index % 3 == 0
    data["y"] = data.y.mask(is_missing)
    model = bi.Model("y ~ 1", data, parameter_formulas={"sigma": "0 + arm"})
    assert not model.plan.imputation_models
    fit = model.fit(**FIT_OPTIONS)
    assert_recovers(fit, {"sigma[arm[a]]": np.log(0.1), "sigma[arm[b]]": np.log(10)}, 0.11)
    shifted = fit.sensitivity({"y": bi.Delta(1.0, scale="sd")})
    before, after = (np.array([f.y for f in each.imputations(20)]) for each in (fit, shifted))
    relative_error = Estimate(np.ones(2), (2 * 100) ** -0.5)
    by_arm = [is_missing & (sd == value) for value in (0.1, 10.0)]
    assert_agree(np.array([(before / sd)[:, m].std() for m in by_arm]), relative_error)
    assert_agree(np.array([((after - before) / sd)[:, m].mean() for m in by_arm]), relative_error)


@pytest.mark.slow
def test_a_delta_on_counts_leaves_their_shape(rng):
    data = pd.DataFrame({"k": rng.negative_binomial(2, 0.05, 400) * 1.0, "x": rng.normal(size=400)})
    data.loc[:199, "k"] = np.nan
    model = bi.Model("k ~ 1", data, "negativebinomial", parameter_formulas={"shape": "x"})
    fit = model.fit(**FIT_OPTIONS)
    shifted = fit.sensitivity({"k": bi.Delta(2.0)})
    counts = np.array([frame.k[:200] for frame in shifted.imputations(20)])
    log_shape = fit.summary().loc["shape[Intercept]"]
    estimate = Estimate(np.log([counts.mean() ** 2 / (counts.var() - counts.mean())]), log_shape.sd)
    assert_agree(estimate, log_shape["mean"])


@pytest.mark.slow
def test_the_mean_of_a_skewed_outcome_follows_its_sigma(rng):
    data = simulate_data(rng)
    data["y"] = data.x + np.exp(0.3 * data.age) * rng.gamma(3, size=len(data))
    fit = bi.Model("y ~ x", data, "skewed", "linear", parameter_formulas={"sigma": "age"}).fit(
        **FIT_OPTIONS
    )
    p = get_parameter_draws(fit)
    scores = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)[:, None, None]
    z = np.sinh(np.arcsinh(scores) * p["tails"] + np.log(p["skew"])).mean(axis=0)
    ratio = (2 * z - p["skew"] + 1 / p["skew"]) / ((p["skew"] + 1 / p["skew"]) * p["tails"])
    low, high = (np.exp(p["sigma[Intercept]"] + p["sigma[age]"] * age) for age in (3, 5))
    effect = fit.effects({"age": [3, 5]})["mean"].to_numpy()
    assert_agree(effect, estimate_mean(ratio * (high - low)))


def test_the_check_suggests_a_formula_that_removes_the_departure(rng):
    data = simulate_data(rng, 500)

    def get_verdict(formulas):
        model = bi.Model("y ~ x + age", data, conditionals="linear", parameter_formulas=formulas)
        return model.fit(**FIT_OPTIONS).check().loc["y", "verdict"]

    assert 'set parameter_formulas={"sigma": "age"}' in get_verdict(None)
    assert "spread" not in get_verdict({"sigma": "age + sex"})


def test_a_prior_applies_to_the_uncentred_coefficient(rng):
    data = simulate_data(rng)
    priors = {"sigma[Intercept]": -1.5}
    model = bi.Model("y ~ x", data, priors=priors, parameter_formulas={"sigma": "age"})
    summary = model.fit(**FIT_OPTIONS).summary()
    assert summary.loc["sigma[Intercept]", "mean"] == pytest.approx(-1.5)
    assert summary.loc["sigma[age]", "sd"] < 0.02


def test_keys_select_outcomes_and_a_dot_stands_for_the_predictors(rng):
    formulas = {"amount~shape": "shape ~ .", "y~sigma": "~ sex"}
    model = bi.Model(
        ["y ~ x", "amount ~ x + age"],
        simulate_data(rng),
        {"amount": "gamma"},
        parameter_formulas=formulas,
    )
    assert [name for name in model.plan.reported_names if "[" in name] == [
        "y~sigma[Intercept]",
        "y~sigma[sex[m]]",
        "amount~shape[Intercept]",
        "amount~shape[x]",
        "amount~shape[age]",
    ]


def test_a_model_file_and_a_flag_give_the_formulas(rng, tmp_path, capsys):
    data = simulate_data(rng, 100)
    data.assign(amount=data.amount * (data.x > -0.5)).to_csv(tmp_path / "data.csv", index=False)
    path = tmp_path / "model.toml"
    path.write_text(
        'data = "data.csv"\nformula = "amount ~ age"\nfamily = "hurdle_lognormal"\n'
        '[parameter_formulas]\npsi = "sex"\n'
    )
    flags = ["--parameter-formulas", "sigma=age + x", "--seed", "1", "--ess", "100"]
    assert not main(["fit", str(path), *flags])
    output = capsys.readouterr().out
    assert "psi[sex[m]]" in output
    assert "sigma[x]" in output


@pytest.mark.parametrize(
    ("formula", "family", "formulas", "message"),
    [
        ("y ~ x", None, {"psi": "age"}, "gaussian family, in which these take a formula: sigma"),
        ("y ~ x", None, {"mu": "age"}, "Remove mu"),
        ("y ~ x", "mixture", {"sigma": "age"}, "no other parameter takes a formula"),
        ("sex ~ x", None, {"sigma": "age"}, "no other parameter takes a formula"),
        ("amount ~ x", "gamma", {"alpha": "age"}, "Use shape"),
        ("amount ~ x", "hurdle_gamma", {"hu": "age"}, "Use psi, which is 1 - hu"),
        ("y ~ x", None, {"sigma": "(1 | sex)"}, "no group effect"),
        ("y ~ x", None, {"sigma": "offset(age)"}, "no offset"),
        ("y ~ x", None, {"sigma": "0"}, "no coefficient"),
        ("y ~ x", None, {"sigma": "y"}, "both sides"),
        ("y ~ x", None, {"sigma": "missing(y)"}, "Remove that indicator"),
        ("y ~ x", None, {"sigma": "agee"}, "agee"),
        ("y ~ x", None, {"sigma": "y ~ age"}, "takes a right side"),
        ("y ~ x", None, {"sigma": "age + I(2 * age)"}, "collinear"),
        ("y ~ x", None, {"x~sigma": "age"}, "is no outcome"),
        ("y ~ x", None, {"sigma": "age", "y~sigma": "x"}, "two formulas"),
        ("y ~ x", None, {"sigma": 1}, "parameter_formulas"),
        ("y ~ x", None, "age", "parameter_formulas"),
        ("Surv(amount, sex == 'm') ~ x", None, {"shape": "age"}, "strata"),
        ("y ~ us(x | sex)", None, {"sigma": "age"}, "us\\(visit"),
        (None, None, {"sigma": "age"}, "applies to an outcome"),
    ],
)
def test_invalid_formulas_are_rejected(formula, family, formulas, message, rng):
    with pytest.raises(bi.Error, match=message):
        bi.Model(formula, simulate_data(rng, 60), family, "linear", parameter_formulas=formulas)
