"""What a long table does in chunks and threads, here with low thresholds on a short one."""

import numpy as np
import pytest
from examples import make_clinic_data

import bayesimp as bi
from bayesimp.inference import chain_trace, draw_recorder, initialization, run
from bayesimp.numerics import threads
from bayesimp.selection.canonical_sample import _sort_lexicographically


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
@pytest.mark.parametrize("formula", ["score ~ weight + smoker", "score ~ weight + (1 | id)"])
def test_threads_and_batches_change_no_draw(formula, monkeypatch):
    monkeypatch.setattr(initialization, "CHUNK_ROWS", 30)
    data = make_clinic_data(120).assign(id=np.arange(120) % 20)

    def sample_draws():
        model = bi.Model(formula, data, conditionals="linear")
        options = {"chains": 2, "tune": 10, "draws": 10, "sampler": "block_hmc"}
        return model.fit(seed=1, progress=False, **options)._draws

    expected = sample_draws()
    monkeypatch.setattr(threads, "MIN_THREADED_ROWS", 0)
    monkeypatch.setattr(draw_recorder, "UNPACKED_BATCH_CELLS", 100)
    monkeypatch.setattr(draw_recorder, "MAX_PENDING_CELLS", 100)
    actual = sample_draws()
    np.testing.assert_array_equal(actual.parameters, expected.parameters)
    np.testing.assert_allclose(actual.random_effects, expected.random_effects, atol=1e-12)
    np.testing.assert_allclose(actual.cells["weight"].values, expected.cells["weight"].values)


def test_chunks_partition_the_missing_cells_and_keep_clusters_whole(monkeypatch):
    monkeypatch.setattr(initialization, "CHUNK_ROWS", 30)
    data = make_clinic_data(120).assign(id=np.arange(120) % 20)
    model = bi.Model("score ~ weight + (1 | id)", data, conditionals="linear")
    strategies = model._layout.strategies
    codes = [chunk.codes["weight"] for chunk in initialization._split_strategies(strategies)]
    assert len(codes) == 4
    np.testing.assert_array_equal(np.sum(codes, axis=0), strategies.codes["weight"])
    clusters = [cluster for each in codes for cluster in set(data.id[each > 0])]
    assert len(clusters) == len(set(clusters))


def test_sorting_only_tied_rows_gives_the_order_of_lexsort(rng):
    keys = [rng.random(300) < 0.5, *rng.choice([0, 1, 2, np.nan], (3, 300))]
    np.testing.assert_array_equal(_sort_lexicographically(keys), np.lexsort(keys[::-1]))


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
def test_thinned_segments_hold_the_cells_of_the_unthinned_run(monkeypatch):
    model = bi.Model("score ~ weight", make_clinic_data(120), conditionals="linear")
    options = {"seed": 1, "chains": 2, "tune": 10, "sampler": "block_hmc", "progress": False}
    expected = model.fit(draws=430, **options)._draws.cells["weight"].values
    monkeypatch.setattr(chain_trace, "MAX_STORED_CELLS", 0)
    monkeypatch.setattr(draw_recorder, "MAX_THINNED_PENDING_CELLS", 7 * expected[:, 0].size)
    short = model.fit(draws=205, **options)
    short_cells = short._draws.cells["weight"].values
    extended = short.extend(draws=430, progress=False)
    np.testing.assert_allclose(extended._draws.cells["weight"].values, expected[:, ::4])
    assert short._draws.cells["weight"].values is short_cells
    np.testing.assert_allclose(short_cells, expected[:, :205:2])

    monkeypatch.setattr(run, "MANY_STORED_CELLS", 10)
    assert model.fit(draws=205, **options)._draws.shape == (2, 52)
    assert model.fit(draws=205, m=150, **options)._draws.shape == (2, 103)
