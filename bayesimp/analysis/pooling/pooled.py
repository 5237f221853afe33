"""`pool`: combining analyses that other software made of the completed data."""

from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.pooling import rules
from bayesimp.analysis.pooling.estimates import (
    ImputationEstimates,
    check_estimates,
    parse_analyses,
    to_entry_list,
)
from bayesimp.analysis.pooling.likelihood_ratios import check_nested, compute_likelihood_ratios
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.progress.display import add_method_progress, add_progress
from bayesimp.spec.value_types import validate_integer

_DISPLAY_COLUMNS = ["mean", "sd", "lower", "upper", "df", "p_value", "fmi"]


@add_method_progress
class Pooled:
    """Analyses combined by Rubin's rules, as `pool` returns them.

    Examples
    --------
    >>> import bayesimp as bi
    >>> pooled = bi.pool([0.8, 1.0, 1.2], covariances=[0.09, 0.08, 0.10])
    >>> print(pooled)
    3 analyses pooled by Rubin's rules; 95% intervals...
    """

    def __init__(self, analyses: ImputationEstimates) -> None:
        self._analyses = analyses

    def __repr__(self) -> str:
        return (
            f"{self._title}"
            f"\n\n{self.summary()[_DISPLAY_COLUMNS].to_string(float_format='{:.4g}'.format)}"
        )

    def _repr_html_(self) -> str:
        return (
            f"<p>{self._title}"
            f"</p>{self.summary()[_DISPLAY_COLUMNS].to_html(float_format='{:.4g}'.format)}"
        )

    @property
    def _title(self) -> str:
        return f"{self.m} analyses pooled by Rubin's rules; 95% intervals"

    @property
    def m(self) -> int:
        """The number of analyses.

        Returns
        -------
        int
            At least 2.

        Examples
        --------
        >>> import bayesimp as bi
        >>> pooled = bi.pool([0.8, 1.0, 1.2], covariances=[0.09, 0.08, 0.10])
        >>> pooled.m
        3
        """
        return len(self._analyses.estimates)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the pooled estimates.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level of the interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The columns mean, sd, lower, upper, df, p_value, fmi, riv, lambda, within and between.
            `df` is Barnard and Rubin's, `fmi` the fraction of missing information, `riv` the
            relative increase in variance due to missing values, and `lambda` their proportion of
            the total variance.

        Examples
        --------
        >>> import bayesimp as bi
        >>> pooled = bi.pool([0.8, 1.0, 1.2], covariances=[0.09, 0.08, 0.10])
        >>> pooled.summary()["between"].round(2).tolist()
        [0.04]
        """
        return rules.apply_rubins_rules(self._analyses, level)

    def covariance(self) -> pd.DataFrame:
        """Return the total covariance of the pooled estimates.

        Returns
        -------
        pandas.DataFrame
            A square matrix, labelled by row.

        Raises
        ------
        ModelError
            If several rows were pooled with variances only.

        Examples
        --------
        >>> import bayesimp as bi
        >>> pooled = bi.pool([0.8, 1.0, 1.2], covariances=[0.09, 0.08, 0.10])
        >>> pooled.covariance().round(3).to_numpy()
        array([[0.143]])
        """
        names = self._analyses.names
        estimates, within = self._select_estimates(np.arange(len(names)))
        between = np.cov(estimates, rowvar=False)
        return pd.DataFrame(within.mean(axis=0) + (1 + 1 / self.m) * between, names, names)

    def d1(self, null: Any) -> pd.Series:
        """Run the Wald test from pooled estimates and covariances, which is the usual choice.

        Parameters
        ----------
        null : str, list or Pooled
            The names of the rows that are zero under the null hypothesis, or the fits of the
            smaller model to the same data sets.

        Returns
        -------
        pandas.Series
            The entries F, df1, df2, p_value and riv (the relative increase in variance).

        Examples
        --------
        >>> import bayesimp as bi
        >>> import statsmodels.formula.api as smf
        >>> fit = bi.Model("Ozone ~ Wind + Temp", bi.datasets.airquality()).fit(seed=1)
        >>> frames = fit.imputations(10)
        >>> pooled = bi.pool([smf.ols("Ozone ~ Wind + Temp", frame).fit() for frame in frames])
        >>> pooled.d1(["Wind", "Temp"])["df1"].item()
        2.0
        """
        tested_rows = self._parse_null_hypothesis(null)[0]
        return rules.compute_d1(
            *self._select_estimates(tested_rows), self._analyses.df[tested_rows].min()
        )

    def d2(self, null: Any, use: str = "wald") -> pd.Series:
        """Run the test that combines each data set's chi-squared statistic.

        Parameters
        ----------
        null : str, list or Pooled
            The names of the rows that are zero under the null hypothesis, or the fits of the
            smaller model to the same data sets.
        use : {"wald", "likelihood"}, default "wald"
            The statistic. "likelihood" needs the fits of the smaller model in `null`.

        Returns
        -------
        pandas.Series
            The entries F, df1, df2, p_value and riv (the relative increase in variance).

        Examples
        --------
        >>> import bayesimp as bi
        >>> import statsmodels.formula.api as smf
        >>> fit = bi.Model("Ozone ~ Wind + Temp", bi.datasets.airquality()).fit(seed=1)
        >>> frames = fit.imputations(10)
        >>> pooled = bi.pool([smf.ols("Ozone ~ Wind + Temp", frame).fit() for frame in frames])
        >>> pooled.d2(["Wind", "Temp"])["df1"].item()
        2.0
        """
        if use not in ("wald", "likelihood"):
            raise ModelError(format_unknown_name_error("statistic", use, ["wald", "likelihood"]))
        tested_rows, smaller = self._parse_null_hypothesis(null)
        if use == "wald":
            return rules.compute_d2(
                rules.compute_wald_statistics(*self._select_estimates(tested_rows)),
                len(tested_rows),
            )
        return rules.compute_d2(
            np.maximum(self._compute_likelihood_ratios(smaller, False), 0), len(tested_rows)
        )

    def d3(self, null: Any) -> pd.Series:
        """Run Meng and Rubin's likelihood ratio test against a smaller model.

        Parameters
        ----------
        null : list or Pooled
            The statsmodels fits of the smaller model to the same data sets, in the same order.

        Returns
        -------
        pandas.Series
            The entries F, df1, df2, p_value and riv (the relative increase in variance).

        Examples
        --------
        >>> import bayesimp as bi
        >>> import statsmodels.formula.api as smf
        >>> fit = bi.Model("Ozone ~ Wind + Temp", bi.datasets.airquality()).fit(seed=1)
        >>> frames = fit.imputations(10)
        >>> pooled = bi.pool([smf.ols("Ozone ~ Wind + Temp", frame).fit() for frame in frames])
        >>> smaller = [smf.ols("Ozone ~ Wind", frame).fit() for frame in frames]
        >>> pooled.d3(smaller)["df1"].item()
        1.0
        """
        tested_rows, smaller = self._parse_null_hypothesis(null)
        return rules.compute_d3(
            self._compute_likelihood_ratios(smaller, False),
            self._compute_likelihood_ratios(smaller, True),
            len(tested_rows),
        )

    def _compute_likelihood_ratios(
        self, smaller: ImputationEstimates | None, pooled: bool
    ) -> np.ndarray:
        if smaller is None:
            raise ModelError("A likelihood ratio needs the fits of the smaller model. Give those.")
        return compute_likelihood_ratios(self._analyses, smaller, pooled)

    def _select_estimates(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        analyses = self._analyses
        if analyses.covariances is not None:
            return analyses.estimates[:, rows], analyses.covariances[:, rows][..., rows]
        if len(rows) > 1:
            raise ModelError("This needs covariance matrices, and only variances were pooled.")
        return analyses.estimates[:, rows], analyses.variances[:, rows, None]

    def _parse_null_hypothesis(self, null: Any) -> tuple[np.ndarray, ImputationEstimates | None]:
        names = self._analyses.names
        smaller = None
        if isinstance(null, Pooled):
            smaller = null._analyses
        else:
            hint = "Give the names of the rows to test, or the fits of the smaller model."
            tested_names = [null] if isinstance(null, str | int) else to_entry_list(null, hint)
            if not all(map(pd.api.types.is_scalar, tested_names)):
                smaller = pool(tested_names)._analyses
        if smaller is not None:
            check_nested(self._analyses, smaller)
            tested_names = [name for name in names if name not in smaller.names]
        for name in tested_names:
            if name not in names:
                raise ModelError(format_unknown_name_error("pooled row", name, names))
        if not tested_names:
            raise ModelError("There is nothing to test. Name a row, or give a smaller model.")
        return np.flatnonzero(names.isin(tested_names)), smaller


@add_progress
def pool(results: Any, covariances: Any = None, df: float | None = None) -> Pooled:
    """Combine analyses of completed data sets by Rubin's rules.

    Parameters
    ----------
    results : list
        For each of two or more data sets: a statsmodels result; a table with the columns mean, sd
        and optionally df; a tuple of estimates and covariance; or, with `covariances`, the
        estimates.
    covariances : list, optional
        For each data set, the covariance matrix of its estimates or their variances (squared
        standard errors).
    df : float, optional
        The complete-data degrees of freedom. By default those of `results`, or else infinite.

    Returns
    -------
    Pooled
        The pooled estimates, with tests of several rows at once.

    Raises
    ------
    ModelError
        If there are fewer than two analyses, or their rows differ.

    Examples
    --------
    >>> import bayesimp as bi
    >>> pooled = bi.pool([0.8, 1.0, 1.2], covariances=[0.09, 0.08, 0.10])
    >>> pooled.summary()["mean"].round(2).tolist()
    [1.0]
    """
    analyses = parse_analyses(results, covariances, df)
    if len(analyses.estimates) < 2:
        raise ModelError("Pooling needs two or more analyses. Make one of each completed data set.")
    check_estimates(analyses)
    return Pooled(analyses)


def pool_chi2(statistics: Any, df: int) -> pd.Series:
    """Combine chi-squared statistics of completed data sets by the D2 test.

    Parameters
    ----------
    statistics : list of float
        Two or more finite statistics, none of them negative.
    df : int
        The degrees of freedom of each, at least 1.

    Returns
    -------
    pandas.Series
        The entries F, df1, df2, p_value and riv (the relative increase in variance).

    Examples
    --------
    >>> import bayesimp as bi
    >>> bi.pool_chi2([7.1, 9.4, 6.2, 8.8], df=2)["df1"].item()
    2.0
    """
    hint = "Give two or more chi-squared statistics: finite numbers, none below 0."
    try:
        values = np.array(to_entry_list(statistics, hint), float)
    except TypeError, ValueError:
        raise ModelError(hint) from None
    if values.ndim != 1 or len(values) < 2 or not (np.isfinite(values) & (values >= 0)).all():
        raise ModelError(hint)
    return rules.compute_d2(values, validate_integer("df", df, 1))


def pool_tables(analyses: Any, level: float = 0.95) -> pd.DataFrame:
    """Combine analyses by Rubin's rules, into the table that a method returns to `evaluate`.

    Parameters
    ----------
    analyses : list of pandas.DataFrame
        Tables with the same rows and the columns mean, sd and, unless it is infinite, df. A single
        table only gains its interval.
    level : float, default 0.95
        The confidence level of the interval, between 0 and 1.

    Returns
    -------
    pandas.DataFrame
        The columns mean, sd, lower, upper and df.

    Examples
    --------
    >>> import bayesimp as bi
    >>> import pandas as pd
    >>> tables = [pd.DataFrame({"mean": mean, "sd": 0.3}, ["x"]) for mean in (0.8, 1.2)]
    >>> bi.baselines.pool(tables)["mean"].to_dict()
    {'x': 1.0}
    """
    return rules.apply_rubins_rules(parse_analyses(analyses), level)[_DISPLAY_COLUMNS[:5]]
