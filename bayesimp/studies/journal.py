"""The file from which a study resumes: a line of JSON for the study, then one a replication."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bayesimp.errors import DataError, ModelError
from bayesimp.studies.replication import ESTIMATE_COLUMNS, MethodResults

JOURNAL_FORMAT = "bayesimp study 1"
_REMEDY = "Give resume another path, or delete the file to start again."


class Journal:
    """Opens or creates the file. A file with another header is rejected and left unchanged.

    Attributes:
        completed: the results that the file held, by replication index.
    """

    def __init__(self, path: str | os.PathLike[str], fingerprint: dict[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ModelError(f"resume must be a path, such as 'study.jsonl', not {path!r}.")
        self._path = Path(path)
        self._fingerprint = {"format": JOURNAL_FORMAT, **fingerprint}
        self.completed: dict[int, MethodResults] = {}
        with self._translate_os_errors():
            content = self._path.read_bytes() if self._path.exists() else b""
            # A record is committed by its newline. A killed process may leave a partial line.
            *lines, partial_line = content.split(b"\n")
            header = _encode_line(self._fingerprint)
            if not lines and header.startswith(partial_line):
                self._path.write_bytes(header)
                return
            self._check_header(lines[0] if lines else b"")
            self.completed = dict(
                self._parse_record(line, line_number)
                for line_number, line in enumerate(lines[1:], 2)
            )
            if partial_line:
                os.truncate(self._path, len(content) - len(partial_line))

    def append_replication(self, index: int, results: MethodResults) -> None:
        with self._translate_os_errors(), self._path.open("ab") as file:
            file.write(_encode_line({"replication": index, "methods": results}))
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"Cannot keep the study in {self._path}: {error.strerror}. Give resume a file in "
                "a directory that exists and can be written."
            ) from error

    def _check_header(self, line: bytes) -> None:
        try:
            header = json.loads(line)
        except ValueError:
            header = None
        if not isinstance(header, dict) or header.get("format") != JOURNAL_FORMAT:
            raise DataError(f"{self._path} is not the record of a study. {_REMEDY}")
        for key, value in self._fingerprint.items():
            if header.get(key) != value:
                difference = f"it has {key} {header.get(key)}, and this one has {value}"
                if key == "data":
                    difference = "generate or ampute now gives other data for the same seed"
                raise DataError(f"{self._path} is from a different study: {difference}. {_REMEDY}")

    def _parse_record(self, line: bytes, line_number: int) -> tuple[int, MethodResults]:
        shape = len(self._fingerprint["rows"]), len(ESTIMATE_COLUMNS)
        try:
            record = json.loads(line)
            results = {name: record["methods"][name] for name in self._fingerprint["methods"]}
            for result in (result for result in results.values() if "error" not in result):
                result["estimates"] = np.array(result["estimates"], float).reshape(shape).tolist()
                result["converged"] = bool(result["converged"])
            return int(record["replication"]), results
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"Line {line_number} of {self._path} is damaged. Delete that line, and its "
                "replication will run again."
            ) from error


def _encode_line(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
