"""Chained equations with trees and random forests (Doove et al., 2014), by scikit-learn."""

from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from bayesimp.studies.baseline_analysis import BaselineAnalysis, ColumnValues
from bayesimp.studies.chained_equations import ImputationStep, draw_classes, impute_by_column

# The smallest nodes that are split by ranger, which grows the forests of mice.
_MIN_REGRESSION_SPLIT_SIZE = 6
_MIN_CLASSIFICATION_SPLIT_SIZE = 2


def impute_with_trees(
    analysis: BaselineAnalysis,
    rng: np.random.Generator,
    iterations: int,
    leaf: int,
    response_indicators: bool,
) -> ColumnValues:
    """Fit each tree to a bootstrap sample, and impute from a random donor in the same leaf."""

    def impute_column(step: ImputationStep, rng: np.random.Generator) -> np.ndarray:
        if response_indicators:
            step = step.add_response_indicators()
        donors = rng.choice(step.observed_rows, len(step.observed_rows))
        return draw_from_tree(step, rng, step.missing_rows, 1, donors, leaf)[0]

    return impute_by_column(analysis, rng, iterations, impute_column)


def impute_with_forests(
    analysis: BaselineAnalysis, rng: np.random.Generator, iterations: int, tree_count: int
) -> ColumnValues:
    def impute_column(step: ImputationStep, rng: np.random.Generator) -> np.ndarray:
        return draw_from_forest(step, rng, step.missing_rows, 1, tree_count)[0]

    return impute_by_column(analysis, rng, iterations, impute_column)


def draw_from_tree(
    step: ImputationStep,
    rng: np.random.Generator,
    rows: np.ndarray,
    draw_count: int,
    donors: np.ndarray,
    min_leaf_size: int,
) -> np.ndarray:
    """Values of random `donors` in the leaf of each of `rows`, shaped (draw_count, len(rows))."""
    leaves = _assign_leaves(step, rng, donors, min_samples_leaf=min_leaf_size)
    sorted_donors, starts, stops = _find_leaf_donors(leaves, donors, rows)
    return step.y[sorted_donors[rng.integers(starts, stops, (draw_count, len(rows)))]]


def draw_from_forest(
    step: ImputationStep,
    rng: np.random.Generator,
    rows: np.ndarray,
    draw_count: int,
    tree_count: int,
) -> np.ndarray:
    """Values of random donors from the pooled leaves of each row, shaped (draw_count, len(rows)).

    Each tree is fitted to a bootstrap sample, and all observed rows are then its donors.
    """
    if step.x.shape[1] > 1:  # the constant must not be a candidate for a split
        step = replace(step, x=step.x[:, 1:])
    split_size = _MIN_CLASSIFICATION_SPLIT_SIZE if step.is_nominal else _MIN_REGRESSION_SPLIT_SIZE
    assign_leaves = partial(_assign_leaves, max_features="sqrt", min_samples_split=split_size)
    donors = step.observed_rows
    trees = [
        _find_leaf_donors(assign_leaves(step, rng, rng.choice(donors, len(donors))), donors, rows)
        for _ in range(tree_count)
    ]
    sorted_donors, starts, stops = map(np.array, zip(*trees, strict=True))
    leaf_sizes = (stops - starts).T
    row_indices = np.arange(len(rows))
    draws = np.empty((draw_count, len(rows)))
    for draw in draws:
        tree_indices = draw_classes(leaf_sizes, rng)
        donor_indices = rng.integers(
            starts[tree_indices, row_indices], stops[tree_indices, row_indices]
        )
        draw[:] = step.y[sorted_donors[tree_indices, donor_indices]]
    return draws


def _assign_leaves(
    step: ImputationStep, rng: np.random.Generator, training_rows: np.ndarray, **options: int | str
) -> np.ndarray:
    """The leaf of every row, in a tree with scikit-learn's `options`."""
    if step.is_nominal:
        tree_class = DecisionTreeClassifier
        target = step.y[training_rows]
    else:
        tree_class = DecisionTreeRegressor
        target = (step.y[training_rows] - step.y.mean()) / step.y.std()
    tree = tree_class(random_state=int(rng.integers(2**32)), **options)
    return tree.fit(step.x[training_rows], target).apply(step.x)


def _find_leaf_donors(
    leaves: np.ndarray, donors: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`donors` sorted by leaf, and the start and stop indices of the leaf of each of `rows`."""
    donors = donors[np.argsort(leaves[donors], kind="stable")]
    starts = np.searchsorted(leaves[donors], leaves[rows], "left")
    stops = np.searchsorted(leaves[donors], leaves[rows], "right")
    return donors, starts, stops
