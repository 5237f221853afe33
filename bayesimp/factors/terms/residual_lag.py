"""An unstructured covariance between a subject's visits."""

import numpy as np

from bayesimp.data.table import Table
from bayesimp.factors.rows import RowData
from bayesimp.factors.terms.base import FactorState
from bayesimp.formula.expression import Expr
from bayesimp.numerics import triangular
from bayesimp.numerics.namespace import Array, Increment
from bayesimp.planning.records import Serial


class ResidualLagTerm:
    """An unstructured covariance, as the regression of each visit's residual on earlier ones."""

    def __init__(self, record: Serial, table: Table, response: Expr) -> None:
        self._response = response
        assert table.visits is not None
        self.record = record
        self.visits = table.visits
        self.visit_count = record.visit_count
        self.arm_count = max(len(record.arms), 1)
        self.span = slice(
            record.first_parameter, record.first_parameter + self.arm_count * record.parameter_count
        )
        self.arm_index = np.zeros(len(table), int)
        if record.by is not None:
            self.arm_index = np.searchsorted(record.arms, table.values[record.by])
        self.earlier_visits, self.later_visits = np.triu_indices(self.visit_count, 1)

    def get_sigma_indices(self, rows: np.ndarray) -> np.ndarray:
        """Each row's residual SD, as an index into the conditional's parameters."""
        return (
            self.record.first_parameter
            + self.arm_index[rows] * self.record.parameter_count
            + self.visits.position[rows]
        )

    def build_lag_matrices(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each arm the SDs, and the matrix that turns residuals into independent ones."""
        parts = parameters[..., self.span].reshape(
            *parameters.shape[:-1], self.arm_count, self.record.parameter_count
        )
        matrix = np.broadcast_to(
            np.eye(self.visit_count), (*parts.shape[:-1], self.visit_count, self.visit_count)
        ).copy()
        matrix[..., self.later_visits, self.earlier_visits] = -parts[..., self.visit_count :]
        return parts[..., : self.visit_count], matrix

    def compute_contribution(self, state: FactorState, rows: RowData, preceding: Array) -> Array:
        """What earlier residuals predict of each. `rows` holds whole subjects, visit by visit."""
        xp = rows.xp
        (residuals,) = xp.materialize(rows.evaluate_term(self._response) - preceding[..., 0, :])
        subject_arms = (
            self.arm_index[rows.indices[:: self.visit_count]]
            if self.arm_count > 1
            else np.zeros(1, int)
        )
        first_slopes = (
            self.record.first_parameter
            + subject_arms * self.record.parameter_count
            + self.visit_count
        )
        increments: list[Increment] = []
        for pair, (earlier, later) in enumerate(
            zip(self.earlier_visits, self.later_visits, strict=True)
        ):
            slopes = xp.gather(state.parameters, first_slopes + pair)
            products = slopes * residuals[..., int(earlier) :: self.visit_count]
            increments.append((slice(int(later), None, self.visit_count), products))
        return xp.scatter_add(len(rows.indices), increments)[..., None, :]

    def to_reported(self, parameters: np.ndarray) -> np.ndarray:
        """The SDs and correlations of the residuals."""
        sds, matrix = self.build_lag_matrices(parameters)
        cholesky = np.linalg.inv(matrix) * sds[..., None, :]
        pairs = tuple(zip(self.earlier_visits.tolist(), self.later_visits.tolist(), strict=True))
        return triangular.get_sds_and_correlations(cholesky, pairs).reshape(
            *parameters.shape[:-1], -1
        )
