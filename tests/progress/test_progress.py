"""Long calls show their progress, and quick ones print nothing."""

import inspect
import sys
import threading

import pytest

import bayesimp as bi
from bayesimp.numerics.threads import map_in_threads
from bayesimp.progress import display, tracking


@pytest.fixture(scope="module")
def fit():
    model = bi.Model("Ozone ~ Solar.R", bi.datasets.airquality(), conditionals="linear")
    return model.fit(seed=1, ess=200, progress=False)


@pytest.fixture
def wait_for_output(monkeypatch):
    """Make every call count as long. The function blocks until the display has been refreshed."""
    monkeypatch.setenv(tracking.ENVIRONMENT_VARIABLE, "1")
    for name in ("DELAY_SECONDS", "REFRESH_SECONDS", "LOG_INTERVAL_SECONDS"):
        monkeypatch.setattr(display, name, 0.001)
    refreshes = threading.Condition()
    refresh_output = display._ProgressDisplay.refresh_output

    def refresh_and_notify(self):
        refresh_output(self)
        with refreshes:
            refreshes.notify_all()

    def wait_for_refresh(timeout=30):
        with refreshes:
            # The first may have begun before this call.
            return refreshes.wait(timeout) and refreshes.wait(timeout)

    monkeypatch.setattr(display._ProgressDisplay, "refresh_output", refresh_and_notify)
    return wait_for_refresh


def create_slow_statistic(wait):
    pending_waits = [wait]

    def compute_mean(frame):
        if pending_waits:
            pending_waits.pop()()
        return frame["Ozone"].mean()

    return compute_mean


def test_a_quick_call_is_silent(fit, capsys):
    fit.summary()
    fit.imputations(2)
    assert capsys.readouterr() == ("", "")


def test_a_long_call_shows_its_name_and_count(fit, wait_for_output, capsys):
    fit.statistic(create_slow_statistic(wait_for_output), m=12)
    output, errors = capsys.readouterr()
    assert output == ""
    assert "Running statistic: 0 of 12 data sets, " in errors


def test_progress_can_be_turned_off(fit, wait_for_output, capsys):
    bi.set_progress(False)
    fit.statistic(create_slow_statistic(lambda: wait_for_output(0.05)), m=12)
    fit.extend(ess=300)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(bi.ModelError, match="True or False"):
        bi.set_progress("off")


def test_the_outermost_call_and_loop_are_shown(wait_for_output, capsys):
    with display.show_progress("Outer"):
        for _ in tracking.track_items("ab", "letters"):
            with display.show_progress("Inner"):
                map_in_threads(lambda _: wait_for_output(), range(3))
    errors = capsys.readouterr().err
    assert "Outer: 1 of 2 letters" in errors
    assert "Inner" not in errors
    assert "batches" not in errors


def test_a_terminal_gets_a_bar_that_an_error_removes(wait_for_output, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    stream = sys.stderr

    @display.add_progress
    def raise_error():
        for _ in tracking.track_items([0], "[bold]items"):
            wait_for_output()
            raise bi.ModelError

    with pytest.raises(bi.ModelError):
        raise_error()
    errors = capsys.readouterr().err
    assert "0 of 1 [bold]items" in errors
    assert errors.count("\x1b[?25l") == errors.count("\x1b[?25h") == 1  # hide and show the cursor
    assert sys.stderr is stream
    assert not display._output_lock.locked()


@pytest.mark.parametrize("cls", [bi.Model, bi.Fit, bi.ShiftedFit, bi.TippingPoint, bi.Study])
def test_every_public_method_has_progress(cls):
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and "progress" not in inspect.signature(method).parameters:
            assert method.__code__.co_name == "call_with_progress", name
