"""Where an unfinished run is kept: in a file that the user names, or else in memory.

A checkpoint file is a saved fit with the key "is_checkpoint", which lets a run replace it.
"""

import os
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bayesimp.analysis.notices import warn_user
from bayesimp.data.table import Table
from bayesimp.errors import DataError, ModelError
from bayesimp.inference.settings import SamplerSettings
from bayesimp.io.atomic_write import open_atomic
from bayesimp.io.fit_file.container import open_container, write_container
from bayesimp.io.fit_file.contents import FitContents
from bayesimp.io.fit_file.fit_codec import decode_fit, encode_fit
from bayesimp.io.fit_file.overwrite_conflicts import hash_record
from bayesimp.io.fit_file.redaction import redact_frame, redact_plan
from bayesimp.io.readers.options import FORMATS_BY_SUFFIX
from bayesimp.planning.records import Plan
from bayesimp.posterior import PosteriorDraws

MIN_INTERVAL_SECONDS = 10.0
# The interval is at least this multiple of the time that the last checkpoint took.
INTERVAL_PER_WRITE_TIME = 30
MAX_INTERRUPTED_RUNS = 3
UNFINISHED_PROBLEM = (
    "This is the checkpoint of an unfinished run, whose convergence has not been assessed. Call "
    "extend() to finish it."
)

# The argument of `Model.fit` behind each setting that changes the chains, not only their length.
_CHAIN_ARGUMENTS = {
    "seed": "seed",
    "chains": "chains",
    "tune": "tune",
    "is_tune_explicit": "tune",
    "device": "device",
    "hamiltonian_kernel": "sampler",
    "gibbs_scope": "sampler",
}

# The most recent last. They belong to the process, because a rerun cell builds a new `Model`.
interrupted_runs = deque[PosteriorDraws](maxlen=MAX_INTERRUPTED_RUNS)


def _hash_model(plan: Plan, table: Table) -> str:
    return hash_record([redact_plan(plan), table, table.source])


class CheckpointStore:
    """For a run of `plan` on `table`. Unless `is_seed_explicit`, it accepts a run with any seed."""

    def __init__(
        self, plan: Plan, table: Table, settings: SamplerSettings, is_seed_explicit: bool
    ) -> None:
        self._plan = plan
        self._table = table
        self._settings = settings
        self._is_seed_explicit = is_seed_explicit
        self._snapshot: PosteriorDraws | None = None

    def load_snapshot(self) -> PosteriorDraws | None:
        """The interrupted run, if continuing it gives exactly the draws of a new run."""
        for draws in reversed(interrupted_runs):
            assert draws.run_state is not None
            stored = draws.run_state.settings
            is_same_target = replace(stored, seed=self._settings.seed) == self._settings
            is_later_target = self._settings.initial_draws >= draws.parameters.shape[1]
            if (is_same_target or is_later_target) and self._describe_mismatch(draws) is None:
                self._snapshot = draws
                return draws
        return None

    def is_due(self) -> bool:
        return False

    def save_snapshot(self, draws: PosteriorDraws) -> None:
        self._discard_snapshot()
        self._snapshot = draws
        interrupted_runs.append(draws)

    def save_result(self, draws: PosteriorDraws, problems: Sequence[str]) -> None:
        self._discard_snapshot()

    def describe_snapshot(self) -> str | None:
        """Say what is kept after an interrupt, if anything."""
        if self._snapshot is None:
            return None
        return (
            f"The first {self._snapshot.parameters.shape[1]:,} draws of each chain are kept in "
            "memory. Repeat the call to continue from them."
        )

    @cached_property
    def _model_hash(self) -> str:
        return _hash_model(self._plan, self._table)

    def _discard_snapshot(self) -> None:
        with suppress(ValueError):  # not in the deque
            interrupted_runs.remove(self._snapshot)  # type: ignore[arg-type]

    def _describe_mismatch(self, draws: PosteriorDraws) -> str | None:
        assert draws.run_state is not None
        stored = draws.run_state.settings
        for field, argument in _CHAIN_ARGUMENTS.items():
            is_compared = field != "seed" or self._is_seed_explicit
            if is_compared and getattr(stored, field) != getattr(self._settings, field):
                return f"another value of {argument}"
        if _hash_model(draws.joint.plan, draws.table) != self._model_hash:
            return "another model or other data, or another version of bayesimp"
        return None


class FileCheckpointStore(CheckpointStore):
    """Writes `path` at intervals. If a write fails, the snapshot is kept in memory."""

    def __init__(
        self,
        path: Path,
        plan: Plan,
        table: Table,
        settings: SamplerSettings,
        is_seed_explicit: bool,
    ) -> None:
        super().__init__(plan, table, settings, is_seed_explicit)
        self._path = path
        self._file_version = _get_file_version(path)
        self._saved_draw_count = 0
        self._due_time = time.monotonic() + MIN_INTERVAL_SECONDS
        self._start_time: float | None = None
        self._has_failed = False

    def load_snapshot(self) -> PosteriorDraws | None:
        """The run in the file, or else any in memory. A file of another run is an error."""
        path = self._path
        _check_path(path)
        if self._file_version is None:
            return super().load_snapshot()
        with open_container(path) as (_, tree):
            if not tree.get("is_checkpoint"):
                raise DataError(
                    f"{path} is a saved fit, which a checkpoint must not replace. Choose another "
                    "name for checkpoint, or continue it with bi.load(...).extend()."
                )
            draws = decode_fit(tree).draws
            mismatch = self._describe_mismatch(draws)
        if mismatch is not None:
            raise ModelError(
                f"{path} is the checkpoint of a run with {mismatch}. Repeat the call that wrote "
                "it, continue it with bi.load(...).extend(), or choose another name for checkpoint."
            )
        self._saved_draw_count = draws.parameters.shape[1]
        return draws

    def is_due(self) -> bool:
        """The caller then takes a snapshot, whose time counts towards that of the write."""
        now = time.monotonic()
        self._start_time = now if now >= self._due_time else None
        return self._start_time is not None

    def save_snapshot(self, draws: PosteriorDraws) -> None:
        start_time = self._start_time or time.monotonic()
        if self._write_file(draws, (UNFINISHED_PROBLEM,)):
            self._discard_snapshot()
            self._snapshot = None
        else:
            super().save_snapshot(draws)
        now = time.monotonic()
        write_time = now - start_time
        self._due_time = now + max(MIN_INTERVAL_SECONDS, INTERVAL_PER_WRITE_TIME * write_time)

    def save_result(self, draws: PosteriorDraws, problems: Sequence[str]) -> None:
        self._write_file(draws, problems)
        super().save_result(draws, problems)

    def describe_snapshot(self) -> str | None:
        if self._saved_draw_count == 0:
            return super().describe_snapshot()
        return (
            f"The first {self._saved_draw_count:,} draws of each chain are in {self._path}. Repeat "
            "the call to continue from them."
        )

    def _write_file(self, draws: PosteriorDraws, problems: Sequence[str]) -> bool:
        """A failure does not end the run, and only the first is reported."""
        try:
            write_checkpoint(self._path, draws, problems, self._file_version)
        except DataError as error:
            if not self._has_failed:
                warn_user(f"The run continues without a checkpoint. {error}")
            self._has_failed = True
            return False
        self._file_version = _get_file_version(self._path)
        self._saved_draw_count = draws.parameters.shape[1]
        return True


def write_checkpoint(
    path: Path,
    draws: PosteriorDraws,
    problems: Sequence[str] = (UNFINISHED_PROBLEM,),
    replaced_version: tuple[int, ...] | None = None,
) -> None:
    """Write the modelled columns and `draws`. Only a file in `replaced_version` is replaced."""

    def find_conflict(existing: Path) -> str | None:
        is_unchanged = _get_file_version(existing) == replaced_version
        return None if is_unchanged else "is not this run's last checkpoint"

    frame, notices = redact_frame(draws.joint, None)
    tree = encode_fit(FitContents(draws, None, tuple(problems), tuple(notices)), frame)
    with open_atomic(path, False, find_conflict) as file:
        write_container(file, tree | {"is_checkpoint": True}, {})


def _get_file_version(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _check_path(path: Path) -> None:
    if path.suffix.lower() in FORMATS_BY_SUFFIX:
        raise DataError(f"checkpoint names a table, {path}. End the name in .nc.")
    try:
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror}. Choose a writable directory that exists."
        ) from None
