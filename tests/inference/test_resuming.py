"""An extended, interrupted or killed run gives exactly the draws of an uninterrupted one."""

import io
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from imputation_models import build_model as build_with_imputation_model

import bayesimp as bi
from bayesimp.cli import main
from bayesimp.inference import chain_trace, chains, compiled_model, draw_recorder, run
from bayesimp.inference.settings import resolve_settings
from bayesimp.io import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")

OPTIONS = {"seed": 3, "chains": 2, "progress": False}
# By name: the formula, and the sampler.
CHAIN_KINDS = {
    "nutpie": ("y ~ x + b", "nuts"),
    "nuts with gibbs": ("y ~ x + b", "nuts+discrete_gibbs"),
    "block hmc": ("y ~ x + b", "block_hmc"),
    "block hmc with gibbs": ("y ~ x + u + (1 | group)", "block_hmc+gibbs"),
    "centering on enumerated cells": ("y ~ x + c + (1 | group)", "nuts"),
    "imputation model": (None, "nuts"),
}


def simulate_data():
    rng = np.random.default_rng(1)
    group = np.repeat(np.arange(20), 4)
    data = pd.DataFrame({"group": group, "x": rng.normal(size=80), "b": rng.integers(2, size=80)})
    data["c"] = rng.integers(2, size=20)[group]
    data["u"] = rng.normal(size=20)[group]
    data["y"] = data.x + data.b + 2 * rng.normal(size=20)[group] + rng.normal(size=80)
    data["name"] = [f"person {index}" for index in range(80)]
    for name in "xby":
        data[name] = data[name].mask(rng.random(80) < 0.15)
    data[["c", "u"]] = data[["c", "u"]].mask(data.group < 3, axis=0)
    return data


def build_model(formula="y ~ x + b"):
    if formula is None:
        return build_with_imputation_model("y ~ x + b", simulate_data())
    return bi.Model(formula, simulate_data(), conditionals="linear")


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(compiled_model, "NUTPIE_RESTORE_INTERVAL_RANGE", (30, 30))
    monkeypatch.setattr(draw_recorder, "SEGMENT_LENGTH_RANGE", (25, 25))
    monkeypatch.setattr(run, "TARGET_ACCEPT_RATES", (0.8,))
    yield
    checkpoints.interrupted_runs.clear()


def assert_same_draws(actual, expected):
    for first, second in [
        (actual._draws, expected._draws),
        (actual._draws.imputation_draws, expected._draws.imputation_draws),
    ]:
        assert (first.stride, first.seed) == (second.stride, second.seed)
        np.testing.assert_array_equal(first.parameters, second.parameters)
        np.testing.assert_array_equal(first.random_effects, second.random_effects)
        np.testing.assert_equal(dict(first.statistics), dict(second.statistics))
    batch = np.arange(np.prod(expected._draws.shape))
    np.testing.assert_equal(
        actual._draws.complete_columns(batch), expected._draws.complete_columns(batch)
    )
    assert actual.problems == expected.problems


def interrupt_after(monkeypatch, draw_count):
    """Raise `KeyboardInterrupt` once, when every chain has made `draw_count` draws."""
    run_until = chain_trace.DrawBarrier.run_until

    def run_and_interrupt(self, target_draws, traces, poll):
        run_until(self, min(target_draws, draw_count), traces, poll)
        if target_draws > draw_count:
            monkeypatch.setattr(chain_trace.DrawBarrier, "run_until", run_until)
            raise KeyboardInterrupt

    monkeypatch.setattr(chain_trace.DrawBarrier, "run_until", run_and_interrupt)


def record_start_indices(monkeypatch):
    start_indices = []
    create_chains = run.create_chains

    def create_and_record(compiled, traces, *arguments):
        start_indices.append(traces[0].draw_count)
        return create_chains(compiled, traces, *arguments)

    monkeypatch.setattr(run, "create_chains", create_and_record)
    return start_indices


@pytest.mark.parametrize("kind", CHAIN_KINDS)
def test_every_kind_of_chain_continues_exactly(kind, thin_cells, monkeypatch, tmp_path):
    """With thinned cells, whose stride doubles after each pause."""
    formula, sampler = CHAIN_KINDS[kind]
    model = build_model(formula)
    options = OPTIONS | {"sampler": sampler, "tune": 30}
    expected = model.fit(draws=131, **options)
    assert expected._draws.stride == 8
    short = model.fit(draws=57, **options)
    short_parameters = short._draws.parameters.copy()
    np.testing.assert_array_equal(short_parameters, expected._draws.parameters[:, :57])
    short.save(tmp_path / "short.nc")
    start_indices = record_start_indices(monkeypatch)
    interrupt_after(monkeypatch, 103)
    with pytest.raises(KeyboardInterrupt):
        bi.load(tmp_path / "short.nc").extend(
            draws=131, progress=False, checkpoint=tmp_path / "run.nc"
        )
    assert_same_draws(model.fit(draws=131, checkpoint=tmp_path / "run.nc", **options), expected)
    assert start_indices[0] >= 30
    assert start_indices[1] >= 90


@pytest.fixture
def thin_cells(monkeypatch):
    monkeypatch.setattr(chain_trace, "MAX_STORED_CELLS", 0)
    monkeypatch.setattr(
        "bayesimp.model.resolve_settings",
        lambda options: replace(resolve_settings(options), min_stored_draws=30),
    )


@pytest.mark.parametrize("kind", ["nutpie", "block hmc with gibbs", "imputation model"])
def test_an_executor_gives_the_draws_of_a_local_run(kind, thin_cells, monkeypatch):
    """Each chain takes several tasks, which end between its restore points."""
    monkeypatch.setattr(chain_trace, "MAX_LEAD_DRAWS", 23)
    formula, sampler = CHAIN_KINDS[kind]
    model = build_model(formula)
    options = OPTIONS | {"sampler": sampler, "tune": 10}
    expected = model.fit(draws=70, **options)
    with ThreadPoolExecutor(1) as executor:
        short = model.fit(draws=37, executor=executor, **options)
        assert_same_draws(short.extend(draws=70, progress=False, executor=executor), expected)


@pytest.mark.slow
def test_a_dask_cluster_gives_the_draws_of_a_local_run():
    from distributed import Client, LocalCluster

    model = build_model("y ~ x + I(x**2) + b")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, scheduler_kwargs=scheduler, **options) as cluster,
        Client(cluster) as client,
    ):
        fit = model.fit(ess=200, executor=client.get_executor(), **OPTIONS)
    assert_same_draws(fit, model.fit(ess=200, **OPTIONS))


def test_a_broken_executor_is_a_sampling_error():
    with (
        ThreadPoolExecutor(1, initializer=sys.exit) as executor,
        pytest.raises(bi.SamplingError, match="ended abruptly"),
    ):
        build_model().fit(executor=executor, **OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executor": 4}, "get_executor"),
        ({"executor": ThreadPoolExecutor(), "device": "jax-cpu"}, "run together on the device"),
    ],
)
def test_an_unusable_executor_is_refused(options, message):
    with pytest.raises(bi.ModelError, match=message):
        build_model().fit(**options)


def test_extending_to_an_ess_leaves_the_old_fit_unchanged():
    model = build_model()
    fit = model.fit(ess=100, **OPTIONS)
    summary = fit.summary()
    extended = fit.extend(ess=1000, progress=False)
    assert extended.converged
    assert extended.summary()["ess_bulk"].min() >= 1000
    assert_same_draws(extended, model.fit(ess=1000, **OPTIONS))
    assert_same_draws(fit, model.fit(ess=100, **OPTIONS))
    pd.testing.assert_frame_equal(fit.summary(), summary)
    assert "name" in extended.imputations(1)[0]


def test_a_fit_can_be_extended_from_before_its_first_restore_point():
    model = build_model()
    extended = model.fit(draws=10, **OPTIONS).extend(draws=30).extend(draws=30).extend(draws=70)
    assert_same_draws(extended, model.fit(draws=70, **OPTIONS))


def test_a_restart_after_divergences_is_continued(monkeypatch):
    monkeypatch.setattr(run, "TARGET_ACCEPT_RATES", (0.8, 0.9))
    monkeypatch.setattr(
        run, "describe_divergences", lambda draws: None if draws.run_state.attempt else "Diverged."
    )
    model = build_model()
    short = model.fit(draws=70, **OPTIONS)
    assert short._draws.run_state.attempt == 1
    assert_same_draws(short.extend(draws=100), model.fit(draws=100, **OPTIONS))


def test_a_model_without_an_outcome_or_parameters_can_be_extended():
    for data in (simulate_data()[["x", "y"]], simulate_data()[["x", "y"]].dropna()):
        model = bi.Model(None, data, conditionals="linear")
        extended = model.fit(draws=40, **OPTIONS).extend(draws=80)
        pd.testing.assert_frame_equal(extended.summary(), model.fit(draws=80, **OPTIONS).summary())


def test_repeating_an_interrupted_call_continues_it_without_a_file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    interrupt_after(monkeypatch, 95)
    with pytest.raises(KeyboardInterrupt, match="95 draws of each chain are kept in memory"):
        build_model().fit(ess=400, chains=2, progress=False)
    start_indices = record_start_indices(monkeypatch)
    build_model("y ~ x").fit(ess=400, chains=2, progress=False)
    resumed = build_model().fit(ess=400, chains=2, progress=False)
    assert start_indices == [-75, 80]
    assert not checkpoints.interrupted_runs
    assert not list(tmp_path.iterdir())
    settings = resumed._draws.run_state.settings
    monkeypatch.setattr("secrets.randbits", lambda _: settings.seed)
    assert_same_draws(resumed, build_model().fit(ess=400, chains=2, progress=False))


def test_checkpoints_of_running_chains_are_valid_and_change_no_draw(monkeypatch, tmp_path):
    model = build_model()
    options = OPTIONS | {"sampler": "block_hmc", "draws": 120}
    expected = model.fit(**options)
    monkeypatch.setattr(checkpoints, "MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "INTERVAL_PER_WRITE_TIME", 0)
    monkeypatch.setattr(chain_trace, "MAX_LEAD_DRAWS", 40)
    contents = []
    write_checkpoint = checkpoints.write_checkpoint

    def write_and_copy(path, *arguments):
        write_checkpoint(path, *arguments)
        contents.append(path.read_bytes())

    monkeypatch.setattr(checkpoints, "write_checkpoint", write_and_copy)
    assert_same_draws(model.fit(checkpoint=tmp_path / "run.nc", **options), expected)
    assert b"person" not in contents[-1]
    (tmp_path / "early.nc").write_bytes(contents[0])
    early = bi.load(tmp_path / "early.nc")
    assert early._draws.parameters.shape[1] < 120
    assert "unfinished" in early.problems[0]
    assert_same_draws(early.extend(progress=False), expected)
    monkeypatch.setattr(chains, "run_actions", lambda *_: pytest.fail("Sampled."))
    assert_same_draws(model.fit(checkpoint=tmp_path / "run.nc", **options), expected)


def test_a_file_of_another_run_is_refused_and_unchanged(tmp_path):
    path = tmp_path / "run.nc"
    model = build_model()
    options = OPTIONS | {"draws": 40, "checkpoint": path}
    fit = model.fit(**options)
    content = path.read_bytes()
    for name, value in {"seed": 4, "chains": 3, "tune": 50, "sampler": "block_hmc"}.items():
        with pytest.raises(bi.ModelError, match=f"another value of {name}"):
            model.fit(**options | {name: value})
    changed_data = simulate_data().assign(y=lambda frame: frame.y.shift(1))
    for other in (build_model("y ~ x"), bi.Model("y ~ x + b", changed_data, conditionals="linear")):
        with pytest.raises(bi.ModelError, match="another model or other data"):
            other.fit(**options)
    with pytest.raises(bi.ModelError, match="40 draws already"):
        model.fit(**options | {"draws": 20})
    assert path.read_bytes() == content
    fit.save(tmp_path / "fit.nc")
    (tmp_path / "notes.nc").write_text("Not a fit.")
    for name, message in {
        "fit.nc": "is a saved fit",
        "notes.nc": "is not a fit",
        "data.csv": "names a table",
        "absent/run.nc": "Cannot write",
    }.items():
        with pytest.raises(bi.DataError, match=message):
            model.fit(**options | {"checkpoint": tmp_path / name})


def test_a_file_that_appears_during_the_run_is_kept_and_the_run_finishes(monkeypatch, tmp_path):
    path = tmp_path / "run.nc"
    monkeypatch.setattr(run, "report_count", lambda *_: path.write_text("Another writer."))
    with pytest.warns(bi.Notice, match="without a checkpoint"):
        fit = build_model().fit(draws=40, checkpoint=path, **OPTIONS)
    assert fit._draws.shape == (2, 40)
    assert path.read_text() == "Another writer."


def test_chains_without_a_valid_state_are_not_continued():
    draws = build_model().fit(draws=40, **OPTIONS)._draws
    with pytest.raises(bi.ModelError, match="earlier version"):
        bi.Fit(replace(draws, run_state=None), ()).extend(ess=500)
    state = replace(draws.run_state, reference_logp=draws.run_state.reference_logp + 1)
    with pytest.raises(bi.ModelError, match="other coordinates"):
        bi.Fit(replace(draws, run_state=state), ()).extend(ess=500)


def test_chains_with_another_block_partition_are_not_continued(monkeypatch, rng):
    data = pd.DataFrame({"y": rng.normal(size=60), "site": np.arange(60) // 6})
    fit = bi.Model("y ~ (1 | site)", data).fit(draws=40, sampler="block_hmc", **OPTIONS)
    monkeypatch.setattr(compiled_model, "MAX_BLOCK_SIZE", 0)
    with pytest.raises(bi.ModelError, match="draws remain valid"):
        fit.extend(draws=60)


@pytest.mark.parametrize("has_flag", [True, False])
def test_the_command_line_resumes_after_an_interrupt(has_flag, monkeypatch, tmp_path, capsys):
    """Without --checkpoint, a terminal asks for the name of the file."""
    monkeypatch.chdir(tmp_path)
    simulate_data().to_csv("data.csv", index=False)
    command = ["fit", "data.csv", "-f", "y ~ x + b", "--conditionals", "linear", "--quiet"]
    command += ["--seed", "1", "--draws", "100"]
    main(command)
    expected = capsys.readouterr().out
    monkeypatch.setattr(sys, "stdin", io.StringIO("run\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    interrupt_after(monkeypatch, 70)
    assert main(command + has_flag * ["--checkpoint", "run.nc"]) == 130
    assert "run.nc" in capsys.readouterr().err
    start_indices = record_start_indices(monkeypatch)
    main([*command, "--checkpoint", "run.nc"])
    assert capsys.readouterr().out == expected
    assert start_indices == [60]


def test_a_model_file_names_its_checkpoint_relative_to_itself(tmp_path, capsys):
    simulate_data().to_csv(tmp_path / "data.csv", index=False)
    lines = ['data = "data.csv"', 'formula = "y ~ x"', 'conditionals = "linear"', "[fit]"]
    (tmp_path / "model.toml").write_text("\n".join([*lines, 'checkpoint = "run.nc"']))
    command = ["fit", str(tmp_path / "model.toml"), "--quiet", "--draws"]
    for draw_count in (20, 40):
        main([*command, str(draw_count)])
        assert bi.load(tmp_path / "run.nc")._draws.shape == (4, draw_count)
    assert main([*command, "60", "--save", str(tmp_path / "run.nc"), "--force"]) == 1
    assert "--save and --checkpoint both name" in capsys.readouterr().err


KILLED_RUN = """
import sys
import pandas as pd
import bayesimp as bi
from bayesimp.inference import compiled_model, run
from bayesimp.io import checkpoints

checkpoints.MIN_INTERVAL_SECONDS = 0
compiled_model.NUTPIE_RESTORE_INTERVAL_RANGE = 30, 30
model = bi.Model("y ~ x + b", pd.read_parquet(sys.argv[1]), conditionals="linear")
model.fit(seed=int(sys.argv[3]), chains=2, draws=10**5, checkpoint=sys.argv[2])
"""


@pytest.mark.slow
def test_a_killed_process_leaves_a_checkpoint_that_continues_exactly(tmp_path):
    path = tmp_path / "run.nc"
    simulate_data().to_parquet(tmp_path / "data.parquet")
    model = build_model()
    seed = model.fit(draws=10, **OPTIONS)._draws.seed
    command = [sys.executable, "-c", KILLED_RUN, tmp_path / "data.parquet", path, str(seed)]
    with subprocess.Popen(command) as process:
        try:
            while not path.exists() and process.poll() is None:
                time.sleep(0.02)
        finally:
            process.kill()
    draw_count = bi.load(path)._draws.parameters.shape[1] + 45
    resumed = model.fit(draws=draw_count, checkpoint=path, **OPTIONS)
    assert_same_draws(resumed, model.fit(draws=draw_count, **OPTIONS))
