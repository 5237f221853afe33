import numpy as np
import pandas as pd
import pytest

import bayesimp as bi


@pytest.fixture
def data(rng):
    frame = pd.DataFrame(rng.normal(size=(80, 6)), columns=["y", "a", "b", "c", "d", "e"])
    frame.loc[:9, "y"] = np.nan
    return frame


def list_faults(formula, data, error_class=bi.DataError, **options):
    with pytest.raises(error_class) as raised:
        bi.Model(formula, data, conditionals="linear", **options)
    heading, *faults = str(raised.value).split("\n")
    assert heading == f"The input has {len(faults)} faults."
    return faults


@pytest.mark.parametrize("formula", [None, "y ~ .", "y ~ a + b + c + d + e"])
def test_faults_of_different_stages_are_reported_together(data, formula):
    data.loc[3, "a"] = np.inf
    data["b"] = np.where(data["b"] > 0, "Yes", "yes ")
    data.loc[:4, "c"] = -999
    faults = list_faults(formula, data, bounds={"d": (0, None)}, family={"y": "poisson"})
    assert len(faults) == 5
    for part in ("'a' is infinite", "'b' has labels", "'c' is -999", "its bounds", "poisson"):
        assert any(part in fault for fault in faults)


def test_each_undefined_term_is_reported(data):
    first, second = list_faults("y ~ log(a) + b + sqrt(c)", data, bi.Error)
    assert "log(a)" in first
    assert "sqrt(c)" in second


def test_each_unknown_column_is_reported(data):
    faults = list_faults("y ~ aa + b + cc", data, bi.FormulaError, bounds={"dd": (0, 1)})
    assert [fault.split("'")[1] for fault in faults] == ["aa", "cc", "dd"]


def test_a_single_fault_has_no_heading(data):
    data.loc[3, "a"] = np.inf
    with pytest.raises(bi.DataError, match=r"^Column 'a' is infinite in row 3\. [^\n]*$"):
        bi.Model(None, data)
