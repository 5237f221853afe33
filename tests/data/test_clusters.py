"""A column is cluster-level only where chance cannot explain its ties."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi

FORMULA = "y ~ x + (1 | id)"


@pytest.fixture
def data(rng):
    frame = pd.DataFrame({"id": np.repeat(range(60), 3), "visit": np.tile(range(3), 60)})
    return frame.assign(y=rng.normal(size=180), x=np.repeat(rng.normal(size=60), 3))


def get_level(data, formula=FORMULA, **options):
    model = bi.Model(formula, data, conditionals="linear", **options)
    return model._table.measurement_levels.get("x")


@pytest.mark.parametrize("formula", [FORMULA, "y ~ x + us(visit | id)"])
def test_one_tie_is_no_evidence(formula, data):
    data["x"] = data.x.where((data.visit == 0) | (data.index == 1))
    data = data.drop(index=range(32, 180, 3))
    with pytest.raises(bi.ModelError, match=r"too few repeats.*measured_at=\{'x': 'id'\}"):
        get_level(data, formula)
    assert get_level(data, formula, measured_at={"x": "id"}) == "id"
    assert get_level(data, formula, measured_at={"x": "row"}) is None


def test_several_ties_of_a_continuous_column_are_evidence(data):
    data["x"] = data.x.where((data.visit == 0) | (data.id < 3))
    assert get_level(data) == "id"


def test_tied_zeros_of_a_rare_indicator_are_no_evidence(data):
    data["x"] = (data.id < 2) * 1.0
    is_kept = (data.id >= 2) | (data.visit == 0)
    assert get_level(data[is_kept]) is None
    with pytest.raises(bi.ModelError, match="too few repeats"):
        get_level(data.assign(x=data.x.where(is_kept)))


def test_tied_ones_of_a_rare_indicator_are_evidence(data):
    data["x"] = (data.id < 2) * 1.0
    assert get_level(data.assign(x=data.x.where(data.id < 55))) == "id"


def test_ties_within_a_finer_group_are_no_evidence_for_a_coarser_one(data):
    data["school"] = np.where(data.id < 2, -1 - data.id, data.id // 10)
    data["x"] = (data.id < 2) * 1.0
    assert get_level(data, "y ~ x + (1 | school) + (1 | id)") == "id"
    data["x"] = data.school % 2
    assert get_level(data, "y ~ x + (1 | school) + (1 | id)") == "school"
