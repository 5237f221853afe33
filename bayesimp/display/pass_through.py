"""The columns that pass through a model unchanged, as text."""

from bayesimp.errors import format_name_list
from bayesimp.planning.records import PassThrough, Plan
from bayesimp.planning.triage.roles import DECLARED_REASON

MAX_LISTED_NAMES = 12


def describe_pass_through(plan: Plan, name_limit: int = MAX_LISTED_NAMES) -> list[str]:
    """One paragraph, or none if every column is modelled."""
    if not plan.pass_through:
        return []
    entries = format_name_list(map(_format_entry, plan.pass_through), name_limit)
    return [f"Passed through, and not modelled: {entries}."]


def list_pass_through_notices(plan: Plan) -> list[str]:
    """A notice of the missing values that stay missing, unless the user asked for that."""
    incomplete = [
        each for each in plan.pass_through if each.missing_count and each.reason != DECLARED_REASON
    ]
    if not incomplete:
        return []
    entries = format_name_list(map(_format_entry, incomplete), MAX_LISTED_NAMES)
    return [
        f"These columns are not modelled, so their missing values are not imputed: {entries}. "
        f"roles={{{incomplete[0].column!r}: 'pass_through'}} confirms that, and 'variable' models "
        "a column."
    ]


def _format_entry(entry: PassThrough) -> str:
    missing = f"; {entry.missing_count:,} stay missing" if entry.missing_count else ""
    return f"{entry.column} ({entry.reason}{missing})"
