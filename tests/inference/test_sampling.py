"""Running the chains: seeds, interruption, storage and warnings."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from monte_carlo import Estimate, assert_agree, get_imputed_draws, get_parameter_draws

import bayesimp as bi
from bayesimp.inference import chain_trace, compiled_model
from bayesimp.inference import run as sampling
from bayesimp.inference.kernels import block_hmc

FORMULAS = {"latent": "y ~ x + b", "sweep": "y ~ x + I(x**2) + b"}
both_samplers = pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)

ON_CORES = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import pandas as pd
import bayesimp as bi

for formula in sys.argv[3:]:
    fit = bi.Model(formula, pd.read_csv(sys.argv[2])).fit(seed=7, ess=200, progress=False)
    print(fit.summary().to_csv(), fit.imputations(1)[0].to_csv())
"""
ENDLESS = """
import signal, sys
import pandas as pd
import bayesimp as bi

signal.signal(signal.SIGINT, signal.default_int_handler)
model = bi.Model(sys.argv[2], pd.read_csv(sys.argv[1]))
try:
    model.fit(seed=1, tune=1_000_000, draws=10)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.fixture
def data(rng):
    x = rng.normal(size=80)
    b = rng.integers(2, size=80)
    frame = pd.DataFrame({"y": rng.normal(0.5 * x + b), "x": x, "b": b})
    frame.loc[:7, "x"] = np.nan
    frame.loc[5:12, "b"] = np.nan
    frame.loc[11:15, "y"] = np.nan
    return frame


@pytest.fixture
def path(data, tmp_path):
    data.to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def short_fit(model, **options):
    """For tests that do not need convergence."""
    with pytest.warns(bi.ConvergenceWarning):
        return model.fit(**{"seed": 1, "draws": 20, "tune": 50, "progress": False} | options)


def format_output(fit):
    return " ".join(repr(fit).split())


@both_samplers
def test_a_seed_fixes_the_draws_and_each_chain_has_its_own(formula, data):
    model = bi.Model(formula, data)
    first, again, other = (short_fit(model, seed=seed) for seed in (1, 1, 2))
    slopes = [fit.idata.posterior["x"].to_numpy() for fit in (first, again, other)]
    np.testing.assert_array_equal(slopes[0], slopes[1])
    np.testing.assert_array_equal(
        get_imputed_draws(first, "x", 8), get_imputed_draws(again, "x", 8)
    )
    assert len(np.unique([slopes[0][:, -1], slopes[2][:, -1]])) == 8


def test_chains_that_sweep_side_by_side_draw_as_they_do_in_turn(data, monkeypatch):
    model = bi.Model(FORMULAS["sweep"], data)
    in_turn = short_fit(model)
    monkeypatch.setattr(compiled_model, "MIN_PARALLEL_CELLS", 0)
    pd.testing.assert_frame_equal(short_fit(model).summary(), in_turn.summary(), check_exact=True)


@pytest.mark.skipif(
    not hasattr(os, "sched_setaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs two cores and a way to give one up",
)
@pytest.mark.slow
def test_one_core_and_two_give_the_same_draws(path):
    environment = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    runs = [
        subprocess.run(
            [sys.executable, "-c", ON_CORES, cores, path, *FORMULAS.values()],
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        for cores in "12"
    ]
    assert runs[0].stdout.count("Intercept") == 2
    assert runs[0].stdout == runs[1].stdout


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@both_samplers
@pytest.mark.slow
def test_an_interrupt_ends_a_long_fit(formula, path):
    command = [sys.executable, "-c", ENDLESS, path, formula]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert any(line.startswith("Sampling") for line in process.stderr)
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (output.strip(), process.returncode) == ("interrupted", 0), errors


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ bs(x, df=3, degree=1)"], ids=FORMULAS)
def test_thinned_cells_are_those_of_the_full_run(formula, data, monkeypatch):
    model = bi.Model(formula, data, conditionals="linear")
    full = short_fit(model, draws=210, ess=100_000)._draws
    monkeypatch.setattr(chain_trace, "MAX_STORED_CELLS", 100)
    thinned = short_fit(model, draws=210, ess=100_000)._draws
    assert (full.stride, thinned.stride) == (1, 4)
    np.testing.assert_array_equal(thinned.parameters, full.parameters)
    np.testing.assert_array_equal(thinned.cells["x"].values, full.cells["x"].values[:, ::4])


def test_thinned_cells_stay_with_their_own_parameters(rng, monkeypatch):
    """The mean of many imputations follows their draw's intercept closely, and no other draw's."""
    monkeypatch.setattr(chain_trace, "MAX_STORED_CELLS", 100)
    data = pd.DataFrame({"y": rng.normal(size=400), "x": rng.normal(size=400)})
    data.loc[20:39, "x"] = np.nan
    data.loc[40:, ["y", "x"]] = np.nan
    fit = short_fit(bi.Model("y ~ x", data, conditionals="linear"), draws=500, ess=100_000)
    stride = fit._draws.stride
    assert stride > 1
    p = {name: draws[:, ::stride] for name, draws in get_parameter_draws(fit).items()}
    x = get_imputed_draws(fit, "x", p["x"].size)[40:]
    scores = (x.mean(axis=0) - p["x~Intercept"]) / p["x~sigma"] * np.sqrt(len(x))
    assert_agree((scores**2).mean(), Estimate(1.0, np.sqrt(2 / scores.size)))


@both_samplers
def test_a_fit_draws_until_it_meets_its_targets(formula, data):
    fit = bi.Model(formula, data).fit(seed=1, ess=700, chains=3, progress=False)
    assert fit.converged
    assert fit.idata.posterior.sizes["chain"] == 3
    assert fit.idata.sample_stats.sizes == fit.idata.posterior.sizes
    assert fit.summary()["ess_bulk"].min() >= 700
    assert fit.summary()["r_hat"].max() <= 1.01
    assert "WARNING" not in format_output(fit)


@both_samplers
@pytest.mark.parametrize("limit", ["draws", "max_draws"])
def test_a_missed_target_names_the_parameter_and_a_remedy(formula, limit, data):
    with pytest.warns(bi.ConvergenceWarning) as caught:
        fit = bi.Model(formula, data).fit(seed=1, ess=5000, progress=False, **{limit: 60})
    message = str(caught[0].message)
    assert f"{fit.summary()['ess_bulk'].idxmin()} has a bulk ESS" in message
    assert f"raise {limit}" in message.lower()
    assert message in format_output(fit)
    assert not fit.converged
    assert fit.idata.posterior.sizes["draw"] == 60


def test_divergences_are_counted_and_name_a_parameter(monkeypatch):
    """Three points on a line make sigma the neck of a funnel, which long steps cannot enter."""
    monkeypatch.setattr(sampling, "TARGET_ACCEPT_RATES", (0.6,))
    data = pd.DataFrame({"y": [1.0, 3, 5], "x": [0.0, 1, 2]})
    priors = {"sigma": {"distribution": "LogNormal", "mu": 0, "sigma": 1.5}}
    with pytest.warns(bi.ConvergenceWarning) as caught:
        model = bi.Model("y ~ x", data, priors=priors)
        fit = model.fit(seed=1, draws=300, progress=False, sampler="nuts")
    (message,) = [str(w.message) for w in caught if "diverged" in str(w.message)]
    assert re.search(rf"\b{int(fit.idata.sample_stats['diverging'].sum())} of 1,?200", message)
    assert re.search(r"\b(Intercept|x|sigma)\b", message)
    assert message in format_output(fit)
    assert not fit.converged


def test_a_chain_that_fails_is_an_error_and_no_hang(data, monkeypatch):
    remaining_polls = iter(range(300))

    def count_poll(*_):
        assert next(remaining_polls, None) is not None, (
            "the fit still waits for a chain that has failed"
        )

    monkeypatch.setattr(sampling, "report_count", count_poll)
    monkeypatch.setattr(
        compiled_model, "draw_initial_position", lambda _, density, __: np.full(density.size, -1e6)
    )
    with pytest.raises(bi.SamplingError):
        bi.Model("y ~ x", data, conditionals="linear").fit(seed=1, sampler="nuts")


def record_kernels(monkeypatch):
    kernels = []
    create_chains = sampling.create_chains

    def create_and_record(compiled, *arguments):
        kernels.append("nuts" if compiled.blocks is None else "block_hmc")
        return create_chains(compiled, *arguments)

    monkeypatch.setattr(sampling, "create_chains", create_and_record)
    return kernels


@pytest.mark.parametrize("symptom", ["divergences", "slow mixing"])
def test_block_hmc_falls_back_to_nuts_unless_it_was_requested(symptom, data, monkeypatch):
    if symptom == "divergences":
        monkeypatch.setattr(block_hmc, "DIVERGENCE_THRESHOLD", 0.0)
    else:
        monkeypatch.setattr(block_hmc, "TRAJECTORY_LENGTH_RANGE", (0.05, 0.1))
    kernels = record_kernels(monkeypatch)
    model = bi.Model("y ~ x", data, conditionals="linear")
    fit = model.fit(seed=1, ess=200, progress=False)
    assert fit.converged
    fit.extend(ess=300, progress=False)
    assert kernels == ["block_hmc", "nuts", "nuts"]
    kernels.clear()
    with pytest.warns(bi.ConvergenceWarning):
        model.fit(seed=1, ess=200, max_draws=600, progress=False, sampler="block_hmc")
    assert set(kernels) == {"block_hmc"}


def test_a_run_that_started_with_nuts_continues_with_it(data, monkeypatch):
    """As does a saved fit of a version in which NUTS was the default."""
    model = bi.Model("y ~ x", data, conditionals="linear")
    with monkeypatch.context() as patch:
        patch.setattr(compiled_model, "_assign_hmc_blocks", lambda *_: None)
        fit = short_fit(model)
    kernels = record_kernels(monkeypatch)
    assert fit.extend(ess=200, progress=False).converged
    assert kernels == ["nuts"]


def test_progress_is_shown_only_if_requested(data, capsys):
    model = bi.Model("y ~ x", data)
    short_fit(model, progress=True)
    assert "Sampling" in capsys.readouterr().err
    short_fit(model, progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("tune", "expected"), [(None, 150), (75, 75)])
def test_only_the_default_warm_up_grows_with_the_model(tune, expected, monkeypatch, rng):
    warmup_lengths = []
    create_chains = sampling.create_chains
    monkeypatch.setattr(sampling, "LONG_WARMUP_DIMENSION", 1)

    def record_warmup_length(compiled, traces, *arguments):
        warmup_lengths.append(-traces[0].draw_count)
        return create_chains(compiled, traces, *arguments)

    monkeypatch.setattr(sampling, "create_chains", record_warmup_length)
    data = pd.DataFrame(rng.normal(size=(50, 2)), columns=["x", "y"])
    bi.Model("y ~ x", data).fit(seed=1, ess=100, tune=tune, progress=False, sampler="nuts")
    assert warmup_lengths[0] == expected
