"""What the data cannot identify is refused or pooled, and named, before sampling."""

import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from monte_carlo import assert_recovers

import bayesimp as bi


def make_site_data(rng, unobserved_site, site_sd=0):
    site = np.repeat(list("ABCDEF"), 40)
    x = rng.normal(25, 4, 240) + site_sd * np.repeat([-1, 1, -1, 1, 0, 0], 40)
    y = 0.25 * x + rng.normal(size=240)
    return pd.DataFrame({"site": site, "x": np.where(site == unobserved_site, np.nan, x), "y": y})


def make_trial_data(rng):
    data = pd.DataFrame({"id": np.repeat(range(40), 3), "visit": np.tile(["v0", "v1", "v2"], 40)})
    data["arm"] = np.where(data.id % 2, "active", "control")
    data["baseline"] = np.repeat(rng.normal(size=40), 3)
    data["x"] = rng.normal(size=120) + 10 * (data.arm == "active") + 5 * (data.visit == "v2")
    data["y"] = data.baseline + rng.normal(size=120)
    return data


def get_notes(formula, data, **options):
    return " ".join(bi.Model(formula, data, **options).plan.notes)


@pytest.mark.parametrize("site", ["A", "F"], ids=["reference", "other"])
def test_an_unobserved_site_is_pooled_with_the_others(site, rng):
    data = make_site_data(rng, site)
    assert f"'x' is never observed where site is {site}" in get_notes("y ~ x + site", data)
    fit = fit_quickly("y ~ x + site", data, ess=200, conditionals="linear")
    means = np.array([frame.x[data.site == site].mean() for frame in fit.imputations(100)])
    assert abs(means.mean() - data.x.mean()) < 1
    assert 1.2 < means.std() < 2.8
    assert_recovers(fit, {"x": 0.25}, max_sd=[0.03])


def test_pooling_is_as_wide_as_the_observed_sites_differ(rng):
    conditional, _ = bi.Model("y ~ x + site", make_site_data(rng, "F", 30)).plan.conditionals
    (slope,) = [each for each in conditional.parameters if each.name == "x~site[F]"]
    assert slope.prior.kernel.scale > 25


@pytest.mark.parametrize("cell", [("active", "v0"), ("control", "v2")], ids=["reference", "other"])
def test_an_unobserved_cell_is_pooled_without_an_interaction(cell, rng):
    data = make_trial_data(rng)
    is_missing = (data.arm == cell[0]) & (data.visit == cell[1])
    incomplete = data.assign(x=data.x.mask(is_missing))
    expected = f"'x' is never observed where arm is {cell[0]} and visit is {cell[1]}"
    assert expected in get_notes("y ~ x + arm * visit", incomplete, conditionals="linear")
    options = {"conditionals": ["x ~ arm * visit"]}
    assert expected in get_notes("y ~ arm * visit", incomplete, auxiliary=["x"], **options)
    fit = fit_quickly("y ~ arm * visit", incomplete, ess=200, auxiliary=["x"], **options)
    means = np.array([frame.x[is_missing].mean() for frame in fit.imputations(200)])
    assert abs(means.mean() - data.x[is_missing].mean()) < 2
    assert means.std() < 1.5 * incomplete.x.std()


def test_a_level_is_unobserved_although_initial_imputations_include_it(rng):
    data = make_site_data(rng, "F")
    data["site"] = data.site.mask(np.arange(240) % 8 == 0)
    data.loc[5:25, "site"] = None
    notes = get_notes("y ~ x + site", data, order=["site", "x"], conditionals="linear")
    assert "'x' is never observed where site is F" in notes


def test_a_factor_precedes_a_column_that_one_of_its_levels_lacks(rng):
    data = make_site_data(rng, "A")
    data["site"] = data.site.mask(np.arange(240) % 3 == 0)
    assert "'x' is never observed where site is A" in get_notes("y ~ x + site", data)


def test_a_refusal_names_the_unobserved_cell(rng):
    with pytest.raises(bi.DataError, match="'x' is never observed where site is A"):
        bi.Model("y ~ x * site", make_site_data(rng, "A"))
    data = make_trial_data(rng)
    data["y"] = data.y.mask((data.arm == "active") & (data.visit == "v0"))
    with pytest.raises(bi.DataError, match="'y' is never observed where arm is active and visit"):
        bi.Model("y ~ arm * visit + us(visit | id)", data)


def test_rare_levels_are_pooled_in_a_wide_table(rng):
    data = pd.DataFrame(rng.normal(size=(40, 8))).add_prefix("v")
    data["group"] = ["rare"] + ["common"] * 39
    data.loc[:9, "v0"] = np.nan
    assert "'v0' is never observed where group is rare" in get_notes(None, data)


def test_identified_models_have_no_note(rng):
    data = make_site_data(rng, None)
    data["year"] = rng.integers(2000, 2010, 240)
    data.loc[::7, "x"] = np.nan
    notes = get_notes("y ~ x + site * year + I(year**2)", data, conditionals="linear")
    assert "never observed" not in notes
    assert "collinear" not in notes


def test_columns_never_observed_together(rng):
    data = pd.DataFrame(rng.normal(size=(100, 3)), columns=["x1", "x2", "y"])
    data.loc[:49, "x1"] = data.loc[50:, "x2"] = np.nan
    with pytest.raises(bi.DataError, match="'x1' and 'x2' are never observed in the same row"):
        bi.Model("y ~ x2 + x1", data)
    assert "never observed" not in get_notes("y ~ x1 + x2", data, conditionals=["x2 ~ 1", "x1 ~ 1"])
    assert "'x2' is never observed together with x1" in get_notes(None, data, conditionals="linear")
    assert_recovers(fit_quickly(None, data, ess=100), {"x1": 0, "x2": 0}, max_sd=[0.25, 0.25])


def test_nearly_collinear_columns_are_named(rng):
    data = pd.DataFrame(rng.normal(size=(100, 4)), columns=["a", "b", "other", "y"])
    data["total"] = 1000 * (data.a + data.b + 0.02 * rng.normal(size=100))
    data.loc[:9, "a"] = np.nan
    notes = get_notes("y ~ total + other + b + a", data, conditionals="linear")
    assert "a, b and total are nearly collinear" in notes


@pytest.mark.parametrize(
    ("values", "covariance", "expected"),
    [
        (lambda data: 0.0, "id", "At visit v1, 'y' is constant"),
        (lambda data: data.baseline, "id", "At visit v1, 'y' is an exact linear function of base"),
        (lambda data: data.y.shift(), "id", "linear function of its value at visit v0"),
        (lambda data: data.y * (data.arm == "active"), "arm / id", "where arm is control, 'y' is"),
    ],
    ids=["constant", "baseline", "carried forward", "constant in one arm"],
)
def test_a_visit_with_no_residual_is_refused(values, covariance, expected, rng):
    data = make_trial_data(rng)
    data["y"] = data.y.mask(data.visit == "v1", values(data))
    with pytest.raises(bi.DataError, match=expected):
        bi.Model(f"y ~ baseline + arm * visit + us(visit | {covariance})", data)
