"""`group_effects`, its plot, and `imputed_cells`."""

import numpy as np
import pandas as pd
import pytest
from examples import add_blank_rows, fit_quickly, get_table_means, make_clinic_data
from monte_carlo import assert_agree, estimate_mean, get_parameter_draws

import bayesimp as bi


@pytest.fixture(scope="module")
def grouped_data():
    """The slope's variable is far from 0, and the ids sort differently as text."""
    rng = np.random.default_rng(1)
    school = np.repeat(np.arange(12), 10)
    x = 5 + rng.normal(size=120)
    effects = rng.normal(size=(2, 12))[:, school]
    y = x + effects[0] + 0.7 * effects[1] * (x - 5) + 0.5 * rng.normal(size=120)
    return pd.DataFrame({"school": school + 1, "x": x, "y": y})


@pytest.fixture(scope="module")
def grouped_fit(grouped_data):
    model = bi.Model("y ~ x + (x | school)", grouped_data, conditionals="linear")
    with pytest.warns(bi.ConvergenceWarning):
        return model.fit(seed=1, draws=150, progress=False)


@pytest.fixture(scope="module")
def clinic_data():
    data = add_blank_rows(make_clinic_data(80)[["score", "weight", "site", "age"]])
    return data.set_axis([f"patient {number}" for number in range(len(data))])


@pytest.fixture(scope="module")
def clinic_fit(clinic_data):
    return fit_quickly("score ~ weight + site + age", clinic_data, 100, conditionals="linear")


def test_group_effects_are_the_best_linear_unbiased_predictions(grouped_fit, grouped_data):
    table = grouped_fit.group_effects("school")
    assert list(table.columns) == list(grouped_fit.summary().columns)
    assert list(table.index) == [(s, term) for s in range(1, 13) for term in ("Intercept", "x")]
    p = get_parameter_draws(grouped_fit)
    sds = np.stack([p["sd(Intercept|school)"], p["sd(x|school)"]], -1)
    correlations = np.where(np.eye(2), 1, p["cor(Intercept,x|school)"][..., None, None])
    precision = np.linalg.inv(correlations * sds[..., None] * sds[..., None, :])
    for school, rows in grouped_data.groupby("school"):
        design = np.c_[np.ones(10), rows.x]
        residuals = rows.y.to_numpy() - np.stack([p["Intercept"], p["x"]], -1) @ design.T
        matrix = design.T @ design + precision * p["sigma"][..., None, None] ** 2
        expected = np.moveaxis(np.matvec(np.linalg.inv(matrix), residuals @ design), -1, 0)
        assert_agree(get_table_means(table.loc[school]), estimate_mean(expected))
    means = grouped_fit.idata["group_effects"]["x|school"].mean(["chain", "draw"]).to_series()
    pd.testing.assert_series_equal(means, table.xs("x", level=1)["mean"], check_names=False)


def test_the_caterpillar_plot_sorts_clusters_by_the_first_term(grouped_fit):
    first, second = grouped_fit.plot_group_effects(terms=["x", "Intercept"], level=0.8).axes
    table = grouped_fit.group_effects(level=0.8)
    order = table.xs("x", level=1)["mean"].sort_values().index
    assert [label.get_text() for label in first.get_yticklabels()] == list(order.astype(str))
    for ax, term in [(first, "x"), (second, "Intercept")]:
        expected = table.xs(term, level=1).loc[order]
        np.testing.assert_allclose(ax.lines[0].get_xdata(), expected["mean"])
        intervals = np.array(ax.collections[0].get_segments())[..., 0]
        np.testing.assert_allclose(intervals, expected[["lower", "upper"]])


def test_unknown_groups_and_terms_are_refused(grouped_fit, clinic_fit):
    with pytest.raises(bi.ModelError, match="Did you mean 'school'"):
        grouped_fit.group_effects("schol")
    with pytest.raises(bi.ModelError, match="no term 'age'"):
        grouped_fit.plot_group_effects(terms="age")
    with pytest.raises(bi.ModelError, match="has no group effects"):
        clinic_fit.group_effects("site")


def test_imputed_cells_summarize_all_imputations(clinic_fit, clinic_data):
    frames = pd.concat(clinic_fit.imputations(int(np.prod(clinic_fit._draws.shape))))
    weights = clinic_fit.imputed_cells("weight", 0.8)
    assert list(weights.index) == list(clinic_data.index[clinic_data.weight.isna()])
    assert list(weights.columns) == list(clinic_fit.summary().columns)
    expected = frames.weight.groupby(level=0).mean()[weights.index]
    assert_agree(get_table_means(weights), expected.to_numpy())
    np.testing.assert_allclose(
        weights["upper"],
        clinic_fit.idata["imputed_cells"]["weight"].quantile(0.9, ["chain", "draw"]),
    )
    sites = clinic_fit.imputed_cells("site")
    assert list(sites.columns) == ["east", "north", "west"]
    np.testing.assert_allclose(sites.sum(axis=1), 1)
    indicators = pd.get_dummies(frames.site).groupby(level=0).mean().loc[sites.index]
    error = np.sqrt(0.5 / np.prod(clinic_fit._draws.shape))
    assert np.abs(sites.to_numpy() - indicators.to_numpy()).max() < 4.5 * error


def test_imputed_cells_follow_a_delta(clinic_fit):
    shifted = clinic_fit.sensitivity({"score": bi.Delta(3)})
    change = shifted.imputed_cells("score")["mean"] - clinic_fit.imputed_cells("score")["mean"]
    np.testing.assert_allclose(change, 3)


def test_a_complete_column_has_no_imputed_cells(grouped_fit):
    assert grouped_fit.imputed_cells("x").shape == (0, 7)
    with pytest.raises(bi.ModelError, match="no modelled column 'school'"):
        grouped_fit.imputed_cells("school")
