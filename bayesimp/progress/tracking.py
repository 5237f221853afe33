"""The progress of the running public call. Any layer reports it, for `progress.display`."""

import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

ENVIRONMENT_VARIABLE = "BAYESIMP_PROGRESS"
COMPILE_NOTICE_SECONDS = 2


class StepCount(NamedTuple):
    completed: int
    total: int
    unit: str
    status: str = ""


@dataclass
class Activity:
    """A public call. `stage` names its current part, and `count` is that of its current loop."""

    stage: str
    count: StepCount | None = None
    on_count: Callable[[], None] = lambda: None


# Worker threads do not inherit this, so only the calling thread reports.
CURRENT_ACTIVITY = ContextVar[Activity | None]("current_activity", default=None)


def is_progress_enabled() -> bool:
    return os.environ.get(ENVIRONMENT_VARIABLE) != "0"


def report_count(completed: int, total: int, unit: str, status: str = "") -> None:
    if activity := CURRENT_ACTIVITY.get():
        activity.count = StepCount(completed, total, unit, status)
        activity.on_count()


@contextmanager
def report_stage(stage: str) -> Iterator[None]:
    """Name the work in the body. Afterwards the previous stage and its count apply again."""
    activity = CURRENT_ACTIVITY.get() or Activity(stage)
    previous = activity.stage, activity.count
    activity.stage = stage
    activity.count = None
    try:
        yield
    finally:
        activity.stage, activity.count = previous


@contextmanager
def suppress_progress() -> Iterator[None]:
    """Discard what the body reports, and keep the calls in it from showing their own progress."""
    token = CURRENT_ACTIVITY.set(Activity(""))
    try:
        yield
    finally:
        CURRENT_ACTIVITY.reset(token)


def track_items[T](items: Collection[T], unit: str) -> Iterator[T]:
    """Yield `items` and report their count, unless an enclosing loop reports its own."""
    activity = CURRENT_ACTIVITY.get()
    if activity is None or activity.count is not None:
        yield from items
        return
    try:
        for index, item in enumerate(items):
            activity.count = StepCount(index, len(items), unit)
            yield item
    finally:
        activity.count = None


@contextmanager
def report_compilation(description: str) -> Iterator[None]:
    """Print what the body compiles, if it lasts for over `COMPILE_NOTICE_SECONDS`.

    This applies under a call's `progress=False` too, since the wait would look like a hang.
    """
    if not is_progress_enabled():
        yield
        return
    stream = sys.stderr
    timer = threading.Timer(
        COMPILE_NOTICE_SECONDS, lambda: print(f"Compiling {description}.", file=stream, flush=True)
    )
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
