"""Files of every format version open, and the format changes only with its version."""

from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from monte_carlo import Estimate, assert_agree
from saved_fits import archive
from saved_fits.kinds import plain_data
from saved_fits.results import compute_results

import bayesimp as bi
from bayesimp.io.fit_file import container, schema

VERSIONS = range(1, container.FORMAT_VERSION + 1)
FORMAT_CHANGED_MESSAGE = (
    "The structure of a saved fit has changed. Raise FORMAT_VERSION, add a migration of the last "
    "version, and add this version's fits as tests/saved_fits/archive.py describes."
)


def load_fit(version, kind):
    return bi.load(archive.get_directory(version) / f"{kind}.nc")


@pytest.mark.parametrize(
    ("version", "kind"), [(v, kind) for v in VERSIONS for kind in archive.read_numbers(v)]
)
def test_a_saved_fit_gives_its_numbers(version, kind):
    fit = load_fit(version, kind)
    expected = archive.read_numbers(version)[kind]
    assert list(fit.summary().index) == expected["rows"]
    moments = archive.compute_parameter_moments(fit)
    for name, expected_moments in expected["exact"].items():
        assert moments[name] == pytest.approx(expected_moments, rel=1e-9), name
    estimates = archive.compute_random_estimates(fit, kind)
    for name, saved in expected["random"].items():
        # A fixed parameter has only rounding error.
        assert_agree(estimates[name], Estimate(saved.value, saved.error + 1e-12))


@pytest.mark.parametrize("kind", archive.read_numbers(1))
def test_a_format_1_fit_gives_the_results_of_the_version_that_saved_it(kind):
    """`results.json` holds the output of `compute_results` under that version."""
    fit = load_fit(1, kind)
    expected_results = archive.read_json(1, "results")[kind]
    cell_counts = expected_results.pop("cell counts")
    cell_counts = cell_counts.replace("summed out", "marginalized")
    cell_counts = cell_counts.replace("updated by sweeps", "sampled by Gibbs updates")
    assert cell_counts in " ".join(str(fit).split())
    results = compute_results(fit, kind)
    assert list(results) == list(expected_results)
    for call, expected_table in expected_results.items():
        assert list(results[call]) == list(expected_table), call
        for name, expected in expected_table.items():
            if isinstance(expected[0], str):
                assert results[call][name] == expected, (call, name)
            elif call == "sensitivity":
                # A new shift uses today's sandwich variance, with other small-sample corrections.
                # Each mean stays within the Monte Carlo error of 100 draws, and each limit within
                # that of a 2.5% quantile.
                errors = np.abs(np.subtract(results[call][name], expected))
                tolerance = 0.27 if name in ("lower", "upper") else 0.1
                if kind == "limited":
                    # Its Gibbs cells are redrawn with other random numbers than that version's,
                    # so the limit is three errors of a difference of independent estimates.
                    tolerance *= 3 * np.sqrt(2)
                assert (errors < tolerance * np.array(expected_table["sd"]) + 1e-12).all(), name
            elif (kind, call, name) == ("limited", "shifted imputations", "z"):
                # In the shifted rows, these are the cells that are redrawn.
                frame = fit._draws.table.frame
                is_kept = np.tile(frame.loc[frame["z"].isna(), "y"].notna(), 2)
                np.testing.assert_allclose(
                    np.compress(is_kept, results[call][name]), np.compress(is_kept, expected), 1e-6
                )
            else:
                np.testing.assert_allclose(
                    results[call][name], expected, 1e-6, 1e-12, err_msg=f"{call}: {name}"
                )


@pytest.mark.parametrize("version", VERSIONS)
def test_a_saved_frame_is_restored(version):
    data = plain_data()
    (frame,) = load_fit(version, "plain").imputations(1)
    incomplete = ["y", "x", "smoker", "site", "dose", "count"]
    assert not frame[incomplete].isna().any(axis=None)
    frame[incomplete] = frame[incomplete].mask(data[incomplete].isna())
    pd.testing.assert_frame_equal(frame, data.astype({"count": "Float64"}), rtol=1e-12)
    assert frame.attrs == data.attrs


def test_the_record_keys_are_those_of_this_format_version():
    expected = archive.read_json(container.FORMAT_VERSION, "layout")["records"]
    assert archive.list_record_keys() == expected, FORMAT_CHANGED_MESSAGE


def test_every_attribute_of_a_record_is_stored():
    stored_separately = {
        "table": {"frame", "source"},
        "delta": {"grid"},
    }  # a saved delta has no grid
    for tag, (record_type, attributes) in schema.RECORDS.items():
        names = {field.name for field in fields(record_type)} - stored_separately.get(tag, set())
        assert names == set(attributes.values()), FORMAT_CHANGED_MESSAGE


@pytest.mark.parametrize("version", VERSIONS)
def test_every_name_that_a_file_can_use_still_exists(version):
    layout = archive.read_json(version, "layout")
    names = archive.list_stored_names()
    for kind in names:
        assert set(layout[kind]) <= set(names[kind]), kind
    # An event's strategy is stored as its index.
    assert names["strategies"][: len(layout["strategies"])] == layout["strategies"]


def describe_structure(node):
    """`node` with each array's number of dimensions in place of its values."""
    if isinstance(node, dict):
        return {key: describe_structure(value) for key, value in node.items()}
    if isinstance(node, list):
        return [describe_structure(value) for value in node]
    return (node.dtype.kind, node.ndim) if isinstance(node, np.ndarray) else node


@pytest.mark.parametrize("kind", archive.read_numbers(container.FORMAT_VERSION))
def test_saving_again_writes_the_same_structure(kind, tmp_path):
    path = archive.get_directory(container.FORMAT_VERSION) / f"{kind}.nc"
    bi.load(path).save(tmp_path / "again.nc", keep_columns="all")
    with (
        container.open_container(path) as (_, old_tree),
        container.open_container(tmp_path / "again.nc") as (_, new_tree),
    ):
        structures = [describe_structure(old_tree), describe_structure(new_tree)]
    assert structures[0] == structures[1], FORMAT_CHANGED_MESSAGE
