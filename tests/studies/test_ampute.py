"""Missing values follow the requested mechanism."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from monte_carlo import Estimate, assert_agree

import bayesimp as bi
from bayesimp.studies.missingness_mechanisms import TAIL_TRANSFORMS, calibrate_probabilities

ROW_COUNT = 20_000


@pytest.fixture
def data(rng):
    columns = {name: rng.normal(size=ROW_COUNT) for name in "xyz"}
    return pd.DataFrame({**columns, "g": rng.choice(["a", "b", "c"], ROW_COUNT)})


def assert_proportion(missing_mask, expected):
    error = np.sqrt(expected * (1 - expected) / len(missing_mask))
    assert_agree(Estimate(np.array([missing_mask.mean()]), error), expected)


def assert_log_odds(data, missing_mask, formula, expected):
    table = bi.baselines.full_data(f"hit ~ {formula}")(data.assign(hit=missing_mask)).iloc[1:]
    assert_agree(Estimate(table["mean"].to_numpy(), table["sd"].to_numpy()), np.array(expected))


@pytest.mark.parametrize("mechanism", ["MCAR", "MAR", "MNAR"])
def test_patterns_have_their_proportions(data, rng, mechanism):
    is_missing = bi.ampute(data, {"x": 3, ("y", "g"): 1}, 0.4, mechanism, seed=rng).isna()
    assert_proportion(is_missing["x"], 0.3)
    assert_proportion(is_missing["y"], 0.1)
    assert is_missing["y"].equals(is_missing["g"])
    assert not (is_missing["z"] | is_missing["x"] & is_missing["y"]).any()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0]),
        ({"mechanism": "MAR"}, [0, 0.5**0.5, 0.5**0.5]),
        ({"mechanism": "MAR", "weights": {"y": 3, "z": -4}, "strength": 2}, [0, 1.2, -1.6]),
        ({"mechanism": "MNAR"}, [1, 0, 0]),
        ({"mechanism": "MNAR", "tail": "left"}, [-1, 0, 0]),
    ],
)
def test_log_odds_of_missingness(data, rng, options, expected):
    missing_mask = bi.ampute(data[["x", "y", "z"]], "x", seed=rng, **options)["x"].isna()
    assert_log_odds(data, missing_mask, "x + y + z", expected)


@pytest.mark.parametrize(("tail", "slope"), [("both", 1), ("middle", -1)])
def test_symmetric_tails(data, rng, tail, slope):
    missing_mask = bi.ampute(data, "x", mechanism="MNAR", tail=tail, seed=rng)["x"].isna()
    assert_log_odds(data, missing_mask, "x + abs(x)", [0, slope])


def test_weights_by_level(data, rng):
    missing_mask = bi.ampute(data, "x", 0.3, "MAR", {"g": {"b": 1}}, seed=rng)["x"].isna()
    assert_log_odds(data, missing_mask, "g", [1 / (data["g"] == "b").std(), 0])


@given(
    st.floats(0, 1),
    st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=20),
)
@settings(max_examples=50)
def test_expected_proportion_is_exact(proportion, log_odds):
    assert calibrate_probabilities(np.array(log_odds), proportion).mean() == pytest.approx(
        proportion, abs=1e-9
    )


def build_mixed_frame(rng, row_count):
    ranks = rng.permutation(row_count)
    frame = pd.DataFrame(
        {
            "f": rng.normal(size=row_count).astype(np.float32),
            "i": ranks,
            "b": ranks % 2 == 0,
            "s": np.array(["u", "v", "w"])[ranks % 3],
            "o": pd.Categorical.from_codes(ranks % 3, ["lo", "mid", "hi"], ordered=True),
            7: rng.normal(size=row_count),
            "when": pd.date_range("2020-01-01", periods=row_count),
        }
    )
    return frame.set_axis(pd.Index(rng.integers(0, 5, row_count), name="repeated"))


@given(
    st.lists(st.sampled_from(["f", "i", "b", "s", "o"]), min_size=1, unique=True),
    st.floats(0, 1),
    st.sampled_from(list(TAIL_TRANSFORMS)),
    st.integers(0, 2**32),
)
@settings(max_examples=25)
def test_mar_ignores_the_amputed_columns_and_keeps_other_values(pattern, proportion, tail, seed):
    rng = np.random.default_rng(seed)
    data = build_mixed_frame(rng, 30)
    other = build_mixed_frame(rng, 30)
    before = data.copy()
    result = bi.ampute(data, [pattern], proportion, "MAR", tail=tail, seed=seed)
    pd.testing.assert_frame_equal(data, before)

    nullable = {
        name: dtype for name, dtype in [("i", "Int64"), ("b", "boolean")] if name in pattern
    }
    is_complete = result.notna().all(axis=1).to_numpy()
    pd.testing.assert_frame_equal(result[is_complete], data.astype(nullable)[is_complete])
    pd.testing.assert_frame_equal(result.drop(columns=pattern), data.drop(columns=pattern))

    changed = data.assign(**{name: other[name].array for name in pattern})
    repeated = bi.ampute(changed, [pattern], proportion, "MAR", tail=tail, seed=seed)
    assert repeated.isna().equals(result.isna())


def test_existing_missing_values_are_kept(data, rng):
    first = bi.ampute(data, "y", seed=rng)
    second = bi.ampute(first, "x", 0.2, "MAR", {"y": 1}, seed=rng)
    assert second["y"].equals(first["y"])
    assert_proportion(second["x"].isna(), 0.2)


def test_donors_give_their_patterns(data, rng):
    donors = pd.DataFrame({"x": [1, None, None, 1], "y": [1, None, 1, 1], "other": None})
    is_missing = bi.ampute(data, donors=donors, seed=rng).isna()
    assert_proportion(is_missing["x"], 0.5)
    assert_proportion(is_missing["y"], 0.25)
    assert not (is_missing["y"] & ~is_missing["x"]).any()


def test_donors_match_on_classes_and_numbers(data, rng):
    donors = pd.DataFrame(
        {"g": np.repeat(["c", "b", "a"], 20), "x": [None] * 25 + [1] * 35}
    ).astype({"g": "category"})
    missing_mask = bi.ampute(data, donors=donors, match="g", seed=rng)["x"].isna()
    assert missing_mask[data["g"] == "c"].all() and not missing_mask[data["g"] == "a"].any()
    assert_proportion(missing_mask[data["g"] == "b"], 0.25)

    z = np.linspace(-3, 3, 601)
    data = data[:500]
    donors = pd.DataFrame({"z": z, "x": np.where(z > 0, np.nan, 1)})
    missing_mask = bi.ampute(data, donors=donors, match="z", seed=rng)["x"].isna()
    assert (missing_mask == (data["z"] > 0))[data["z"].abs() > 0.1].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patterns": "X"}, "Did you mean 'x'"),
        ({"patterns": [[]]}, "must list columns"),
        ({"patterns": {"x": -1}}, "cannot be negative"),
        ({"share": 30}, "proportion from 0 to 1"),
        ({"mechanism": "NMAR"}, "no mechanism"),
        ({"weights": {"y": 1}}, "no effect with the mechanism MCAR"),
        ({"mechanism": "MAR", "weights": {"x": 1}}, "which it blanks"),
        ({"mechanism": "MAR", "weights": [{"y": 1}]}, "1 items for 4 patterns"),
        ({"mechanism": "MAR", "weights": {"g": {"d": 1}}}, "no level 'd'"),
        ({"mechanism": "MAR", "patterns": [["x", "y", "z", "g"]]}, "Nothing that varies"),
        ({"mechanism": "MAR", "tail": "up"}, "no tail"),
        ({"mechanism": "MNAR", "patterns": "x", "weights": {"y": 1}}, "that is MAR"),
        ({"match": "g"}, "Give donors"),
        ({"donors": pd.DataFrame({"x": [1.0]})}, "no missing values"),
        ({"donors": pd.DataFrame({"x": [np.nan]}), "share": 0.1}, "no effect with donors"),
        ({"donors": pd.DataFrame({"x": [np.nan]}), "match": "x"}, "cannot be matched"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(bi.Error, match=message):
        bi.ampute(data[:50], **options)
