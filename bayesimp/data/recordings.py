"""How a column that is measured with error was recorded, and the derived columns that say so.

In a `Table`, such a column holds the true value, which is missing unless the row was validated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Recording:
    """The recordings of `column`. The other names are columns of the frame.

    A *proxy* is a rough true value, for knots, default priors and initial values. It is linear in
    the row's mean recording, on the scale of the error, and clipped to `proxy_limits`.
    """

    column: str
    replicates: tuple[str, ...] = ()
    sd: float | str | None = None
    validation: str | None = None
    is_log: bool = False
    is_misclassified: bool = False
    proxy_intercept: float = 0.0
    proxy_slope: float = 1.0
    proxy_limits: tuple[float, float] = (-np.inf, np.inf)

    @property
    def frame_column(self) -> str:
        """The frame's copy of the first recording, whose own name now holds the true value."""
        return f"{self.column}_recorded"

    @property
    def recording_columns(self) -> tuple[str, ...]:
        return self.frame_column, *self.replicates

    @property
    def source_columns(self) -> tuple[str, ...]:
        """Every column of the frame that is read, apart from `column`."""
        others = [name for name in (self.sd, self.validation) if isinstance(name, str)]
        return *self.recording_columns, *others

    @property
    def mean_column(self) -> str:
        """The derived column of each row's mean recording, on the scale of the error."""
        return f"recorded({self.column})"

    @property
    def scale_column(self) -> str:
        """The derived column of the SD of that mean, in units of the parameter sigma."""
        return f"recorded_scale({self.column})"

    @property
    def df_column(self) -> str:
        """The derived column of each row's number of recordings after the first."""
        return f"recorded_df({self.column})"

    @property
    def squares_column(self) -> str:
        """The derived column of each row's sum of squares about its mean recording."""
        return f"recorded_squares({self.column})"

    def compute_proxies(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """The true value where it is known, or else its proxy. NaN in a row with no recording."""
        proxies = self.proxy_intercept + self.proxy_slope * values[self.mean_column]
        proxies = np.clip(np.exp(proxies) if self.is_log else proxies, *self.proxy_limits)
        return np.where(np.isnan(values[self.column]), proxies, values[self.column])

    def summarize_rows(
        self, recordings: Sequence[np.ndarray], row_sds: np.ndarray | float
    ) -> dict[str, np.ndarray]:
        """The derived columns, which are sufficient statistics of each row's `recordings`.

        `row_sds` multiply sigma, and are finite. A column that would be constant is left out.
        """
        values = np.log(recordings) if self.is_log else np.array(recordings)
        counts = np.isfinite(values).sum(axis=0)
        divisors = np.maximum(counts, 1)
        means = np.where(counts > 0, np.nansum(values, axis=0) / divisors, np.nan)
        columns = {self.mean_column: means}
        if self.replicates or isinstance(self.sd, str):
            columns[self.scale_column] = row_sds / np.sqrt(divisors)
        if self.replicates:
            columns[self.df_column] = divisors - 1.0
            columns[self.squares_column] = np.nansum((values - means) ** 2, axis=0) / row_sds**2
        return columns
