"""The search for a small decision tree that reproduces a boolean mask exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import entr

MAX_SPLIT_COUNT = 12
# Up to MAX_ROOT_COUNT features with at most MAX_ROOT_VALUE_COUNT values are tried as the root.
MAX_ROOT_COUNT = 10
MAX_ROOT_VALUE_COUNT = 10


class Feature(NamedTuple):
    """A column as finite numbers. Those of a nominal column are codes from 0, with no order."""

    values: np.ndarray
    is_nominal: bool


class Rule(NamedTuple):
    """A tree's description length in nats, infinite if none was found, and its features."""

    description_length: float
    feature_indices: list[int]


class _Split(NamedTuple):
    entropy: float
    description_length: float
    is_left: np.ndarray


def encode_feature(series: pd.Series) -> Feature:
    """A missing value becomes a separate level, or a number below all others."""
    if series.dtype.kind in "iufb":
        values = series.to_numpy(float, na_value=np.nan)
        is_finite = np.isfinite(values)
        return Feature(np.where(is_finite, values, values[is_finite].min(initial=0) - 1), False)
    is_time = series.dtype.kind in "mM"
    try:
        codes = pd.factorize(series, sort=is_time)[0] + 1
    except TypeError:  # unhashable cells, such as lists
        codes = np.zeros(len(series))
    return Feature(codes.astype(float), not is_time)


def find_rule(features: Sequence[Feature], mask: np.ndarray) -> Rule:
    """Search for such a tree by greedy splitting.

    By minimum description length, each subtree must be shorter than its part of `mask`.
    """
    # An exclusive or, or a threshold by group, may gain nothing from its first split.
    roots = [
        [index]
        for index, feature in enumerate(features)
        if 1 < len(pd.unique(feature.values)) <= MAX_ROOT_VALUE_COUNT
    ]
    for candidates in (range(len(features)), *roots[:MAX_ROOT_COUNT]):
        indices: list[int] = []
        length = _grow_tree(features, candidates, mask, np.arange(len(mask)), indices)
        if np.isfinite(length):
            return Rule(length, indices)
    return Rule(np.inf, [])


def _grow_tree(
    features: Sequence[Feature],
    candidates: Sequence[int],
    mask: np.ndarray,
    rows: np.ndarray,
    used_indices: list[int],
) -> float:
    """Split `rows` first on one of `candidates`, and append each split's feature to `used_indices`.

    Returns the description length, which is infinite if the tree is too long.
    """
    node_mask = mask[rows]
    if node_mask.all() or not node_mask.any():
        return 0.0
    if len(used_indices) == MAX_SPLIT_COUNT:
        return np.inf
    splits = ((index, _find_split(features[index], rows, node_mask)) for index in candidates)
    index, split = min(splits, key=lambda item: item[1].entropy + item[1].description_length)
    used_indices.append(index)
    length = split.description_length + np.log(len(features))
    max_length = _compute_entropy(node_mask.sum(), len(rows))
    for child_rows in (rows[split.is_left], rows[~split.is_left]):
        if length <= max_length:
            length += _grow_tree(features, range(len(features)), mask, child_rows, used_indices)
    return length if length <= max_length else np.inf


def _compute_entropy(true_counts: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    proportions = true_counts / counts
    return counts * (entr(proportions) + entr(1 - proportions))


def _find_split(feature: Feature, rows: np.ndarray, mask: np.ndarray) -> _Split:
    """The split of `rows` on `feature` that leaves the least entropy in `mask`."""
    _, codes, counts = np.unique(feature.values[rows], return_inverse=True, return_counts=True)
    if len(counts) == 1:
        return _Split(np.inf, np.inf, mask)
    true_counts = np.bincount(codes, mask)
    order = np.argsort(true_counts / counts) if feature.is_nominal else np.arange(len(counts))
    left_true_counts = np.cumsum(true_counts[order])[:-1]
    left_counts = np.cumsum(counts[order])[:-1]
    entropy = _compute_entropy(left_true_counts, left_counts)
    entropy += _compute_entropy(mask.sum() - left_true_counts, len(mask) - left_counts)
    best = int(entropy.argmin())
    length = len(counts) * np.log(2) if feature.is_nominal else np.log(len(counts) - 1)
    return _Split(float(entropy[best]), float(length), np.isin(codes, order[: best + 1]))
