"""A design without the features that earlier ones already span."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesimp.formula.design import Design
from bayesimp.formula.expression import Expr, evaluate_expr
from bayesimp.numerics.collinearity import find_collinear_sets


def drop_dependent_features(design: Design, columns: Mapping[str, np.ndarray]) -> Design:
    """`columns` have no missing values. With no more rows than features, only repeats go."""
    features = list({feature.expr: feature for feature in reversed(design.features)}.values())[::-1]
    cache: dict[Expr, np.ndarray] = {}
    matrix = np.transpose([evaluate_expr(feature.expr, columns, cache) for feature in features])
    if features and len(matrix) > len(features) + 2:
        dependent = {each[-1] for each in find_collinear_sets(matrix, matrix, design.intercept)}
        features = [feature for index, feature in enumerate(features) if index not in dependent]
    return replace(design, features=tuple(features))
