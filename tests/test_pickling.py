"""Models and fits survive pickle and deepcopy, whatever was read from them before."""

import copy
import os
import pickle
import subprocess
import sys

import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.formula.expression import make_column

COPIERS = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.fixture(scope="module")
def model():
    return bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality(), conditionals="linear")


@pytest.fixture(scope="module")
def fit(model):
    return model.fit(seed=1, ess=100, progress=False)


@pytest.mark.parametrize("make_copy", COPIERS)
def test_model_is_copied_after_pymc_was_read(model, fit, make_copy):
    expected_names = set(model.pymc.named_vars)
    copied = make_copy(model)
    assert copied.plan == model.plan
    assert set(copied.pymc.named_vars) == expected_names
    refit = copied.fit(seed=1, ess=100, progress=False)
    pd.testing.assert_frame_equal(refit.summary(), fit.summary())


@pytest.mark.parametrize("make_copy", COPIERS)
def test_fit_is_copied_after_cached_properties_were_read(fit, make_copy):
    shifted = fit.sensitivity({"Ozone": bi.Delta(5, where=lambda d: d["Wind"] > 10)})
    fit.check()
    fit.loo()
    fit.complete_cases(ess=100)
    for original in (fit, shifted):
        expected_posterior = original.idata["posterior"]
        expected_frame = original.imputations(2)[1]
        copied = make_copy(original)
        assert copied.idata["posterior"].equals(expected_posterior)
        pd.testing.assert_frame_equal(copied.summary(), original.summary())
        pd.testing.assert_frame_equal(copied.imputations(2)[1], expected_frame)


def test_expression_is_hashed_anew_in_another_process():
    lookup = {make_column("age"): 1}
    code = (
        "import pickle, sys; from bayesimp.formula.expression import make_column as column; "
        "print(column('age') in pickle.load(sys.stdin.buffer))"
    )
    result = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps(lookup),
        capture_output=True,
        check=True,
        env=os.environ | {"PYTHONHASHSEED": "random"},
    )
    assert result.stdout.strip() == b"True"
