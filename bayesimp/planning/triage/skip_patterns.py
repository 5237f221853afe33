"""Detection of skip patterns: a follow-up that is empty or constant at some values of a filter.

The data cannot tell a skipped question from planned missingness, since both leave cells empty.
The filter's name and labels decide between them, and any doubt counts as `unclear`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import gammaln

from bayesimp.data.column_kinds import to_snake_case
from bayesimp.data.table import format_number_label

type Verdict = Literal["skip", "planned", "unclear"]
type Cells = tuple[str | float, ...]

MAX_FILTER_LEVELS = 12
MAX_FILTER_COUNT = 3  # of one follow-up
MIN_SKIPPED_ROWS = 8
# The probability of any false pattern in a table whose missingness is completely at random.
FAMILYWISE_LEVEL = 1e-3
# A level joins a pattern if its own rows would all agree by chance less often than this.
MAX_LEVEL_PROBABILITY = 0.05
# A threshold is tested in this many rows on each side.
THRESHOLD_WINDOW = 40
# Unlike in the tail of a smooth dependence, the rows next to it have most of the full answer rate.
EDGE_WINDOW = 15
MIN_EDGE_RATIO = 0.7
# A constant other than zero or "no" counts in a follow-up with at least this many values.
MIN_VALUES_BESIDE_CONSTANT = 6
# A skipped question is answered in at least this fraction of the rows to which it applies.
MIN_RESPONSE_RATE = 0.4
# The fraction of skipped rows that may have an answer, in a pattern that is still reported.
MAX_EXCEPTION_FRACTION = 0.05

_NEGATIVE_LABEL_PATTERN = re.compile(
    r"(\d+\W+)?(no|n|false|never|none|nein|non|nee|inactive|retired|unemployed|unmarried|single"
    r"|abstainer|nonsmoker|(no|not|non|never|ex|former)\W.*|former)",
    re.IGNORECASE,
)
# The patterns of names match snake case.
_DESIGN_NAME_PATTERN = re.compile(
    r"(^|_)(site|cent(er|re)|clinic|hospital|country|region|study|survey|wave|round|cycle|year"
    r"|month|week|day|time|visit|source|src|form|version|booklet|ballot|module|mode|web|arm|trt"
    r"|treat\w*|group|cohort|batch|response)\d*(_|$)"
)
_INCLUSION_NAME_PATTERN = re.compile(
    r"(^|_)(phase\w*|trial|(sub)?sampl\w*|substudy|subcohort|selected|measured|tested|examined"
    r"|assessed|observed|recorded|available|missing|randomi\w*|drop\w*|withdr\w*|lost|complet\w*"
    r"|respond\w*|attend\w*|follow\w*|consent\w*|particip\w*|enrol\w*|valid\w*)\d*(_|$)"
)
# These may say that a value was collected, or that the event in question happened.
_COLLECTION_NAME_PATTERN = re.compile(
    r"(^|_)(done|drawn?|taken|obtained|collected|known|obs|present|returned|seen|finished|retained"
    r"|screen\w*|genotyped|sequenced|interview\w*|labs?|blood|exam|fast(ed|ing)|scan\w*|weighed"
    r"|linked|included|contacted|reached|answered|reported|data)\d*(_|$)|^(r|flag|ind)\d*$"
)
_QUESTION_NAME_PATTERN = re.compile(
    r"(^|_)(ever|any|has|had|owns?|uses?)(_|$)|smok|drink|employ|work|job|married|partner|pregnan"
    r"|child|kids|parent|insur|vot(e|ed|er)$|driv|own(er|s)|dea(d|th)|died|transplant|surgery"
    r"|diagnos|admitted|accident|alive|surviv"
)
_SEX_NAME_PATTERN = re.compile(r"(^|_)(sex|gender|female|male|woman)(_|$)")


@dataclass(frozen=True, eq=False)
class EncodedColumn:
    """`values` are as a table holds them, with NaN in the cells of `not_applicable_mask`."""

    values: np.ndarray
    levels: tuple[str, ...] = ()
    not_applicable_mask: np.ndarray | None = None

    @cached_property
    def distinct(self) -> np.ndarray:
        return np.unique(self.values[~np.isnan(self.values)])

    @cached_property
    def codes(self) -> np.ndarray:
        """Each cell's index in `distinct`, or -1."""
        return np.where(np.isnan(self.values), -1, np.searchsorted(self.distinct, self.values))

    def get_cell(self, value: float) -> str | float:
        """A level's label, or a number."""
        if self.levels:
            return self.levels[int(value)]
        return int(value) if float(value).is_integer() else float(value)

    def count_levels(self, mask: np.ndarray) -> np.ndarray:
        """The number of rows in `mask` that have each value of `distinct`."""
        return np.bincount(self.codes[mask] + 1, None, len(self.distinct) + 1)[1:]

    def split_levels(self, mask: np.ndarray) -> tuple[Cells, Cells]:
        """The values of `distinct` inside and outside `mask`, as cells."""
        cells = np.array([*map(self.get_cell, self.distinct)], object)
        return tuple(cells[mask]), tuple(cells[~mask])

    def is_negative(self, value: float) -> bool:
        """Whether `value` is zero, or an answer such as "no" or "never"."""
        cell = self.get_cell(value)
        if isinstance(cell, str):
            return cell == "0" or bool(_NEGATIVE_LABEL_PATTERN.fullmatch(cell.strip()))
        return cell == 0 == self.distinct[0]


@dataclass(frozen=True, eq=False)
class SkipPattern:
    """`column` is `constant`, or else has no answer, in the rows of `mask`.

    Those are the rows in which `filter_column` is one of `skipped` and none of `applicable` or,
    with a `threshold` such as (">=", 18), fails that comparison. `exception_count` of them have
    an answer nonetheless.
    """

    column: str
    filter_column: str
    skipped: Cells
    applicable: Cells
    threshold: tuple[str, float] | None
    constant: str | float | None
    mask: np.ndarray
    verdict: Verdict
    exception_count: int = 0

    def describe_rows(self) -> str:
        if self.threshold and not self.skipped:
            comparison, limit = self.threshold
            side = "below" if comparison == ">=" else "above"
            where = f"{side} {format_number_label(limit)}"
        else:
            where = " or ".join(map(str, self.skipped))
        state = "has no answer" if self.constant is None else f"is only {self.constant!r}"
        exceptions = f"all but {self.exception_count:,} of " if self.exception_count else ""
        return (
            f"{self.column!r} {state} in {exceptions}the {self.mask.sum():,} rows where "
            f"{self.filter_column} is {where}"
        )

    def is_evident_in_clusters(self, follow_up: pd.Series, codes: np.ndarray) -> bool:
        """Whether the pattern is no coincidence, if it covers whole clusters such as subjects."""
        sizes = np.bincount(codes)
        skipped_sizes = np.bincount(codes, self.mask)
        if ((skipped_sizes > 0) & (skipped_sizes < sizes)).any() or self.exception_count:
            return True
        is_state = (follow_up.isna() | follow_up.isin([self.constant])).to_numpy() | self.mask
        state_count = int((np.bincount(codes, is_state) == sizes).sum())
        logp = _compute_log_chance(len(sizes), state_count, int((skipped_sizes > 0).sum()))
        return bool(logp < np.log(FAMILYWISE_LEVEL))


def is_question_name(name: str) -> bool:
    """Whether `name` is that of a question by which follow-ups are often skipped."""
    words = to_snake_case(name)
    return bool(_QUESTION_NAME_PATTERN.search(words) or _SEX_NAME_PATTERN.search(words))


def find_skip_patterns(
    columns: Mapping[str, EncodedColumn], follow_ups: Sequence[str]
) -> list[SkipPattern]:
    """The patterns of each of `follow_ups`, with any of `columns` as a filter.

    A follow-up's first filter explains most rows, and each further one is sought in the rest.
    """
    if not follow_ups:
        return []
    search = _FilterSearch(columns, len(follow_ups))
    patterns = []
    for name in follow_ups:
        is_remaining = np.ones(len(columns[name].values), bool)
        first: SkipPattern | None = None
        for _ in range(MAX_FILTER_COUNT):
            candidates = [
                pattern
                for pattern in search.iter_patterns(name, is_remaining)
                if first is None or pattern.constant == first.constant
            ]
            if not candidates:
                break
            best = max(candidates, key=lambda pattern: _rank_pattern(pattern, is_remaining))
            first = first or best
            patterns.append(best)
            is_remaining &= ~best.mask
        if not any(each.verdict == "skip" for each in patterns if each.column == name):
            inexact = search.iter_inexact_patterns(name, is_remaining)
            patterns += sorted(inexact, key=lambda pattern: -pattern.mask.sum())[:1]
    return patterns


def _rank_pattern(pattern: SkipPattern, is_remaining: np.ndarray) -> tuple[int, int, bool]:
    """Of two filters of the same rows, a design variable is the safer explanation."""
    priority = ("unclear", "skip", "planned").index(pattern.verdict)
    return int((pattern.mask & is_remaining).sum()), priority, pattern.threshold is None


class _FilterSearch:
    """Tests the levels of each discrete filter, and the two ends of each other quantity."""

    def __init__(self, columns: Mapping[str, EncodedColumn], follow_up_count: int) -> None:
        self._columns = columns
        self._discrete = {}
        self._orders = {}
        # A few rows of each level and of each end. One counterexample among them rules it out.
        probes: list[tuple[str, np.ndarray]] = []
        for name, column in columns.items():
            if 2 <= len(column.distinct) <= MAX_FILTER_LEVELS:
                self._discrete[name] = column
                levels = range(len(column.distinct))
                probes += [(name, np.flatnonzero(column.codes == level)) for level in levels]
            elif not column.levels and len(column.distinct) > MAX_FILTER_LEVELS:
                order = np.argsort(column.values, kind="stable")
                self._orders[name] = order[: np.count_nonzero(column.codes >= 0)]
                probes += [(name, order), (name, self._orders[name][::-1])]
        self._probe_names = np.array([name for name, _ in probes], object)
        probe_rows = [np.resize(rows[:MIN_SKIPPED_ROWS], MIN_SKIPPED_ROWS) for _, rows in probes]
        self._probe_rows = np.array(probe_rows, int).reshape(-1, MIN_SKIPPED_ROWS)
        test_count = 4 * follow_up_count * max(len(self._discrete) + len(self._orders), 1)
        self._max_logp = np.log(FAMILYWISE_LEVEL / test_count)

    def iter_patterns(self, name: str, is_remaining: np.ndarray) -> Iterator[SkipPattern]:
        follow_up = self._columns[name]
        for value, is_state, is_counted in _iter_states(follow_up, is_remaining):
            if (is_state & is_counted).sum() < MIN_SKIPPED_ROWS:
                continue
            is_other = is_counted & ~is_state
            is_possible = ~is_other[self._probe_rows].any(axis=1)
            for filter_name in dict.fromkeys(self._probe_names[is_possible]):
                test = self._test_levels if filter_name in self._discrete else self._test_thresholds
                if filter_name != name:
                    yield from test(name, filter_name, value, is_other, is_counted)

    @cached_property
    def _skipping_levels(self) -> list[tuple[str, np.ndarray]]:
        """For each discrete filter, a mask of its negative levels, or one for each sex."""
        masks = []
        for name, column in self._discrete.items():
            if _SEX_NAME_PATTERN.search(to_snake_case(name)):
                masks += [(name, column.distinct == each) for each in column.distinct]
            elif any(is_negative := [*map(column.is_negative, column.distinct)]):
                masks.append((name, np.array(is_negative)))
        return masks

    def iter_inexact_patterns(self, name: str, is_remaining: np.ndarray) -> Iterator[SkipPattern]:
        """The patterns that would be skips but for a few answers, which no rule can allow."""
        is_answered = is_remaining & (self._columns[name].codes >= 0)
        if (is_remaining & ~is_answered).sum() < 1 / MAX_EXCEPTION_FRACTION - 1:
            return
        for filter_name, is_skipped in self._skipping_levels:
            column = self._columns[filter_name]
            counts = column.count_levels(is_remaining)
            answer_counts = column.count_levels(is_answered)
            skipped_count = counts[is_skipped].sum()
            exception_count = int(answer_counts[is_skipped].sum())
            if not 0 < exception_count <= MAX_EXCEPTION_FRACTION * skipped_count:
                continue
            empty_count = counts.sum() - answer_counts.sum()
            logp = _compute_log_chance(counts.sum(), empty_count, skipped_count, exception_count)
            if logp > self._max_logp:
                continue
            mask = np.isin(column.codes, np.flatnonzero(is_skipped))
            rate = answer_counts[~is_skipped].sum() / counts[~is_skipped].sum()
            if self._judge_pattern(name, filter_name, None, mask, rate) == "skip":
                levels = column.split_levels(is_skipped)
                yield SkipPattern(
                    name, filter_name, *levels, None, None, mask, "unclear", exception_count
                )

    def _test_levels(
        self,
        name: str,
        filter_name: str,
        value: float | None,
        is_other: np.ndarray,
        is_counted: np.ndarray,
    ) -> Iterator[SkipPattern]:
        column = self._columns[filter_name]
        counts = column.count_levels(is_counted)
        other_counts = column.count_levels(is_other)
        if other_counts.all() or not other_counts.any():
            return
        state_rate = 1 - other_counts.sum() / counts[other_counts > 0].sum()
        is_negative = np.array([column.is_negative(each) for each in column.distinct])
        is_notable = (state_rate**counts < MAX_LEVEL_PROBABILITY) & (counts >= 3)
        is_skipped = (other_counts == 0) & (is_notable | (is_negative & (counts > 0)))
        skipped_count = counts[is_skipped].sum()
        row_count = int(counts.sum())
        logp = _compute_log_chance(row_count, row_count - int(other_counts.sum()), skipped_count)
        subset_count = _compute_log_binomial(len(counts), is_skipped.sum())
        if skipped_count < MIN_SKIPPED_ROWS or logp + subset_count > self._max_logp:
            return
        mask = np.isin(column.codes, np.flatnonzero(is_skipped))
        skipped, applicable = column.split_levels(is_skipped)
        verdict = self._judge_pattern(name, filter_name, value, mask, 1 - state_rate)
        if verdict:
            constant = None if value is None else self._columns[name].get_cell(value)
            yield SkipPattern(name, filter_name, skipped, applicable, None, constant, mask, verdict)

    def _test_thresholds(
        self,
        name: str,
        filter_name: str,
        value: float | None,
        is_other: np.ndarray,
        is_counted: np.ndarray,
    ) -> Iterator[SkipPattern]:
        values = self._columns[filter_name].values
        ascending = self._orders[filter_name]
        ascending = ascending[is_counted[ascending]]
        for comparison, order in ((">=", ascending), ("<=", ascending[::-1])):
            others = is_other[order]
            if not others.any() or (first := others.argmax()) < MIN_SKIPPED_ROWS:
                continue
            limit = float(values[order[first]])
            mask = values < limit if comparison == ">=" else values > limit
            skipped_count = int(np.count_nonzero(mask & is_counted))
            window = others[skipped_count:][:THRESHOLD_WINDOW]
            near_count = min(skipped_count, THRESHOLD_WINDOW)
            total = near_count + len(window)
            logp = _compute_log_chance(total, total - window.sum(), near_count)
            if skipped_count < MIN_SKIPPED_ROWS or logp > self._max_logp:
                continue
            answers = others[skipped_count:]
            far_rate = answers[len(answers) // 2 :].mean()
            if answers[:EDGE_WINDOW].mean() < MIN_EDGE_RATIO * far_rate:
                continue
            rate = answers.mean()
            if verdict := self._judge_pattern(name, filter_name, value, mask, rate):
                constant = None if value is None else self._columns[name].get_cell(value)
                nearest = values[mask][np.abs(values[mask] - limit).argmin()]
                threshold = comparison, _round_limit(limit, float(nearest))
                skipped = () if values[mask].any() else (0,)
                yield SkipPattern(
                    name, filter_name, skipped, (), threshold, constant, mask, verdict
                )

    def _judge_pattern(
        self,
        name: str,
        filter_name: str,
        value: float | None,
        mask: np.ndarray,
        response_rate: float,
    ) -> Verdict | None:
        """None for a constant that has an ordinary cause, such as a recoding."""
        follow_up = self._columns[name]
        column = self._columns[filter_name]
        words = to_snake_case(filter_name)
        is_negative = all(map(column.is_negative, np.unique(column.values[mask])))
        is_by_sex = bool(_SEX_NAME_PATTERN.search(words))
        has_question_name = bool(_QUESTION_NAME_PATTERN.search(words))
        is_answer = is_negative and (bool(column.levels) or has_question_name)
        if value is not None:
            if _is_function_of_filter(follow_up, column):
                return None
            has_many_values = len(follow_up.distinct) >= MIN_VALUES_BESIDE_CONSTANT
            is_zero = follow_up.is_negative(value)
            if is_zero and (is_answer or is_by_sex or (is_negative and has_many_values)):
                return "skip"
            return "unclear" if has_many_values and (is_zero or is_negative or is_by_sex) else None
        marks = follow_up.not_applicable_mask
        if marks is not None and 2 * marks[mask].sum() > mask.sum():
            return "skip"
        if _INCLUSION_NAME_PATTERN.search(words):
            return "unclear" if has_question_name else "planned"
        if _DESIGN_NAME_PATTERN.search(words) and not has_question_name:
            is_binary = is_negative and len(column.distinct) == 2
            return "unclear" if is_answer or is_binary else "planned"
        # An indicator of the follow-up's missingness, such as has_bmi beside bmi.
        is_indicator = response_rate == 1 and f"_{to_snake_case(name)}_" in f"_{words}_"
        if is_indicator or _COLLECTION_NAME_PATTERN.search(words):
            return "unclear"
        is_question = is_by_sex or is_answer
        return "skip" if is_question and response_rate >= MIN_RESPONSE_RATE else "unclear"


def _round_limit(limit: float, nearest_skipped: float) -> float:
    """The number with the fewest digits from `limit` to just short of `nearest_skipped`."""
    candidates = (float(f"{(limit + nearest_skipped) / 2:.{digits}g}") for digits in range(1, 18))
    between = (each for each in candidates if (each - limit) * (each - nearest_skipped) < 0)
    return min(limit, next(between, limit), key=lambda each: len(format_number_label(each)))


def _iter_states(
    follow_up: EncodedColumn, is_remaining: np.ndarray
) -> Iterator[tuple[float | None, np.ndarray, np.ndarray]]:
    """What skipped rows may hold, the rows that hold it, and the rows that could have."""
    is_answered = follow_up.codes >= 0
    yield None, ~is_answered, is_remaining
    if len(follow_up.distinct) < 2:
        return
    candidates = follow_up.distinct[[np.bincount(follow_up.codes[is_answered]).argmax()]].tolist()
    leading = follow_up.distinct[:MAX_FILTER_LEVELS].tolist()
    for value in dict.fromkeys([*filter(follow_up.is_negative, leading), *candidates]):
        if follow_up.is_negative(value) or len(follow_up.distinct) >= MIN_VALUES_BESIDE_CONSTANT:
            yield value, follow_up.values == value, is_remaining & is_answered


def _is_function_of_filter(follow_up: EncodedColumn, filter_column: EncodedColumn) -> bool:
    """Whether the follow-up is a recoding of the filter, or has classes of it."""
    rows = (follow_up.codes >= 0) & (filter_column.codes >= 0)
    order = np.lexsort((follow_up.codes[rows], filter_column.codes[rows]))
    is_step = np.diff(follow_up.codes[rows][order]) != 0
    is_tied = np.diff(filter_column.codes[rows][order]) == 0
    is_discrete = len(filter_column.distinct) <= MAX_FILTER_LEVELS
    has_runs = is_step.sum() < len(follow_up.distinct) <= MAX_FILTER_LEVELS
    return not (is_step & is_tied).any() and (is_discrete or has_runs)


def _compute_log_binomial(total: float, count: float | np.ndarray) -> np.ndarray:
    return gammaln(total + 1) - gammaln(count + 1) - gammaln(total - count + 1)


def _compute_log_chance(
    row_count: float, state_count: float, skipped_count: float, exception_count: int = 0
) -> float:
    """Fisher's exact test that so many random rows are in the state, but for some exceptions."""
    exceptions = np.arange(exception_count + 1)
    terms = _compute_log_binomial(state_count, skipped_count - exceptions)
    terms += _compute_log_binomial(row_count - state_count, exceptions)
    return float(np.logaddexp.reduce(terms) - _compute_log_binomial(row_count, skipped_count))
