"""What conditionals="auto" chooses, on shapes whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from examples import solve_least_squares
from monte_carlo import assert_recovers
from scipy.special import expit, ndtr

import bayesimp as bi

ROWS = 800
# How x depends on z and g, and the words for it.
SHAPES = {
    "wave": (lambda r, z, g: np.sin(2 * z) + 0.3 * r.normal(size=ROWS), "a curve in z"),
    "product": (lambda r, z, g: z * (2 * g - 1) + r.normal(size=ROWS), "an interaction of g and z"),
    "fan": (lambda r, z, g: r.normal(z, np.exp(0.5 * z)), "a spread that changes with z"),
    "left skew": (lambda r, z, g: z - r.exponential(1.5, ROWS), "skewed or heavy-tailed"),
    "heavy": (lambda r, z, g: z + r.laplace(size=ROWS), "skewed or heavy-tailed|not normal"),
    "humps": (lambda r, z, g: r.normal(z + 5 * r.integers(3, size=ROWS)), "several modes"),
    "positive": (lambda r, z, g: r.lognormal(0.3 * z, 0.7), "always positive"),
    "share": (lambda r, z, g: expit(r.normal(z, 1.5)), "always between 0 and 1"),
    "amount": (
        lambda r, z, g: r.gamma(3, np.exp(0.3 * z) / 2) * (r.logistic(z) > 0),
        "amounts that are often zero|values that are tied at 0",
    ),
    "cigarettes": (
        lambda r, z, g: 5 * (1 + r.poisson(2, ROWS)) * (r.logistic(z) > 0),
        "steps of 5 from 0|amounts that are often zero",
    ),
    "ceiling": (
        lambda r, z, g: np.minimum(r.normal(90 + 5 * z, 10).round(), 100),
        "to 100",
    ),
    "box": (lambda r, z, g: 4 * ndtr(r.normal(0.3 * z)) - 1, "values that stop sharply"),
    "count": (lambda r, z, g: r.poisson(np.exp(0.3 + 0.5 * z)), "counts"),
    "score": (lambda r, z, g: np.digitize(r.normal(z), [-1, 0, 1]) + 1, "scores from 1 to 4"),
}


def simulate_data(rng, shape):
    """x goes missing more often where y is high."""
    z = rng.normal(size=ROWS)
    g = rng.integers(2, size=ROWS)
    x = shape(rng, z, g).astype(float)
    y = x + z + g + rng.normal(size=ROWS)
    x[rng.random(ROWS) < expit(-0.7 + (y - y.mean()) / y.std())] = np.nan
    return pd.DataFrame({"y": y, "z": z, "g": g, "x": x})


def model(data, **options):
    return bi.Model("y ~ z + g + x", data, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_a_departure_is_named_and_the_coefficients_are_recovered(name, rng):
    shape, expected_text = SHAPES[name]
    data = simulate_data(rng, shape)
    chosen = model(data)
    printed = " ".join(str(chosen).split())
    assert "Chosen for x" in printed
    assert any(part in printed for part in expected_text.split("|"))
    fit = chosen.fit(seed=1, ess=200, progress=False)
    truth = {"Intercept": 0, "z": 1, "g": 1, "x": 1, "sigma": 1}
    # The SD of the slope depends on the scale of x, so the complete cases give its bound.
    complete = data.dropna()
    _, standard_errors = solve_least_squares(complete.y, complete.z, complete.g, complete.x)
    intercept_sd = 1.5 * standard_errors[0] if name == "ceiling" else 0.19  # x is far from 0
    assert_recovers(fit, truth, max_sd=[intercept_sd, 0.08, 0.13, 1.5 * standard_errors[-1], 0.05])


@pytest.mark.slow
def test_linear_normal_data_mostly_keep_the_linear_terms(rng):
    """The familywise error rate for terms is 4%, in each of the rounds of the search."""
    tables = [simulate_data(rng, lambda r, z, g: r.normal(z + g)) for _ in range(25)]
    term_counts = [
        sum(len(c.features) for c in model(table).plan.imputation_plan.conditionals)
        for table in tables
    ]
    assert sum(count > 5 for count in term_counts) <= 2 + 3 * (25 * 0.08 * 0.92) ** 0.5


@pytest.mark.parametrize("name", ["wave", "humps", "positive"])
def test_the_choice_is_repeatable_and_leaves_the_analysis_alone(name, rng):
    data = simulate_data(rng, SHAPES[name][0])
    assert str(model(data)) == str(model(data.copy()))
    assert model(data).plan.reported_names == model(data, conditionals="linear").plan.reported_names


def test_the_choice_does_not_depend_on_units(rng):
    data = simulate_data(rng, SHAPES["wave"][0])
    assert (
        model(data).plan.parameter_names
        == model(data.assign(x=data.x * 1e4, z=data.z / 50)).plan.parameter_names
    )


def test_a_written_conditional_or_family_is_kept(rng):
    data = simulate_data(rng, SHAPES["humps"][0])
    for options in ({"conditionals": ["x ~ z"]}, {"family": {"x": "gaussian"}}):
        assert model(data, **options).plan.responses["x"].family == "gaussian"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["positive", "share", "amount", "count", "score", "cigarettes", "ceiling"]
)
def test_imputations_are_possible_values(name, rng):
    data = simulate_data(rng, SHAPES[name][0])
    frames = model(data).fit(seed=1, ess=200, progress=False).imputations(20)
    x = np.concatenate([frame["x"] for frame in frames])
    assert x.min() >= 0
    assert x.max() <= {"share": 1, "score": 4, "ceiling": 100}.get(name, np.inf)
    step = {"count": 1, "score": 1, "cigarettes": 5, "ceiling": 1}.get(name)
    assert (x % (step or 1) == 0).all() == bool(step)


def test_a_few_repeated_values_are_not_taken_for_modes(rng):
    x = np.r_[np.tile(np.linspace(-2, 2, 15), 30), np.full(50, np.nan)]
    data = pd.DataFrame({"x": x, "y": rng.normal(size=500)})
    assert bi.Model("y ~ x", data).plan.responses["x"].family != "mixture"


def test_heaped_values_get_no_mixture(rng):
    """A component could collapse onto a heap, where the density has no bound."""
    x = rng.normal(3 + 6 * rng.integers(2, size=400), 1)
    x = np.where(rng.random(400) < 0.8, x.round(), x.round(2))
    assert chosen(x, rng.normal(size=400), rng, 0.1).plan.responses["x"].family != "mixture"


def chosen(x, z, rng, missing_rate=0.3, formula="y ~ x + z"):
    data = pd.DataFrame({"y": rng.normal(size=len(x)), "z": z, "x": x.astype(float)})
    data["x"] = data.x.mask(rng.random(len(x)) < missing_rate)
    return bi.Model(formula, data)


def test_a_long_tailed_predictor_does_not_overflow_a_log_scale(rng):
    """The mean of x is linear in w, and x goes missing where w is large."""
    for _ in range(6):
        z = rng.normal(size=400)
        x = (1 + 1.5 * np.exp(z)) * rng.lognormal(0, 0.5, 400)
        data = pd.DataFrame({"w": np.exp(z), "x": x})
        data["x"] = data.x.mask(rng.random(400) < expit(-0.7 + 1.2 * z))
        row = bi.Model(None, data).fit(seed=1, ess=100, progress=False).summary().loc["x"]
        assert row["sd"] < 1.5
        assert abs(row["mean"] - (1 + 1.5 * np.exp(0.5)) * np.exp(0.125)) < 4 * row["sd"]


def test_a_count_sees_a_long_tailed_predictor_as_its_log(rng):
    z = rng.normal(size=1000)
    model = chosen(rng.poisson(0.5 + 1.5 * np.exp(z)), np.exp(z), rng, expit(-0.7 + 1.2 * z))
    assert model.plan.conditionals[0].formula.startswith("x ~ log(z)")


@pytest.mark.slow
def test_amounts_that_are_mostly_zero_keep_their_mean(rng):
    z = rng.normal(size=4000)
    x = rng.lognormal(1 + 0.3 * z, 0.6) * (rng.random(4000) < 0.2)
    fit = chosen(x, z, rng, 0.5).fit(seed=1, ess=100, progress=False)
    row = fit.marginal("x").iloc[0]
    assert abs(row["mean"] - 0.2 * np.exp(1 + 0.045 + 0.18)) < 3 * row["sd"]


@pytest.mark.parametrize(
    ("make", "formula", "bounds"),
    [
        (lambda r, z: 100 * expit(r.normal(2 + z)), "y ~ x + z", (0, 100)),
        (lambda r, z: r.binomial(7, expit(r.normal(z, 2))), "y ~ x + z", (0, 7)),
        (lambda r, z: r.poisson(np.exp(0.5 * z)), "y ~ log1p(x) + z", (0, np.inf)),
        (lambda r, z: r.exponential(1, ROWS).round(1), "y ~ log1p(x) + z", (0, np.inf)),
    ],
    ids=["percentage", "days", "count", "amount"],
)
def test_the_support_is_detected(make, formula, bounds, rng):
    z = rng.normal(size=ROWS)
    assert chosen(make(rng, z), z, rng, formula=formula).plan.responses[
        "x"
    ].bounds == pytest.approx(bounds)


def test_a_point_mass_gets_no_residual_shape(rng):
    z = rng.normal(size=ROWS)
    ceiling = chosen(np.minimum(rng.normal(50 + 5 * z, 10), 55), z, rng).plan.conditionals[0]
    assert ceiling.response.inverse_transform(np.array(ceiling.family.point_masses)) == [55]
    inner = chosen(rng.normal(z, 2) * (rng.random(ROWS) < 0.5), z, rng).plan.responses["x"]
    assert inner.family not in ("skewed", "mixture")


@pytest.mark.parametrize(("name", "scale"), [("count", "log"), ("score", "logit")])
def test_a_chosen_family_changes_no_delta_or_prior_unasked(name, scale, rng):
    data = simulate_data(rng, SHAPES[name][0])
    fit = model(data).fit(seed=1, ess=100, progress=False)
    with pytest.raises(bi.ModelError, match=f"scale='{scale}'"):
        fit.sensitivity({"x": bi.Delta(1)})
    assert "ratio" in str(fit.sensitivity({"x": bi.Delta(0.5, scale=scale)}))
    with pytest.raises(bi.ModelError, match="Name it in family"):
        model(data, priors={"x~z": 0.5})


def test_a_level_with_no_observed_value_rules_out_a_log_scale(rng):
    """The exponential of a slope that no row identifies has no useful bound."""
    z = rng.normal(size=ROWS)
    g = rng.choice(list("abc"), ROWS)
    x = np.where(g == "c", np.nan, rng.lognormal(0.3 * z, 0.7))
    response = bi.Model(None, pd.DataFrame({"z": z, "g": g, "x": x})).plan.responses["x"]
    assert response.expr.op == "column"
    assert response.bounds[0] == 0


def test_a_skew_that_missingness_hides_is_found(rng):
    """The observed values of this gamma variable are nearly symmetric."""
    x = rng.gamma(20, 1, 6000) / np.sqrt(20)
    y = x + 0.4 * rng.normal(size=6000)
    is_missing = rng.random(6000) < expit(-0.5 + 2.5 * (y - y.mean()) / y.std())
    data = pd.DataFrame({"y": y, "x": np.where(is_missing, np.nan, x)})
    assert abs(data.x.skew()) < 0.2
    assert bi.Model("y ~ x", data).plan.responses["x"].family != "gaussian"


def test_a_positive_covariate_in_a_small_sample_is_imputed_positive(rng):
    x = np.r_[rng.lognormal(size=18), [np.nan] * 12]
    data = pd.DataFrame({"x": x, "y": rng.normal(size=30)})
    frames = bi.Model("y ~ x", data).fit(seed=1, ess=100, progress=False).imputations(50)
    assert min(frame.x.min() for frame in frames) > 0


def fit_censored(x, limit, rng):
    data = pd.DataFrame({"y": rng.normal(0.5 * x), "x": np.where(x < limit, np.nan, x)})
    censored = {"x": bi.Censored(below=limit)}
    fit = bi.Model("y ~ x", data, censored=censored).fit(seed=1, ess=200, progress=False)
    return fit, np.concatenate([frame.x[x < limit] for frame in fit.imputations(20)])


def test_a_concentration_stays_between_zero_and_its_detection_limit(rng):
    fit, imputed = fit_censored(rng.lognormal(0, 0.9, 1500).round(2), 0.8, rng)
    assert_recovers(fit, {"Intercept": 0, "x": 0.5}, max_sd=[0.05, 0.025])
    assert imputed.min() > 0
    assert imputed.max() < 0.8


def test_a_normal_column_censored_at_a_positive_limit_may_be_negative(rng):
    fit, imputed = fit_censored(rng.normal(1, 1, 1500), 0.5, rng)
    assert_recovers(fit, {"Intercept": 0, "x": 0.5}, max_sd=[0.05, 0.035])
    assert (imputed < 0).mean() > 0.35


@pytest.mark.parametrize("slope_sd", [0.0, 0.5])
def test_random_slopes_enter_where_the_data_have_them(slope_sd, rng):
    subject = np.repeat(np.arange(150), 6)
    time = np.tile(np.arange(6.0), 150)
    intercepts, slopes, effects = rng.normal(size=(3, 150))[:, subject]
    x = rng.normal(intercepts + slope_sd * slopes * time, 0.4)
    data = pd.DataFrame({"y": rng.normal(x + effects), "x": x, "t": time, "g": subject})
    data["x"] = data.x.mask(rng.random(900) < 0.3)
    (effect,) = bi.Model("y ~ x + t + (1 | g)", data).plan.conditionals[0].effects
    assert len(effect.terms) == 1 + (slope_sd > 0)


def test_a_zero_heavy_covariate_in_clusters_keeps_its_point_mass(rng):
    cluster = np.repeat(np.arange(60), 8)
    effects = rng.normal(size=(2, 60))[:, cluster]
    x = (rng.random(480) < 0.5) * rng.lognormal(0.3 * effects[0], 0.7)
    data = pd.DataFrame({"y": rng.normal(x + effects[1]), "x": x, "g": cluster})
    data["x"] = data.x.mask(rng.random(480) < 0.3)
    conditional = bi.Model("y ~ x + (1 | g)", data).plan.conditionals[0]
    assert conditional.family.point_masses == (0,)
    assert conditional.effects


def test_a_column_that_was_complete_gets_a_chosen_conditional_for_new_rows(rng):
    x = rng.lognormal(size=300)
    data = pd.DataFrame({"y": rng.normal(0.2 * x), "x": x})
    fit = bi.Model("y ~ x", data).fit(seed=1, ess=100, progress=False)
    frames = fit.impute(data.head(30).assign(x=np.nan), m=20)
    assert min(frame.x.min() for frame in frames) > 0


def test_no_knot_lies_below_a_detection_limit(rng):
    """Free slopes there could pile the censored values up at the limit."""
    x = rng.gamma(1.5, size=2000)
    data = pd.DataFrame({"y": rng.normal(x), "x": np.where(x < 0.5, np.nan, x)})
    response = bi.Model("y ~ x", data, censored={"x": bi.Censored(below=0.5)}).plan.responses["x"]
    assert response.inverse_transform(np.array(response.spline.knots)).min() >= 0.5


def test_no_curve_is_added_that_the_observed_rows_do_not_determine(rng):
    """The column is observed only at high z, so a spline's lower pieces would have no data."""
    z = rng.uniform(0, 20, 700)
    x = np.where(z > 10, rng.normal(10 * expit(2 * (z - 14))), np.nan)
    conditional = bi.Model(None, pd.DataFrame({"z": z, "x": x})).plan.conditionals[0]
    assert "ns(" not in conditional.formula


def test_a_delta_may_push_a_chosen_positive_covariate_to_zero(rng):
    x = rng.lognormal(size=300)
    data = pd.DataFrame({"y": rng.normal(0.5 * x), "x": x, "w": rng.normal(0.2 * x)})
    data[["x", "w"]] = data[["x", "w"]].mask(rng.random((300, 2)) < 0.3)
    fit = bi.Model("y ~ x + w", data).fit(seed=1, ess=100, progress=False)
    frame, _ = fit.sensitivity({"x": bi.Delta(-0.5)}).imputations(2)
    expected = np.maximum(fit.imputations(2)[0].x - 0.5, 0)
    np.testing.assert_allclose(frame.x[data.x.isna()], expected[data.x.isna()])


def test_scores_that_are_missing_together_are_not_exponentiated_in_turn():
    """A negative binomial model for one visit given the last imputed a score of 6,080."""
    data = bi.datasets.beat_the_blues()
    fit = bi.Model(None, data).fit(seed=1, ess=100, progress=False)
    imputed = pd.concat(list(fit.imputations(100))).select_dtypes("number")
    assert (imputed.max() < 3 * data[imputed.columns].max()).all()


def test_whole_measurements_far_from_zero_are_not_counts(rng):
    z = rng.normal(size=300)
    platelets = rng.negative_binomial(8, 8 / (8 + np.exp(5.5 + 0.2 * z)))
    data = pd.DataFrame({"x": np.where(np.arange(300) % 4, platelets, np.nan), "z": z})
    (conditional,) = bi.Model(None, data).plan.conditionals
    assert conditional.response.family not in ("poisson", "negativebinomial")


def test_a_conditional_with_as_many_slopes_as_rows_stays_normal(rng):
    x = np.where(np.arange(40) % 8, rng.lognormal(size=40), np.nan)
    data = pd.DataFrame({"x": x, "label": np.arange(40) % 36})
    (conditional,) = bi.Model(None, data, family={"label": "categorical"}).plan.conditionals
    assert conditional.response.family == "gaussian"
