"""No write replaces a file that holds something else, or leaves a temporary file of row data."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from saved_fits import archive

import bayesimp as bi
from bayesimp.io.atomic_write import open_atomic

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")


def load_fit(kind="plain"):
    return bi.load(archive.get_directory(1) / f"{kind}.nc")


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(params=["native", "no hard links", "no anonymous files", "neither"])
def file_system(request, monkeypatch):
    def refuse_link(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param in ("no hard links", "neither"):
        monkeypatch.setattr(os, "link", refuse_link)
    if request.param in ("no anonymous files", "neither"):
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


@pytest.mark.usefixtures("file_system")
class TestOpenAtomic:
    def test_creates_and_replaces(self, tmp_path):
        for content, overwrite in [(b"first", False), (b"second", True)]:
            with open_atomic(tmp_path / "a", overwrite) as file:
                file.write(content)
            assert read_directory(tmp_path) == {"a": content}

    @pytest.mark.parametrize("exists", [False, True])
    def test_preserves_the_file_of_a_concurrent_writer(self, tmp_path, exists):
        path = tmp_path / "a"
        if exists:
            path.write_bytes(b"replaceable")
        with (
            pytest.raises(bi.DataError, match=r"another writer.*overwrite=True"),
            open_atomic(path, False, lambda _: None) as file,
        ):
            file.write(b"ours")
            path.write_bytes(b"theirs")
        assert read_directory(tmp_path) == {"a": b"theirs"}

    @posix_only
    @pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
    def test_replacement_is_private_until_it_takes_the_old_permissions(self, tmp_path, mode):
        path = tmp_path / "a"
        path.touch()
        path.chmod(mode)
        with open_atomic(path, True) as file:
            assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
        assert path.stat().st_mode & 0o777 == mode

    @posix_only
    @pytest.mark.parametrize("umask", [0o077, 0o002])
    def test_new_file_follows_the_umask(self, tmp_path, umask):
        previous_umask = os.umask(umask)
        try:
            with open_atomic(tmp_path / "a", False):
                pass
        finally:
            os.umask(previous_umask)
        assert (tmp_path / "a").stat().st_mode & 0o777 == 0o666 & ~umask


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root to set a group")
@pytest.mark.parametrize("can_chown", [True, False])
def test_group_access_does_not_pass_to_another_group(tmp_path, monkeypatch, can_chown):
    path = tmp_path / "a"
    path.touch()
    path.chmod(0o660)
    os.chown(path, -1, 12345)
    if not can_chown:
        monkeypatch.setattr(os, "fchown", lambda *_: None)
    with open_atomic(path, True):
        pass
    status = path.stat()
    expected = (12345, 0o660) if can_chown else (os.getegid(), 0o600)
    assert (status.st_gid, status.st_mode & 0o777) == expected


WRITER_SCRIPT = """
import os, signal, sys
from pathlib import Path
from bayesimp.io.atomic_write import open_atomic

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it
{setup}
with open_atomic(Path("a.csv"), True) as file:
    file.write(b"row data")
    file.flush()
    signal.raise_signal(signal.{name})
"""


def run_writer(directory, name, setup=""):
    (directory / "a.csv").write_bytes(b"old")
    script = WRITER_SCRIPT.format(name=name, setup=setup)
    return subprocess.run([sys.executable, "-c", script], cwd=directory).returncode


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("setup", ["", "vars(os).pop('O_TMPFILE', None)"])
def test_termination_signal_leaves_no_temporary_file(tmp_path, name, setup):
    assert run_writer(tmp_path, name, setup) == -getattr(signal, name)
    assert read_directory(tmp_path) == {"a.csv": b"old"}


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs anonymous files")
def test_sigkill_leaves_no_row_data(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except OSError:
        pytest.skip("the file system has no anonymous files")
    assert run_writer(tmp_path, "SIGKILL") == -signal.SIGKILL
    assert b"".join(read_directory(tmp_path).values()) == b"old"


@posix_only
@pytest.mark.parametrize(
    ("handler", "status", "content"),
    [("lambda *_: sys.exit(7)", 7, b"old"), ("signal.SIG_IGN", 0, b"row data")],
)
def test_user_signal_handler_stays_in_effect(tmp_path, handler, status, content):
    assert run_writer(tmp_path, "SIGTERM", f"signal.signal(signal.SIGTERM, {handler})") == status
    assert read_directory(tmp_path) == {"a.csv": content}


def test_signal_handlers_are_restored(tmp_path):
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with open_atomic(tmp_path / "a", False):
            assert signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_save_works_in_a_worker_thread(tmp_path):
    fit = load_fit()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(fit.save, tmp_path / "fit.nc").result()
    assert str(bi.load(tmp_path / "fit.nc")) == str(fit)


@pytest.mark.filterwarnings("ignore:The long form")
@pytest.mark.parametrize("kind", archive.read_numbers(1))
def test_save_replaces_the_same_fit_with_as_many_or_more_columns(tmp_path, kind):
    fit = load_fit(kind)
    for keep_columns in (None, None, "all", "all"):
        fit.save(tmp_path / "fit.nc", keep_columns=keep_columns)
    assert bi.load(tmp_path / "fit.nc").to_long(1).equals(fit.to_long(1))


@pytest.mark.filterwarnings("ignore::bayesimp.ConvergenceWarning")
def test_save_replaces_another_run_of_the_same_model_and_data_only(tmp_path):
    def fit_model(data, seed):
        model = bi.Model("Ozone ~ Wind", data, conditionals="linear")
        return model.fit(seed=seed, chains=2, draws=30, progress=False)

    data, path = bi.datasets.airquality(), tmp_path / "fit.nc"
    fit_model(data, seed=1).save(path)
    rerun = fit_model(data, seed=2)
    rerun.save(path)
    with pytest.raises(bi.DataError, match="other data"):
        fit_model(data.assign(Wind=data["Wind"].to_numpy()[::-1]), seed=2).save(path)
    assert str(bi.load(path)) == str(rerun)


def truncate_draws(fit):
    draws = fit._draws
    short = replace(
        draws,
        parameters=draws.parameters[:, :10],
        random_effects=draws.random_effects[:, :10],
        cells={name: replace(c, values=c.values[:, :10]) for name, c in draws.cells.items()},
        statistics={name: values[:, :10] for name, values in draws.statistics.items()},
    )
    return bi.Fit(short, [])


@pytest.mark.parametrize(
    ("make_fit", "keep_columns", "message"),
    [
        (lambda _: load_fit("survival"), "all", "another model"),
        (lambda fit: fit.sensitivity({"x": 1}), "all", "other deltas"),
        (lambda fit: fit, None, "keep_columns"),
        (lambda fit: fit, ["notes"], "keep_columns"),
        (lambda fit: fit, ["patient"], "keep_columns"),
        (lambda fit: bi.Fit(fit._draws, ["R-hat is 1.5."]), "all", "converged"),
        (truncate_draws, "all", "120 draws, against 20"),
    ],
)
def test_save_needs_overwrite_if_something_would_be_lost(tmp_path, make_fit, keep_columns, message):
    old, path = bi.Fit(load_fit()._draws, []), tmp_path / "fit.nc"
    old.save(path, keep_columns=["patient", "notes"])
    before, new = read_directory(tmp_path), make_fit(old)
    with pytest.raises(bi.DataError, match=f"{message}.*overwrite=True"):
        new.save(path, keep_columns=keep_columns)
    assert read_directory(tmp_path) == before
    new.save(path, keep_columns=keep_columns, overwrite=True)
    assert read_directory(tmp_path) != before


@pytest.mark.slow
def test_report_replaces_only_an_unedited_report_of_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "bayesimp.display.report.writer._compute_or_explain", lambda _: "Not computed."
    )
    monkeypatch.setattr(
        "bayesimp.display.report.writer.render_report", lambda _, title: f"<h1>{title}</h1>"
    )
    fit, path = load_fit(), tmp_path / "report.html"
    fit.report(path, title="First")
    fit.report(path, title="Second")
    original = path.read_bytes()
    assert b"Second" in original
    with pytest.raises(bi.DataError, match="another model"):
        load_fit("survival").report(path)
    for edited in (original.replace(b"Second", b"Edited"), original + b"<p>Methods</p>"):
        path.write_bytes(edited)
        with pytest.raises(bi.DataError, match=r"unedited report.*overwrite=True"):
            fit.report(path)
        assert path.read_bytes() == edited
    fit.report(path, title="Second", overwrite=True)
    assert path.read_bytes() == original
