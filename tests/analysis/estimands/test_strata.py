"""`by` in `marginal` and `effects`."""

import numpy as np
import pandas as pd
import pytest
from examples import DOSES, fit_quickly, get_table_means, make_clinic_data
from monte_carlo import assert_agree

import bayesimp as bi

DATA = make_clinic_data(120).assign(ward=np.arange(120) % 3 + 9, note=["a", "b", None] * 40)


@pytest.fixture(scope="module")
def fit():
    return fit_quickly("score ~ weight * smoker + dose + age", DATA, 150, conditionals="linear")


@pytest.fixture(scope="module")
def shifted(fit):
    return fit.sensitivity({"smoker": bi.Delta(1), "score": bi.Delta(1)})


@pytest.mark.parametrize("result_name", ["fit", pytest.param("shifted", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("by", "levels"), [("ward", [9, 10, 11]), ("dose", DOSES)])
def test_each_stratum_equals_its_subgroup(request, result_name, by, levels):
    result = request.getfixturevalue(result_name)
    means = result.marginal("score", by=by)
    effects = result.effects(["weight", "smoker"], by=by)
    assert list(means.index) == levels
    assert effects.index.names == [by, "term"]
    for level in levels:
        expected = result.marginal("score", where={by: level})
        np.testing.assert_allclose(means.loc[[level]], expected)
    expected = result.effects(["weight", "smoker"], where={by: levels[1]})
    np.testing.assert_allclose(effects.loc[levels[1], "mean"], expected["mean"], rtol=1e-6)


def test_an_incomplete_moderator_gives_its_conditional_slopes(fit):
    effects = fit.effects("weight", by="smoker")
    expected = [fit.contrast({"weight": 1, "weight:smoker": smoker}) for smoker in (0, 1)]
    assert list(effects.index) == [(0, "weight"), (1, "weight")]
    assert_agree(get_table_means(effects), get_table_means(pd.concat(expected)))


def test_several_columns_combine_with_where_and_with_levels(fit):
    table = fit.marginal("dose", by=["ward", "smoker"], where="ward > 9")
    assert table.index.names == ["ward", "smoker", "level"]
    assert list(table.index.unique("ward")) == [10, 11]
    expected = fit.marginal("dose", where={"ward": 11, "smoker": 0})
    np.testing.assert_allclose(table.loc[11].loc[0], expected)


def test_combinations_that_never_occur_are_omitted(fit):
    table = fit.marginal("age", by=["ward", "note"], where="not missing(note)")
    assert list(table.index) == [(9, "a"), (10, "b")]


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("Ward", "Did you mean 'ward'"),
        ("weight", "imputed as continuous"),
        ("note", "'note' is missing in row 2"),
        (["ward", "ward"], "twice"),
        (["age", "share"], "combinations"),
        (["age", "smoker"], "no row in which age is"),
        (3, "must be a string"),
    ],
)
def test_invalid_strata_are_refused(fit, by, message):
    with pytest.raises(bi.Error, match=message):
        fit.marginal("score", by=by)
