"""Undeclared codes for missing values are refused, and clean data are not."""

import numpy as np
import pandas as pd
import pytest

import bayesimp as bi
from bayesimp.cli.flag_settings import convert_flags_to_settings
from bayesimp.data.missing_code_detection import find_sentinels
from bayesimp.io.model_file import read_model_file

ROW_COUNT = 300
COLUMNS = {
    "age": lambda rng: rng.integers(18, 81, ROW_COUNT),
    "skewed": lambda rng: rng.lognormal(0.5, 1, ROW_COUNT).round(1),
    "likert": lambda rng: rng.integers(1, 6, ROW_COUNT),
    "binary": lambda rng: rng.integers(0, 2, ROW_COUNT),
    "count": lambda rng: rng.poisson(5, ROW_COUNT),
    "signed": lambda rng: rng.normal(size=ROW_COUNT),
    "income": lambda rng: rng.lognormal(10, 1, ROW_COUNT).round() * (rng.random(ROW_COUNT) < 0.8),
}


def make_data(code=-99):
    rng = np.random.default_rng(0)
    age = rng.normal(50, 10, ROW_COUNT).round()
    data = pd.DataFrame({"y": 0.1 * age + rng.normal(size=ROW_COUNT), "age": age})
    data["z"] = rng.normal(size=ROW_COUNT)
    data.loc[:29, "age"] = code
    return data


@pytest.mark.parametrize(
    ("kind", "codes", "count"),
    [
        *((kind, [code], 30) for kind in COLUMNS for code in (-99, -9, 999, 9999)),
        *((kind, [-1], 30) for kind in ("age", "skewed", "likert", "count", "income")),
        ("age", [-99], 1),
        ("age", [999], 1),
        ("age", [97, 98, 99], 30),
        ("age", [-9, -8, -1, 999], 40),
        ("likert", [9], 30),
        ("likert", [77, 88, 99], 6),
        ("binary", [7, 9], 30),
        ("skewed", [999.9], 5),
    ],
)
def test_codes_are_found(kind, codes, count):
    values = COLUMNS[kind](np.random.default_rng(0)).astype(float)
    values[:count] = np.resize(codes, count)
    assert find_sentinels(values) == codes


@pytest.mark.parametrize(
    "levels",
    [
        [-1, 1],
        [-1, 0, 1],
        [-2, -1, 1, 2],
        [1, 3, 9],
        [0, 1, 3, 9],
        [0, 3, 6, 9],
        [-7, 0, 1, 2, 7, 14],
        [0, 1, 2, 4, 8, 24, 96],
        range(-9, 10),
        range(1, 10),
        range(1, 100),
    ],
)
def test_scales_and_design_points_are_accepted(levels):
    assert find_sentinels(np.repeat(np.array(levels, float), 40)) == []


@pytest.mark.parametrize(
    ("levels", "counts"),
    [
        (range(-6, 6), [2400, 2600, 2550, 2700, 2600, 2800, 2450, 2500, 2500, 2600, 2650, 2700]),
        (range(60, 101), [*[1] * 39, 13, 1]),
    ],
    ids=["centered_birth_month", "percentage_heaped_at_99"],
)
def test_uneven_frequencies_of_real_values_are_accepted(levels, counts):
    assert find_sentinels(np.repeat(np.array(levels, float), counts)) == []


def test_false_positive_rate_is_low_in_rounded_heavy_tailed_columns():
    rng = np.random.default_rng(0)
    generators = [
        lambda: rng.normal(2, 1, 100),
        lambda: rng.lognormal(0, 1.5, 100),
        lambda: rng.standard_t(2, 100),
        lambda: rng.pareto(1.2, 100),
    ]
    samples = [
        (10 ** rng.uniform(0, 2.5) * generate()).round()
        for generate in generators
        for _ in range(1000)
    ]
    assert np.mean([bool(find_sentinels(sample)) for sample in samples]) <= 0.001


def test_shipped_data_are_accepted():
    for load in bi.datasets.DATASET_LOADERS.values():
        for name, series in load().select_dtypes("number").items():
            assert find_sentinels(series.to_numpy(float, na_value=np.nan)) == [], name


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ age", {}),
        ("y ~ log(age)", {}),
        ("age ~ y", {}),
        ("y ~ z", {"auxiliary": ["age"]}),
        (None, {}),
        ("y ~ age", {"valid_values": {"age": [999], "y": [-99]}}),
    ],
)
def test_model_refuses_a_code_in_any_role(formula, options):
    with pytest.raises(bi.DataError, match=r"'age' is -99 in 30 rows.*na_values.*valid_values"):
        bi.Model(formula, make_data(), **options)


@pytest.mark.parametrize("valid_values", [-99, [-99], {"age": -99}, {"*": [-99.0]}])
def test_valid_values_are_modelled(valid_values):
    model = bi.Model("y ~ age", make_data(), valid_values=valid_values)
    assert [conditional.column for conditional in model.plan.conditionals] == ["y"]


@pytest.mark.parametrize("valid_values", [True, ["x"], {"aeg": [-99]}])
def test_malformed_valid_values_are_refused(valid_values):
    with pytest.raises(bi.DataError, match=r"^(In )?valid_values"):
        bi.Model("y ~ z", make_data(), valid_values=valid_values)


def test_unmodelled_columns_and_category_labels_are_exempt():
    data = make_data().assign(site=np.resize([1, 2, 3, 99], ROW_COUNT))
    assert "site[99]" in bi.Model("y ~ C(site)", data).plan.parameter_names


def test_model_file_and_flag_declare_valid_values(tmp_path):
    make_data().to_csv(tmp_path / "data.csv", index=False)
    path = tmp_path / "model.toml"
    path.write_text('data = "data.csv"\nformula = "y ~ age"\nvalid_values.age = [-99]\n')
    with pytest.warns(bi.Notice, match="-99"):
        file = read_model_file(path, convert_flags_to_settings({"valid_values": ["age=999", "-9"]}))
    assert file.model_arguments["valid_values"] == {"age": [-99, 999], "*": [-9]}
    assert bi.Model(**file.model_arguments).plan.row_count == ROW_COUNT


def test_new_rows_are_checked_against_the_fitted_values():
    fit = bi.Model("y ~ age", make_data(50)).fit(seed=1, ess=100, progress=False)
    rows = pd.DataFrame({"age": [40, -99]})
    for method in (fit.predict, fit.impute):
        with pytest.raises(bi.DataError, match="'age' is -99 in 1 row,"):
            method(rows)
    assert fit.predict(rows, valid_values=[-99])["mean"][1] < 0
    for ages in (np.arange(100), [99] * 20):
        assert len(fit.predict(pd.DataFrame({"age": ages}))) == len(ages)
