"""The contract with nutpie's internals: its callbacks and the statistics in its trace."""

from contextlib import contextmanager

import numpy as np
import pytest
from inference.backends.gaussian import MEAN, assert_moments, compute_logp, create_density

from bayesimp.errors import SamplingError
from bayesimp.inference.backends.interface import StepInfo
from bayesimp.inference.backends.nutpie import NutpieChain
from bayesimp.inference.chain_trace import ChainTrace, DrawBarrier
from bayesimp.inference.run_state import RestorePoint

TUNE = 75
DRAWS = 2000
RESTORE_INTERVAL = 50


@contextmanager
def start_chain(rng, initial_value=0.1):
    """Yield the trace, and a function that runs to a draw count."""
    barrier = DrawBarrier()
    trace = ChainTrace(barrier, len(MEAN), RestorePoint(-TUNE, {}))
    initial_positions = [np.full(len(MEAN), initial_value)]
    chain = NutpieChain(create_density(), trace, initial_positions, rng, 0.8, RESTORE_INTERVAL)
    chain.start()
    try:
        yield trace, lambda count: barrier.run_until(count, [trace], lambda: None)
    finally:
        barrier.close()
        chain.join()


def test_the_callback_pauses_the_chain_and_receives_every_draw(rng):
    with start_chain(rng) as (trace, run_until):
        run_until(10)
        assert trace.draw_count == 10
        run_until(DRAWS)
    assert trace.logged_draws == DRAWS
    assert_moments(trace.get_segment(0, DRAWS).positions)


def test_the_statistics_align_with_the_draws(rng):
    with start_chain(rng) as (trace, run_until):
        run_until(DRAWS)
    info = StepInfo(*np.transpose(trace.get_statistics(0, DRAWS)))
    # Kinetic and potential energy are independent, unless the log is offset from the draws.
    kinetic_energy = info.energy + compute_logp(np.array(trace.get_segment(0, DRAWS).positions))
    assert np.ptp(kinetic_energy) > 1
    assert abs(np.corrcoef(kinetic_energy, info.energy - kinetic_energy)[0, 1]) < 0.15
    assert not info.diverging.any()
    assert (info.n_steps >= 1).all()
    assert (info.step_size > 0).all()
    assert 0.6 < info.acceptance_rate.mean() < 1


def test_every_run_has_the_adapted_metric_and_step_size(rng, monkeypatch):
    runs = []
    run_nutpie = NutpieChain._run_nutpie

    def record_run(self, get_initial_position, **options):
        options["store_mass_matrix"] = True
        position, steps = run_nutpie(self, get_initial_position, **options)
        runs.append(steps)
        return position, steps

    monkeypatch.setattr(NutpieChain, "_run_nutpie", record_run)
    with start_chain(rng) as (_, run_until):
        run_until(3 * RESTORE_INTERVAL)
    warmup, *continuations = runs[:3]
    adapted_scales = warmup["mass_matrix_inv"].drop_null().to_pylist()[-1]
    assert np.ptp(adapted_scales) > 0.3
    for steps in continuations:
        (scales,) = steps["mass_matrix_inv"].drop_null().to_pylist()
        np.testing.assert_allclose(scales, adapted_scales, rtol=1e-12)
        assert set(steps["step_size_bar"].to_pylist()) == {warmup["step_size_bar"][-1].as_py()}


def test_an_invalid_initial_position_is_a_sampling_error(rng):
    with start_chain(rng, np.nan) as (_, run_until), pytest.raises(SamplingError):
        run_until(1)
