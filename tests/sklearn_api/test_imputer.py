"""`BayesianImputer` against closed forms, numerical integration and scikit-learn's checks."""

import pickle
import subprocess
import sys
import warnings
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from examples import make_clinic_data
from pandas.testing import assert_frame_equal
from scipy import stats
from scipy.special import softmax
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import bayesimp as bi
from bayesimp.analysis.prediction.table_imputer import TableImputer
from bayesimp.data.table import Table
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView
from bayesimp.sklearn import BayesianImputer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

COVARIANCE = np.array([[1, 0.9, 0.5], [0.9, 1, 0.3], [0.5, 0.3, 1]])
NORMAL_DATA = np.random.default_rng(1).multivariate_normal([1, 2, 3], COVARIANCE, 2000)
NORMAL_ROWS = np.array([[np.nan, 3, 3], [np.nan, np.nan, 5], [0, np.nan, np.nan], [np.nan] * 3])
MIXED_DATA = make_clinic_data(120)[["weight", "site", "dose", "age", "visits"]].assign(
    is_old=lambda frame: frame.age + np.sin(np.arange(120)) > 0,
    patient_id=np.arange(120),
    seen=pd.date_range("2020-01-01", periods=120),
    wave=2.0,
)


def build_imputer(**options):
    return BayesianImputer(conditionals="linear", ess=50, random_state=1, **options)


@cache
def get_normal_imputer():
    return build_imputer().fit(NORMAL_DATA)


@cache
def get_mixed_imputer():
    return build_imputer().set_output(transform="pandas").fit(MIXED_DATA)


def compute_normal_conditional(row):
    """The mean and covariance of the missing values, at the sample's moments."""
    mean = NORMAL_DATA.mean(axis=0)
    covariance = np.cov(NORMAL_DATA.T)
    missing = np.isnan(row)
    cross = covariance[~missing][:, missing]
    slopes = np.linalg.solve(covariance[~missing][:, ~missing], cross)
    conditional_mean = mean[missing] + (row - mean)[~missing] @ slopes
    return conditional_mean, covariance[missing][:, missing] - cross.T @ slopes


def test_points_are_conditional_means_in_columns_that_were_complete():
    points = get_normal_imputer().transform(NORMAL_ROWS)
    for row, completed in zip(NORMAL_ROWS, points, strict=True):
        mean, covariance = compute_normal_conditional(row)
        # Four standard errors of a mean of 96 independent draws.
        tolerance = 4 * np.sqrt(np.diag(covariance) / 96)
        assert (np.abs(completed[np.isnan(row)] - mean) < tolerance).all()
        assert (completed == row)[~np.isnan(row)].all()


def test_equal_rows_get_independent_draws_from_the_conditional_distribution():
    row = NORMAL_ROWS[1]
    draws = np.array(get_normal_imputer().draw_imputations(np.tile(row, (100, 1)), m=20))[..., :2]
    mean, covariance = compute_normal_conditional(row)
    scores = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).reshape(-1, 2).T)
    # The draws of the parameters add an error of about the same size as that of the rows.
    standard_error = np.sqrt(2 / scores.shape[1])
    np.testing.assert_allclose(scores.mean(axis=1), 0, atol=4 * standard_error)
    np.testing.assert_allclose(np.cov(scores), np.eye(2), atol=4 * 2**0.5 * standard_error)
    assert len(np.unique(draws[0, :, 0])) == 100


@pytest.mark.parametrize("family", ["gaussian", "poisson", "twopart"])
def test_draws_match_numerical_integration_of_the_joint_density(family, rng):
    """With a square, the posterior has two modes. A two-part column has a point mass."""
    x = {
        "gaussian": rng.normal(0.3, 1, 100),
        "poisson": rng.poisson(2, 100).astype(float),
        "twopart": rng.gamma(4, 0.4, 100) * (rng.random(100) < 0.6),
    }[family]
    data = pd.DataFrame({"x": x, "y": rng.normal(x**2)})
    model = bi.Model(None, data, {"x": family}, ["x ~ 1", "y ~ I(x**2)"])
    initial = [p.initial_value for p in model.plan.conditionals[0].parameters]
    parameters = np.array([*initial, 0, 1, 1.5])
    references = {name: np.sort(data[name]) for name in data}
    imputer = TableImputer(model.plan, parameters[None], references, seed=1)
    draws = imputer.draw_imputations(np.tile([np.nan, 2.5], (100, 1)), 20)[..., 0].ravel()
    step = 1 if family == "poisson" else 0.002
    grid = np.arange(-6 if family == "gaussian" else 0, 8, step)
    columns = {"x": grid, "y": np.full(len(grid), 2.5)}
    joint = JointModel(model.plan, Table(pd.DataFrame(columns), model._table.columns, columns))
    rows = RowView(columns, np.arange(len(grid)))
    logp = sum(factor.logp(parameters, rows) for factor in joint.factors)
    weights = softmax(logp + np.log(np.where((grid == 0) & (family == "twopart"), 1, step)))
    for threshold in (0, 1, 1.6):
        count = (draws <= threshold).sum()
        probability = weights[grid <= threshold].sum()
        assert stats.binomtest(count, len(draws), probability).pvalue > 1e-4


def make_new_rows():
    rows = MIXED_DATA.iloc[:12].copy()
    rows["is_old"] = rows.is_old.astype("boolean")
    for index, name in enumerate(["age", "visits", "is_old", "wave", "age", "site"]):
        rows[name] = rows[name].mask(np.arange(12) % 6 == index)
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("sample_posterior", [False, True])
def test_a_rows_imputation_does_not_depend_on_the_other_rows(sample_posterior):
    imputer = pickle.loads(pickle.dumps(get_mixed_imputer()))
    imputer.set_params(sample_posterior=sample_posterior)
    rows = make_new_rows()
    together = imputer.transform(rows)
    for subset in ([0], [7, 2, 5], [4, 1]):
        apart = imputer.transform(rows.iloc[subset])
        assert_frame_equal(apart, together.iloc[subset], check_dtype=False, rtol=1e-7)


@pytest.mark.slow
def test_frames_keep_their_dtypes_observed_values_and_unmodelled_columns():
    imputer = get_mixed_imputer()
    rows = make_new_rows()
    completed = imputer.transform(rows)
    assert not completed.isna().any(axis=None)
    assert (completed.eq(rows) | rows.isna()).all(axis=None)
    names = ["weight", "site", "dose", "is_old", "patient_id", "seen"]
    assert completed.dtypes[names].equals(MIXED_DATA.dtypes[names])
    assert imputer.pass_through_ == {"patient_id": "identifier", "seen": "date", "wave": "constant"}
    assert list(imputer.get_feature_names_out()) == list(MIXED_DATA)
    assert rows.isna().any(axis=None)


@pytest.mark.slow
def test_an_unseen_level_is_kept_and_informs_nothing():
    rows = MIXED_DATA.iloc[[0, 0]].assign(site=["south", None], dose=np.nan, age=np.nan)
    completed = get_mixed_imputer().transform(rows)
    assert completed.site.iloc[0] == "south"
    assert completed.age.iloc[0] == pytest.approx(completed.age.iloc[1])
    assert completed.dose.dtype == MIXED_DATA.dose.dtype


@pytest.mark.slow
def test_polars_frames_and_the_default_container():
    imputer = pickle.loads(pickle.dumps(get_mixed_imputer()))
    rows = make_new_rows()
    expected = imputer.transform(rows)
    completed = imputer.set_output(transform="polars").transform(pl.from_pandas(rows))
    assert completed["site"].to_list() == expected.site.tolist()
    np.testing.assert_allclose(completed["age"], expected.age)
    assert isinstance(imputer.set_output(transform="default").transform(rows), np.ndarray)


def test_options_apply_to_complete_columns_and_impossible_values_do_no_harm(rng):
    x = rng.lognormal(size=80)
    data = np.c_[x, rng.normal(np.log(x)), rng.random(80), np.full(80, np.nan)]
    imputer = build_imputer(family={"x0": "lognormal"}, bounds={"x2": (0, 1)})
    with pytest.warns(bi.Notice, match="No value is observed in x3"):
        imputer.fit(data)
    assert imputer.families_["x0"] == "lognormal"
    rows = [[-1, np.nan, 0.5, np.nan], [x.min(), np.nan, 0.5, np.nan], [1, 0, np.nan, 7]]
    completed = imputer.transform(rows)
    assert completed[0].tolist() == [-1, pytest.approx(completed[1, 1]), 0.5, 0]
    draws = np.array(imputer.draw_imputations(rows, 200))[:, 2, 2]
    assert 0 < draws.min() < draws.max() < 1


@pytest.mark.slow
def test_a_pipeline_never_reads_the_target(rng):
    data = NORMAL_DATA[:60]
    pipelines = [make_pipeline(build_imputer(), LinearRegression()) for _ in range(2)]
    first, second = (each.fit(data, rng.normal(size=60))[0] for each in pipelines)
    np.testing.assert_array_equal(first.transform(NORMAL_ROWS), second.transform(NORMAL_ROWS))
    assert np.isfinite(pipelines[0].predict(NORMAL_ROWS)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conditionals": ["x0 ~ x1"]}, "conditionals must be"),
        ({"family": {"x9": "gamma"}}, "no feature 'x9'"),
        ({"roles": {"x0": "cluster"}}, "must be 'variable' or 'pass_through'"),
        ({"sample_posterior": "no"}, "must be a bool"),
    ],
)
def test_invalid_parameters_are_refused_in_fit(options, message):
    with pytest.raises(bi.ModelError, match=message):
        BayesianImputer(**options).fit(NORMAL_DATA)


def test_a_complete_feature_that_cannot_be_modelled_can_pass_through():
    data = np.c_[NORMAL_DATA[:50, :2], NORMAL_DATA[:50, :2].sum(axis=1)]
    with pytest.raises(bi.DataError, match=r"'x2' is an exact linear function.*'pass_through'"):
        build_imputer().fit(data)
    imputer = build_imputer(roles={"x2": "pass_through"}).fit(data)
    assert np.isnan(imputer.transform([[np.nan] * 3])).tolist() == [[False, False, True]]


@pytest.mark.slow
def test_scikit_learn_is_optional():
    code = (
        "import sys, bayesimp; bayesimp.Model; assert 'sklearn' not in sys.modules\n"
        "sys.modules['sklearn'] = None; import bayesimp.sklearn"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'bayesimp[sklearn]'" in result.stderr


@pytest.mark.slow
def test_every_estimator_check_passes():
    imputer = BayesianImputer(conditionals="linear", ess=50)
    with warnings.catch_warnings(action="ignore"):
        estimator_checks.check_estimator(imputer)
        for check in (
            estimator_checks.check_dataframe_column_names_consistency,
            estimator_checks.check_transformer_get_feature_names_out_pandas,
            estimator_checks.check_set_output_transform_pandas,
        ):
            check("BayesianImputer", imputer)
