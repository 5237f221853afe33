"""Tipping points: the table, the crossing and the plots."""

import io

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from examples import fit_quickly, get_summary_draws
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sensitivity.cases import ACTIVE, CONTROL, EFFECT, make_missing_values, two_arms, two_arms_fit

import bayesimp as bi

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

GRID = np.linspace(-4, 4, 9)
ESTIMATES = ["mean", "sd", "lower", "upper"]


def compute_tipping_point(grid=GRID, target=EFFECT, **options):
    return two_arms_fit().tipping_point(target, {"y": grid}, where=ACTIVE, **options)


def shift_active_arm(delta):
    return two_arms_fit().sensitivity({"y": bi.Delta(delta, ACTIVE)})


def format_one_line(result):
    return " ".join(str(result).split())


def assert_same(actual, expected, sd):
    """Both come from the same draws, so they differ only by where Newton's method stops."""
    np.testing.assert_allclose(np.array(actual, float), np.array(expected, float), atol=0.05 * sd)


def test_each_row_is_that_sensitivity_analysis():
    table = compute_tipping_point(threshold=0.4, level=0.8).table
    assert list(table) == ["delta[y]", *ESTIMATES, "probability", "conclusion"]
    assert table["delta[y]"].tolist() == GRID.tolist()
    assert table.conclusion.tolist() == ["below", "below", "across", *["above"] * 6]
    for _, row in table[::2].iterrows():
        shifted = shift_active_arm(row["delta[y]"])
        assert_same(row[ESTIMATES], shifted.summary(0.8).loc[EFFECT, ESTIMATES], row["sd"])
        assert_same(row.probability, (get_summary_draws(shifted, [EFFECT]) > 0.4).mean(), 0.4)


@pytest.mark.parametrize(
    ("target", "slope", "report"),
    [
        ({"Intercept": 1, EFFECT: 2}, 0.6, lambda s: s.contrast({"Intercept": 1, EFFECT: 2})),
        ("marginal(y)", 0.15, lambda s: s.marginal("y")),
    ],
    ids=["contrast", "marginal"],
)
def test_other_targets(target, slope, report):
    table = compute_tipping_point(target=target).table
    np.testing.assert_allclose(np.diff(table["mean"]), slope, rtol=0.03)
    assert_same(
        table.loc[8, ESTIMATES], report(shift_active_arm(4))[ESTIMATES].iloc[0], table.sd[8]
    )


def test_the_proportion_of_a_level_over_the_deltas_of_two_levels():
    data = pd.DataFrame({"v": np.repeat(["a", "b", "c", None], [150, 90, 60, 100])})
    deltas = {"v": bi.Delta({"b": [-1, 0, 1], "c": [0, 2]})}
    table = fit_quickly(None, data).tipping_point("marginal(v)[c]", deltas).table
    c = 60 * np.exp(table["delta[v,c]"])
    expected = (60 + 100 * c / (150 + 90 * np.exp(table["delta[v,b]"]) + c)) / 400
    assert (np.abs(table["mean"] - expected) < 4.5 * table.sd / 400**0.5).all()


@pytest.mark.parametrize(
    ("threshold", "end", "center"), [(0, "lower", -2.5), (2, "upper", 2.5), (1.1, "lower", 1)]
)
def test_at_the_crossing_the_interval_touches_the_threshold(threshold, end, center):
    result = compute_tipping_point(center + GRID / 8, threshold=threshold)
    row = shift_active_arm(result.crossing).summary().loc[EFFECT]
    assert_same(row[end], threshold, row["sd"])
    assert f"delta[y] = {result.crossing:.3g}" in format_one_line(result)


def test_of_two_crossings_the_one_nearest_zero_is_given():
    assert (
        -1
        < compute_tipping_point(threshold=1.1).crossing
        < 0
        < compute_tipping_point(threshold=0.9).crossing
        < 1
    )


def test_a_grid_that_steps_over_zero_still_finds_the_crossing():
    coarse, fine = (
        compute_tipping_point(grid, threshold=0.5).crossing for grid in ([-6, -3, 6], GRID)
    )
    assert coarse == pytest.approx(fine, abs=0.15)
    assert compute_tipping_point([-3, 3], threshold=1.1).crossing < 0


def test_no_crossing():
    result = compute_tipping_point([-1, 0, 1])
    assert result.crossing is None
    assert "does not change for delta[y] from -1 to 1" in format_one_line(result)


def test_a_grid_wholly_beyond_the_crossing_is_not_called_unchanged():
    assert "does not change" not in format_one_line(compute_tipping_point([-9, -8]))


@settings(max_examples=5)
@given(st.lists(st.integers(-5, 5), min_size=2, max_size=5).filter(lambda v: len(set(v)) > 1))
def test_any_grid_is_sorted_and_lies_on_the_known_line(grid):
    table = compute_tipping_point(grid).table
    assert table["delta[y]"].tolist() == sorted(set(grid))
    start = two_arms_fit().summary().loc[EFFECT]
    assert_same(table["mean"], start["mean"] + 0.3 * table["delta[y]"], table.sd.max())


def test_two_deltas_give_a_boundary():
    deltas = {"y": [bi.Delta(GRID / 8 - 2.5, ACTIVE), bi.Delta([-0.5, 0, 0.5], CONTROL)]}
    result = two_arms_fit().tipping_point(EFFECT, deltas)
    table = result.table
    boundary = result.crossing
    assert len(table) == 27
    assert list(boundary) == ["delta[y,1]", "delta[y,2]"]
    start = two_arms_fit().summary().loc[EFFECT, "mean"]
    expected = start + 0.3 * table["delta[y,1]"] - 0.1 * table["delta[y,2]"]
    assert_same(table["mean"], expected, table.sd.max())
    assert f"delta[y,1] = {boundary.iloc[0, 0]:.3g}" in format_one_line(result)
    for _, (active, control) in boundary[::2].iterrows():
        deltas = {"y": [bi.Delta(active, ACTIVE), bi.Delta(control, CONTROL)]}
        row = two_arms_fit().sensitivity(deltas).summary().loc[EFFECT]
        assert_same(row["lower"], 0, row["sd"])


def test_a_prior_on_another_delta_holds_all_along_the_grid():
    other = bi.Delta(pm.Normal.dist(2, 2), CONTROL)
    row = two_arms_fit().tipping_point(EFFECT, {"y": [bi.Delta([0, 3], ACTIVE), other]}).table
    shifted = two_arms_fit().sensitivity({"y": [bi.Delta(3, ACTIVE), other]})
    assert_same(row.loc[1, ESTIMATES], shifted.summary().loc[EFFECT, ESTIMATES], row.sd[1])


def test_scale_applies_to_a_bare_grid():
    table = compute_tipping_point([0, 2], scale="sd").table
    expected = two_arms_fit().sensitivity({"y": bi.Delta(2, ACTIVE, "sd")}).summary().loc[EFFECT]
    assert_same(table.loc[1, ESTIMATES], expected[ESTIMATES], expected["sd"])


@pytest.mark.parametrize("column", ["y", "x"])
def test_curves_are_smooth(rng, column):
    """New random numbers at each point would bend the curve by about a tenth of an SD."""
    x = rng.normal(size=200)
    data = pd.DataFrame({"x": x, "y": x + rng.logistic(size=200) > 0}, dtype=float)
    data.loc[:59, column] = make_missing_values(60)
    data.loc[40:79, "xy".replace(column, "")] = make_missing_values(40)
    table = fit_quickly("y ~ x", data).tipping_point("Intercept", {column: GRID / 8}).table
    assert np.abs(np.diff(table["mean"], 2)).max() < 0.03 * table.sd.min()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "arm"}, r"no row 'arm'.*'arm\[active\]'"),
        ({"target": "marginal(arm)"}, r"no row 'marginal\(arm\)'"),
        ({"target": {EFFECT: 1, "marginal(y)": 1}}, "cannot mix"),
        ({"grid": 1}, "one or two deltas"),
        ({"grid": [1, 1]}, "at least two values"),
        ({"grid": [bi.Delta(GRID)] * 3}, "one or two deltas"),
        ({"grid": [0, np.nan]}, "finite numbers"),
        ({"grid": np.arange(10_001)}, "limit is 10,000"),
        ({"threshold": "0"}, "threshold must be a number"),
        ({"level": 95}, "level is a probability"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(bi.ModelError, match=message):
        compute_tipping_point(**arguments)


def render_plot(result, **options):
    """The axes, once they have been rendered, and the text of their legend."""
    figure = Figure()
    ax = result.plot(ax=figure.subplots(), **options)
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return ax, " ".join(text.get_text() for text in ax.get_legend().get_texts())


def test_the_curve_shows_the_table_the_crossing_and_a_prior():
    result = compute_tipping_point()
    ax, legend = render_plot(result, prior=bi.elicit(-3, 0))
    assert any(np.array_equal(line.get_ydata(), result.table["mean"]) for line in ax.lines)
    assert any(np.all(np.equal(line.get_xdata(), result.crossing)) for line in ax.lines)
    assert "95% interval" in legend and "prior" in legend
    assert "units of y" in ax.get_xlabel()


def test_the_heat_map_has_the_first_delta_along_x():
    deltas = {"y": [bi.Delta(GRID, ACTIVE), bi.Delta([-1, 1], CONTROL)]}
    result = two_arms_fit().tipping_point(EFFECT, deltas)
    ax, legend = render_plot(result, prior=[bi.elicit(-3, 0), bi.elicit(-1, 1)])
    expected = result.table.pivot(index="delta[y,2]", columns="delta[y,1]", values="mean")
    np.testing.assert_array_equal(ax.collections[0].get_array(), expected)
    assert "active" in ax.get_xlabel() and "control" in ax.get_ylabel()
    assert "conclusion changes" in legend and "prior" in legend


@pytest.mark.parametrize("grids", [1, 2])
def test_dollar_signs_in_a_name_are_not_mathematics(grids):
    name = "$_cost_{US$"
    fit = fit_quickly(f"`{name}` ~ arm", two_arms().rename(columns={"y": name}), 200)
    deltas = [bi.Delta([0, 1], arm) for arm in (ACTIVE, CONTROL)[:grids]]
    ax, _ = render_plot(fit.tipping_point(f"marginal({name})", {name: deltas}))
    assert name in ax.get_xlabel().replace("\\", "")


@pytest.mark.parametrize("prior", [1, [pm.Normal.dist()] * 2, {"z": pm.Normal.dist()}])
def test_a_bad_prior_for_the_plot_is_explained(prior):
    with pytest.raises(bi.ModelError, match=r"delta\[y\]"):
        render_plot(compute_tipping_point([0, 1]), prior=prior)


@pytest.mark.parametrize(("scale", "max_delta"), [("units", 4), ("units", 40), ("sd", 3)])
def test_a_fine_grid_agrees_with_its_points_one_by_one(scale, max_delta):
    table = compute_tipping_point(np.linspace(-max_delta, max_delta / 2, 20), scale=scale).table
    for _, row in table[1::6].iterrows():
        shifted = two_arms_fit().sensitivity({"y": bi.Delta(row["delta[y]"], ACTIVE, scale)})
        assert_same(row[ESTIMATES], shifted.summary().loc[EFFECT, ESTIMATES], row["sd"])


def test_a_fine_grid_with_redrawn_cells_agrees_within_monte_carlo_error(rng):
    x, w = rng.normal(size=(2, 300))
    data = pd.DataFrame({"y": rng.normal(x + w), "x": x, "w": w + x / 2})
    fit = fit_quickly(
        "y ~ x + w", data.mask(rng.random((300, 3)) < 0.2), 1000, conditionals="linear"
    )
    for _, row in fit.tipping_point("x", {"x": np.linspace(-1, 1, 21)}).table[1::6].iterrows():
        expected = fit.sensitivity({"x": bi.Delta(row["delta[x]"])}).summary().loc["x"]
        assert_same(row[["mean", "sd"]], expected[["mean", "sd"]], row["sd"])
        # A limit's Monte Carlo error is 0.085 SDs.
        assert row["lower"] == pytest.approx(expected["lower"], abs=3 * 0.085 * row["sd"])
