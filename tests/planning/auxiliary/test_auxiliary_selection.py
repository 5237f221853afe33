import numpy as np
import pandas as pd
import pytest
from examples import fit_quickly
from scipy.special import expit

import bayesimp as bi
from bayesimp.data.frames import get_column_names
from bayesimp.errors import DataError
from bayesimp.planning.auxiliary.candidates import sample_rows
from bayesimp.planning.auxiliary.selector import AuxiliarySelector, plan_with_auxiliaries
from bayesimp.planning.model_spec import parse_model_spec
from bayesimp.planning.model_table import build_model_table
from bayesimp.spec.model import ModelOptions


def build_spec(formula, data, **options):
    options = ModelOptions.from_arguments(formula=formula, **options)
    return parse_model_spec(options, get_column_names(data))


def select_spec(formula, data, **options):
    spec = build_spec(formula, data, **options)
    selector = AuxiliarySelector(spec, build_model_table(spec, data))
    selector.select_columns()
    return selector.extend_spec(selector.selected)


def get_auxiliary_columns(model):
    return [c.column for c in model.plan.conditionals if c.role == "auxiliary"]


def simulate_complete(rng, row_count=600):
    x, z = rng.normal(size=(2, row_count))
    y = 1 + x + rng.normal(size=row_count)
    return pd.DataFrame({"y": y, "x": x, "z": z, "proxy": y + 0.5 * rng.normal(size=row_count)})


def mask_column(rng, data, name, driver):
    driver = (driver - np.mean(driver)) / np.std(driver)
    return data.assign(**{name: data[name].mask(rng.random(len(data)) < expit(1.5 * driver - 0.7))})


def simulate_incomplete(rng, row_count=600):
    data = simulate_complete(rng, row_count)
    return mask_column(rng, data, "y", data.proxy)


def simulate_visits(rng, subject_count=150):
    subject = np.repeat(np.arange(subject_count), 4)
    visit = np.tile(np.arange(4), subject_count)
    severity, intercept = rng.normal(size=(2, subject_count))[:, subject]
    y = severity * (1 + visit / 2) + intercept + rng.normal(size=len(subject))
    is_missing = (visit > 0) & (rng.random(len(y)) < expit(2 * severity - 1))
    columns = {"person": subject, "visit": visit, "severity": severity}
    return pd.DataFrame({"y": np.where(is_missing, np.nan, y), **columns}), y


def test_the_default_removes_the_bias_from_a_column_outside_the_formula(rng):
    data = simulate_incomplete(rng, 1500).drop(columns="z")
    summary = fit_quickly("y ~ x", data).summary().loc[["Intercept", "x"]]
    assert (abs(summary["mean"] - 1) < 3.5 * summary["sd"]).all()
    without = fit_quickly("y ~ x", data, auxiliary=[]).summary().loc["Intercept"]
    assert without["mean"] < 1 - 4 * without["sd"]


def test_the_printed_model_gives_the_reason(rng):
    text = " ".join(str(bi.Model("y ~ x + z", simulate_incomplete(rng))).split())
    assert "proxy, which predicts y and its missingness" in text
    assert "saved with the fit" in text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"auxiliary": "auto"}, ["proxy"]),
        ({"auxiliary": []}, []),
        ({"auxiliary": None}, []),
        ({"auxiliary": "z"}, ["z"]),
        ({"conditionals": "linear"}, []),
        ({"selection": "missing(y) ~ x + z"}, ["z"]),
    ],
)
def test_options(options, expected, rng):
    data = simulate_incomplete(rng)
    formula = "y ~ x" if "z" in expected else "y ~ x + z"
    assert get_auxiliary_columns(bi.Model(formula, data, **options)) == expected


def test_complete_data_need_no_auxiliary_variable(rng):
    assert select_spec("y ~ x", simulate_complete(rng)).auxiliary == ()


def test_noise_and_proxies_of_complete_covariates_are_seldom_selected(rng):
    selection_count = 0
    for _ in range(20):
        data = simulate_complete(rng, 200)[["y", "x"]]
        spare = {f"noise{index}": rng.normal(size=200) for index in range(4)}
        spare["related"] = data.x + rng.normal(size=200)
        spare["curved"] = data.x**2 + rng.normal(size=200)
        data = mask_column(rng, data.assign(**spare), "y", data.x)
        selection_count += len(select_spec("y ~ x", data).auxiliary)
    assert selection_count <= 3


def test_cluster_level_noise_is_seldom_relevant(rng):
    note_count = 0
    for _ in range(15):
        data, _ = simulate_visits(rng, 40)
        data["severity"] = np.repeat(rng.normal(size=40), 4)
        spec = select_spec("y ~ visit + (1 | person)", data)
        note_count += len(spec.notes)
    assert note_count <= 2


@pytest.mark.parametrize("relation", ["curved", "interaction", "nominal", "incomplete"])
def test_other_associations_are_found(relation, rng):
    x, driver, noise = rng.normal(size=(3, 800))
    effects = {"curved": driver**2, "interaction": driver * x}
    data = pd.DataFrame({"y": x + effects.get(relation, driver) + noise, "x": x, "a": driver})
    data = mask_column(rng, data, "y", driver)
    if relation == "nominal":
        data["a"] = np.array(["north", "east", "west"])[np.digitize(driver, [-0.5, 0.5])]
    if relation == "incomplete":
        data["a"] = data.a.mask(rng.random(800) < 0.4)
    spec = select_spec("y ~ x", data)
    expected = ((), ("a",)) if relation in effects else (("a",), ())
    assert (spec.auxiliary, spec.auxiliary_predictors) == expected


@pytest.mark.parametrize("name", ["y", "x"])
def test_a_noisy_square_of_an_incomplete_column_is_auxiliary(name, rng):
    data = simulate_complete(rng)[["y", "x"]]
    data["a"] = data[name] ** 2 + 0.5 * rng.normal(size=len(data))
    assert select_spec("y ~ x", mask_column(rng, data, name, data.a)).auxiliary == ("a",)


def test_a_proxy_of_columns_that_are_missing_together_is_found(rng):
    data = simulate_complete(rng).drop(columns="z")
    data["twin"] = data.y + 0.1 * rng.normal(size=len(data))
    data = mask_column(rng, data, "y", data.proxy)
    data["twin"] = data.twin.mask(data.y.isna())
    assert select_spec("y ~ x + twin", data).auxiliary == ("proxy",)


def test_redundant_proxies_are_not_all_selected(rng):
    data = simulate_incomplete(rng)
    copies = {f"copy{index}": data.proxy + rng.normal(size=len(data)) for index in range(10)}
    selected = select_spec("y ~ x + z", data.assign(**copies)).auxiliary
    assert selected[0] == "proxy"
    assert len(selected) <= 2


def test_a_proxy_is_found_among_many_columns(rng):
    data = simulate_incomplete(rng, 300)
    noise = pd.DataFrame(rng.normal(size=(300, 150))).add_prefix("noise")
    assert select_spec("y ~ x", data.join(noise)).auxiliary == ("proxy",)


def test_a_proxy_of_three_missing_values_is_negligible(rng):
    data = simulate_complete(rng, 1000)
    data.loc[:2, "y"] = np.nan
    assert select_spec("y ~ x", data).auxiliary == ()


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("a", lambda rank: rank),
        ("a", lambda rank: 3 * rank + 1000),
        ("a", lambda rank: 7_000_001 + 4001 * rank),
        ("a", lambda rank: "P" + rank.astype(str)),
        ("a", lambda rank: pd.Categorical("P" + (rank // 2).astype(str))),
        ("a", lambda rank: pd.Timestamp("2020") + pd.to_timedelta(rank, "D")),
        ("a", lambda rank: "2020-01-0" + (1 + rank // 100).astype(str)),
        ("a", lambda rank: 20200101 + rank // 30),
        ("a", lambda rank: [[value] for value in rank]),
        ("a", lambda rank: rank.where(rank % 60 == 0) / 7),
        ("PatientNumber", lambda rank: rank / 7),
        ("Unnamed: 0", lambda rank: rank // 2),
        ("site", lambda rank: rank // 100),
        ("last name", lambda rank: np.where(rank > 300, "Smith", "Jones")),
    ],
)
def test_identifiers_dates_and_text_are_neither_selected_nor_named(name, convert, rng):
    data = simulate_incomplete(rng)
    data[name] = convert(data.pop("proxy").rank().astype(int))
    spec = select_spec("y ~ x + z", data)
    assert (spec.auxiliary, spec.notes) == ((), ())


def test_a_numeric_cluster_id_is_not_selected(rng):
    codes = np.repeat(np.arange(60), 15)
    y = (np.arange(60) / 30 + rng.normal(size=60))[codes] + rng.normal(size=900)
    data = mask_column(rng, pd.DataFrame({"y": y, "a": codes}), "y", codes)
    assert select_spec("y ~ 1", data).auxiliary == ()


def test_whole_number_measurements_are_selected(rng):
    data = simulate_incomplete(rng)
    data["proxy"] = (50 + 8 * data.proxy).round()
    assert select_spec("y ~ x + z", data).auxiliary == ("proxy",)


@pytest.mark.parametrize(
    "function",
    [
        lambda d: d.y,
        lambda d: np.exp(d.y),
        lambda d: (d.y - 1) ** 2,
        lambda d: d.y.round(),
        lambda d: d.y > 1,
        lambda d: pd.cut(d.y, [-99, 0, 2, 99], labels=["mid", "low", "high"]).astype(str),
        lambda d: d.y - d.x,
        lambda d: (10 * (d.y + d.x + d.z)).round(1),
        lambda d: d.y * d.z + d.y,
        lambda d: ((d.y + 9) / (d.x + 9) ** 2).round(4),
        lambda d: d.y + d.z > 1,
        lambda d: (d.y > 0.5) & (d.z > -0.5),
    ],
)
def test_functions_of_modelled_columns_are_not_selected(function, rng):
    data = simulate_complete(rng).drop(columns="proxy")
    data = mask_column(rng, data.assign(a=function(data)), "y", data.x)
    spec = select_spec("y ~ x + z", data)
    assert spec.auxiliary == ()
    assert "a (a function of modelled columns)" in spec.notes[0]


def test_a_missingness_flag_is_not_selected(rng):
    data = simulate_complete(rng).drop(columns="proxy")
    data = mask_column(rng, mask_column(rng, data, "z", data.y), "y", data.x)
    spec = select_spec("y ~ x + z", data.assign(flag=data.z.isna(), present=data.y.notna()))
    assert spec.auxiliary == ()


def test_the_last_part_of_a_total_is_not_selected(rng):
    first, second = rng.normal(size=(2, 500))
    data = pd.DataFrame({"total": 2 * first + second, "first": 2 * first, "second": second})
    assert select_spec("total ~ 1", mask_column(rng, data, "total", first)).auxiliary == ("first",)


@pytest.mark.parametrize(
    ("convert", "reason"),
    [
        (lambda d: d.proxy.mask(d.index < 9, -99), "code for missing"),
        (lambda d: "level " + (d.proxy.rank() // 30).astype(str), "too many levels"),
        (
            lambda d: np.where(d.y.isna() & (d.z > 0), "left", np.where(d.proxy > 1, "a", "b")),
            "never observed at one of its levels",
        ),
    ],
)
def test_the_reason_for_an_exclusion_is_printed(convert, reason, rng):
    data = simulate_incomplete(rng)
    model = bi.Model("y ~ x + z", data.assign(proxy=convert(data)))
    assert get_auxiliary_columns(model) == []
    assert any(reason in note for note in model.plan.notes)


def test_censoring_limits_and_flags_are_not_selected(rng):
    data = simulate_incomplete(rng).rename(columns={"proxy": "limit"})
    data["low"] = data.y.isna() & (data.z > 1)
    censored = {"y": bi.Censored(below="limit", where={"low": True})}
    assert select_spec("y ~ x + z", data, censored=censored).auxiliary == ()


@pytest.mark.parametrize("name", ["y", "x"])
@pytest.mark.slow
def test_a_nearly_exact_proxy_converges(name, rng):
    data = simulate_complete(rng, 300)[["y", "x"]]
    data["a"] = data[name] + 0.01 * rng.normal(size=300)
    fit = fit_quickly("y ~ x", mask_column(rng, data, name, data.a))
    slope = fit.summary().loc["x"]
    assert abs(slope["mean"] - np.polyfit(data.x, data.y, 1)[0]) < 0.3 * slope["sd"]


def test_a_cluster_level_driver_of_dropout_predicts_in_the_imputation_model(rng):
    data = simulate_visits(rng)[0].assign(age=np.repeat(rng.normal(size=150), 4))
    model = bi.Model("y ~ visit + age + (1 | person)", data)
    (imputation_model,) = model.plan.imputation_models
    assert "severity" in imputation_model.parents
    assert "severity" not in model.plan.outcomes[0].parents
    fit = model.fit(seed=1, ess=100, progress=False)
    new_rows = data.drop(columns="severity").head(8).assign(y=np.nan)
    assert np.isfinite(fit.predict(new_rows)["mean"]).all()
    assert fit.impute(new_rows, m=2)[0].y.notna().all()


def test_a_cluster_level_driver_is_named_where_the_outcome_cannot_adapt(rng):
    spec = select_spec("y ~ visit + us(visit | person)", simulate_visits(rng)[0])
    assert (spec.auxiliary, spec.auxiliary_predictors) == ((), ())
    assert "severity (it is measured once for each person; consider it" in spec.notes[0]


@pytest.mark.parametrize(
    ("term", "expected"), [("(1 | person)", ("marker",)), ("us(visit | person)", ())]
)
def test_a_time_varying_column_is_selected_except_with_us(term, expected, rng):
    data, y = simulate_visits(rng)
    data["marker"] = y + rng.normal(size=len(y))
    assert select_spec(f"y ~ visit + severity + {term}", data).auxiliary == expected


def test_spare_columns_do_not_change_a_trial_analysis():
    wide = bi.datasets.beat_the_blues().reset_index(names="patient")
    visits = ["bdi.2m", "bdi.4m", "bdi.6m", "bdi.8m"]
    data = wide.melt(wide.columns.drop(visits).tolist(), visits, "visit", "bdi")
    formula = "bdi ~ 0 + visit + visit:bdi.pre + visit:treatment + us(visit | patient)"
    spec = select_spec(formula, data)
    assert (spec.auxiliary, spec.auxiliary_predictors) == ((), ())


def test_a_survival_outcome(rng):
    x = rng.normal(size=400)
    time = rng.exponential(np.exp(-0.7 * x))
    data = pd.DataFrame({"time": np.minimum(time, 2), "status": time < 2, "x": x})
    data["marker"] = x + 0.5 * rng.normal(size=400)
    data["days"] = 365 * data.time
    data = mask_column(rng, data, "x", data.marker)
    formula = "Surv(time, status) ~ x"
    assert select_spec(formula, data).auxiliary == ("marker",)
    slope = fit_quickly(formula, data, ess=100, family="weibull").summary().loc["x"]
    assert abs(slope["mean"] + 0.7) < 3.5 * slope["sd"]


def test_a_column_with_which_planning_raises_is_omitted(rng):
    data = simulate_incomplete(rng)
    spec = build_spec("y ~ x + z", data)

    def plan_table(extended, _):
        if extended.auxiliary:
            raise DataError("No family fits.")
        return extended

    extended = plan_with_auxiliaries(spec, build_model_table(spec, data), data, plan_table)
    assert extended.auxiliary == ()
    assert "proxy (it cannot be modelled" in extended.notes[0]


def test_row_order_term_order_and_units_do_not_change_the_selection(rng):
    data = simulate_incomplete(rng, 12_000)
    data["second"] = data.y.fillna(1) + 2 * rng.normal(size=len(data))
    changed = data.sample(frac=1, random_state=0).iloc[:, ::-1] * 1000 + 7
    assert select_spec("y ~ z + x", changed).notes == select_spec("y ~ x + z", data).notes


def test_the_sample_does_not_depend_on_row_order(rng):
    keys = rng.integers(0, [[2], [3], [50]], (3, 2000)).astype(float)
    shuffled = keys[:, rng.permutation(2000)]
    samples = [each[:, sample_rows(each, 2000, 100)] for each in (keys, shuffled)]
    np.testing.assert_array_equal(*samples)
    assert samples[0][0].mean() == pytest.approx(keys[0].mean(), abs=0.01)


def test_results_of_a_fit_with_an_incomplete_automatic_column(rng, tmp_path):
    data = simulate_incomplete(rng, 300).assign(subject_id=np.arange(300))
    data.loc[:29, "proxy"] = np.nan
    data["doubled"] = 2 * data.y.fillna(0) + data.x
    fit = fit_quickly("y ~ x + z", data)
    assert fit.imputations(m=2)[0].proxy.notna().all()
    rows = data[["x", "z"]].head(3)
    pd.testing.assert_frame_equal(fit.predict(rows), fit.predict(rows.assign(proxy=9.0)))
    assert fit.impute(rows.assign(proxy=4.0), m=2)[0].y.mean() > 2
    assert list(fit.impute(rows, m=2)[0]) == ["x", "z", "y"]
    assert fit.impute(rows.assign(proxy=np.nan), m=2)[0].proxy.notna().all()
    assert any("doubled" in note for note in fit._draws.joint.plan.notes)
    for _ in range(2):  # the same fit may replace its file
        fit.save(tmp_path / "fit.nc")
    loaded = bi.load(tmp_path / "fit.nc")
    assert list(loaded.imputations(m=2)[0]) == ["y", "x", "z", "proxy"]
    assert not any("doubled" in note for note in loaded._draws.joint.plan.notes)
    assert loaded._draws.joint.plan.automatic_auxiliaries == ("proxy",)


def test_a_delta_shifts_the_missing_values_by_its_value(rng):
    data = simulate_incomplete(rng, 300)
    fit = fit_quickly("y ~ x + z", data)
    shifted = fit.sensitivity({"y": 2})
    difference = shifted.marginal("y")["mean"] - fit.marginal("y")["mean"]
    assert difference.item() == pytest.approx(2 * data.y.isna().mean(), abs=0.03)
