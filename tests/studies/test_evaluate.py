"""A study's figures, and what it does with failures."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from monte_carlo import Estimate, assert_agree
from scipy import stats
from studies import designs

import bayesimp as bi
from bayesimp.studies.performance_measures import MEASURES, compute_performance

# Estimates are N(0.5, 1) about the truth and report an SD of 0.8.
BIAS = 0.5
REPORTED_SD = 0.8


def build_estimates(mean, sd):
    return np.column_stack([mean, sd, mean - 2 * sd, mean + 2 * sd])


def test_measures_have_their_known_values(rng):
    performance = compute_performance(
        build_estimates(rng.normal(3 + BIAS, 1, 50_000), np.full(50_000, REPORTED_SD)), 3
    )
    expected = {
        "bias": BIAS,
        "coverage": np.diff(stats.norm.cdf([-2 * REPORTED_SD, 2 * REPORTED_SD], BIAS))[0],
        "variance_ratio": REPORTED_SD**2,
        "rmse": np.hypot(1, BIAS),
    }
    values, errors = (
        np.array([performance[name + suffix] for name in expected]) for suffix in ("", "_se")
    )
    assert_agree(Estimate(values, errors), np.array(list(expected.values())))
    assert performance["width"] == pytest.approx(4 * REPORTED_SD)


def test_monte_carlo_errors_match_the_sd_between_studies(rng):
    runs = pd.DataFrame(
        compute_performance(
            build_estimates(rng.laplace(BIAS, 1, 1000), rng.uniform(0.5, 1.5, 1000)), 0
        )
        for _ in range(500)
    )
    empirical_sd = runs[list(MEASURES)].std().to_numpy()
    reported_se = np.sqrt((runs[[f"{name}_se" for name in MEASURES]] ** 2).mean().to_numpy())
    assert_agree(Estimate(empirical_sd, empirical_sd / np.sqrt(2 * 499)), reported_se)


def test_failures_are_counted_and_left_out(capsys):
    with pytest.warns(bi.Notice, match="'unreliable' failed in .* LinAlgError: singular"):
        study = designs.run_study(replications=30, progress=True)
    assert "Study: 0 of 30 replications" in capsys.readouterr().err
    row = study.table.loc["unreliable", "x"]
    failures = study.failures
    assert 0 < row["failed"] == len(failures) == 30 - row["fits"]
    assert study.table.loc["hot deck", "x"]["fits"] == 30
    successful = study.estimates.query("method == 'unreliable' and row == 'x'")
    assert sorted([*successful["replication"], *failures["replication"]]) == list(range(30))
    assert row["bias"] == pytest.approx(successful["mean"].mean() - 0.5)
    assert "WARNING: 'unreliable' failed" in repr(study)


def build_table(rows, mean=0.0):
    return pd.DataFrame({"mean": mean, "sd": 1, "lower": -1, "upper": 1}, rows)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (0.5, "must return a fit"),
        (build_table(["Intercept", "X"]), "Did you mean 'X'"),
        (build_table(["Intercept", "x", "x"]), "several rows"),
        (build_table(["Intercept", "x"], np.nan), "not finite"),
    ],
)
def test_an_invalid_result_is_a_failure(result, message):
    with pytest.warns(bi.Notice, match=message):
        study = designs.run_study(methods={"bad": lambda data, seed: result}, replications=2)
    assert study.table["bias"].isna().all() and (study.table["failed"] == 2).all()
    assert "bad" in repr(study)


def test_methods_do_not_affect_each_other():
    def mutate_data(data, seed):
        data["y"] = 0.0
        return build_table(["Intercept", "x"])

    method = bi.baselines.hot_deck("y ~ x")
    alone = designs.run_study(methods={"a": method}, replications=3)
    combined = designs.run_study(methods={"mutate_data": mutate_data, "a": method}, replications=3)
    assert alone.table.equals(combined.table.loc[["a"]])
    assert not alone.table.equals(
        designs.run_study(methods={"a": method}, replications=3, seed=6).table
    )


def test_a_method_may_return_a_fit():
    fits = []

    def fit_joint_model(data, seed):
        fits.append(bi.Model("y ~ x", data).fit(seed=seed, draws=20, progress=False))
        return fits[-1]

    with pytest.warns((bi.Notice, bi.ConvergenceWarning)):
        study = designs.run_study(methods={"joint": fit_joint_model}, replications=2, level=0.8)
    expected = pd.concat([fit.summary(0.8).loc[["Intercept", "x"]] for fit in fits])
    np.testing.assert_array_equal(study.estimates["upper"], expected["upper"])
    assert (study.table["unconverged"] == sum(not fit.converged for fit in fits)).all()


def test_plot_shows_the_table():
    from matplotlib import pyplot

    study = designs.run_study(methods={"$a_$": bi.baselines.mean_or_mode("y ~ x")}, replications=4)
    figure = study.plot(["bias", "rmse"])
    figure.canvas.draw()
    drawn = [ax.lines[0].get_xdata()[0] for ax in figure.axes]
    pyplot.close(figure)
    assert drawn == study.table[["bias", "rmse"]].to_numpy().ravel().tolist()
    with pytest.raises(bi.Error, match="Did you mean 'rmse'"):
        study.plot("RMSE")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"methods": [designs.fit_unreliably]}, "dict of functions"),
        ({"methods": {"a": lambda data: data}}, r"f\(data, seed=...\)"),
        ({"generate": designs.generate(0)}, r"f\(seed=...\)"),
        ({"generate": lambda seed: [1]}, "must return a pandas DataFrame"),
        ({"truth": [1]}, "truth must be"),
        ({"truth": {"x": np.nan}}, "finite number"),
        ({"replications": 1}, "replications must be"),
        ({"level": 95}, "probability"),
        ({"executor": 4}, "get_executor"),
        ({"resume": True}, "must be a path"),
    ],
)
def test_bad_input(overrides, message):
    with pytest.raises(bi.Error, match=message):
        designs.run_study(**overrides)


def test_libraries_load_only_when_needed():
    code = """
import sys, bayesimp as bi
assert "numpy" not in sys.modules
bi.ampute, bi.evaluate, bi.baselines.hot_deck("y ~ x")
assert not {"statsmodels", "sklearn", "pymc", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
