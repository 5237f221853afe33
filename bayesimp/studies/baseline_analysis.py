"""The classical analysis of a complete table, with the row names of a fit's summary."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from bayesimp.data.frames import build_completed_frame, build_table, get_column_names
from bayesimp.data.table import Table
from bayesimp.errors import DataError, FormulaError, ModelError
from bayesimp.families import AUXILIARY_NAMES, FAMILIES
from bayesimp.formula.design import Design, build_design
from bayesimp.formula.expression import Expr, evaluate_expr
from bayesimp.formula.factor_columns import get_categorical_column
from bayesimp.formula.parser import parse_formula

type ColumnValues = Mapping[str, np.ndarray]
type AnalysisTarget = str | Callable[[pd.DataFrame], pd.DataFrame] | None

SUPPORTED_FAMILIES = ("gaussian", "bernoulli", "poisson")
_CUSTOM_ANALYSIS_HINT = "Pass a function that analyses a complete table in place of the formula."


class BaselineAnalysis:
    """A formula, each column's mean or proportions, or a function, bound to an incomplete table.

    Attributes:
        table: the analysed and the auxiliary columns, and those to match on.
        discrete_columns: the columns that take only their observed values.
    """

    def __init__(
        self,
        target: AnalysisTarget,
        data: pd.DataFrame,
        family: str | None,
        auxiliary: Sequence[str],
        match: Sequence[str],
    ) -> None:
        names = get_column_names(data)
        dot_columns = [name for name in names if name not in auxiliary]
        formula = parse_formula(target, names, dot_columns) if isinstance(target, str) else None
        if formula and (formula.groups or formula.survival or formula.missing_indicators):
            raise FormulaError(
                f"Baselines fit no groups, survival or missing(), unlike {target!r}. "
                + _CUSTOM_ANALYSIS_HINT
            )
        if formula and (formula.trials or formula.censoring):
            raise FormulaError(
                f"Baselines fit no p() or censored(), unlike {target!r}. {_CUSTOM_ANALYSIS_HINT}"
            )
        used_columns = list(
            dict.fromkeys([*(formula.columns if formula else names), *auxiliary, *match])
        )
        self.table = table = build_table(data, used_columns, used_columns)
        self.discrete_columns = {
            name
            for name, column in table.columns.items()
            if column.levels or len(np.unique(table.get_observed_values(name))) <= 2
        }
        self._target = target
        self._estimator: Callable[[ColumnValues], pd.DataFrame] = partial(
            _estimate_marginals, table
        )
        if formula:
            design = build_design(formula, table, AUXILIARY_NAMES)
            self.discrete_columns.update(
                filter(None, (get_categorical_column(node, table) for node in formula.factors))
            )
            self._estimator = _GLMEstimator(design, table, family)

    def analyse_imputed(self, imputed: ColumnValues) -> pd.DataFrame:
        """Analyse all rows. `imputed` holds every column of the table, completed."""
        if not callable(self._target):
            return self._estimator(imputed)
        cells = {
            name: values[self.table.get_frame_missing_mask(name)]
            for name, values in imputed.items()
        }
        return self._target(build_completed_frame(self.table, cells, ()))

    def analyse_complete_cases(self) -> pd.DataFrame:
        is_complete = ~np.any(
            [self.table.get_frame_missing_mask(name) for name in self.table.columns], axis=0
        )
        if is_complete.sum() < 2:
            raise DataError(
                "Fewer than two rows are complete. Use more rows or fewer missing values."
            )
        complete_table = self.table.select_rows(is_complete)
        return (
            self._target(complete_table.frame)
            if callable(self._target)
            else self._estimator(complete_table.values)
        )


def _estimate_marginals(table: Table, values: ColumnValues) -> pd.DataFrame:
    parts: dict[str, np.ndarray] = {}
    for name, column in table.columns.items():
        indicators = {
            f"{name}[{level}]": values[name] == code for code, level in enumerate(column.levels)
        }
        parts |= indicators or {name: values[name]}
    cells = np.array(list(parts.values()), np.float64)
    row_count = cells.shape[1]
    sd = cells.std(axis=1, ddof=1) / np.sqrt(row_count)
    return pd.DataFrame({"mean": cells.mean(axis=1), "sd": sd, "df": row_count - 1.0}, list(parts))


class _GLMEstimator:
    """Least squares, or maximum likelihood. Knots and levels are those of the observed cells."""

    def __init__(self, design: Design, table: Table, family: str | None) -> None:
        response = design.response
        y = evaluate_expr(response.expr, table.values)
        self.design = design
        self.observed_values = np.unique(y[~np.isnan(y)])
        self.family = family or ("bernoulli" if len(self.observed_values) == 2 else "gaussian")
        self.names = [feature.name for feature in design.features]
        if design.intercept:
            self.names.insert(0, "Intercept")
        is_categorical = (
            response.expr.op == "column" and table.columns[response.expr.state[0]].levels
        )
        if self.family == "bernoulli":
            is_supported = len(self.observed_values) == 2
        else:
            is_supported = not is_categorical and bool(
                FAMILIES[self.family].is_in_support(self.observed_values).all()
            )
        if not is_supported:
            raise ModelError(
                f"The values of {response.name} do not suit the {self.family} family, and "
                f"baselines fit only {', '.join(SUPPORTED_FAMILIES)}. {_CUSTOM_ANALYSIS_HINT}"
            )

    def __call__(self, values: ColumnValues) -> pd.DataFrame:
        design = self.design
        row_count = len(next(iter(values.values())))

        def evaluate_finite(expr: Expr) -> np.ndarray:
            if not np.isfinite(result := evaluate_expr(expr, values)).all():
                raise DataError(
                    f"A term of {', '.join(sorted(expr.columns))} is undefined in some rows. "
                    "Change the term or the values."
                )
            return np.broadcast_to(result, row_count).astype(float)

        y = evaluate_finite(design.response.expr)
        offset = evaluate_finite(design.offset) if design.offset else np.zeros(row_count)
        columns = [evaluate_finite(feature.expr) for feature in design.features]
        if design.intercept:
            columns.insert(0, np.ones(row_count))
        x = np.reshape(columns, (-1, row_count)).T
        column_norms = np.linalg.norm(x, axis=0)
        if (
            row_count <= len(columns)
            or not column_norms.all()
            or _is_rank_deficient(x / column_norms)
        ):
            raise DataError(
                f"The {len(columns)} coefficients cannot be told apart in these {row_count} rows. "
                "Use more rows or fewer terms."
            )
        if self.family == "gaussian":
            return self._fit_least_squares(x, y - offset)
        if self.family == "bernoulli":
            y = (y == self.observed_values[1]).astype(float)
        return self._fit_glm(x, y, offset)

    def _fit_least_squares(self, x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
        q, r = np.linalg.qr(x)
        r_inverse = np.linalg.inv(r)
        coefficients = r_inverse @ (q.T @ y)
        df = float(len(y) - x.shape[1])
        sigma = np.sqrt(((y - x @ coefficients) ** 2).sum() / df)
        sd = sigma * np.append(np.linalg.norm(r_inverse, axis=1), 1 / np.sqrt(2 * df))
        return pd.DataFrame(
            {"mean": [*coefficients, sigma], "sd": sd, "df": df}, [*self.names, "sigma"]
        )

    def _fit_glm(self, x: np.ndarray, y: np.ndarray, offset: np.ndarray) -> pd.DataFrame:
        # Imported here, so that the other analyses do not wait for statsmodels to load.
        from bayesimp.studies.glm import fit_glm

        estimates = fit_glm(x, y, offset, self.family)
        if estimates is None:
            raise DataError(
                f"The likelihood has no maximum: a term predicts {self.design.response.name} "
                "perfectly. Use more rows or fewer terms."
            )
        coefficients, standard_errors = estimates
        return pd.DataFrame({"mean": coefficients, "sd": standard_errors, "df": np.inf}, self.names)


def _is_rank_deficient(x: np.ndarray) -> bool:
    return bool(x.size) and np.linalg.matrix_rank(x) < x.shape[1]
