import math

import pandas as pd
import pytest

from bayesimp.errors import Error
from bayesimp.io.model_file import read_model_file

PBC = 'dataset = "pbc"\n'


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text):
        (tmp_path / "model.toml").write_text(text, "utf-8-sig")
        return read_model_file(tmp_path / "model.toml")

    return write_and_read


def test_every_part_reaches_its_argument(read_text, tmp_path):
    (tmp_path / "trial.csv").write_text("id;y;creat;smoke\na;1;0,5;never\nb;2;-99;current\n")
    file = read_text("""
        data = "trial.csv"
        columns = ["y", "creat", "smoke"]
        ordered = ["smoke"]
        formula = "y ~ log(creat)"
        family = { creat = "gamma" }
        auxiliary = ["smoke"]
        levels.smoke = ["never", "former", "current"]
        bounds = { creat = [0, inf], y = [-inf, 9.5] }
        priors."log(creat)" = { distribution = "Normal", mu = 0, sigma = 1 }
        read = { sep = ";", decimal = ",", na_values = [-99] }
        fit = { seed = 3, ess = 200 }
    """)
    model = dict(file.model_arguments)
    data = model.pop("data")
    assert model == {
        "formula": "y ~ log(creat)",
        "family": {"creat": "gamma"},
        "auxiliary": ["smoke"],
        "bounds": {"creat": [0, math.inf], "y": [-math.inf, 9.5]},
        "priors": {"log(creat)": {"distribution": "Normal", "mu": 0, "sigma": 1}},
    }
    assert file.fit_arguments == {"seed": 3, "ess": 200}
    assert list(data) == ["y", "creat", "smoke"]
    assert data["creat"].fillna(0).tolist() == [0.5, 0]
    assert data["smoke"].cat.ordered
    assert data["smoke"].cat.codes.tolist() == [0, 2]


def test_a_dataset_needs_no_formula_and_takes_levels(read_text):
    model = read_text(PBC + 'levels.sex = ["f", "m"]').model_arguments
    assert model["formula"] is None
    assert model["data"]["sex"].iloc[:3].tolist() == ["f", "f", "m"]
    assert list(model["data"]["sex"].cat.categories) == ["f", "m"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PBC + 'fromula = "y ~ x"', "Did you mean 'formula'"),
        (PBC + "[fit]\nsede = 1", "Did you mean 'seed'"),
        (PBC + "seed = 1", r"belongs under \[fit\]"),
        (PBC + '[fit]\nformula = "y ~ x"', "belongs above"),
        (PBC + '[bounds]\nformula = "y ~ x"', "belongs above"),
        (PBC + "fit = 1", "must be a table"),
        (PBC + "fit.seed = true", "whole number"),
        (PBC + "fit.ess = 0", "from 1 to"),
        (PBC + "auxiliary = [1]", "list of column names"),
        (PBC + 'fit.chains = "3"', r"'chains' in \[fit\] must be a whole number"),
        (PBC + 'fit.sampler = "nut"', "Did you mean 'nuts'"),
        (PBC + "censored.age.belwo = 1", "Did you mean 'below'"),
        (PBC + "censored.age.below = true", "a number, or a column's name"),
        (PBC + "delta.value = { form = 1, to = 2 }", "Did you mean 'from'"),
        (PBC + "delta.by_level.a = { between = [1, 0] }", r"'between' in \[a\] must be a lower"),
        (PBC + "delta.where = 1", "or a condition"),
        (PBC + "events = 1", "path in quotes"),
        (PBC + "family.age = 1", r"'age' in \[family\] must be text"),
        (PBC + "bounds.age = [0]", r"\[0, inf\]"),
        (PBC + "bounds.age = [inf, 0]", "lower and a higher"),
        (PBC + "[bounds]\nalk.phos = [0, inf]", 'needs quotes: "alk.phos"'),
        (PBC + 'priors.age = "Normal(0, 1)"', "distribution ="),
        (PBC + "levels.stage = [1, 2, 3]", "'stage' has an undeclared label in row 1"),
        (PBC + 'columns = ["Age"]', "Did you mean 'age'"),
        (PBC + 'read.sep = ";"', "applies to a file"),
        (PBC + 'data = "a.csv"', "exactly one"),
        (PBC + "formula = y ~ x", "line 2"),
        ("", "exactly one"),
        ('dataset = "titanik"', "Did you mean 'titanic'"),
        ('data = "absent.csv"', "absent.csv: No such file"),
    ],
)
def test_invalid_keys_and_values_are_named(read_text, text, message):
    with pytest.raises(Error, match=message):
        read_text(text)


def test_flags_override_a_file_but_add_to_its_missing_codes(tmp_path):
    (tmp_path / "trial.csv").write_text("x,y\n-99,9\n9,2\n")
    (tmp_path / "model.toml").write_text(
        'data = "trial.csv"\nread.na_values = [-99]\nfit = { seed = 1, ess = 50 }'
    )
    flags = {"read": {"na_values": {"y": [9]}}, "fit": {"seed": 2}}
    file = read_model_file(tmp_path / "model.toml", flags)
    assert file.model_arguments["data"].isna().to_numpy().tolist() == [[True, True], [False, False]]
    assert file.fit_arguments == {"seed": 2, "ess": 50}


def test_a_single_value_is_a_list_of_one(tmp_path):
    (tmp_path / "trial.csv").write_text("dose,code\n1,none\n2,n\n9,e\n")
    (tmp_path / "model.toml").write_text(
        'data = "trial.csv"\ncolumns = "code"\nread.na_values = "none"\nmeans = "code"'
    )
    file = read_model_file(tmp_path / "model.toml", {"read": {"na_values": {"*": ["e"]}}})
    assert file.model_arguments["data"].isna().to_dict("list") == {"code": [True, False, True]}
    assert file.options.means == ["code"]


@pytest.mark.parametrize(("text", "expected"), [('"id"', ["id"]), ('"all"', "all")])
def test_keep_columns_is_a_list_unless_it_is_all(read_text, text, expected):
    assert read_text(f"{PBC}keep_columns = {text}").options.keep_columns == expected


def test_events_may_be_in_another_format_or_sheet(read_text, tmp_path):
    with pd.ExcelWriter(tmp_path / "trial.xlsx") as book:
        for name in ("visits", "events"):
            pd.DataFrame({name: [1, 2]}).to_excel(book, sheet_name=name, index=False)
    (tmp_path / "events.csv").write_text("id\n1\n")
    start = 'data = "trial.xlsx"\nread = { sheet = "visits", na_values = { visits = [9] } }\n'
    assert list(read_text(start + 'events = "events.csv"').model_arguments["events"]) == ["id"]
    with pytest.raises(Error, match=r"Set sheet.*\[read_events\]"):
        read_text(start + 'events = "trial.xlsx"')
    file = read_text(start + 'events = "trial.xlsx"\nread_events.sheet = "events"')
    assert list(file.model_arguments["events"]) == ["events"]
