"""The keys of a model file, and error messages in terms of its TOML."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.spec.analysis import AnalysisOptions, TippingPointOptions
from bayesimp.spec.equivalents import format_unsupported_name_error
from bayesimp.spec.flags import Flag
from bayesimp.spec.model import ModelOptions
from bayesimp.spec.read_options import LevelOptions, ParsingOptions
from bayesimp.spec.sampling import SamplingOptions
from bayesimp.spec.survey import SurveyOptions
from bayesimp.spec.validation import EXPECTS_TABLE, Expects, Options, Violation
from bayesimp.spec.value_types import ColumnList, FilePath, Text, to_name_list

# The tables whose keys are likely to be written without their heading.
_OPTIONS_BY_HEADING: Mapping[str, type[Options]] = {
    "read": ParsingOptions,
    "fit": SamplingOptions,
    "survey": SurveyOptions,
    "tipping_point": TippingPointOptions,
}
_KeptColumns = Annotated[
    Literal["all"] | list[str],
    Expects(
        'a list of column names, or "all"',
        convert=lambda value: value if value == "all" else to_name_list(value),
    ),
]


@dataclass(frozen=True, kw_only=True, eq=False)
class DataOptions(LevelOptions):
    """Where the data are, and how they are read."""

    dataset: Text | None = None
    data: FilePath | None = None
    columns: Annotated[ColumnList | None, Flag("COLUMN", "the columns to keep (default: all)")] = (
        None
    )
    read: ParsingOptions | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelFileOptions(AnalysisOptions, ModelOptions, DataOptions):
    """Every key of a model file."""

    read_events: ParsingOptions | None = None
    keep_columns: _KeptColumns | None = None
    fit: SamplingOptions | None = None


def validate_settings(settings: Mapping[str, Any]) -> ModelFileOptions:
    """Validate parsed TOML, or flags in the same form."""
    return ModelFileOptions.from_toml(
        settings, lambda violation: ModelError(format_toml_violation(violation))
    )


def format_toml_violation(violation: Violation) -> str:
    names = [part for part in violation.path if isinstance(part, str)]
    *parents, key = names or ["settings"]
    heading = parents[-1] if parents else None
    misplacement = _describe_misplaced_key(key, heading)
    if violation.expected is None:
        kind = f"[{heading}] key" if heading else "key"
        is_model_key = heading in (None, "fit")
        return (
            misplacement
            or (is_model_key and format_unsupported_name_error("argument", key))
            or format_unknown_name_error(kind, key, violation.valid_names)
        )
    subject = f"{key!r} in [{heading}]" if heading else repr(key)
    sentences = [violation.format_requirement(subject, is_toml=True)]
    if violation.expected is EXPECTS_TABLE and not heading:
        sentences.append(f"Write [{key}] above its keys.")
    if heading and isinstance(violation.value, dict) and len(violation.value) == 1:
        sentences.append(f'A name with a dot needs quotes: "{key}.{next(iter(violation.value))}".')
    return " ".join([*sentences, misplacement]).strip()


def _describe_misplaced_key(key: str, heading: str | None) -> str:
    """Say where a known key belongs: TOML puts every line under the last heading above it."""
    valid_headings = [
        name
        for name, options_class in _OPTIONS_BY_HEADING.items()
        if key in options_class.get_keys()
    ]
    is_top_level = key in ModelFileOptions.get_keys()
    if heading in valid_headings or (is_top_level and heading is None):
        return ""
    if is_top_level:
        return f"The key {key!r} belongs above the first [heading], not in [{heading}]."
    return f"The key {key!r} belongs under [{valid_headings[0]}]." if valid_headings else ""
