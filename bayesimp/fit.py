"""The public result classes. Their methods delegate, and import slow modules on first use."""

# Keeps inspect.signature() working with names that are imported only under TYPE_CHECKING.
from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Self

import pandas as pd
import xarray as xr

from bayesimp.analysis.checks.conditionals import build_check_table
from bayesimp.analysis.checks.missing_information import compute_missing_information
from bayesimp.analysis.checks.model_comparison import compare_results, compute_loo
from bayesimp.analysis.estimands.hazard_ratios import compute_hazard_ratios
from bayesimp.analysis.estimands.survival_curves import (
    compute_incidence_curves,
    compute_survival_curves,
)
from bayesimp.analysis.estimands.tables import (
    summarize_contrast,
    summarize_least_squares_means,
    summarize_marginal,
)
from bayesimp.analysis.imputations import build_imputations
from bayesimp.analysis.notices import warn_of_changes
from bayesimp.analysis.posterior_cache import FitResult
from bayesimp.display.document_blocks import render_html
from bayesimp.display.hazard_ratio_plots import plot_hazard_ratio_curves
from bayesimp.display.model_summaries import build_fit_blocks, describe_fit
from bayesimp.display.result_plots import (
    Names,
    plot_result_chains,
    plot_result_checks,
    plot_result_coefficients,
    plot_result_group_effects,
)
from bayesimp.display.survival_plots import plot_incidence_curves, plot_survival_curves
from bayesimp.display.tipping_point import TippingPoint
from bayesimp.errors import ModelError
from bayesimp.io.fit_file.redaction import explain_omitted_columns
from bayesimp.posterior import PosteriorDraws
from bayesimp.progress.display import add_method_progress, add_progress
from bayesimp.sensitivity.estimand import Estimand
from bayesimp.sensitivity.shifted_draws import shift_draws
from bayesimp.sensitivity.shifted_result import ShiftedResult, require_unshifted_draws
from bayesimp.sensitivity.tipping_point import compute_tipping_grid
from bayesimp.spec.value_types import to_string_list

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@add_method_progress
class BaseFit:
    """The methods that `Fit` and `ShiftedFit` share."""

    _result_type: type[FitResult] = FitResult

    def __init__(self, draws: PosteriorDraws, problems: Sequence[str]) -> None:
        self._result = self._result_type(draws, tuple(problems))

    @classmethod
    def _from_result(cls, result: FitResult) -> Self:
        fit = cls.__new__(cls)
        fit._result = result
        return fit

    @property
    def _draws(self) -> PosteriorDraws:
        return self._result.draws

    def __repr__(self) -> str:
        return describe_fit(self._result)

    def _repr_html_(self) -> str:
        return render_html(build_fit_blocks(self._result))

    @property
    def problems(self) -> tuple[str, ...]:
        """The sampling problems, such as divergences or a low ESS, each with its remedy.

        Returns
        -------
        tuple of str
            Empty if the fit converged.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.problems
        ()
        """
        return self._result.problems

    @property
    def converged(self) -> bool:
        """Whether the targets for R-hat and ESS were met with no divergence.

        Returns
        -------
        bool
            True if `problems` is empty.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.converged
        True
        """
        return not self.problems

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """Summarize the posterior of the analysis model's parameters.

        With no formula, the rows are each column's population mean or level proportions. A
        `ShiftedFit` adds a row for each delta.

        Parameters
        ----------
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each parameter, with the columns mean, sd, lower, upper, ess_bulk, ess_tail
            and r_hat.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> list(fit.summary(level=0.9).index)
        ['Intercept', 'Solar.R', 'Wind', 'sigma']
        """
        return self._result.build_summary(level)

    @property
    def idata(self) -> xr.DataTree:
        """The draws, the data and the densities, in the form that ArviZ reads.

        A group with a value for each row or cluster is computed when its values are first read.

        Returns
        -------
        xarray.DataTree
            The groups `posterior` (the summary rows), `conditionals` (all other parameters),
            `sample_stats`, `observed_data` and `imputed_cells`. A `Fit` adds `log_likelihood`,
            `log_prior`, `posterior_predictive` and `group_effects`. An empty group is omitted.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.idata["posterior"]["Wind"].dims
        ('chain', 'draw')
        >>> fit.idata["posterior_predictive"]["Ozone"].dims
        ('chain', 'draw', 'row')
        """
        return self._result.inference_data

    def contrast(self, weights: Mapping[str, float], level: float = 0.95) -> pd.DataFrame:
        """Estimate a weighted sum of summary rows.

        Parameters
        ----------
        weights : dict or pandas.Series
            Finite weights by summary row, at least one of them not zero.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            One row, with the columns of `summary`.

        Raises
        ------
        ModelError
            If `weights` names an unknown row.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> list(fit.contrast({"Solar.R": 100, "Wind": -1}).index)
        ['100*Solar.R - Wind']
        """
        return summarize_contrast(self._result, weights, level)

    def marginal(
        self, column: str, level: float = 0.95, *, where: Any = None, by: Names = None
    ) -> pd.DataFrame:
        """Estimate a column's population mean, or the proportion in each of its levels.

        Parameters
        ----------
        column : str
            A modelled column.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.
        where : dict, str, callable or array of bool, optional
            The subgroup, as for `analyse`. By default, all rows.
        by : str or list of str, optional
            Columns of the data, for an estimate in each combination of their values. A row in which
            one is missing counts at its imputed value in each draw.

        Returns
        -------
        pandas.DataFrame
            One row for the mean, or one for each level, with the columns of `summary`. The values
            of `by` lead the index.

        Raises
        ------
        ModelError
            If `column` is not in the joint model.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> list(fit.marginal("Ozone", where="Wind > 10").index)
        ['mean']
        >>> list(fit.marginal("Ozone", by="Month").index)
        [5, 6, 7, 8, 9]
        """
        with explain_omitted_columns(self._draws.table.frame):
            return summarize_marginal(self._draws, column, where, by, level)

    def describe(
        self,
        by: Names = None,
        columns: Names = None,
        *,
        kind: str | Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        formatted: bool = True,
        m: int | None = None,
    ) -> pd.DataFrame:
        """Describe the completed data, overall and by group, as in a paper's Table 1.

        Each statistic is averaged over completed data sets. A cluster-level column counts once
        for each cluster.

        Parameters
        ----------
        by : str or list of str, optional
            Columns of the data, for a group in each combination of their values. A row in which
            one is missing counts at its imputed value in each data set.
        columns : str or list of str, optional
            The columns to describe. By default, the modelled ones except `by` and automatic
            auxiliary variables. An unmodelled column is described by its observed values.
        kind : {"mean", "median", "levels"} or dict, optional
            How to summarize numeric columns, for all or by column. By default, a skewed column
            gets its median and quartiles, and one with two values the count of each.
        labels : dict, optional
            Text by column, in addition to the data's ``attrs["labels"]``.
        formatted : bool, default True
            Whether to return text in a paper's layout, or else numbers.
        m : int, optional
            The number of completed data sets. By default 100, or as few as 5 for a large table.

        Returns
        -------
        pandas.DataFrame
            If `formatted`, text with the columns "Overall" and one for each group. Otherwise, by
            group, variable and level, the columns n, mean, sd, median, q1, q3, count, percent,
            missing, censored and not_applicable. ``attrs["notes"]`` has the footnotes.

        Raises
        ------
        ModelError
            If a column of `by` is continuous, or `kind` does not suit a column.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.describe(by="Month").loc[("Wind, mean (SD)", ""), ["Overall", "5"]].tolist()
        ['10.0 (3.5)', '11.6 (3.5)']
        >>> int(fit.describe(formatted=False).loc[("Overall", "Ozone", ""), "missing"])
        37
        """
        from bayesimp.display.description import build_description_table

        with explain_omitted_columns(self._draws.table.frame):
            return build_description_table(self._draws, by, columns, kind, labels, formatted, m)

    def imputed_cells(self, column: str, level: float = 0.95) -> pd.DataFrame:
        """Summarize the posterior of each missing cell of a column.

        Parameters
        ----------
        column : str
            A modelled column.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each missing cell, by its row label, with the columns of `summary`. If
            `column` has levels, a column for each level with its probability.

        Raises
        ------
        ModelError
            If `column` is not in the joint model.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> list(fit.imputed_cells("Solar.R").index)
        [4, 5, 10, 26, 95, 96, 97]
        """
        from bayesimp.analysis.estimands.imputed_cells import summarize_imputed_cells

        return summarize_imputed_cells(self._draws, column, level)

    def means(self, by: Any, outcome: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """Estimate least-squares means: the average linear predictor at given values.

        The other predictors keep each row's values, and the rows are averaged. In a joint
        longitudinal-survival model, each subject's rows have a total weight of 1.

        Parameters
        ----------
        by : str, list of str or dict
            Predictors, for every combination of their observed values (at most 50 each), or a dict
            of the values by predictor. At most 1,000 combinations.
        outcome : str, optional
            The outcome, which is required if the model has several.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each combination, on the scale of the link, with the columns of `summary`.

        Raises
        ------
        ModelError
            If the family has no single mean, as ordinal, categorical and cox have not.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> list(fit.means({"Wind": [5, 15]}).index)
        [5, 15]
        """
        return summarize_least_squares_means(self._draws, by, outcome, level)

    def survival(self, covariates: Any, times: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Estimate the probability of no event by each time, with any frailty at zero.

        With a categorical status, that is no event of any cause. With competing events censored it
        is net survival, and one minus it is not a risk.

        Parameters
        ----------
        covariates : dict or DataFrame
            The value of every predictor, with a row for each curve.
        times : float or list of float, optional
            Non-negative times. By default, 101 from the first entry to the end of follow-up.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each curve and time, with the columns row, time, mean, sd, lower and upper.

        Raises
        ------
        ModelError
            If no outcome is `Surv(...)`, or a time lies after the follow-up of a cox model.

        Examples
        --------
        >>> import bayesimp as bi
        >>> formula = "Surv(time, status == 'dead') ~ age + log(copper)"
        >>> fit = bi.Model(formula, bi.datasets.pbc(), family="weibull").fit(seed=1)
        >>> fit.survival({"age": 50, "copper": [30, 200]}, times=[365, 1825]).shape
        (4, 6)
        """
        return compute_survival_curves(self._draws, covariates, times, level)

    def hazard_ratios(self, times: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Estimate the hazard ratio of each term in `tve()` at each time.

        Parameters
        ----------
        times : float or list of float, optional
            Times within follow-up. By default, five quantiles of the event times or, with
            `breaks`, the end of each period.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each term and time, with the columns term, time, median, mean, sd, lower and
            upper. A ratio is for one unit of its term.

        Raises
        ------
        ModelError
            If no formula has `tve()`, or a time lies after the follow-up.

        Examples
        --------
        >>> import bayesimp as bi
        >>> formula = "Surv(time, status == 'dead') ~ tve(log(bili), breaks=[1000])"
        >>> fit = bi.Model(formula, bi.datasets.pbc()).fit(seed=1, ess=200)
        >>> fit.hazard_ratios([365, 1825]).shape
        (2, 7)
        """
        return compute_hazard_ratios(self._draws, times, level)

    def rmst(
        self, horizon: float, by: Any = None, *, where: Any = None, level: float = 0.95
    ) -> pd.DataFrame:
        """Estimate the restricted mean survival time: the area under the curve up to `horizon`.

        The curves of the completed rows are averaged by a Bayesian bootstrap, as in `effects`.

        Parameters
        ----------
        horizon : float
            The end of the period. For a cox model, at most the last time in the data.
        by : str or dict, optional
            A predictor, which is set to each of its levels in every row, or its values to compare,
            as in ``{"age": [50, 70]}``. The first is the reference. By default, none is set.
        where : dict, str, callable or array of bool, optional
            The rows to average over, as for `analyse`. By default, all.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each value of `by`, then each difference from the reference and each ratio to
            it, with the columns of `summary`. With competing causes, those rows are given for the
            time free of every event, and for the time lost to each cause.

        Raises
        ------
        ModelError
            If no outcome is `Surv(...)`, or `by` is not one of its predictors.

        Examples
        --------
        >>> import bayesimp as bi
        >>> formula = "Surv(time, status == 'dead') ~ sex"
        >>> fit = bi.Model(formula, bi.datasets.pbc(), family="weibull").fit(seed=1, ess=200)
        >>> list(fit.rmst(3650, by="sex").index)
        ['sex[m]', 'sex[f]', 'sex[f] - sex[m]', 'sex[f] / sex[m]']
        """
        from bayesimp.analysis.estimands.restricted_means import summarize_rmst

        with explain_omitted_columns(self._draws.table.frame):
            return summarize_rmst(self._draws, horizon, by, where, level)

    def cumulative_incidence(
        self, covariates: Any, times: Any = None, level: float = 0.95, cause: Any = None
    ) -> pd.DataFrame:
        """Estimate the probability of an event of each cause by each time, with frailties at zero.

        The other causes compete with it, so the causes and `survival` add up to 1.

        Parameters
        ----------
        covariates : dict or DataFrame
            The value of every predictor, with a row for each set of curves.
        times : float or list of float, optional
            Non-negative times. By default, 101 from the first entry to the end of follow-up.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.
        cause : str or list of str, optional
            The levels of the status to include. By default, every cause.

        Returns
        -------
        pandas.DataFrame
            The columns row, cause, time, mean, sd, lower and upper.

        Raises
        ------
        ModelError
            If no outcome is `Surv(...)`, if it censors competing events, or if a time lies after
            the follow-up of a cox model.

        Examples
        --------
        >>> import bayesimp as bi
        >>> model = bi.Model("Surv(time, status) ~ age", bi.datasets.pbc(), family="weibull")
        >>> fit = model.fit(seed=1)
        >>> fit.cumulative_incidence({"age": 50}, times=1825)["cause"].tolist()
        ['transplant', 'dead']
        """
        return compute_incidence_curves(self._draws, covariates, times, level, cause)

    def complete_cases(self, ess: int = 1000, max_draws: int | None = None) -> Fit:
        """Fit the same analysis, with the same priors and knots, to the complete rows alone.

        A row is complete if no column of the analysis is missing or censored in it, except in a
        `censored()` outcome. Under `us()`, only subjects who are complete at every visit count.

        Parameters
        ----------
        ess : int, default 1000
            The bulk effective sample size to reach.
        max_draws : int, optional
            The most draws in each chain, by default as for `Model.fit`.

        Returns
        -------
        Fit
            The complete-case analysis. A repeated call reuses the draws.

        Raises
        ------
        DataError
            If the complete rows are too few, or do not identify every term.

        Warns
        -----
        ConvergenceWarning
            If the target is missed or transitions diverge.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> len(fit.complete_cases().imputations(1)[0])
        111
        """
        result = self._result.fit_complete_cases(ess, max_draws)
        return Fit._from_result(result)

    def design_effects(self, columns: Names = None) -> pd.DataFrame:
        """Compare each estimate's variance under the survey design with simple random sampling.

        Parameters
        ----------
        columns : str or list of str, optional
            Modelled columns, for their means or proportions. By default, the rows of `summary`.

        Returns
        -------
        pandas.DataFrame
            By row, the weighted `estimate`, its standard error `se` by Rubin's rules, the
            `design_effect` of the completed data, their `effective_size`, and the design's
            `degrees_of_freedom`. Complete data give the estimates and SEs of R's survey package.

        Raises
        ------
        ModelError
            If the model has no survey design.

        Examples
        --------
        >>> import bayesimp as bi
        >>> data = bi.datasets.airquality().assign(weight=lambda frame: frame["Month"] - 4)
        >>> design = bi.SurveyDesign(weights="weight", strata="Month")
        >>> fit = bi.Model("Temp ~ Wind", data, survey=design).fit(seed=1, ess=200)
        >>> fit.design_effects("Temp")["estimate"].round(2).tolist()
        [79.76]
        """
        from bayesimp.analysis.estimands.design_effects import compute_design_effects

        return compute_design_effects(self._draws, to_string_list("columns", columns))

    def predict(
        self,
        rows: Any,
        kind: str = "predictive",
        *,
        outcome: str | None = None,
        times: Any = None,
        censored: Mapping[str, Any] | None = None,
        level: float = 0.95,
        valid_values: Any = None,
    ) -> pd.DataFrame:
        """Predict the outcome of new rows, with their missing values integrated out.

        The model is not refitted. The rows' own outcomes are never read, but the auxiliary
        variables that you named are. A `ShiftedFit` takes only rows with complete predictors.

        Parameters
        ----------
        rows : DataFrame or dict
            The new rows, which may have missing values or lack columns.
        kind : {"predictive", "expected"}, default "predictive"
            Whether to predict a new value on the outcome's own scale, or its mean. Levels and
            survival get probabilities either way.
        outcome : str, optional
            One of several outcomes, or any other modelled column. By default, the only outcome.
        times : float or list of float, optional
            For a survival outcome, when to give the probability of no event.
        censored : dict, optional
            As for `Model`: by column, a `Censored` with the limits of missing values in `rows`.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.
        valid_values : dict, optional
            As for `Model`: by column, values such as 999 that are real, not missing-value codes.

        Returns
        -------
        pandas.DataFrame
            The columns mean, sd, lower and upper, by the index of `rows`. A binary outcome gets the
            probability of its second level. More levels, or times, add a level to the index.

        Raises
        ------
        DataError
            If `rows` holds an unseen level, or a value outside `bounds`.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.predict({"Solar.R": [200, None], "Wind": [8, 12]}).shape
        (2, 4)
        """
        from bayesimp.analysis.prediction.posterior_predictive import predict_new_rows

        is_shifted = isinstance(self, ShiftedFit)
        return predict_new_rows(
            self._draws, rows, outcome, kind, times, censored, level, is_shifted, valid_values
        )

    def impute(
        self,
        rows: Any,
        m: int = 20,
        *,
        censored: Mapping[str, Any] | None = None,
        valid_values: Any = None,
    ) -> list[pd.DataFrame]:
        """Impute the missing values of new rows, given all of their observed values.

        The model is not refitted.

        Parameters
        ----------
        rows : DataFrame or dict
            The new rows. Modelled columns that they lack are added, except automatic auxiliary
            variables.
        m : int, default 20
            The number of imputations.
        censored : dict, optional
            As for `Model`: by column, a `Censored` with the limits of missing values in `rows`.
        valid_values : dict, optional
            As for `Model`: by column, values such as 999 that are real, not missing-value codes.

        Returns
        -------
        list of pandas.DataFrame
            The `m` completed copies of `rows`.

        Raises
        ------
        ModelError
            On a `ShiftedFit`, whose deltas describe only the fitted rows.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> frames = fit.impute({"Ozone": 40, "Wind": 8}, m=5)
        >>> sorted(frames[0].columns)
        ['Ozone', 'Solar.R', 'Wind']
        """
        from bayesimp.analysis.prediction.new_row_imputation import impute_new_rows

        draws = require_unshifted_draws(self._result)
        return impute_new_rows(draws, rows, m, censored, valid_values)

    def ratios(
        self,
        kind: str | None = None,
        *,
        per: Mapping[str, float] | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Exponentiate the slopes, to give odds, hazard, rate, time or mean ratios.

        Parameters
        ----------
        kind : {"odds", "hazard", "rate", "time", "mean", "risk"}, optional
            By default, the ratio that the family's link gives. "hazard" also converts the time
            ratios of weibull, and "risk" gives the marginal ratios of `effects`.
        per : dict, optional
            Units by summary row, such as ``{"age": 10}`` for the ratio over ten years. Not with
            "risk".
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The columns measure (what each row is a ratio of) and median, then those of `summary`.

        Raises
        ------
        ModelError
            If no coefficient is the log of a ratio of this `kind`.

        Examples
        --------
        >>> import bayesimp as bi
        >>> formula = "Surv(time, status == 'dead') ~ age + log(copper)"
        >>> fit = bi.Model(formula, bi.datasets.pbc(), family="weibull").fit(seed=1)
        >>> list(fit.ratios("hazard", per={"age": 10})["measure"])
        ['hazard ratio, per 10', 'hazard ratio']
        """
        from bayesimp.analysis.estimands.ratios import compute_ratios

        return compute_ratios(self._draws, kind, per, level)

    def effects(
        self,
        columns: Any = None,
        kind: str = "difference",
        *,
        outcome: str | None = None,
        times: Any = None,
        where: Any = None,
        by: Names = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate average marginal effects on the outcome's mean, probabilities or risk.

        A column is set in every completed row, through all of its terms, and the rows are averaged
        by a Bayesian bootstrap. In a joint longitudinal-survival model, each subject counts once.

        Parameters
        ----------
        columns : str, list of str or dict, optional
            By default all predictors: a slope for each numeric one, and each level against the
            reference. In a dict, ``{"age": 10}`` adds 10 and ``{"age": [40, 60]}`` compares two
            values.
        kind : {"difference", "ratio", "mean"}, default "difference"
            The comparison. "mean" gives the standardised means themselves.
        outcome : str, optional
            The outcome, which is required if the model has several.
        times : float or list of float, optional
            For a survival outcome, when to compare the risks of an event.
        where : dict, str, callable or array of bool, optional
            The rows to average over, as for `analyse`. By default, all.
        by : str or list of str, optional
            Columns of the data, for the effects in each combination of their values, as for
            `marginal`.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each effect, with the columns of `summary`. Ratios add measure and median.
            The values of `by` lead the index.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> list(fit.effects({"Wind": [5, 15]}).index)
        ['Wind[15 vs 5]']
        """
        from bayesimp.analysis.estimands.marginal_effects import compute_marginal_effects

        with explain_omitted_columns(self._draws.table.frame):
            return compute_marginal_effects(
                self._draws, columns, outcome, kind, times, where, level, by
            )

    def analyse(
        self,
        formula: str,
        where: Any = None,
        derive: Any = None,
        family: str | None = None,
        *,
        link: str | None = None,
        priors: Mapping[str, Any] | None = None,
        parameter_formulas: Mapping[str, str] | None = None,
        m: int = 200,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Fit another model, or a subgroup, to the completed data sets and mix the posteriors.

        Parameters
        ----------
        formula : str
            As for `Model`. It may read the columns of `derive`.
        where : dict, str, callable or array of bool, optional
            The subgroup, selected again in each completed data set: values by column, a condition
            such as ``"bmi >= 30 and sex == 'f'"``, a function of the DataFrame, or a fixed mask
            that depends on no incomplete column. By default, all rows.
        derive : dict or callable, optional
            New columns by name and in order, each an arithmetic expression or a function of the
            DataFrame. Or one function that returns the DataFrame with them.
        family : str, optional
            As for `Model`. By default the fit's for the same outcome, and otherwise inferred.
        link : str, optional
            As for `Model`. By default the fit's for the same outcome, unless `family` is given.
        priors : dict, optional
            As for `Model`.
        parameter_formulas : dict, optional
            As for `Model`. By default the fit's, where its family is kept. `{}` gives none.
        m : int, default 200
            The number of completed data sets, at least 10. Fewer are used if the fit stores fewer.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The model's summary, with the columns of `summary`.

        Warns
        -----
        Notice
            If the model uses a column or a relation that the joint model left out, which biases it.
            The table keeps these messages in ``attrs["notes"]``.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> table = fit.analyse("Ozone ~ knots", derive={"knots": "Wind / 1.151"}, m=20)
        >>> list(table.index)
        ['Intercept', 'knots', 'sigma']
        """
        from bayesimp.analysis.secondary.model import fit_secondary_model

        with explain_omitted_columns(self._draws.table.frame):
            return fit_secondary_model(
                self._draws,
                formula,
                where,
                derive,
                family,
                priors,
                m,
                level,
                link,
                parameter_formulas,
            )

    def statistic(
        self,
        function: Callable[..., Any],
        *,
        where: Any = None,
        m: int = 200,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Estimate the population value of any statistic of the completed data.

        The interval covers the uncertainty of both the missing values and the sampling.

        Parameters
        ----------
        function : callable
            Maps a DataFrame to a number, or to several in a dict, Series, DataFrame or array. It
            gets bootstrap resamples of the completed rows, or of their clusters, and must not
            depend on their order. With a survey design, rows repeat in proportion to their weights,
            unless it has a required parameter `weights`, which then gets them as an array.
        where : dict, str, callable or array of bool, optional
            The subgroup that `function` gets, as for `analyse`. By default, all rows.
        m : int, default 200
            The number of completed data sets, at least 10. Fewer are used if the fit stores fewer.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each value of `function`, with the columns of `summary`.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> list(fit.statistic(lambda frame: {"median": frame["Ozone"].median()}).index)
        ['median']
        """
        from bayesimp.analysis.secondary.bootstrap_statistic import bootstrap_statistic

        with explain_omitted_columns(self._draws.table.frame):
            return bootstrap_statistic(self._draws, function, m, level, where)

    def plot_imputed(
        self,
        columns: Names = None,
        kind: str = "density",
        m: int | None = None,
        against: str | None = None,
    ) -> Figure:
        """Plot each incomplete column's observed values beside its imputations.

        Parameters
        ----------
        columns : str or list of str, optional
            By default all incomplete columns, or the 48 with the most missing values.
        kind : {"density", "strip", "box", "scatter"}, default "density"
            The type of plot. A column of levels gets bars.
        m : int, optional
            The number of imputations to plot, at most 20. By default 5, or 1 in a scatter plot.
        against : str, optional
            The x axis of a scatter plot. By default, the column that is most correlated with each.

        Returns
        -------
        matplotlib.figure.Figure
            A panel for each column.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> figure = fit.plot_imputed("Ozone", kind="scatter", against="Wind")
        """
        from bayesimp.display.imputation_plots import plot_imputed

        return plot_imputed(self._draws, to_string_list("columns", columns), kind, m, against)

    def plot_coefficients(
        self,
        rows: Names = None,
        complete_cases: bool = True,
        shared: bool = True,
        level: float = 0.95,
    ) -> Figure:
        """Draw a forest plot of means and intervals, beside those of `complete_cases`.

        Parameters
        ----------
        rows : str or list of str, optional
            At most 48 summary rows. By default the first 48 slopes, or unless `shared` the first 48
            rows.
        complete_cases : bool, default True
            Whether to fit and plot the complete cases.
        shared : bool, default True
            Whether all rows have one x axis. Otherwise each has its own, which suits rows of very
            different sizes.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        matplotlib.figure.Figure
            One panel, or unless `shared` one for each row.

        Warns
        -----
        Notice
            If the complete cases cannot be fitted. They are then left out.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> figure = fit.plot_coefficients(["Solar.R", "Wind"])
        """
        return plot_result_coefficients(
            self._result, rows, complete_cases=complete_cases, shared=shared, level=level
        )

    def plot_effect(
        self,
        column: str,
        by: str | None = None,
        at: Any = None,
        outcome: str | None = None,
        level: float = 0.95,
        ax: Axes | None = None,
    ) -> Axes:
        """Plot the joint effect of every term that reads a column, with group effects at zero.

        With an identity or probit link, or bounds, this is the fitted outcome.
        Otherwise it is an odds, hazard or other ratio against the column's median or first level.

        Parameters
        ----------
        column : str
            A predictor of the analysis.
        by : str, optional
            Another predictor, for a curve at each of its levels or at its 10th, 50th and 90th
            percentiles.
        at : dict, optional
            Values by column. Other columns are at their median or commonest level. A value for
            `column` is the reference of a ratio.
        outcome : str, optional
            The outcome, which is required if the model has several.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> ax = fit.plot_effect("Wind", by="Solar.R")
        """
        from bayesimp.analysis.estimands.effect_curves import compute_effect_curves
        from bayesimp.display.effect_plots import plot_effect

        curves = compute_effect_curves(self._draws, column, by, at, outcome, level)
        return plot_effect(curves, self._draws.table, ax)

    def plot_survival(
        self, covariates: Any, times: Any = None, level: float = 0.95, ax: Axes | None = None
    ) -> Axes:
        """Plot the curves of `survival` with their bands.

        Parameters
        ----------
        covariates : dict or DataFrame
            The value of every predictor, with a row for each curve.
        times : float or list of float, optional
            Non-negative times. By default, 101 from the first entry to the end of follow-up.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.

        Examples
        --------
        >>> import bayesimp as bi
        >>> formula = "Surv(time, status == 'dead') ~ age + log(copper)"
        >>> fit = bi.Model(formula, bi.datasets.pbc(), family="weibull").fit(seed=1)
        >>> ax = fit.plot_survival({"age": 50, "copper": [30, 200]})
        """
        return plot_survival_curves(self.survival(covariates, times, level), ax)

    def plot_hazard_ratios(
        self, times: Any = None, level: float = 0.95, ax: Axes | None = None
    ) -> Axes:
        """Plot the medians of `hazard_ratios` against time, with their bands.

        Parameters
        ----------
        times : list of float, optional
            Times within follow-up. By default, a fine grid from the first entry to the last event.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.

        Examples
        --------
        >>> import bayesimp as bi
        >>> formula = "Surv(time, status == 'dead') ~ tve(log(bili), breaks=[1000])"
        >>> ax = bi.Model(formula, bi.datasets.pbc()).fit(seed=1, ess=200).plot_hazard_ratios()
        """
        table = compute_hazard_ratios(self._draws, times, level, is_curve=True)
        return plot_hazard_ratio_curves(table, ax)

    def plot_cumulative_incidence(
        self,
        covariates: Any,
        times: Any = None,
        level: float = 0.95,
        cause: Any = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Plot the curves of `cumulative_incidence` with their bands.

        Parameters
        ----------
        covariates : dict or DataFrame
            The value of every predictor, with a row for each set of curves.
        times : float or list of float, optional
            Non-negative times. By default, 101 from the first entry to the end of follow-up.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.
        cause : str or list of str, optional
            The levels of the status to include. By default, every cause.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.

        Examples
        --------
        >>> import bayesimp as bi
        >>> model = bi.Model("Surv(time, status) ~ age", bi.datasets.pbc(), family="weibull")
        >>> fit = model.fit(seed=1)
        >>> ax = fit.plot_cumulative_incidence({"age": [40, 60]})
        """
        return plot_incidence_curves(self.cumulative_incidence(covariates, times, level, cause), ax)

    def plot_model(self, ax: Axes | None = None) -> Axes:
        """Plot the factorization of the joint model, as `Model.plot` does.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> ax = fit.plot_model()
        """
        from bayesimp.display.model_diagram import plot_factorization

        return plot_factorization(self._draws.joint.plan, ax)

    def plot_trace(self, rows: Names = None) -> Figure:
        """Plot each chain's draws in order.

        Parameters
        ----------
        rows : str or list of str, optional
            At most 48 summary rows or parameters of conditionals. By default, the 48 summary rows
            with the largest R-hat.

        Returns
        -------
        matplotlib.figure.Figure
            A panel for each parameter that is not constant.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> figure = fit.plot_trace("Wind")
        """
        return plot_result_chains(self._result, "trace", rows)

    def plot_rank(self, rows: Names = None) -> Figure:
        """Plot how far each chain's ranks deviate from a uniform distribution.

        Parameters
        ----------
        rows : str or list of str, optional
            At most 48 summary rows or parameters of conditionals. By default, the 48 summary rows
            with the largest R-hat.

        Returns
        -------
        matplotlib.figure.Figure
            A panel for each parameter that is not constant.

        Raises
        ------
        ModelError
            If the fit has one chain.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> figure = fit.plot_rank("Wind")
        """
        return plot_result_chains(self._result, "rank", rows)

    def report(
        self,
        path: str | PathLike[str],
        sensitivity: Any = None,
        tipping: Any = None,
        reasons: str | None = None,
        title: str = "Analysis of incomplete data",
        *,
        describe: bool | Mapping[str, Any] = True,
        overwrite: bool = False,
    ) -> None:
        """Write one HTML page with the results, a draft of the methods, and diagnostics.

        The report of a `ShiftedFit` is that of its fit, with itself as a sensitivity analysis.

        Parameters
        ----------
        path : str or path-like
            The file to write, with the suffix .html or .htm.
        sensitivity : ShiftedFit or list of ShiftedFit, optional
            Sensitivity analyses of this fit.
        tipping : TippingPoint or list of TippingPoint, optional
            Tipping-point analyses of this fit.
        reasons : str, optional
            Why values are missing, in your words.
        title : str, default "Analysis of incomplete data"
            The page's heading.
        describe : bool or dict, default True
            Whether to include the table of `describe`, or its arguments, as in ``{"by": "arm"}``.
        overwrite : bool, default False
            Whether to replace any existing file. Otherwise only an unedited report of the same
            model and data is replaced.

        Raises
        ------
        DataError
            If `path` has another suffix, exists or cannot be written.
        ModelError
            If `sensitivity` or `tipping` is of another model or data.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.report("ozone.html", reasons="The monitor was out of service.")
        """
        from bayesimp.display.report.writer import write_report

        shifted_fits = _to_result_list("sensitivity", sensitivity, ShiftedFit)
        write_report(
            self._result,
            path,
            sensitivities=[fit._result for fit in shifted_fits],
            tipping_points=_to_result_list("tipping", tipping, TippingPoint),
            reasons=reasons,
            title=title,
            describe=describe,
            overwrite=overwrite,
        )

    def save(
        self,
        path: str | PathLike[str],
        *,
        keep_columns: Iterable[Hashable] | Literal["all"] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write one netCDF file for `bi.load`, with the columns of the data that the model uses.

        Parameters
        ----------
        path : str or path-like
            The file to write, usually with the suffix .nc.
        keep_columns : list of str or "all", optional
            Unmodelled columns and index levels to save too. An unnamed index is "index". "all"
            saves the whole data frame, with its index and `attrs`.
        overwrite : bool, default False
            Whether to replace any existing file. Otherwise only an earlier run of the same model
            on the same data is replaced, unless it holds more columns or is a much longer or the
            only converged run.

        Raises
        ------
        DataError
            If `path` exists or cannot be written, or `keep_columns` names an unknown column.

        Warns
        -----
        Notice
            If a numeric index is omitted, or a column holds objects that only code could rebuild,
            whose text is saved.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.save("ozone.nc", keep_columns=["Month", "Day"])
        """
        from bayesimp.io.fit_storage import save_result

        save_result(self._result, path, keep_columns, overwrite)

    def imputations(self, m: int = 20) -> list[pd.DataFrame]:
        """Return completed copies of the data, each from one draw of the joint posterior.

        The draws are spread evenly over the chains. Observed values are unchanged.

        Parameters
        ----------
        m : int, default 20
            The number of imputations, at most the number of draws whose missing values are stored.
            `Model.fit(m=...)` reserves enough.

        Returns
        -------
        list of pandas.DataFrame
            The `m` copies, with the data's index and columns. Unmodelled columns are not imputed.

        Raises
        ------
        ModelError
            If the fit stores fewer than `m` imputations.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> [int(frame["Ozone"].isna().sum()) for frame in fit.imputations(3)]
        [0, 0, 0]
        """
        return build_imputations(self._draws, m)

    def to_long(self, m: int = 20) -> pd.DataFrame:
        """Stack the data and `m` completed copies in one frame, as R's `mice::as.mids` reads it.

        With `events`, outcomes that the fit left out count as missing, except after a sensitivity
        analysis.

        Parameters
        ----------
        m : int, default 20
            The number of imputations, as for `imputations`.

        Returns
        -------
        pandas.DataFrame
            `.imp` is 0 for the incomplete data, and then counts the frames of ``imputations(m)``.
            `.id` is the index if that is of distinct integers. Otherwise it counts from 1, and the
            index follows it as a column.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.to_long(2).groupby(".imp").size().to_dict()
        {0: 153, 1: 153, 2: 153}
        """
        from bayesimp.io.export.long_format import build_long_frame

        frame, changes = build_long_frame(self._draws, m)
        warn_of_changes("The long form", changes)
        return frame

    def export(
        self,
        path: str | PathLike[str],
        m: int = 20,
        escape: bool = True,
        *,
        overwrite: bool = False,
    ) -> None:
        """Write the frame of `to_long` for another program.

        Parameters
        ----------
        path : str or path-like
            The file to write, with the suffix .csv, .tsv, .parquet or, for Stata, .dta.
        m : int, default 20
            The number of imputations, as for `imputations`.
        escape : bool, default True
            In .csv and .tsv, whether to put an apostrophe before text that a spreadsheet would run
            as a formula, and before the text NA, which R would read as missing.
        overwrite : bool, default False
            Whether to replace an existing file.

        Raises
        ------
        DataError
            If `path` has another suffix, exists or cannot be written.

        Warns
        -----
        Notice
            For every name or column that the format cannot hold as it is.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.export("ozone.csv", m=5)
        """
        from bayesimp.io.export import export_imputations

        warn_of_changes(path, export_imputations(self._draws, path, m, escape, overwrite))


@add_method_progress
class Fit(BaseFit):
    """The posterior of a joint model, as `Model.fit` and `load` return it.

    Printing it shows the model, any sampling problems and the summary.

    Examples
    --------
    >>> import bayesimp as bi
    >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
    >>> list(fit.summary().columns)
    ['mean', 'sd', 'lower', 'upper', 'ess_bulk', 'ess_tail', 'r_hat']
    """

    def extend(
        self,
        ess: int | None = None,
        *,
        draws: int | None = None,
        max_draws: int | None = None,
        progress: bool = True,
        checkpoint: str | PathLike[str] | None = None,
        executor: Executor | None = None,
    ) -> Fit:
        """Continue the chains to a higher target, with the draws of one uninterrupted run.

        With no target, this finishes the run of a checkpoint that `load` has read.

        Parameters
        ----------
        ess : int, optional
            The bulk effective sample size to reach, by default the fit's own target.
        draws : int, optional
            Continue to exactly this many draws in each chain, including those made so far.
        max_draws : int, optional
            The limit on each chain's draws, by default as for `Model.fit`.
        progress : bool, default True
            Whether to show progress.
        checkpoint : str or path-like, optional
            As for `Model.fit`.
        executor : concurrent.futures.Executor, optional
            As for `Model.fit`.

        Returns
        -------
        Fit
            A new fit with the old and the new draws. This fit is unchanged.

        Raises
        ------
        ModelError
            If `draws` or `max_draws` is below the current count, if bayesimp 0.1.0 saved the fit,
            or if another version or machine gave its sampler other coordinates.

        Warns
        -----
        ConvergenceWarning
            If R-hat or the ESS misses its target, or a transition diverges.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Temp ~ Wind", bi.datasets.airquality()).fit(seed=1)
        >>> bool(fit.extend(ess=4000).summary()["ess_bulk"].min() >= 4000)
        True
        """
        from bayesimp.fitting import extend_fit

        targets = {"ess": ess, "draws": draws, "max_draws": max_draws}
        return Fit._from_result(extend_fit(self._draws, targets, progress, checkpoint, executor))

    def forecast(
        self,
        rows: Any,
        times: Any = None,
        *,
        landmark: float | None = None,
        level: float = 0.95,
        valid_values: Any = None,
    ) -> pd.DataFrame:
        """Predict new subjects' survival and markers in a joint model, given their histories.

        Each subject is known to have had no event until its landmark. Its group effects and missing
        covariates are integrated out, given that and its measurements.

        Parameters
        ----------
        rows : pandas.DataFrame, polars.DataFrame or dict
            A row for each measurement, with its time, the markers and the covariates. Without the
            id, all rows are of one subject. A fitted id starts a new subject too. The survival
            outcome and auxiliary variables are not read.
        times : float or list of float, optional
            The times to predict at. By default, 41 that span the follow-up.
        landmark : float, optional
            The time until which each subject is free of the event. Later measurements are ignored.
            By default, the time of the subject's last measurement.
        level : float, default 0.95
            The probability of the central intervals.
        valid_values : list or dict, optional
            Numbers in `rows` that look like missing-value codes but are real, as for `Model`.

        Returns
        -------
        pandas.DataFrame
            The `mean`, `sd`, `lower` and `upper` for each `subject`, with its `landmark`, at each
            `time`. The `quantity` is "survival" from the landmark, a competing cause for its
            cumulative incidence, or a marker for its expected value in the column's units.

        Raises
        ------
        ModelError
            If the model is not a joint longitudinal-survival model, or an argument is invalid.
        DataError
            If `rows` cannot be read.

        Examples
        --------
        >>> import numpy as np
        >>> import pandas as pd
        >>> import bayesimp as bi
        >>> rng = np.random.default_rng(1)
        >>> level = rng.normal(size=50)
        >>> subjects = pd.DataFrame({"id": range(50), "level": level, "dead": 1})
        >>> subjects["end"] = rng.exponential(2 * np.exp(-level / 2))
        >>> long = subjects.merge(pd.DataFrame({"year": range(4)}), "cross").query("year < end")
        >>> long["m"] = rng.normal(long["level"] + 0.2 * long["year"], 0.5)
        >>> formulas = ["m ~ year + (1 | id)", "Surv(end, dead) ~ value(m)"]
        >>> fit = bi.Model(formulas, long, time="year").fit(seed=1, ess=100)
        >>> fit.forecast({"year": [0, 1], "m": [0.5, 1.2]}, times=2)["quantity"].tolist()
        ['survival', 'm']
        """
        from bayesimp.analysis.prediction.subject_forecasts import forecast_subjects

        return forecast_subjects(self._draws, rows, times, landmark, level, valid_values).table

    def plot_forecast(
        self,
        rows: Any,
        times: Any = None,
        *,
        landmark: float | None = None,
        level: float = 0.95,
        valid_values: Any = None,
    ) -> Figure:
        """Plot the curves of `forecast` with their bands, beside the measurements.

        Parameters
        ----------
        rows : pandas.DataFrame, polars.DataFrame or dict
            The measurements of at most 6 subjects, as for `forecast`.
        times : list of float, optional
            The times to predict at. By default, 41 that span the follow-up.
        landmark : float, optional
            The time until which each subject is free of the event. By default, that of its last
            measurement.
        level : float, default 0.95
            The probability of the bands.
        valid_values : list or dict, optional
            Numbers in `rows` that look like missing-value codes but are real, as for `Model`.

        Returns
        -------
        matplotlib.figure.Figure
            A column for each subject, with a panel for each marker and one for the event.

        Raises
        ------
        ModelError
            If the model is not a joint longitudinal-survival model, or an argument is invalid.
        DataError
            If `rows` cannot be read.

        Examples
        --------
        >>> import numpy as np
        >>> import pandas as pd
        >>> import bayesimp as bi
        >>> rng = np.random.default_rng(1)
        >>> level = rng.normal(size=50)
        >>> subjects = pd.DataFrame({"id": range(50), "level": level, "dead": 1})
        >>> subjects["end"] = rng.exponential(2 * np.exp(-level / 2))
        >>> long = subjects.merge(pd.DataFrame({"year": range(4)}), "cross").query("year < end")
        >>> long["m"] = rng.normal(long["level"] + 0.2 * long["year"], 0.5)
        >>> formulas = ["m ~ year + (1 | id)", "Surv(end, dead) ~ value(m)"]
        >>> fit = bi.Model(formulas, long, time="year").fit(seed=1, ess=100)
        >>> fit.plot_forecast({"year": [0, 1], "m": [0.5, 1.2]}, [0, 2, 4]).savefig("forecast.png")
        """
        from bayesimp.analysis.prediction.subject_forecasts import forecast_subjects
        from bayesimp.display.forecast_plots import plot_forecast

        return plot_forecast(
            forecast_subjects(self._draws, rows, times, landmark, level, valid_values)
        )

    def check(self) -> pd.DataFrame:
        """Test the residuals and the imputations of each conditional of the joint model.

        Each `verdict` other than "ok" names the argument that addresses the problem.

        Returns
        -------
        pandas.DataFrame
            A row for each conditional, with its `family`, `missing` count, largest `r_hat` and
            `verdict`. `terms`, `spread` and `shape` are p-values for an omitted curve or
            interaction, heteroscedasticity, and another distribution of the residuals. `hellinger`
            is the distance between the imputations and the values observed in rows as likely to be
            missing. `impossible` is the proportion imputed beyond the column's apparent limits.
            A survival model adds `proportionality`, the p-value for an effect that changes with
            time, and its `shape` tests a Weibull baseline. An outcome with psi adds `zeros`, the
            p-value for a predictor that psi lacks.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> int(fit.check().loc["Ozone", "missing"])
        37
        """
        return build_check_table(self._result.checks)

    def plot_check(self, columns: str | Sequence[str] | None = None) -> Figure:
        """Plot each conditional's residuals, and its imputations beside observed values.

        A hazard shows observed over expected events, by a covariate and by time.

        Parameters
        ----------
        columns : str or list of str, optional
            Rows of `check`. By default, all.

        Returns
        -------
        matplotlib.figure.Figure
            A row of two panels for each conditional.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> figure = fit.plot_check("Ozone")
        """
        return plot_result_checks(self._result, columns)

    def group_effects(self, group: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """Summarize each cluster's deviations from the coefficients of the analysis model.

        Parameters
        ----------
        group : str, optional
            The group, as in ``(1 | school)``. It is required if the model has several.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            A row for each cluster and term, with the columns of `summary`.

        Raises
        ------
        ModelError
            If the analysis model has no effects of `group`.

        Examples
        --------
        >>> import bayesimp as bi
        >>> model = bi.Model("Temp ~ Wind + (1 | Month)", bi.datasets.airquality())
        >>> list(model.fit(seed=1, ess=200).group_effects("Month").index[:2])
        [(5, 'Intercept'), (6, 'Intercept')]
        """
        from bayesimp.analysis.estimands.group_effects import summarize_group_effects

        return summarize_group_effects(self._draws, group, level)

    def plot_group_effects(
        self, group: str | None = None, terms: Names = None, level: float = 0.95
    ) -> Figure:
        """Draw a caterpillar plot of `group_effects`, sorted by the means of the first term.

        Parameters
        ----------
        group : str, optional
            The group, which is required if the model has several.
        terms : str or list of str, optional
            At most 6 terms of `group_effects`. By default, all.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        matplotlib.figure.Figure
            A panel for each term.

        Examples
        --------
        >>> import bayesimp as bi
        >>> model = bi.Model("Temp ~ Wind + (1 | Month)", bi.datasets.airquality())
        >>> figure = model.fit(seed=1, ess=200).plot_group_effects("Month")
        """
        return plot_result_group_effects(self._result, group, terms, level)

    def missing_information(self) -> pd.Series:
        """Estimate the fraction of missing information of each summary row.

        Returns
        -------
        pandas.Series
            By summary row, the proportion of its posterior variance that is due to missing values.

        Raises
        ------
        ModelError
            If the model has no formula.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.missing_information().between(0, 1).all().item()
        True
        """
        return compute_missing_information(self._draws)

    def loo(self) -> ELPDData:
        """Estimate the outcomes' leave-one-out score, with missing covariates integrated out.

        This equals ``arviz.loo(fit.idata)``. With an imputation model, the first call samples the
        posterior that has the analysis model as the likelihood.

        Returns
        -------
        arviz_stats.utils.ELPDData
            ArviZ's Pareto-smoothed estimate, with its pointwise values.

        Raises
        ------
        ModelError
            If the model has no formula.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> int(fit.loo().n_data_points)
        116
        """
        return compute_loo(self._result)

    def sensitivity(self, deltas: Mapping[str, Any]) -> ShiftedFit:
        """Repeat the analysis with missing values shifted from what missing at random predicts.

        Parameters
        ----------
        deltas : dict
            By column, a `Delta`, a `ReferenceBased` or a list of them. Columns are shifted in this
            order.

        Returns
        -------
        ShiftedFit
            The posterior for the whole population. This fit is unchanged.

        Raises
        ------
        ModelError
            If a delta is a list of values, which is for `tipping_point`.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> shifted = fit.sensitivity({"Ozone": bi.Delta(10)})
        >>> shifted.summary().loc["delta[Ozone]", "mean"].item()
        10.0
        """
        with explain_omitted_columns(self._draws.table.frame):
            return ShiftedFit(shift_draws(self._draws, deltas), self.problems)

    def tipping_point(
        self,
        target: str | Mapping[str, float] | Estimand,
        deltas: Mapping[str, Any],
        where: Any = None,
        scale: str | None = None,
        threshold: float | None = None,
        level: float = 0.95,
    ) -> TippingPoint:
        """Follow an estimate over a grid of one or two deltas, to where its conclusion changes.

        Parameters
        ----------
        target : str, dict or Estimand
            A summary row, a contrast as a dict of weights, ``"marginal(column)"``,
            ``"marginal(column)[level]"``, or an `Estimand` such as a risk difference.
        deltas : dict
            As for `sensitivity`, with an array of values for one or two of the deltas. The grid may
            have 10,000 points.
        where : dict, str, callable or array of bool, optional
            The rows of each delta that has no `where` of its own. By default, all.
        scale : {"units", "sd", "log", "logit"}, optional
            The scale of each delta that has no `scale` of its own. By default, "units".
        threshold : float, optional
            The conclusion is whether the interval lies above, below or across this value. By
            default 0, or 1 for an `Estimand` that is a ratio.
        level : float, default 0.95
            The posterior probability of the central interval, between 0 and 1.

        Returns
        -------
        TippingPoint
            The estimate at each point, and where the conclusion changes.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> tip = fit.tipping_point("Wind", {"Ozone": [-20, 0, 20]})
        >>> len(tip.table)
        3
        """
        with explain_omitted_columns(self._draws.table.frame):
            grid = compute_tipping_grid(self._draws, target, deltas, where, scale, threshold, level)
        return TippingPoint(grid, self.problems, self._result.plan)


class ShiftedFit(BaseFit):
    """The posterior for the whole population when missing values differ by the given deltas.

    `Fit.sensitivity` returns it. It has the methods of a `Fit`, except for the checks,
    `group_effects`, `missing_information`, `loo` and further sensitivity analyses.

    Examples
    --------
    >>> import bayesimp as bi
    >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
    >>> shifted = fit.sensitivity({"Ozone": bi.Delta(10)})
    >>> list(shifted.summary().index)
    ['Intercept', 'Solar.R', 'Wind', 'sigma', 'delta[Ozone]']
    """

    _result_type = ShiftedResult
    _result: ShiftedResult

    @property
    def stopped(self) -> dict[str, float]:
        """The proportion of shifted values that were clipped at a bound.

        Returns
        -------
        dict
            A proportion for each shifted column.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.sensitivity({"Ozone": bi.Delta(10)}).stopped
        {'Ozone': 0.0}
        """
        return dict(self._result.draws.clipped_proportions)


@add_progress
def compare(fits: Mapping[str, Fit]) -> pd.DataFrame:
    """Rank fits to the same outcomes by their leave-one-out scores.

    Parameters
    ----------
    fits : dict of Fit
        Two or more fits by name.

    Returns
    -------
    pandas.DataFrame
        The table of `arviz.compare`, with the best fit first.

    Raises
    ------
    ModelError
        If the fits differ in their outcomes, rows or censoring.

    Examples
    --------
    >>> import bayesimp as bi
    >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
    >>> smaller = bi.Model("Ozone ~ Solar.R", bi.datasets.airquality()).fit(seed=1)
    >>> list(bi.compare({"with wind": fit, "without": smaller}).index)
    ['with wind', 'without']
    """
    is_valid = isinstance(fits, Mapping) and all(isinstance(fit, Fit) for fit in fits.values())
    if not is_valid or len(fits) < 2:
        raise ModelError("Give two or more fits by name, as in {'line': fit, 'curve': other}.")
    return compare_results({name: fit._result for name, fit in fits.items()})


@add_progress
def load(path: str | PathLike[str]) -> Fit | ShiftedFit:
    """Read a fit that `save` wrote, with this or any earlier version.

    Nothing in the file is executed.

    Parameters
    ----------
    path : str or path-like
        The file to read.

    Returns
    -------
    Fit or ShiftedFit
        The result that was saved.

    Raises
    ------
    DataError
        If the file is damaged, is not a saved fit, or is from a newer version.

    Warns
    -----
    Notice
        For each part of the data that the file does not hold exactly.

    Examples
    --------
    >>> import bayesimp as bi
    >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
    >>> fit.save("ozone.nc")
    >>> bi.load("ozone.nc").summary().equals(fit.summary())
    True
    """
    from bayesimp.io.fit_storage import load_result

    result = load_result(path)
    return (ShiftedFit if isinstance(result, ShiftedResult) else Fit)._from_result(result)


def _to_result_list[T](argument: str, value: Any, result_type: type[T]) -> list[T]:
    if value is None:
        return []
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, result_type) for item in items):
        method = "tipping_point" if result_type is TippingPoint else "sensitivity"
        raise ModelError(f"{argument} must be a result of fit.{method}(), or a list of them.")
    return items
