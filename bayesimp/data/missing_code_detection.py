"""Detection of sentinel values: numbers such as -99 or 999 that encode a missing value.

A conventional code is reported only where real data would be unlikely to produce it: it is an
outlier for the column's tail, or a spike in its frequencies.
"""

import numpy as np
from scipy.special import bdtrc

SIGNIFICANCE_LEVEL = 1e-4
MIN_OBSERVATIONS = 5
# The number of outermost distinct values that give a tail's spacing.
TAIL_VALUE_COUNT = 6
# An outlier lies beyond the other values by this many spacings, and this fraction of their range.
MIN_SPACINGS = 3
MIN_RANGE_FRACTION = 0.05
# The next real value of a scale can have this multiple of the rows of the last one.
MAX_FREQUENCY_RATIO = 1.5
# The assumed probability that real negative values occur in a column and are all codes.
NEGATIVE_PROBABILITY = 0.02
# A spike inside the range has this many rows, and this multiple of the rows of each neighbor.
MIN_SPIKE_COUNT = 10
MIN_SPIKE_RATIO = 5
NEIGHBOR_COUNT = 10

_DIGIT_COUNTS = range(2, 11)
_MAGNITUDES = [
    *(10**digits - offset for digits in _DIGIT_COUNTS for offset in (1, 2, 3)),
    *(int(digit * digits) for digits in _DIGIT_COUNTS for digit in "78"),
    *(round(10**digits - fraction, 2) for digits in (2, 3, 4) for fraction in (0.1, 0.01)),
]
_LONG_CODES = np.r_[_MAGNITUDES, np.array(_MAGNITUDES[-6:], np.float32)]  # 99.9 in single precision
_LONG_CODES = np.r_[_LONG_CODES, -_LONG_CODES]
_PRIMARY_CODES = np.sort(np.r_[_LONG_CODES, 9, -9, -8, -1])
# These are codes only beside a primary one: alone, 96 is more often hours, and -7 a study day.
_SECONDARY_CODES = np.array([7, 8, 66, 96, 666, 996, 6666, 9996, *range(-7, -1)], float)
_CODES = np.r_[_PRIMARY_CODES, _SECONDARY_CODES, -66, -96]


def find_sentinels(values: np.ndarray, include_interior: bool = True) -> list[float]:
    """The sentinel values in `values`, sorted. `include_interior` adds spikes inside the range."""
    if not _is_primary_code(values).any():
        return []
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    sentinels: list[float] = []
    # Codes at one end inflate the range that the other end is judged by, hence the repetition.
    while outliers := _find_outliers(distinct, counts, -1) or _find_outliers(distinct, counts, 1):
        sentinels += outliers
        is_kept = ~np.isin(distinct, outliers)
        distinct = distinct[is_kept]
        counts = counts[is_kept]
    if include_interior:
        sentinels += _find_spikes(distinct, counts)
    return sorted(sentinels)


def _is_primary_code(values: np.ndarray) -> np.ndarray:
    """A binary search, which is several times faster than `np.isin` on a short column."""
    return _PRIMARY_CODES.take(np.searchsorted(_PRIMARY_CODES, values), mode="clip") == values


def _find_outliers(distinct: np.ndarray, counts: np.ndarray, sign: int) -> list[float]:
    """The largest set of codes that is improbable at the lower (`sign` -1) or upper (1) end."""
    distinct = distinct[::sign]
    counts = counts[::sign]
    start = int(np.flatnonzero(~np.isin(distinct, _CODES)).max(initial=0)) + 1
    for split in range(max(start, 2), len(distinct)):
        codes = distinct[split:]
        others = distinct[:split]
        if counts[:split].sum() < MIN_OBSERVATIONS or not _is_primary_code(codes).any():
            continue
        violates_sign = bool(codes[0] < 0 <= others.min())
        if not (violates_sign or _is_separated(codes, others, counts[:split])):
            continue
        if _compute_p_value(sign * distinct, counts, split, violates_sign) < SIGNIFICANCE_LEVEL:
            return codes.tolist()
    return []


def _get_tail_spacing(values: np.ndarray) -> float:
    return float(np.median(np.abs(np.diff(values[-TAIL_VALUE_COUNT:]))))


def _is_separated(codes: np.ndarray, others: np.ndarray, other_counts: np.ndarray) -> bool:
    """Whether `codes` lie clear of `others`. Both are ordered towards the end under test."""
    if -9 < codes[0] < 0:  # -1 is the minimum of many scales
        return False
    if 0 < codes[0] <= 9 and not ((others % 1 == 0) & (others < codes[0])).all():
        return False
    spacing = _get_tail_spacing(others)
    if other_counts[-1] >= MIN_OBSERVATIONS:  # design points, such as the doses 1, 3 and 9
        spacing = max(spacing, abs(others[-1] - others[-2]))
    min_distance = max(MIN_SPACINGS * spacing, MIN_RANGE_FRACTION * np.ptp(others))
    return bool(abs(codes[0] - others[-1]) > min_distance)


def _compute_p_value(
    values: np.ndarray, counts: np.ndarray, split: int, violates_sign: bool
) -> float:
    """A rough probability that real data end in the ascending `values` from index `split` on."""
    others = values[:split]
    other_counts = counts[:split]
    code_counts = counts[split:]
    resolution = np.diff(others).min()
    distance = values[split] - others[-1]
    width = max(distance, min(_get_tail_spacing(others), others[-1] - others[-2]))
    # Each row that falls this far out must also hit a code exactly. A ceiling makes that likelier.
    may_be_ceiling = not violates_sign and distance < np.ptp(others) / 2
    hit_probability = np.clip(
        len(code_counts) * resolution / width, 0.1 if may_be_ceiling else 0.01, 1
    )
    p_value = float(hit_probability) ** int(code_counts.sum())
    if hit_probability < 1:
        p_value *= _compute_tail_probability(others, other_counts, values[split], resolution)
        p_value *= NEGATIVE_PROBABILITY if violates_sign else 1
    if split >= TAIL_VALUE_COUNT and other_counts[-1] <= other_counts[-2]:
        # The frequencies fall towards the end, so the first code should not be far more frequent.
        pair_count = code_counts[0] + other_counts[-1]
        proportion = MAX_FREQUENCY_RATIO / (1 + MAX_FREQUENCY_RATIO)
        p_value = min(p_value, bdtrc(code_counts[0] - 1, pair_count, proportion))
    return p_value


def _compute_tail_probability(
    values: np.ndarray, counts: np.ndarray, outlier: float, resolution: float
) -> float:
    """The probability of a maximum beyond `outlier`, under a Pareto tail by Hill's estimator."""
    sample = np.repeat(values, counts)
    origin = np.median(sample) - resolution
    tail_size = int(np.clip(np.sqrt(len(sample)), 2, (len(sample) - 1) // 2))
    log_excess = np.log(np.maximum(sample[-tail_size - 1 :] - origin, resolution))
    rounding = np.log1p(resolution / np.exp(log_excess[-1]))
    tail_index = max(np.mean(log_excess[1:] - log_excess[0]), rounding, 1e-9)
    distance = np.log(outlier - origin) - log_excess[-1]
    # The Lomax form allows for the error in `tail_index`.
    return float((1 + distance / (tail_size * tail_index)) ** -tail_size)


def _find_spikes(distinct: np.ndarray, counts: np.ndarray) -> list[float]:
    """Codes inside the range that are far more frequent than each of their neighbors."""
    is_code = np.isin(distinct, _LONG_CODES)
    is_neighbor = ~is_code & (distinct != 0)  # zero is often a point mass
    other_values = distinct[is_neighbor]
    other_counts = counts[is_neighbor]
    spikes = []
    for value, count in zip(distinct[is_code].tolist(), counts[is_code], strict=True):
        index = int(np.searchsorted(other_values, value))
        neighbors = other_counts[max(index - NEIGHBOR_COUNT, 0) : index + NEIGHBOR_COUNT]
        # A spike near the maximum may be a ceiling, such as a percentage of 99.
        is_below_maximum = (other_values > value + MIN_RANGE_FRACTION * abs(value)).any()
        is_interior = is_below_maximum and len(neighbors) >= NEIGHBOR_COUNT
        if is_interior and count >= max(MIN_SPIKE_COUNT, MIN_SPIKE_RATIO * neighbors.max()):
            spikes.append(value)
    return spikes
