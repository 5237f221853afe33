"""Atomic file output. Every file that bayesimp writes is opened with `open_atomic`."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from bayesimp.errors import DataError
from bayesimp.io.signal_cleanup import remove_on_termination

# Given an existing file, what replacing it would lose, as a phrase. None if it would lose nothing.
type ConflictFinder = Callable[[Path], str | None]

_REMEDY = "Choose another name, or pass overwrite=True (--force on the command line) to replace it."
_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")


def parse_path(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise DataError(f"Give the path of a file, not {path!r:.60}.")
    return Path(os.path.expanduser(text))


@contextmanager
def open_atomic(
    path: Path, overwrite: bool, find_conflict: ConflictFinder | None = None
) -> Iterator[BinaryIO]:
    """A new file that appears at `path` only once it is complete and on disk.

    Without `overwrite`, an existing file is replaced only if `find_conflict` returns None for it
    and it is unchanged at the end of the write. A file that appears meanwhile is never replaced.
    """
    if not isinstance(overwrite, bool):
        raise DataError(f"overwrite is True or False, not {overwrite!r}.")
    target = Path(os.path.realpath(path))
    temporary_path = target.parent / f".bayesimp-{secrets.token_hex(8)}.tmp"
    try:
        initial_status = _get_status(target)
        if initial_status is not None:
            _check_replaceable(path, initial_status, overwrite, find_conflict)
        with remove_on_termination(temporary_path):
            with _open_temporary(temporary_path, initial_status) as file:
                yield file
            final_status = _get_status(target)
            if overwrite or _is_unchanged(initial_status, final_status):
                os.replace(temporary_path, target)
            elif not _move_exclusive(temporary_path, target):
                raise DataError(
                    f"{path} was created or modified by another writer during this write, and is "
                    f"left as it is. {_REMEDY}"
                )
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror or error}. Choose a writable directory that "
            "exists and has free space."
        ) from error


def _get_status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _check_replaceable(
    path: Path, status: os.stat_result, overwrite: bool, find_conflict: ConflictFinder | None
) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"Cannot write {path}: it is a directory or a device. Name a file.")
    if not os.access(path, os.W_OK):
        raise DataError(f"Cannot write {path}: it is read-only. Choose another name.")
    if overwrite:
        return
    if find_conflict is None:
        raise DataError(f"{path} exists. {_REMEDY}")
    if conflict := find_conflict(path):
        raise DataError(f"{path} exists, and {conflict}. {_REMEDY}")


def _is_unchanged(before: os.stat_result | None, after: os.stat_result | None) -> bool:
    if before is None or after is None:
        return False
    fields = ("st_ino", "st_size", "st_mtime_ns")
    return all(getattr(before, field) == getattr(after, field) for field in fields)


@contextmanager
def _open_temporary(path: Path, replaced: os.stat_result | None) -> Iterator[BinaryIO]:
    """A file whose contents are at `path` and on disk when the block ends without an exception.

    Where the OS has anonymous files, `path` stays empty until then and only shows that a write is
    in progress, so that even SIGKILL leaves no data behind.
    """
    mode = 0o666 if replaced is None else 0o600
    with ExitStack() as stack:
        named_file = stack.enter_context(open(path, "xb", opener=partial(os.open, mode=mode)))
        anonymous = _open_anonymous(path.parent, mode)
        file = named_file if anonymous is None else stack.enter_context(anonymous)
        yield file
        file.flush()
        if file is not named_file and not _link_anonymous(file, path):
            # The file system has anonymous files and no hard links.
            source = file
            file = stack.enter_context(open(path, "xb", opener=partial(os.open, mode=mode)))
            source.seek(0)
            shutil.copyfileobj(source, file)
            file.flush()
        if replaced is not None:
            _copy_permissions(replaced, file.fileno())
        os.fsync(file.fileno())


def _open_anonymous(directory: Path, mode: int) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE"):
        with suppress(OSError):  # not supported by the file system
            return open(os.open(directory, os.O_TMPFILE | os.O_RDWR, mode), "w+b")
    return None


def _link_anonymous(file: BinaryIO, path: Path) -> bool:
    path.unlink()
    try:
        os.link(_DESCRIPTOR_DIRECTORY / str(file.fileno()), path, follow_symlinks=True)
    except OSError:
        return False
    return True


def _copy_permissions(source: os.stat_result, descriptor: int) -> None:
    """If the group cannot be copied, the new group gets no more access than other users had."""
    mode = source.st_mode & 0o777
    if hasattr(os, "fchown"):
        with suppress(OSError):
            os.fchown(descriptor, -1, source.st_gid)
            os.fchown(descriptor, source.st_uid, -1)  # needs root
        if os.fstat(descriptor).st_gid != source.st_gid:
            mode &= 0o707 | (mode & 0o007) << 3
    with suppress(OSError):  # a file system without permissions
        os.fchmod(descriptor, mode)


def _move_exclusive(source: Path, target: Path) -> bool:
    """Give `source` the name `target`, or return False if that exists. `source` may remain."""
    try:
        os.link(source, target)
        return True
    except FileExistsError:
        return False
    except OSError:  # a file system without hard links, such as FAT or some network shares
        pass
    try:
        target.touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        os.replace(source, target)
    except OSError:
        target.unlink()
        raise
    return True
