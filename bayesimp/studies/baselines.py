"""Methods to compare against in `evaluate`.

Each function here takes the `analysis`, which is one of:

- a formula, for a regression in the `family` "gaussian", "bernoulli" or "poisson". The first two
  are inferred;
- None, for each column's mean or proportions;
- a function from a complete DataFrame to a table of mean, sd and optionally df.

It returns a method. `method(data, seed=1)` gives a table of mean, sd, lower, upper and df, with
the row names of a fit's summary. Imputation reads a formula's columns and those in `auxiliary`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from numbers import Real
from types import ModuleType

import numpy as np
import pandas as pd

from bayesimp.analysis.pooling.pooled import pool_tables as pool
from bayesimp.errors import DataError, ModelError, format_unknown_name_error
from bayesimp.spec.value_types import to_string_list, validate_integer
from bayesimp.studies.baseline_analysis import (
    SUPPORTED_FAMILIES,
    AnalysisTarget,
    BaselineAnalysis,
    ColumnValues,
)
from bayesimp.studies.simple_imputers import (
    get_incomplete_columns,
    impute_hot_deck,
    impute_mean_or_mode,
)

__all__ = [
    "bart",
    "complete_cases",
    "full_data",
    "hot_deck",
    "mean_or_mode",
    "pmm",
    "pool",
    "random_forest",
    "random_indicator",
    "regression",
    "siims",
    "trees",
]


@dataclass(frozen=True)
class Baseline:
    """Impute `m` times, analyse and pool. With no `imputer`, analyse the complete rows."""

    analysis: AnalysisTarget
    family: str | None
    imputer: Callable[[BaselineAnalysis, np.random.Generator], ColumnValues] | None = None
    m: int = 1
    auxiliary: Sequence[str] = ()
    match: Sequence[str] = ()
    uses_full_data: bool = False

    def __post_init__(self) -> None:
        if not (self.analysis is None or isinstance(self.analysis, str) or callable(self.analysis)):
            raise ModelError(
                "The analysis must be a formula, None or a function of a complete table, not "
                f"{type(self.analysis).__name__}."
            )
        if self.family is not None and self.family not in SUPPORTED_FAMILIES:
            raise ModelError(
                format_unknown_name_error("baseline family", self.family, SUPPORTED_FAMILIES)
            )
        if self.family is not None and not isinstance(self.analysis, str):
            raise ModelError("family belongs to a formula. Give one, or leave family out.")

    def __call__(
        self, data: pd.DataFrame, seed: int | None = None, level: float = 0.95
    ) -> pd.DataFrame:
        rng = np.random.default_rng(
            None if seed is None else validate_integer("seed", seed, 0, 2**63 - 1)
        )
        analysis = BaselineAnalysis(self.analysis, data, self.family, self.auxiliary, self.match)
        incomplete_columns = get_incomplete_columns(analysis.table)
        if self.uses_full_data and incomplete_columns:
            raise DataError(
                f"full_data needs the table before amputation, and {incomplete_columns[0]!r} is "
                "incomplete. Have generate return complete data, and pass ampute to evaluate."
            )
        if self.imputer is None or not incomplete_columns:
            return pool([analysis.analyse_complete_cases()], level)
        return pool(
            [analysis.analyse_imputed(self.imputer(analysis, rng)) for _ in range(self.m)], level
        )


def full_data(analysis: AnalysisTarget, family: str | None = None) -> Baseline:
    """Create the method that analyses the data before any values are made missing.

    `evaluate` gives this method the data before `ampute`.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.full_data("Temp ~ Wind")
    >>> list(method(bi.datasets.airquality()).index)
    ['Intercept', 'Wind', 'sigma']
    """
    return Baseline(analysis, family, uses_full_data=True)


def complete_cases(analysis: AnalysisTarget, family: str | None = None) -> Baseline:
    """Create the method that drops each row with a missing value in an analysed column.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.complete_cases("Temp ~ Ozone")
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    return Baseline(analysis, family)


def mean_or_mode(analysis: AnalysisTarget, family: str | None = None) -> Baseline:
    """Create the method that imputes each column's mean or mode, once.

    Categorical and two-valued columns get their mode.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.mean_or_mode("Temp ~ Ozone")
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    return Baseline(analysis, family, impute_mean_or_mode)


def hot_deck(
    analysis: AnalysisTarget,
    family: str | None = None,
    match: str | Sequence[str] | None = None,
    m: int = 1,
    neighbours: int = 5,
) -> Baseline:
    """Create the method that imputes from random rows in which the column is observed.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.
    match : str or list of str, optional
        Complete columns. The donor is then one of the `neighbours` nearest rows in them, or tied
        with those.
    m : int, default 1
        The number of imputations. Above 1, each imputation first resamples the donors.
    neighbours : int, default 5
        The number of candidate donors under `match`.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.hot_deck("Temp ~ Ozone", match="Wind", m=5)
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    columns = to_string_list("match", match)
    m = validate_integer("m", m, 1)
    neighbour_count = validate_integer("neighbours", neighbours, 1)
    imputer = partial(impute_hot_deck, match=columns, neighbours=neighbour_count, resampled=m > 1)
    return Baseline(analysis, family, imputer, m, match=columns)


def pmm(
    analysis: AnalysisTarget,
    family: str | None = None,
    auxiliary: str | Sequence[str] | None = None,
    m: int = 20,
    iterations: int = 5,
    neighbours: int = 5,
) -> Baseline:
    """Create the method of chained equations with predictive mean matching on main effects.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.
    auxiliary : str or list of str, optional
        Columns that the imputation reads, beside those of a formula.
    m : int, default 20
        The number of imputations, at least 2.
    iterations : int, default 5
        The number of passes over the incomplete columns in each imputation.
    neighbours : int, default 5
        The number of candidate donors.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Raises
    ------
    ModelError
        If statsmodels, of the extra `studies`, is not installed.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.pmm("Temp ~ Ozone", auxiliary="Wind", m=5)
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    imputer = partial(
        _import_imputer_module("pmm_imputer", "statsmodels").impute_with_pmm,
        neighbours=validate_integer("neighbours", neighbours, 1),
    )
    return _create_chained_baseline(analysis, family, auxiliary, m, iterations, imputer)


def regression(
    analysis: AnalysisTarget,
    family: str | None = None,
    auxiliary: str | Sequence[str] | None = None,
    m: int = 20,
    iterations: int = 5,
    response_offsets: bool = False,
) -> Baseline:
    """Create the method of chained equations with Bayesian regression on main effects.

    A numeric column has a normal linear model, as in mice's `norm`. A categorical or two-valued
    column has a multinomial logistic model.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.
    auxiliary : str or list of str, optional
        Columns that the imputation reads, beside those of a formula.
    m : int, default 20
        The number of imputations, at least 2.
    iterations : int, default 5
        The number of passes over the incomplete columns in each imputation.
    response_offsets : bool, default False
        Whether a column's missingness may depend on the other incomplete columns, by the offsets
        of Beesley et al. (2021). A categorical or two-valued column then takes the other columns'
        response indicators as predictors.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Raises
    ------
    ModelError
        If scikit-learn, of the extra `studies`, is not installed.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.regression("Temp ~ Ozone", auxiliary="Wind", m=5)
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    if _validate_flag("response_offsets", response_offsets):
        imputer = _import_imputer_module("offset_imputer", "scikit-learn").impute_with_offsets
    else:
        module = _import_imputer_module("regression_imputer", "scikit-learn")
        imputer = module.impute_with_regression
    return _create_chained_baseline(analysis, family, auxiliary, m, iterations, imputer)


def trees(
    analysis: AnalysisTarget,
    family: str | None = None,
    auxiliary: str | Sequence[str] | None = None,
    m: int = 20,
    iterations: int = 5,
    leaf: int = 5,
    response_indicators: bool = False,
) -> Baseline:
    """Create the method of chained equations that draws donors from the leaves of trees.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.
    auxiliary : str or list of str, optional
        Columns that the imputation reads, beside those of a formula.
    m : int, default 20
        The number of imputations, at least 2.
    iterations : int, default 5
        The number of passes over the incomplete columns in each imputation.
    leaf : int, default 5
        The least number of donors in a leaf.
    response_indicators : bool, default False
        Whether the response indicators of the other incomplete columns are predictors too.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Raises
    ------
    ModelError
        If scikit-learn, of the extra `studies`, is not installed.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.trees("Temp ~ Ozone", auxiliary="Wind", m=5)
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    imputer = partial(
        _import_imputer_module("tree_imputer", "scikit-learn").impute_with_trees,
        leaf=validate_integer("leaf", leaf, 1),
        response_indicators=_validate_flag("response_indicators", response_indicators),
    )
    return _create_chained_baseline(analysis, family, auxiliary, m, iterations, imputer)


def random_forest(
    analysis: AnalysisTarget,
    family: str | None = None,
    auxiliary: str | Sequence[str] | None = None,
    m: int = 20,
    iterations: int = 5,
    tree_count: int = 10,
) -> Baseline:
    """Create the method of chained equations that draws donors from the leaves of forests.

    This is the algorithm of Doove et al. (2014), with the settings of mice's `rf`.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.
    auxiliary : str or list of str, optional
        Columns that the imputation reads, beside those of a formula.
    m : int, default 20
        The number of imputations, at least 2.
    iterations : int, default 5
        The number of passes over the incomplete columns in each imputation.
    tree_count : int, default 10
        The number of trees in each forest.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Raises
    ------
    ModelError
        If scikit-learn, of the extra `studies`, is not installed.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.random_forest("Temp ~ Ozone", auxiliary="Wind", m=5)
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    imputer = partial(
        _import_imputer_module("tree_imputer", "scikit-learn").impute_with_forests,
        tree_count=validate_integer("tree_count", tree_count, 1),
    )
    return _create_chained_baseline(analysis, family, auxiliary, m, iterations, imputer)


def bart(
    analysis: AnalysisTarget,
    family: str | None = None,
    auxiliary: str | Sequence[str] | None = None,
    m: int = 20,
    iterations: int = 5,
    tree_count: int = 50,
    burn_in: int = 100,
) -> Baseline:
    """Create the method of chained equations with Bayesian additive regression trees (BART).

    Imputations are posterior predictive draws. A numeric column has normal errors, and a
    categorical or two-valued column has a probit model for each level.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.
    auxiliary : str or list of str, optional
        Columns that the imputation reads, beside those of a formula.
    m : int, default 20
        The number of imputations, at least 2.
    iterations : int, default 5
        The number of passes over the incomplete columns in each imputation.
    tree_count : int, default 50
        The number of trees in each model.
    burn_in : int, default 100
        The number of discarded sweeps of each BART chain, after a grow-from-root warm start.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Raises
    ------
    ModelError
        If stochtree, of the extra `bart`, is not installed.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.bart("Temp ~ Ozone", auxiliary="Wind", m=2)
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    imputer = partial(
        _import_imputer_module("bart_imputer", "stochtree", "bart").impute_with_bart,
        tree_count=validate_integer("tree_count", tree_count, 1),
        burn_in=validate_integer("burn_in", burn_in, 0),
    )
    return _create_chained_baseline(analysis, family, auxiliary, m, iterations, imputer)


def siims(
    analysis: AnalysisTarget,
    family: str | None = None,
    auxiliary: str | Sequence[str] | None = None,
    m: int = 20,
    iterations: int = 5,
    mse_weight: float = 0.5,
    burn_in: int = 100,
) -> Baseline:
    """Create the method of sequential imputation with integrated model selection (SIIMS).

    Each step of the chained equations fits a regression, a tree, a random forest and BART. It
    imputes from the one that best combines a small prediction error with imputations that resemble
    the observed values, given the response propensity (Fischer, 2023, chapter 3).

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.
    auxiliary : str or list of str, optional
        Columns that the imputation reads, beside those of a formula.
    m : int, default 20
        The number of imputations, at least 2.
    iterations : int, default 5
        The number of passes over the incomplete columns in each imputation.
    mse_weight : float, default 0.5
        The weight of the prediction error, from 0 to 1. Similarity has the remaining weight.
    burn_in : int, default 100
        The number of discarded sweeps of each BART chain, after a grow-from-root warm start.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Raises
    ------
    ModelError
        If stochtree, of the extra `bart`, is not installed.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.siims("Temp ~ Ozone", auxiliary="Wind", m=2)
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    if isinstance(mse_weight, bool) or not (
        isinstance(mse_weight, Real) and 0 <= float(mse_weight) <= 1
    ):
        raise ModelError(f"mse_weight must be a number from 0 to 1, not {mse_weight!r}.")
    imputer = partial(
        _import_imputer_module("siims_imputer", "stochtree", "bart").impute_with_siims,
        mse_weight=float(mse_weight),
        burn_in=validate_integer("burn_in", burn_in, 0),
    )
    return _create_chained_baseline(analysis, family, auxiliary, m, iterations, imputer)


def random_indicator(
    analysis: AnalysisTarget,
    family: str | None = None,
    auxiliary: str | Sequence[str] | None = None,
    m: int = 20,
    iterations: int = 5,
) -> Baseline:
    """Create the method of chained equations with random indicators, for data that are MNAR.

    This is the algorithm of Jolani (2012), as in mice's `ri`. It estimates how far the missing
    values of each numeric column are shifted, assuming normal errors and a logistic response model.
    A categorical or two-valued column is imputed under MAR, as by `regression`.

    Parameters
    ----------
    analysis : str, callable or None
        A regression formula; a function from a complete DataFrame to a table of mean, sd and
        optionally df; or None for each column's mean or proportions.
    family : {"gaussian", "bernoulli", "poisson"}, optional
        The family of a formula. By default, one of the first two is inferred.
    auxiliary : str or list of str, optional
        Columns that the imputation reads, beside those of a formula.
    m : int, default 20
        The number of imputations, at least 2.
    iterations : int, default 5
        The number of passes over the incomplete columns in each imputation.

    Returns
    -------
    callable
        A method for `evaluate`. ``method(data, seed=None, level=0.95)`` returns a table of mean,
        sd, lower, upper and df.

    Raises
    ------
    ModelError
        If scikit-learn, of the extra `studies`, is not installed.

    Examples
    --------
    >>> import bayesimp as bi
    >>> method = bi.baselines.random_indicator("Temp ~ Ozone", auxiliary="Wind", m=2)
    >>> list(method(bi.datasets.airquality(), seed=1).index)
    ['Intercept', 'Ozone', 'sigma']
    """
    module = _import_imputer_module("random_indicator_imputer", "scikit-learn")
    imputer = module.impute_with_random_indicators
    return _create_chained_baseline(analysis, family, auxiliary, m, iterations, imputer)


def _create_chained_baseline(
    analysis: AnalysisTarget,
    family: str | None,
    auxiliary: str | Sequence[str] | None,
    m: int,
    iterations: int,
    imputer: Callable[..., ColumnValues],
) -> Baseline:
    return Baseline(
        analysis,
        family,
        partial(imputer, iterations=validate_integer("iterations", iterations, 1)),
        validate_integer("m", m, 2),
        to_string_list("auxiliary", auxiliary),
    )


def _validate_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ModelError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _import_imputer_module(module: str, package: str, extra: str = "studies") -> ModuleType:
    try:
        return import_module(f"bayesimp.studies.{module}")
    except ImportError as error:
        raise ModelError(
            f"This baseline needs {package}, which could not be imported ({error}). Install the "
            f"extra `{extra}`: in a clone of bayesimp, run pip install '.[{extra}]'."
        ) from error
