"""Showing the progress of any public call that lasts longer than `DELAY_SECONDS`."""

import contextvars
import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bayesimp.errors import ModelError
from bayesimp.progress.tracking import (
    CURRENT_ACTIVITY,
    ENVIRONMENT_VARIABLE,
    Activity,
    is_progress_enabled,
)

DELAY_SECONDS = 2.0
REFRESH_SECONDS = 0.25
LOG_INTERVAL_SECONDS = 5

# Held by the one display that writes, if calls run in several threads.
_output_lock = threading.Lock()


def set_progress(enabled: bool) -> None:
    """Turn the progress output of every call on or off, for this process and its workers.

    By default, a call that lasts over two seconds shows its progress on standard error. The
    environment variable ``BAYESIMP_PROGRESS=0`` also turns that off.

    Parameters
    ----------
    enabled : bool
        Whether to show progress.

    Raises
    ------
    ModelError
        If `enabled` is not True or False.

    Examples
    --------
    >>> import bayesimp as bi
    >>> bi.set_progress(False)
    >>> fit = bi.Model("Temp ~ Wind", bi.datasets.airquality()).fit(seed=1)
    >>> bi.set_progress(True)
    """
    if not isinstance(enabled, bool):
        raise ModelError(f"enabled must be True or False, not {enabled!r:.60}.")
    os.environ[ENVIRONMENT_VARIABLE] = str(int(enabled))


class _ProgressDisplay:
    """A bar in a terminal, one line in a notebook, and otherwise periodic log lines."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._stream = sys.stderr
        self._start_time = time.monotonic()
        self._last_log_time = -float("inf")
        self._refresh_lock = threading.Lock()
        self._is_closed = threading.Event()
        self._console: Any = None
        self._bar: Any = None
        self._notebook_handle: Any = None

    def refresh_until_closed(self) -> None:
        timeout = DELAY_SECONDS
        while not self._is_closed.wait(timeout):
            self.refresh_output()
            timeout = REFRESH_SECONDS

    def refresh_output(self) -> None:
        """A closed stream ends the output, and not the call."""
        from rich.console import Console

        with self._refresh_lock, suppress(OSError, ValueError):
            if self._is_closed.is_set():
                return
            if self._console is None:
                if not _output_lock.acquire(blocking=False):
                    return
                self._console = Console(file=self._stream)
            if self._console.is_jupyter:
                self._update_notebook(self._format_line())
            elif self._console.is_terminal:
                self._update_bar()
            elif time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS:
                self._last_log_time = time.monotonic()
                print(self._format_line(), file=self._stream, flush=True)

    def close(self) -> None:
        self._is_closed.set()
        with self._refresh_lock, suppress(OSError, ValueError):
            if self._console is not None:
                _output_lock.release()
            if self._bar is not None:
                self._bar.stop()
            if self._notebook_handle is not None:
                self._update_notebook("")

    def _format_details(self) -> str:
        elapsed = f"{time.monotonic() - self._start_time:,.0f} s"
        if (count := self._activity.count) is None:
            return elapsed
        steps = f"{count.completed:,} of {count.total:,} {count.unit} {count.status}"
        return f"{steps.strip()}, {elapsed}"

    def _format_line(self) -> str:
        return f"{self._activity.stage}: {self._format_details()}"

    def _update_bar(self) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        count = self._activity.count
        if self._bar is None:
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TextColumn("{task.fields[details]}", markup=False),
                console=self._console,
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
            )
            self._bar.add_task("", details="")
            self._bar.start()
        task = self._bar.tasks[0]
        task.total = count and count.total  # None gives a pulsing bar
        self._bar.update(
            task.id,
            description=self._activity.stage,
            completed=count.completed if count else 0,
            details=self._format_details(),
            refresh=True,
        )

    def _update_notebook(self, line: str) -> None:
        """One line that is rewritten in place, since a bar there would need ipywidgets."""
        from IPython.display import display

        if self._notebook_handle is None:
            self._notebook_handle = display({"text/plain": line}, raw=True, display_id=True)
        else:
            self._notebook_handle.update({"text/plain": line}, raw=True)


@contextmanager
def show_progress(task: str, is_enabled: bool = True, is_immediate: bool = False) -> Iterator[None]:
    """Show what the body reports to `tracking`. Of nested calls, the outermost decides.

    If `is_immediate`, each `report_count` is shown without waiting for `DELAY_SECONDS`.
    """
    if CURRENT_ACTIVITY.get() is not None:
        yield
        return
    activity = Activity(task)
    display = _ProgressDisplay(activity)
    token = CURRENT_ACTIVITY.set(activity)

    try:
        if is_enabled and is_progress_enabled():
            if is_immediate:
                activity.on_count = display.refresh_output
            # A notebook finds the cell of an output through the context.
            context = contextvars.copy_context()
            threading.Thread(
                target=display.refresh_until_closed, daemon=True, context=context
            ).start()
        yield
    finally:
        CURRENT_ACTIVITY.reset(token)
        display.close()


def add_progress[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function with `show_progress`."""
    name = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @functools.wraps(function)
    def call_with_progress(*arguments: P.args, **keywords: P.kwargs) -> R:
        with show_progress(f"Running {name}"):
            return function(*arguments, **keywords)

    return call_with_progress


def add_method_progress[T](cls: type[T]) -> type[T]:
    """Apply `add_progress` to each public method that has no `progress` parameter of its own."""
    for name, member in list(vars(cls).items()):
        if name.startswith("_"):
            continue
        if isinstance(member, functools.cached_property):
            member.func = add_progress(member.func)
        elif isinstance(member, property) and member.fget is not None:
            setattr(cls, name, member.getter(add_progress(member.fget)))
        elif (
            inspect.isfunction(member)
            and "progress" not in inspect.unwrap(member).__code__.co_varnames
        ):
            setattr(cls, name, add_progress(member))
    return cls
