"""A loaded fit is the fit that was saved."""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cached_property

import arviz
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from examples import fit_quickly
from saved_fits import archive
from saved_fits.kinds import DELTAS, get_fit, plain_data

import bayesimp as bi
from bayesimp.io.fit_file import container

QUICK_KINDS = ["plain", "limited", "blank", "grouped", "trial", "shifted", "rounded"]


def save_and_load(fit, directory):
    fit.save(directory / "fit.nc", keep_columns="all", overwrite=True)
    return bi.load(directory / "fit.nc")


def assert_same(first, second, path="fit", visited=None):
    """Every attribute of every object that is reached, except for what is cached."""
    visited = {} if visited is None else visited
    if isinstance(first, np.generic):
        first = first.item()
    if isinstance(second, np.generic):
        second = second.item()
    assert type(first) is type(second), path
    if isinstance(first, pd.DataFrame):
        pd.testing.assert_frame_equal(first, second, check_exact=True, obj=path)
    elif isinstance(first, np.ndarray):
        np.testing.assert_array_equal(first, second, path, strict=True)
    elif isinstance(first, Mapping):
        assert list(first) == list(second), path
        for key in first:
            assert_same(first[key], second[key], f"{path}[{key!r}]", visited)
    elif isinstance(first, list | tuple):
        for index, pair in enumerate(zip(first, second, strict=True)):
            assert_same(*pair, f"{path}[{index}]", visited)
    elif not hasattr(first, "__dict__"):
        assert first == second, path
    elif (id(first), id(second)) not in visited:
        visited[id(first), id(second)] = first, second
        for name in vars(first).keys() | vars(second).keys():
            if not isinstance(getattr(type(first), name, None), cached_property):
                assert_same(vars(first)[name], vars(second)[name], f"{path}.{name}", visited)


def assert_same_results(first, second):
    assert str(first) == str(second)
    pd.testing.assert_frame_equal(first.summary(), second.summary(), rtol=1e-10)
    for pair in zip(first.imputations(3), second.imputations(3), strict=True):
        pd.testing.assert_frame_equal(*pair, check_exact=True)
    if first._draws.joint.plan.outcomes:
        for pair in zip(predict_new_rows(first), predict_new_rows(second), strict=True):
            pd.testing.assert_frame_equal(*pair, rtol=1e-10)


def predict_new_rows(fit):
    if isinstance(fit, bi.Fit):
        rows = fit._draws.table.frame[:6]
        return [fit.predict(rows, censored={}), *fit.impute(rows, 2, censored={})]
    # A shifted fit takes only complete rows of new clusters.
    rows = fit.imputations(1)[0][:6]
    return [fit.predict(rows.drop(columns=list(fit._draws.table.groups)))]


@pytest.mark.parametrize("kind", [*QUICK_KINDS, pytest.param("shrunk", marks=pytest.mark.slow)])
def test_every_attribute_is_restored(kind, tmp_path):
    fit = get_fit(kind)
    loaded = save_and_load(fit, tmp_path)
    assert_same(fit, loaded)
    assert_same_results(fit, loaded)
    if kind in DELTAS:
        shifted = fit.sensitivity(DELTAS[kind])
        assert_same_results(shifted, loaded.sensitivity(DELTAS[kind]))
        assert_same_results(shifted, save_and_load(shifted, tmp_path))


@pytest.mark.slow
def test_the_fits_cover_the_optional_parts_of_a_file():
    assert get_fit("grouped")._draws.reliabilities.any()
    assert get_fit("shrunk")._draws.stride == 2
    assert get_fit("blank")._draws.table.source and get_fit("limited")._draws.strategies.limits
    visits = get_fit("trial")._draws.table.visits
    assert visits.added and np.isfinite(visits.withheld).any()


@pytest.mark.slow
def test_the_report_is_the_same(tmp_path):
    fit = get_fit("plain")
    shifted = fit.sensitivity(DELTAS["plain"])
    fit.report(tmp_path / "first.html", shifted)
    save_and_load(fit, tmp_path).report(tmp_path / "second.html", save_and_load(shifted, tmp_path))
    assert (tmp_path / "first.html").read_bytes() == (tmp_path / "second.html").read_bytes()


@pytest.mark.slow
def test_a_fit_of_complete_cases(tmp_path):
    fit = get_fit("shrunk").complete_cases(ess=20)
    assert_same(fit, save_and_load(fit, tmp_path))


def test_a_fit_with_no_parameters(tmp_path):
    fit = fit_quickly(None, plain_data()[["z"]], ess=50)
    assert_same_results(fit, save_and_load(fit, tmp_path))


def test_arviz_opens_the_posterior(tmp_path):
    fit = get_fit("plain")
    fit.save(tmp_path / "fit.nc")
    with arviz.from_netcdf(tmp_path / "fit.nc") as tree:
        for group in ("posterior", "sample_stats"):
            assert tree[group].to_dataset().identical(fit.idata[group].to_dataset())
        assert tree.sample_stats.diverging.dtype == bool
        means = arviz.summary(tree, kind="stats", round_to="none")["mean"]
    np.testing.assert_allclose(means, fit.summary()["mean"])


@pytest.mark.parametrize("kind", archive.read_numbers(1))
def test_a_format_1_fit_is_saved_in_the_current_format_without_change(kind, tmp_path):
    path = shutil.copyfile(archive.get_directory(1) / f"{kind}.nc", tmp_path / "fit.nc")
    fit = bi.load(path)
    fit.save(path, keep_columns="all")
    assert xr.load_datatree(path).attrs["bayesimp_format_version"] == container.FORMAT_VERSION
    assert_same(fit, bi.load(path))


def test_xarray_reads_the_named_draws_and_pyarrow_the_frame(tmp_path):
    fit = get_fit("grouped")
    fit.save(tmp_path / "fit.nc")
    tree = xr.load_datatree(tmp_path / "fit.nc")
    draws = tree["draws"]
    for group in ("posterior", "conditionals"):
        for name, expected in fit.idata[group].data_vars.items():
            np.testing.assert_array_equal(draws["parameters"].sel(parameter=name), expected)
    data = pa.ipc.open_stream(tree["bayesimp/frame"].to_numpy().tobytes()).read_pandas()
    pd.testing.assert_frame_equal(data.drop(columns="__index__"), fit._draws.table.frame)
    cells = draws["imputed_cells"]
    assert list(cells["column"]) == ["w"] * 4 and list(cells["row"]) == [0, 24, 48, 72]
    imputed = np.array([frame["w"].iloc[cells["row"]] for frame in fit.imputations(120)])
    np.testing.assert_array_equal(np.sort(imputed, 0), np.sort(cells.to_numpy().reshape(120, 4), 0))

    # With the stored effects and no further term, the model reproduces the observed outcomes.
    means = draws["parameters"].mean(["chain", "draw"]).to_series()
    effects = draws["random_effects"].mean(["chain", "stored_draw"])
    effects = effects.set_index(effect=["sd_parameter", "cluster"]).to_series()
    data.loc[cells["row"], "w"] = imputed.mean(axis=0)
    w = data.groupby("g")["w"].transform("first")
    intercepts, slopes = (
        data["g"].astype(str).map(effects[f"sd({term}|g)"]) for term in ("Intercept", "t")
    )
    center = fit._draws.joint.by_name["y"].effects[0].record.centres[1]
    fixed_part = means["Intercept"] + means["w"] * w + means["t"] * data["t"]
    residuals = data["y"] - fixed_part - intercepts - slopes * (data["t"] - center)
    assert (residuals**2).mean() ** 0.5 < 1.5 * means["sigma"] < intercepts.std()


def test_names_that_netcdf_cannot_hold(tmp_path, rng):
    names = [".", "a/b", "chain", "line\nbreak", "nul\0", "\ud800", " é "]
    data = pd.DataFrame(rng.normal(size=(20, len(names))), columns=pd.Index(names, object))
    fit = bi.Model(None, data).fit(seed=1, draws=10, progress=False)
    fit.save(tmp_path / "fit.nc")
    assert_same(fit, bi.load(tmp_path / "fit.nc"))
    with arviz.from_netcdf(tmp_path / "fit.nc") as tree:
        assert len(tree.posterior.data_vars) == len(names)


SCRIPT = """
import sys
import bayesimp as bi

def forbid_event(event, arguments):
    if event in ("pickle.find_class", "subprocess.Popen", "os.system"):
        raise SystemExit(event)

import bayesimp.io.fit_storage, bayesimp.fit
sys.addaudithook(forbid_event)
fit = bi.load("fit.nc")
fit.summary().to_csv("summary.csv")
fit.sensitivity({"x": bi.Delta(-1)}).summary().to_csv("shifted.csv")
fit.imputations(2)[1].to_csv("imputed.csv")
fit.predict({"z": 1}).to_csv("predicted.csv")
print(*sorted({"pymc", "pytensor", "numba", "nutpie"} & set(sys.modules)))
"""


def test_another_process_gets_the_same_numbers_without_pymc(tmp_path):
    fit = get_fit("plain")
    fit.save(tmp_path / "fit.nc", keep_columns="all")
    run = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True)
    assert (run.returncode, run.stdout.strip()) == (0, b""), run.stderr.decode()
    expected = {
        "summary": fit.summary(),
        "shifted": fit.sensitivity({"x": bi.Delta(-1)}).summary(),
        "imputed": fit.imputations(2)[1],
        "predicted": fit.predict({"z": 1}),
    }
    for name, table in expected.items():
        assert (tmp_path / f"{name}.csv").read_bytes() == table.to_csv().encode()
