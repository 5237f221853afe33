"""Conversion of a column with value labels to categories or numbers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.columns import format_level
from bayesimp.data.not_applicable import is_not_applicable_label

# With more labelled codes than this, only the observed ones become categories.
MAX_DECLARED_LEVELS = 200

_NONRESPONSE_PATTERN = re.compile(
    r"refus(ed|al)|declined|(do|does|did) ?n[o'\u2019]?t know|dk|no (answer|response)|unknown"
    r"|(system )?missing( value| data)?|not (answered|ascertained|known|recorded|reported|stated)"
    r"|prefer not to (answer|say)|(refused|declined) to answer|can(not|'t) say|not sure",
    re.IGNORECASE,
)

# Beside the labels that mean not applicable, these are no point of a scale.
_OFF_SCALE_PATTERN = re.compile(r"na|not asked", re.IGNORECASE)

# The notice for each kind of remark. It follows the name of a column and a value.
LABEL_NOTICES = {
    "missing": "was read as missing. To keep the codes, list the column in numeric.",
    "level": "was kept as a level. If it means missing, list it in na_values.",
    "detached": "lies apart from the other levels, so the column was left unordered. List it in "
    "na_values if it means missing, or else list the column in ordered.",
    "unlabelled": "has no label, and became a level. If it means missing, list it in na_values.",
    "scale": "was read as a number on a scale. If it means missing, list it in na_values.",
    "undecided": "is a label among numbers, so the column was left as text. List it in na_values "
    "if it means missing, or else list the column in numeric.",
}


def apply_value_labels(
    series: pd.Series, labels: Mapping[Any, str], ordered: bool
) -> tuple[pd.Series, dict[str, Any], dict[str, str]]:
    """The column to model, the code of each label in it, and the value that each remark is about.

    A column that is mostly unlabelled holds numbers. Its labelled codes are then missing if they
    say so, and numbers if they mark points of its scale. Any others stay as text, which no model
    accepts. A code outside the run of the others is not part of a scale or an order.
    """
    observed_codes = sorted(series.dropna().unique().tolist())
    labels = {code: text.strip() for code, text in labels.items() if text.strip()}
    nonresponse_codes = sorted(
        code for code, text in labels.items() if _matches_label(_NONRESPONSE_PATTERN, text)
    )
    response_labels = {code: text for code, text in labels.items() if code not in nonresponse_codes}
    unlabelled_codes = [code for code in observed_codes if code not in labels]
    observed_nonresponses = [code for code in nonresponse_codes if code in observed_codes]
    used_codes = [
        code
        for code in observed_codes
        if code in response_labels and response_labels[code] != format_level(code)
    ]
    is_numeric = series.dtype.kind in "iuf"
    is_scale = (
        is_numeric
        and bool(unlabelled_codes)
        and _is_numeric_scale(sorted(response_labels), used_codes, unlabelled_codes)
    )

    off_scale_codes = [
        code
        for code, text in response_labels.items()
        if is_not_applicable_label(text) or _matches_label(_OFF_SCALE_PATTERN, text)
    ]
    if is_numeric:
        off_scale_codes += _find_outlying_codes(sorted(response_labels), unlabelled_codes)
    observed_off_scale = [code for code in off_scale_codes if code in observed_codes]

    def format_examples(**codes: Sequence[Any]) -> dict[str, str]:
        return {
            kind: format_level(examples[0])
            + (f" ({labels[examples[0]]!r})" if examples[0] in labels else "")
            for kind, examples in codes.items()
            if examples
        }

    if is_scale or (is_numeric and len(unlabelled_codes) >= max(2, len(used_codes))):
        series = series.mask(series.isin(observed_nonresponses))
        if is_scale and not observed_off_scale:
            return series, {}, format_examples(missing=observed_nonresponses, scale=used_codes)
        undecided = {code: response_labels[code] for code in observed_off_scale or used_codes}
        unique_texts = _disambiguate_labels(
            observed_codes, [undecided.get(code, format_level(code)) for code in observed_codes]
        )
        texts = dict(zip(observed_codes, unique_texts, strict=True))
        text_codes = {text: code for code, text in texts.items() if text != format_level(code)}
        remarks = format_examples(missing=observed_nonresponses, undecided=list(undecided))
        return series.map(texts), text_codes, remarks
    if not response_labels and not observed_codes:
        return series, {}, {}
    if unlabelled_codes or not ordered:
        off_scale_codes = []
        observed_off_scale = []
    codes = sorted({*observed_codes, *response_labels.keys() - off_scale_codes})
    codes = codes if len(codes) <= MAX_DECLARED_LEVELS else observed_codes
    categories = _disambiguate_labels(
        codes, [labels.get(code, format_level(code)) for code in codes]
    )
    category_indices = pd.Index(codes).get_indexer(series)
    levels = pd.Categorical.from_codes(
        category_indices,
        categories,
        ordered and not observed_nonresponses + unlabelled_codes + observed_off_scale,
    )
    remarks = format_examples(
        level=observed_nonresponses, detached=observed_off_scale, unlabelled=unlabelled_codes
    )
    return pd.Series(levels, series.index), dict(zip(categories, codes, strict=True)), remarks


def _matches_label(pattern: re.Pattern[str], text: str) -> bool:
    parts = re.split(r"[/,;]| or ", text.strip("0123456789-.:=()[] "))
    return all(pattern.fullmatch(part.strip()) for part in parts) or bool(pattern.fullmatch(text))


def _find_outlying_codes(
    labelled_codes: Sequence[float], unlabelled_codes: Sequence[float]
) -> list[float]:
    """The labelled codes detached from either end of the unlabelled ones, or of the longest run.

    Zero may be detached below unlabelled codes, as "none" does.
    """
    codes = sorted({*labelled_codes, *unlabelled_codes})
    if len(codes) < 2:
        return []
    steps = np.diff(codes)
    runs = np.r_[0, np.cumsum(steps > (1 if unlabelled_codes else 1.5 * steps.min()))]
    longest_run = np.bincount(runs, np.array(codes) >= 0).argmax()
    main_runs = runs[np.isin(codes, unlabelled_codes)] if unlabelled_codes else [longest_run]
    outliers = [
        code
        for code, run in zip(codes, runs, strict=True)
        if not main_runs[0] <= run <= main_runs[-1]
    ]
    return [code for code in reversed(outliers) if not (unlabelled_codes and code == 0 == codes[0])]


def _is_numeric_scale(
    labelled_codes: Sequence[float], used_codes: Sequence[float], unlabelled_codes: Sequence[float]
) -> bool:
    """Whether the labels in use are none, a zero such as "none", or points of a rating scale."""
    if not used_codes:
        return len(unlabelled_codes) > 1 or not labelled_codes
    if list(used_codes) == [0] and labelled_codes[0] == 0 and len(unlabelled_codes) > 1:
        return unlabelled_codes[0] > 0
    steps = [high - low for low, high in pairwise(sorted({*labelled_codes, *unlabelled_codes}))]
    is_sparse = all(high - low > 1 for low, high in pairwise(labelled_codes))
    is_enclosed = (
        labelled_codes[0] < unlabelled_codes[0] and unlabelled_codes[-1] < labelled_codes[-1]
    )
    return (
        is_sparse
        and is_enclosed
        and labelled_codes[-1] - labelled_codes[0] <= 10
        and max(steps) <= 3
    )


def _disambiguate_labels(codes: Sequence[Any], texts: Sequence[str]) -> list[str]:
    counts = Counter(texts)
    pairs = zip(codes, texts, strict=True)
    return [f"{text} ({format_level(code)})" if counts[text] > 1 else text for code, text in pairs]
