import pytest

from bayesimp import datasets
from bayesimp.data.frames import build_table, get_column_names


@pytest.mark.parametrize(
    ("name", "shape", "missing_counts"),
    [
        ("airquality", (153, 6), {"Ozone": 37, "Solar.R": 7, "Wind": 0}),
        ("beat_the_blues", (100, 8), {"bdi.pre": 0, "bdi.2m": 3, "bdi.8m": 48}),
        ("beat_the_blues_long", (400, 8), {"bdi.pre": 0, "visit": 0, "bdi": 120}),
        ("pbc", (418, 19), {"trt": 106, "hepato": 106, "copper": 108, "stage": 6}),
        ("star", (1710, 8), {"teacher": 0, "experience": 36, "free_lunch": 60, "math": 160}),
        ("titanic", (1309, 4), {"age": 263, "survived": 0}),
    ],
)
def test_every_column_can_be_modelled(name, shape, missing_counts):
    frame = datasets.DATASET_LOADERS[name]()
    assert frame.shape == shape
    assert frame[list(missing_counts)].isna().sum().to_dict() == missing_counts
    build_table(frame, get_column_names(frame))


def test_known_values():
    assert datasets.airquality()["Ozone"].mean() == pytest.approx(42.12931)
    assert datasets.beat_the_blues()["bdi.pre"].mean() == pytest.approx(23.33)
    assert (datasets.pbc()["status"] == "dead").sum() == 161
    assert datasets.star()[["school", "teacher"]].nunique().tolist() == [17, 84]
    assert (datasets.titanic()["survived"] == "yes").sum() == 500


def test_controls_come_first_and_stages_are_ordered():
    assert list(datasets.beat_the_blues()["treatment"].cat.categories) == ["TAU", "BtheB"]
    columns = build_table(datasets.pbc(), ["trt", "stage"]).columns
    assert columns["trt"].levels == ("placebo", "penicillamine")
    assert (columns["stage"].kind, columns["stage"].levels) == ("ordinal", ("1", "2", "3", "4"))


def test_the_long_trial_holds_the_wide_one():
    wide = datasets.beat_the_blues()
    long = datasets.beat_the_blues_long()
    for (month, visit), rows in long.groupby(["month", "visit"], observed=True):
        assert visit == f"{month}m"
        assert rows["patient"].tolist() == list(range(1, 101))
        for name, source in {"bdi": f"bdi.{visit}", "treatment": "treatment"}.items():
            assert rows[name].reset_index(drop=True).equals(wide[source])
