"""What a delta does to the cells: every family and scale, subsets, several columns and bounds."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import fit_quickly, get_summary_draws
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import assert_agree, estimate_mean, get_imputed_draws, get_parameter_draws
from scipy import stats
from scipy.special import expit, logit, softmax
from sensitivity.cases import (
    ACTIVE,
    CONTROL,
    EFFECT,
    get_completed_column,
    make_crossed_scores,
    make_missing_values,
    make_normal_scores,
    two_arms,
    two_arms_fit,
)

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

OBSERVED_COUNT = 200
MISSING_COUNT = 60
PROBABILITIES = (np.arange(OBSERVED_COUNT) + 0.5) / OBSERVED_COUNT
VALUES = {
    "gaussian": 20 + 2 * make_normal_scores(OBSERVED_COUNT),
    "student": 50 + stats.t(6).ppf(PROBABILITIES),
    "lognormal": np.exp(0.5 * make_normal_scores(OBSERVED_COUNT)),
    "gamma": stats.gamma(5).ppf(PROBABILITIES),
    "beta": stats.beta(20, 80).ppf(PROBABILITIES),
    "bernoulli": 1.0 * (PROBABILITIES > 0.7),
    "poisson": stats.poisson(3).ppf(PROBABILITIES),
    "negativebinomial": stats.nbinom(3, 0.5).ppf(PROBABILITIES),
    "ordinal": np.digitize(PROBABILITIES, [0.5, 0.8]),
    "categorical": np.digitize(PROBABILITIES, [0.5, 0.8]),
}
CONTINUOUS = ["gaussian", "student", "lognormal", "gamma", "beta"]
ROLES = {"outcome": ("v ~ 1", []), "covariate": ("w ~ v", []), "auxiliary": ("w ~ 1", ["v"])}


@cache
def get_fit(family, role):
    """`v` has the family, and is missing in the last rows. `w` is complete and depends on it."""
    rng = np.random.default_rng(1)
    observed = VALUES[family]
    w = 0.7 * stats.zscore(np.r_[observed, rng.choice(observed, MISSING_COUNT)]) + rng.normal(
        size=OBSERVED_COUNT + MISSING_COUNT
    )
    v = np.r_[observed, make_missing_values(MISSING_COUNT)]
    if family in ("ordinal", "categorical"):
        codes = np.nan_to_num(v, nan=-1).astype(int)
        v = pd.Categorical.from_codes(codes, ["a", "b", "c"], ordered=family == "ordinal")
    formula, auxiliary = ROLES[role]
    data = pd.DataFrame({"v": v, "w": w})
    return fit_quickly(formula, data, 200, family={"v": family}, auxiliary=auxiliary), w[
        OBSERVED_COUNT:
    ]


def get_shifted_cells(fit, delta):
    return get_completed_column(fit.sensitivity({"v": delta}), "v", 8)[:, OBSERVED_COUNT:]


@pytest.mark.slow
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("family", CONTINUOUS)
def test_a_continuous_cell_moves_by_exactly_delta(family, role):
    fit, _ = get_fit(family, role)
    before = get_completed_column(fit, "v", 8)[:, OBSERVED_COUNT:]
    np.testing.assert_allclose(get_shifted_cells(fit, bi.Delta(0.25)), before + 0.25)
    np.testing.assert_allclose(
        get_shifted_cells(fit, bi.Delta(-0.5, scale="log")), before * np.exp(-0.5)
    )


@pytest.mark.parametrize(("family", "scale"), [("gaussian", np.asarray), ("lognormal", np.log)])
@pytest.mark.parametrize(("role", "sigma"), [("covariate", "v~sigma"), ("outcome", "sigma")])
def test_scale_sd_counts_the_residual_sds_of_each_draw(family, scale, role, sigma):
    fit, _ = get_fit(family, role)
    differences = scale(get_shifted_cells(fit, bi.Delta(-2, scale="sd"))) - scale(
        get_shifted_cells(fit, bi.Delta(0))
    )
    assert np.ptp(differences, axis=1).max() < 1e-9
    assert (
        np.abs(differences[:, :1] + 2 * get_parameter_draws(fit)[sigma].ravel()).min(axis=1).max()
        < 1e-9
    )


@pytest.mark.parametrize("family", ["student", "gamma", "beta"])
def test_scale_sd_moves_the_other_families_by_about_their_sd(family):
    fit, _ = get_fit(family, "outcome")
    differences = get_shifted_cells(fit, bi.Delta(0.5, scale="sd")) - get_shifted_cells(
        fit, bi.Delta(0)
    )
    # The scale of a Student t with 6 degrees of freedom is 0.82 of its SD.
    assert 0.35 < differences.mean() / VALUES[family].std() < 0.6


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("family", ["poisson", "negativebinomial"])
def test_a_count_is_shifted_by_a_rate_ratio(family, role):
    fit, _ = get_fit(family, role)
    before = get_imputed_draws(fit, "v", 100)[OBSERVED_COUNT:]
    for ratio in (0.5, 2):
        after = get_imputed_draws(fit.sensitivity({"v": bi.Delta(np.log(ratio))}), "v", 100)[
            OBSERVED_COUNT:
        ]
        assert (after == np.abs(after).round()).all()
        assert_agree(estimate_mean((after - ratio * before).mean(axis=0)), 0)


def compute_level_probabilities(family, role):
    """Given w where that is a child, by Bayes' rule: (levels, missing rows, chains, draws)."""
    fit, w = get_fit(family, role)
    p = get_parameter_draws(fit)
    prefix = "" if role == "outcome" else "v~"
    if family == "ordinal":
        below = expit([p[f"{prefix}cut[a|b]"], p[f"{prefix}cut[b|c]"]])
        logp = np.log(np.diff(below, axis=0, prepend=0, append=1))
    else:
        names = [prefix] if family == "bernoulli" else ["v[b]~", "v[c]~"]
        etas = [p[f"{name}Intercept"] for name in names]
        logp = np.array([0 * etas[0], *etas])
    if role == "outcome":
        return softmax(logp[:, None], axis=0)
    effects = [p[name] for name in (["v"] if family == "bernoulli" else ["v[b]", "v[c]"])]
    means = p["Intercept"] + np.array([0 * effects[0], *effects])[:, None]
    return softmax(logp[:, None] + stats.norm.logpdf(w[:, None, None], means, p["sigma"]), axis=0)


@pytest.mark.parametrize("role", ["outcome", "covariate"])
@pytest.mark.parametrize("family", ["bernoulli", "ordinal", "categorical"])
def test_levels_are_shifted_by_odds_ratios_given_everything_observed(family, role):
    before = compute_level_probabilities(family, role)
    if family == "categorical":
        delta = {"a": -1, "c": 1.5}
        after = softmax(np.log(before).T + np.r_[-1, 0, 1.5], -1).T
    else:
        delta = 1.5
        below = expit(logit(before.cumsum(axis=0)[:-1]) - 1.5)
        after = np.diff(below, axis=0, prepend=0, append=1)
    actual = get_imputed_draws(
        get_fit(family, role)[0].sensitivity({"v": bi.Delta(delta)}), "v", 200
    )[OBSERVED_COUNT:]
    proportions = np.array([(actual == level).mean(axis=0) for level in range(len(after))])
    assert_agree(estimate_mean(proportions), estimate_mean(after.mean(axis=1)))


@pytest.mark.parametrize("family", ["gaussian", "transformation", "bernoulli"])
@pytest.mark.slow
def test_a_level_is_tilted_in_full_beside_another_missing_value(rng, family):
    """Nothing is observed in the last rows, so their probability of b = 1 is the model's own."""
    b = 1.0 * (PROBABILITIES > 0.85)
    w = 3 * b + rng.normal(size=OBSERVED_COUNT)
    data = pd.DataFrame({"b": b, "w": 1.0 * (w > 1.5) if family == "bernoulli" else w})
    data = data.reindex(range(OBSERVED_COUNT + 100)).assign(y=rng.normal(size=OBSERVED_COUNT + 100))
    options = {"order": ["b", "w"], "priors": {"b": 0, "w": 0}}
    fit = fit_quickly("y ~ b + w", data, 200, family={"w": family, "y": "gaussian"}, **options)
    actual = get_imputed_draws(fit.sensitivity({"b": bi.Delta(2)}), "b")[OBSERVED_COUNT:].mean(
        axis=0
    )
    assert_agree(
        estimate_mean(actual), estimate_mean(expit(get_parameter_draws(fit)["b~Intercept"] + 2))
    )


def test_a_transformed_outcome_moves_in_its_own_units():
    fit = fit_quickly(
        "log(v) ~ 1", pd.DataFrame({"v": np.r_[VALUES["lognormal"], make_missing_values(50)]}), 200
    )
    np.testing.assert_allclose(
        get_shifted_cells(fit, bi.Delta(3)), get_shifted_cells(fit, bi.Delta(0)) + 3
    )
    shifted = fit.sensitivity({"v": bi.Delta(1, scale="log")})
    assert_agree(estimate_mean(get_summary_draws(shifted, ["Intercept"])), 50 / 250)


@pytest.mark.parametrize(
    ("family", "delta", "description"),
    [
        ("gaussian", bi.Delta(1), "added, in the units of v, for 60 missing v"),
        ("gaussian", bi.Delta(1, scale="sd"), "added to v, in residual SDs"),
        ("lognormal", bi.Delta(1, scale="sd"), "added to log(v), in residual SDs"),
        ("gamma", bi.Delta(1, scale="log"), "log of a factor that multiplies each value"),
        ("bernoulli", bi.Delta(1), "log odds ratio of 1 against 0"),
        ("ordinal", bi.Delta(1), "log odds ratio of a higher level"),
        ("categorical", bi.Delta({"b": 1}), "delta[v,b] = 1: log odds ratio of b against a or c"),
        ("poisson", bi.Delta(1), "log rate ratio"),
    ],
)
def test_the_scale_is_named_in_words(family, delta, description):
    assert description in " ".join(
        str(get_fit(family, "outcome")[0].sensitivity({"v": delta})).split()
    )


def compute_shift_sizes(deltas):
    """How far each row's y moves."""
    fit = two_arms_fit()
    return (
        get_completed_column(fit.sensitivity({"y": deltas}), "y", 1)
        - get_completed_column(fit, "y", 1)
    )[0]


DATA = two_arms()
MISSING_MASK = DATA.y.isna()
IS_ACTIVE = DATA.arm == "active"


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        (None, True),
        (ACTIVE, IS_ACTIVE),
        ({"site": ["a", "c"]}, DATA.site.isin(["a", "c"])),
        ({"arm": "active", "site": "b"}, IS_ACTIVE & (DATA.site == "b")),
        (IS_ACTIVE, IS_ACTIVE),
        (IS_ACTIVE[::-1], IS_ACTIVE),
        (IS_ACTIVE.astype("boolean"), IS_ACTIVE),
        (IS_ACTIVE.to_numpy(), IS_ACTIVE),
        (IS_ACTIVE.tolist(), IS_ACTIVE),
    ],
)
def test_where_selects_the_rows(where, rows):
    np.testing.assert_allclose(
        compute_shift_sizes(bi.Delta(2, where=where)), 2 * (MISSING_MASK & rows), atol=1e-12
    )


@pytest.mark.slow
@settings(max_examples=10)
@given(*[st.floats(-5, 5)] * 3)
def test_a_list_of_deltas_adds_up_where_they_overlap(active, control, site):
    deltas = [bi.Delta(active, ACTIVE), bi.Delta(control, CONTROL), bi.Delta(site, {"site": "a"})]
    expected = np.where(IS_ACTIVE, active, control) + site * (DATA.site == "a")
    np.testing.assert_allclose(compute_shift_sizes(deltas), expected * MISSING_MASK, atol=1e-12)


def test_listed_priors_are_numbered_and_independent():
    deltas = [bi.Delta(pm.Normal.dist(0, 1), arm) for arm in (ACTIVE, CONTROL)]
    shifted = two_arms_fit().sensitivity({"y": deltas})
    assert list(shifted.summary().index[-2:]) == ["delta[y,1]", "delta[y,2]"]
    effect, active, control = get_summary_draws(shifted, [EFFECT, "delta[y,1]", "delta[y,2]"])
    assert_agree(estimate_mean(np.array([active * control])), 0)
    assert_agree(estimate_mean((effect - 1) * np.array([active, control])), np.array([0.3, -0.1]))


def test_the_result_has_the_parts_of_a_fit_and_leaves_the_fit_alone():
    fit = two_arms_fit()
    before = fit.imputations(1)[0]
    shifted, again = (fit.sensitivity({"y": bi.Delta(bi.elicit(-4, 0))}) for _ in range(2))
    pd.testing.assert_frame_equal(shifted.summary(), again.summary())
    pd.testing.assert_frame_equal(fit.imputations(1)[0], before)
    assert list(shifted.idata.posterior) == [*fit.summary().index, "delta[y]"]
    assert shifted.contrast({EFFECT: 2})["mean"].item() == pytest.approx(
        2 * shifted.summary().loc[EFFECT, "mean"]
    )
    assert_agree(estimate_mean(get_imputed_draws(shifted, "y").mean(axis=0)), 0.5 - 2 * 80 / 400)


def test_a_shift_adds_the_variance_of_a_mixture():
    """The model's own curvature would pool the two arms' variances, and leave control as wide."""
    shifted = two_arms_fit().sensitivity({"y": bi.Delta(10, where=ACTIVE)})
    control, active = (
        shifted.contrast({"Intercept": 1, EFFECT: arm})["sd"].item() for arm in (0, 1)
    )
    assert control == pytest.approx(180**-0.5, rel=0.1)
    # The missing proportion of the arm is itself uncertain, and the imputed noise adds a little.
    assert active > (100 * 0.3 * 0.7 / 200) ** 0.5 * 0.95


def test_columns_move_in_the_order_given():
    x, noise = make_crossed_scores(15, 10)
    data = pd.DataFrame(
        {"x": np.r_[x, make_missing_values(50)], "y": np.r_[x + noise, make_missing_values(50)]}
    )
    fit = fit_quickly("y ~ x", data, 200, conditionals="linear")
    # y moves by all of a shift in x, and x by half of one in y. The first column then stays.
    for order, expected in (("xy", [1, 1 + 2]), ("yx", [1 + 2 / 2, 2])):
        shifted = fit.sensitivity({name: bi.Delta({"x": 1, "y": 2}[name]) for name in order})
        actual = np.array(
            [get_imputed_draws(shifted, name, 200)[150:].mean(axis=0) for name in "xy"]
        )
        assert_agree(estimate_mean(actual), np.array(expected))


def test_a_shifted_covariate_gives_least_squares_on_the_shifted_data():
    fit, _ = get_fit("gaussian", "covariate")
    shifted = fit.sensitivity({"v": bi.Delta(4)})
    slopes = [np.polyfit(frame.v, frame.w, 1)[0] for frame in shifted.imputations(200)]
    assert_agree(
        estimate_mean(get_summary_draws(shifted, ["v"])),
        estimate_mean(np.reshape(slopes, (-1, 4)).T),
    )


@pytest.mark.parametrize("delta", [-4, 0, 5])
def test_values_are_clipped_at_a_bound_and_the_proportion_is_reported(delta):
    data = pd.DataFrame(
        {"v": np.r_[5 + make_normal_scores(OBSERVED_COUNT), make_missing_values(MISSING_COUNT)]}
    )
    fit = fit_quickly("v ~ 1", data, 200, bounds={"v": (0, 10)})
    shifted = fit.sensitivity({"v": bi.Delta(delta)})
    before, after = (
        get_imputed_draws(result, "v", 200)[OBSERVED_COUNT:] for result in (fit, shifted)
    )
    np.testing.assert_allclose(after, np.clip(before + delta, 0, 10))
    assert ("stopped at a bound" in str(shifted)) == bool(delta)
    if delta:
        assert_agree(estimate_mean(np.isin(after, [0, 10]).mean(axis=0)), shifted.stopped["v"])
        assert f"{shifted.stopped['v']:.1%}" in str(shifted)
    else:
        assert shifted.stopped == {"v": 0}


@settings(max_examples=10)
@given(st.floats(-1e3, 1e3), st.floats(0.01, 1e3), st.floats(0.05, 0.999))
def test_elicit_puts_the_stated_probability_between_the_ends(lower, width, probability):
    prior = bi.elicit(lower, lower + width, probability)
    delta = get_summary_draws(
        get_fit("gaussian", "auxiliary")[0].sensitivity({"v": prior}), ["delta[v]"]
    )
    tail = (1 - probability) / 2
    # There is one draw from each stratum of the prior.
    assert (delta < lower).mean() == pytest.approx(tail, abs=1.5 / delta.size)
    assert (delta > lower + width).mean() == pytest.approx(tail, abs=1.5 / delta.size)


@pytest.mark.parametrize("limits", [(1, 0), (1, 1), (0, np.inf), ("0", 1), (0, 1, 95), (0, 1, 0)])
def test_elicit_refuses_what_is_no_range(limits):
    with pytest.raises(bi.ModelError, match="lower < upper"):
        bi.elicit(*limits)


@pytest.mark.parametrize(
    ("deltas", "message"),
    [
        ({"arm": bi.Delta(1)}, "'arm' is complete"),
        ({"Y": bi.Delta(1)}, "Did you mean 'y'"),
        ({"site": bi.Delta(1)}, "'site'"),
        ({}, "dict by column"),
        (bi.Delta(1), "dict by column"),
        ({"y": bi.Delta(1, ~MISSING_MASK)}, "no missing cell"),
        ({"y": bi.Delta(1, {"arm": "Active"})}, "Did you mean 'active'"),
        ({"y": bi.Delta(1, {"Arm": "active"})}, "Did you mean 'arm'"),
        ({"y": bi.Delta(1, {"y": DATA.y[0]})}, "in which 'y' is missing"),
        ({"y": bi.Delta(1, IS_ACTIVE[1:])}, "index of the mask"),
        ({"y": bi.Delta(1, IS_ACTIVE.astype(int))}, "True or False for each of the 400 rows"),
        (
            {"y": bi.Delta(1, IS_ACTIVE.astype("boolean").mask(MISSING_MASK))},
            "mask in where is missing",
        ),
        ({"y": bi.Delta(1, scale="SD")}, "not 'SD'"),
        ({"y": bi.Delta(1, scale="log")}, "negative values"),
        ({"y": bi.Delta([1, 2])}, "use tipping_point"),
        ({"y": bi.Delta(np.nan)}, r"delta\[y\]"),
        ({"y": bi.Delta("2")}, "number or a PyMC distribution"),
        ({"y": bi.Delta(pm.Poisson.dist(1))}, "cannot be Poisson"),
    ],
)
def test_a_bad_delta_is_explained(deltas, message):
    with pytest.raises(bi.Error, match=message):
        two_arms_fit().sensitivity(deltas)


@pytest.mark.parametrize(
    ("family", "delta", "message"),
    [
        ("lognormal", bi.Delta(-1), "strictly inside.*scale='log'"),
        ("gamma", bi.Delta(-5), "strictly inside.*scale='log'"),
        ("beta", bi.Delta(1), "strictly inside"),
        ("gaussian", bi.Delta({"a": 1}), "not a dict"),
        ("bernoulli", bi.Delta(1, scale="sd"), "always a log odds ratio"),
        ("poisson", bi.Delta(1, scale="log"), "always a log rate ratio"),
        ("poisson", bi.Delta(1000), "too large"),
        ("ordinal", bi.Delta({"c": 1}), "not a dict"),
        ("categorical", bi.Delta(1), "dict of log odds ratios by level"),
        ("categorical", bi.Delta({"B": 1}), "Did you mean 'b'"),
    ],
)
def test_a_shift_that_the_family_cannot_take_is_explained(family, delta, message):
    with pytest.raises(bi.ModelError, match=message):
        get_fit(family, "outcome")[0].sensitivity({"v": delta})


@pytest.mark.parametrize(
    ("family", "role", "delta"),
    [
        ("poisson", "outcome", bi.Delta(100)),
        ("poisson", "covariate", bi.Delta(50)),
        ("gaussian", "outcome", bi.Delta(1e300)),
        ("gaussian", "outcome", bi.Delta(pm.Cauchy.dist(0, 10), scale="log")),
    ],
)
def test_a_shift_too_large_to_analyse_is_refused(family, role, delta):
    with pytest.raises(bi.ModelError):
        get_fit(family, role)[0].sensitivity({"v": delta})


@pytest.mark.parametrize("role", ROLES)
def test_scale_logit_multiplies_the_odds_of_a_proportion(role):
    fit, _ = get_fit("beta", role)
    before, after = (get_shifted_cells(fit, bi.Delta(delta, scale="logit")) for delta in (0, 3))
    np.testing.assert_allclose(logit(after), logit(before) + 3)
