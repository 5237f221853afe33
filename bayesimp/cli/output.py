"""Results on standard output, as text or as one JSON object, and all else on standard error."""

import io
import json
import math
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TextIO


class OutputWriter:
    """Text is printed as it comes, and JSON at the end."""

    def __init__(self, stream: TextIO, as_json: bool, quiet: bool) -> None:
        if isinstance(stream, io.TextIOWrapper):  # an unencodable label must not abort the output
            stream.reconfigure(errors="backslashreplace")
        self._stream = stream
        self._as_json = as_json
        self._quiet = quiet
        self._json_fields: dict[str, Any] = {}
        self._warnings: list[str] = []
        self._has_printed = False

    def write_result(
        self,
        format_text: Callable[[], str],
        build_fields: Callable[[], Mapping[str, Any]],
        json_key: str | None = None,
    ) -> None:
        """Compute only the requested format. In JSON, the fields go under `json_key`, if given."""
        if self._as_json:
            target = self._json_fields.setdefault(json_key, {}) if json_key else self._json_fields
            target.update(build_fields())
        else:
            separator = "\n" if self._has_printed else ""
            self._write_line(separator + format_text())
            self._has_printed = True

    def report_written_file(self, kind: str, path: object, description: str) -> None:
        self.write_result(
            lambda: f"Wrote {description} to {path}.", lambda: {kind: str(path)}, "files"
        )

    def report_progress(self, message: str) -> None:
        if not self._quiet:
            print(message, file=sys.stderr, flush=True)

    def report_warning(self, message: Warning | str, *_: Any, **__: Any) -> None:
        self._warnings.append(_join_lines(str(message)))
        print_to_stderr(f"warning: {message}")

    def report_error(self, message: str) -> None:
        self._json_fields["error"] = _join_lines(message).removeprefix("error: ")
        print_to_stderr(message)

    def flush_json(self) -> None:
        if self._as_json:
            entries = _to_json_value({**self._json_fields, "warnings": self._warnings})
            self._write_line(json.dumps(entries, allow_nan=False, indent=2))

    def _write_line(self, text: str) -> None:
        try:
            print(text, file=self._stream, flush=True)
        except BrokenPipeError:  # a reader such as `head` has exited, but files are still written
            with open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())


def print_to_stderr(message: str) -> None:
    print("bayesimp:", _join_lines(message), file=sys.stderr, flush=True)


def _join_lines(message: str) -> str:
    return " ".join(filter(None, (line.strip() for line in message.splitlines())))


def _to_json_value(value: Any) -> Any:
    """Convert to JSON's types, with null for a number that is not finite."""
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    return _to_json_value(value.item()) if hasattr(value, "item") else str(value)
