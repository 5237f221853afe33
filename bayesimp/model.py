"""`Model`: the public class that specifies an analysis and samples its posterior."""

# Keeps inspect.signature() working with names that are imported only under TYPE_CHECKING.
from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from bayesimp.analysis.checks.survey_levels import iter_survey_level_notes
from bayesimp.analysis.imputations import reserve_imputations
from bayesimp.analysis.inference_data import to_variable_name
from bayesimp.analysis.notices import warn_user
from bayesimp.data.frames import get_column_names, to_pandas_frame
from bayesimp.display.document_blocks import render_html
from bayesimp.display.model_summaries import (
    build_plan_blocks,
    build_prior_table,
    describe_plan,
    describe_plan_details,
)
from bayesimp.display.pass_through import list_pass_through_notices
from bayesimp.errors import ModelError
from bayesimp.factors.factor import JointModel
from bayesimp.fit import Fit
from bayesimp.inference.settings import resolve_settings
from bayesimp.inference.state_layout import StateLayout
from bayesimp.numerics.threads import limit_blas_threads
from bayesimp.planning.censoring import Censored
from bayesimp.planning.measurement_error.declaration import MeasurementError
from bayesimp.planning.survey_design import SurveyDesign
from bayesimp.planning.triage.planner import plan_user_model
from bayesimp.progress.display import add_method_progress, show_progress
from bayesimp.selection.joint_model import select_conditionals
from bayesimp.spec.equivalents import explain_unknown_arguments
from bayesimp.spec.model import ModelOptions
from bayesimp.spec.prior_predictive import PriorPredictiveOptions
from bayesimp.spec.rules import Applicable
from bayesimp.spec.sampling import SamplingOptions

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@add_method_progress
class Model:
    """The joint model of an analysis and of its incomplete variables.

    Printing it shows the families and terms, including those chosen from the data, on one screen.
    `priors` lists the priors, and `print_details` shows everything.

    Parameters
    ----------
    formula : str, list of str or None
        The analysis model, such as "y ~ age + log(x)". A list gives several outcomes, and None
        imputes the whole table. A left side may be "p(successes, trials)", "censored(y, status)"
        or "Surv(time, event)".
    data : pandas.DataFrame or polars.DataFrame
        The incomplete table. It is copied and never modified.
    family : str or dict, optional
        The outcome's family, or families by column, such as "gaussian", "student", "lognormal",
        "gamma", "bernoulli", "poisson", "zero_inflated_poisson", "hurdle_gamma", "ordinal" or
        "cox". The manual's statistical specification lists them all.
        By default, it is inferred from the data.
    conditionals : {"auto", "linear"} or list of str, default "auto"
        The imputation models. "auto" selects their terms and families from the data, also for an
        outcome with no given `family`, and "linear" uses main effects.
        Formulas specify some, and the rest are as in "auto".
    order : list of str, optional
        Incomplete covariates, each of which is regressed on those before it.
    auxiliary : "auto" or list of str, default "auto"
        Columns that inform the missing values and are not in the analysis model. "auto" selects
        them from the other columns of `data`, unless `conditionals` is "linear". An empty list or
        None takes none.
    bounds : dict, optional
        By column, `(lower, upper)` with lower < upper, and None for an open end.
    priors : dict, optional
        By summary row or by term, any continuous PyMC distribution in the data's units, such as
        `pm.Normal.dist(0, 1)`, or a number that fixes the parameter. A term's prior applies to each
        of its rows, such as the levels of a factor.
    selection : str or list of str, optional
        Formulas for missingness, such as "missing(x) ~ age + x".
    censored : dict, optional
        By column, a `Censored` or a list of them: limits on its missing values.
    measured_at : dict, optional
        By column, the group in each of whose clusters it has one value, or "row". By default, it is
        detected from the data.
    events : pandas.DataFrame or polars.DataFrame, optional
        For a repeated outcome, a table of subject, visit and "strategy": the first visit that an
        intercurrent event affects, and how to impute from then on.
    shrinkage : {"ridge", "horseshoe"}, optional
        A joint prior on the slopes of the analysis model that are not in `priors`.
    valid_values : list or dict, optional
        Numbers such as -99 that look like missing-value codes but are real: a list, or lists by
        column.
    link : str or dict, optional
        The outcome's link, or links by column: "probit" or "cloglog" for bernoulli, binomial,
        ordinal and beta, and "log" for bernoulli, binomial, gaussian and student. By default, that
        of the family.
    parameter_formulas : dict, optional
        The terms of the outcome's other parameters, such as `{"sigma": "age", "psi": "sex"}`. A
        scale or a shape has a log link, and the probability psi a logit link. The summary gains
        rows such as `sigma[age]`. With several outcomes, a key such as "y~sigma" selects one.
    roles : dict, optional
        By column, "variable", "cluster" or "pass_through". With no formula or with ".", constant,
        empty, date, identifier and free-text columns pass through to the completed data by
        default, and a repeated id defines clusters. "variable" also imputes a column across an
        inferred skip pattern, as for planned missingness, and keeps it from being derived.
    measurement_error : dict, optional
        By column, a `MeasurementError`. Formulas and completed data then have the true value.
    applicable : dict, optional
        By follow-up column, an `Applicable`: the rows to which it applies, and its value in the
        others. A follow-up outcome is analysed in the rows to which it applies.
    derived : dict, optional
        By column, an expression such as "weight / (height / 100)**2", a condition, or
        "cut(bmi, [25, 30])". It is recomputed in every completed data set, and may stand in
        formulas. Its values in `data`, if any, are checked and inform its missing parts.
    survey : SurveyDesign, optional
        The weights, strata and clusters of a survey. Results then describe its population, with
        design-based uncertainty, and the imputation models condition on the design.
    id : str, optional
        The column that identifies the subject of each row of "Surv(start, stop, event)" data. A
        covariate that is constant within subjects is then one unknown for each.
    visit : str or False, optional
        Under group effects such as (1 | subject), the column of scheduled visits. A visit that a
        subject lacks is appended as a row with a missing outcome. By default, such rows are
        appended only in a sensitivity analysis of the outcome, if a column is named like a time and
        most subjects have each of its values once. False appends none.
    time : str, optional
        For a joint longitudinal-survival model, the column with the time of each measurement, on
        the scale of Surv(). The formula of Surv() then has "value(m)" or "slope(m)" for an outcome
        m with group effects.

    Attributes
    ----------
    plan : Plan
        The families, terms and priors that the printout shows.

    Raises
    ------
    FormulaError
        If a formula cannot be parsed, or does not suit the table.
    DataError
        If a modelled column cannot be used as it is. The message lists every such fault.
    ModelError
        If another argument is invalid, or the arguments conflict.

    Examples
    --------
    >>> import bayesimp as bi
    >>> data = bi.datasets.airquality()
    >>> model = bi.Model("Ozone ~ Solar.R + Wind", data, family="lognormal", auxiliary=["Temp"])
    >>> model.plan.outcomes[0].family.name
    'lognormal'
    """

    @explain_unknown_arguments
    def __init__(
        self,
        formula: str | Sequence[str] | None,
        data: pd.DataFrame,
        family: str | Mapping[str, str] | None = None,
        conditionals: str | Sequence[str] = "auto",
        order: Sequence[str] | None = None,
        auxiliary: str | Sequence[str] | None = "auto",
        bounds: Mapping[str, Sequence[float | None]] | None = None,
        priors: Mapping[str, Any] | None = None,
        selection: str | Sequence[str] | None = None,
        censored: Mapping[str, Censored | Sequence[Censored]] | None = None,
        measured_at: Mapping[str, str] | None = None,
        events: pd.DataFrame | None = None,
        shrinkage: str | None = None,
        valid_values: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
        link: str | Mapping[str, str] | None = None,
        parameter_formulas: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
        measurement_error: Mapping[str, MeasurementError] | None = None,
        applicable: Mapping[str, Applicable] | None = None,
        derived: Mapping[str, str] | None = None,
        survey: SurveyDesign | None = None,
        id: str | None = None,
        visit: str | Literal[False] | None = None,
        time: str | None = None,
    ) -> None:
        data = to_pandas_frame(data)
        events = to_pandas_frame(events)
        if isinstance(to_pandas_frame(formula), pd.DataFrame):
            raise ModelError("The formula comes first and the data second: Model('y ~ x', data).")
        get_column_names(data)  # validates the frame before the options
        options = ModelOptions.from_locals(locals())
        with show_progress("Building the model"), limit_blas_threads():
            self.plan, self._table, notices = plan_user_model(options, data, select_conditionals)
        for notice in (*list_pass_through_notices(self.plan), *notices):
            warn_user(notice)
        for note in iter_survey_level_notes(self.plan.outcomes, self._table, self._table.survey):
            warn_user(note)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties: a PyMC model cannot be pickled."""
        cached = "pymc", "_pymc_structure", "_layout"
        return {name: value for name, value in vars(self).items() if name not in cached}

    def __repr__(self) -> str:
        return describe_plan(self.plan)

    def _repr_html_(self) -> str:
        return render_html(build_plan_blocks(self.plan))

    def priors(self) -> pd.DataFrame:
        """List the prior of every parameter of the joint model, in the data's units.

        A default prior on an intercept or cut applies at the mean of the terms, and default priors
        on slopes may be correlated.

        Returns
        -------
        pandas.DataFrame
            By parameter, its `prior`, the prior's `source` ("default" or "given"), and the `column`
            and `role` of its conditional.

        Examples
        --------
        >>> import bayesimp as bi
        >>> model = bi.Model("Temp ~ Wind", bi.datasets.airquality(), priors={"Wind": -1})
        >>> model.priors().loc["Wind", ["prior", "source"]].tolist()
        ['Fixed(-1)', 'given']
        """
        return build_prior_table(self.plan)

    def print_details(self) -> None:
        """Print every conditional with its priors, and every note, however long.

        Examples
        --------
        >>> import bayesimp as bi
        >>> bi.Model("Temp ~ Wind", bi.datasets.airquality()).print_details()  # doctest: +ELLIPSIS
        Joint model for 153 rows with 0 missing cells
        ...
        """
        print(describe_plan_details(self.plan))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the factorization: which variable is regressed on which, and by what family.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the diagram.

        Examples
        --------
        >>> import bayesimp as bi
        >>> ax = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).plot()
        >>> ax.figure.savefig("model.png")
        """
        from bayesimp.display.model_diagram import plot_factorization

        return plot_factorization(self.plan, ax)

    @cached_property
    def _layout(self) -> StateLayout:
        with limit_blas_threads():
            return StateLayout(JointModel(self.plan.imputation_plan, self._table))

    @cached_property
    def pymc(self) -> pm.Model:
        """The joint model in PyMC. `pm.sample` on it targets the posterior that `fit` samples.

        Where an outcome has an imputation model, the coefficients are those of that model. If this
        object is changed, `fit` raises an error: extend the result of `build_pymc` instead.

        Returns
        -------
        pymc.Model
            A variable for each summary row, the observed data, and the missing cells as latent
            variables.

        Examples
        --------
        >>> import bayesimp as bi
        >>> model = bi.Model("Temp ~ Ozone + Wind", bi.datasets.airquality(), conditionals="linear")
        >>> {"Wind", "Temp", "Ozone_unobserved"} <= set(model.pymc.named_vars)
        True
        """
        from bayesimp.inference.backends.pymc_model.changes import record_structure

        model = self.build_pymc()
        self._pymc_structure = record_structure(model)
        return model

    def build_pymc(self, likelihood: Callable[[Mapping[str, Any]], Any] | None = None) -> pm.Model:
        """Build a new PyMC model to extend and sample, optionally with your own likelihood.

        Parameters
        ----------
        likelihood : callable, optional
            Replaces the outcomes' models. It is called inside the new model with a dict of the
            columns: a tensor for each covariate, with its imputed cells, and an array with NaN for
            each outcome. A categorical column or a group holds the index of each row's level. If an
            auxiliary variable's model reads an incomplete outcome, it must return that outcome as a
            tensor, or several in a dict.

        Returns
        -------
        pymc.Model
            Without `likelihood`, a copy of `pymc`. Changing it does not affect this model.

        Raises
        ------
        ModelError
            If `likelihood` observes nothing, or does not return an outcome that is required.

        Examples
        --------
        >>> import pymc as pm
        >>> import bayesimp as bi
        >>> model = bi.Model("Temp ~ log(Ozone)", bi.datasets.airquality(), conditionals="linear")
        >>> def add_emax(columns):
        ...     dose = columns["Ozone"]
        ...     fraction = dose / (pm.LogNormal("ed50", 4, 1) + dose)
        ...     mu = pm.Normal("e0", 60, 20) + pm.Normal("emax", 0, 40) * fraction
        ...     pm.Normal("Temp", mu, pm.HalfNormal("sigma", 10), observed=columns["Temp"])
        >>> [variable.name for variable in model.build_pymc(add_emax).observed_RVs]
        ['Ozone_observed', 'Temp']
        """
        from bayesimp.inference.backends.pymc_model.builder import build_model
        from bayesimp.inference.backends.pymc_model.custom_likelihood import build_custom_model

        if likelihood is None:
            return build_model(self.plan, self._table, to_variable_name)
        return build_custom_model(self.plan, self._table, likelihood, to_variable_name)

    def _check_pymc_unchanged(self) -> None:
        if "pymc" in vars(self):
            from bayesimp.inference.backends.pymc_model.changes import check_structure

            check_structure(self.pymc, vars(self).get("_pymc_structure", {}))

    def _sample_prior(self, draws: int, seed: int | None) -> tuple[xr.DataTree, Mapping[str, str]]:
        options = PriorPredictiveOptions.from_locals(locals())
        self._check_pymc_unchanged()
        from bayesimp.inference.backends.pymc_model.prior_predictive import sample_prior_predictive

        return sample_prior_predictive(self.plan, self._table, options, to_variable_name)

    def prior_predictive(self, draws: int = 500, seed: int | None = None) -> xr.DataTree:
        """Draw the parameters of the analysis model from their priors, and data from them.

        Observed covariates keep their values. Missing ones are drawn from their conditionals,
        whose parameters are drawn from their priors too.

        Parameters
        ----------
        draws : int, default 500
            The number of draws.
        seed : int, optional
            A non-negative integer that fixes the draws.

        Returns
        -------
        xarray.DataTree
            ArviZ's groups `prior`, `prior_predictive` and `observed_data`, with the variable names
            of `pymc`. For a survival outcome, the draws are uncensored event times.

        Raises
        ------
        ModelError
            If an argument is invalid, or `pymc` was changed.

        Examples
        --------
        >>> import bayesimp as bi
        >>> model = bi.Model("Temp ~ Wind", bi.datasets.airquality(), conditionals="linear")
        >>> model.prior_predictive(draws=50, seed=1).prior_predictive["Temp"].shape
        (1, 50, 153)
        """
        return self._sample_prior(draws, seed)[0]

    def plot_prior_predictive(self, draws: int = 50, seed: int | None = None) -> Figure:
        """Plot each outcome's distribution in the data, and in data sets drawn from the priors.

        Parameters
        ----------
        draws : int, default 50
            The number of data sets.
        seed : int, optional
            A non-negative integer that fixes the draws.

        Returns
        -------
        matplotlib.figure.Figure
            A panel for each outcome, or for each modelled column if there is no formula. It covers
            the rows whose predictors are observed, unless there are fewer than 10.

        Raises
        ------
        ModelError
            If an argument is invalid, or `pymc` was changed.

        Examples
        --------
        >>> import bayesimp as bi
        >>> model = bi.Model("Temp ~ Wind", bi.datasets.airquality(), conditionals="linear")
        >>> model.plot_prior_predictive(seed=1).savefig("prior.png")
        """
        from bayesimp.display.prior_plots import plot_prior_predictive

        return plot_prior_predictive(self.plan, self._table, *self._sample_prior(draws, seed))

    @explain_unknown_arguments
    def fit(
        self,
        seed: int | None = None,
        ess: int = 1000,
        chains: int = 4,
        progress: bool = True,
        device: str = "cpu",
        draws: int | None = None,
        tune: int | None = None,
        max_draws: int | None = None,
        m: int | None = None,
        sampler: str = "auto",
        checkpoint: str | PathLike[str] | None = None,
        executor: Executor | None = None,
    ) -> Fit:
        """Sample until every summary row has R-hat <= 1.01 and a bulk ESS of at least `ess`.

        After Ctrl-C, repeating the call in the same process continues from the draws so far.

        Parameters
        ----------
        seed : int, optional
            A non-negative integer that fixes the draws, on any number of cores. By default it is
            random, and the printed fit shows it.
        ess : int, default 1000
            The bulk effective sample size to reach. The tail ESS must reach half of it.
        chains : int, default 4
            The number of chains, from 1 to 64.
        progress : bool, default True
            Whether to show progress.
        device : {"cpu", "gpu", "jax-cpu"}, default "cpu"
            Where the chains run. "gpu" needs the extra `gpu`, and "jax-cpu" runs the
            GPU's code on the CPU.
        draws : int, optional
            Make exactly this many draws in each chain, at least 10, whatever the diagnostics.
        tune : int, optional
            The adaptation steps of each chain, at least 10. By default 75, or 150 for NUTS on a
            large model.
        max_draws : int, optional
            The limit on each chain's draws, at least 10. By default, the larger of 10,000 and
            `40 * ess / chains`.
        m : int, optional
            The largest number of completed copies that you will request. A large fit may otherwise
            store the imputations of only 200 draws.
        sampler : str, default "auto"
            "nuts", or "block_hmc" for Hamiltonian steps on the parameters and then on each row or
            cluster. "auto" selects by the size and structure of the model. "gibbs" or
            "discrete_gibbs", alone or after "nuts+" or "block_hmc+", updates all or the discrete
            missing values by Gibbs sweeps.
        checkpoint : str or path-like, optional
            A .nc file to which the draws and the modelled columns are written during the run. If
            it exists, the run continues from it, and gives the draws of an uninterrupted one.
        executor : concurrent.futures.Executor, optional
            Runs the chains, with the draws of a local run, and is left open. For Dask, pass
            `client.get_executor()`. By default the chains run in threads of this process.

        Returns
        -------
        Fit
            The posterior of the parameters and the missing values.

        Raises
        ------
        ModelError
            If an argument is invalid, `pymc` was changed, or `checkpoint` is of another model,
            data or settings.
        DataError
            If `checkpoint` cannot be written, or is a file of another kind.
        SamplingError
            If the sampler cannot run.

        Warns
        -----
        ConvergenceWarning
            If R-hat or the ESS misses its target, or a transition diverges.

        Examples
        --------
        >>> import bayesimp as bi
        >>> fit = bi.Model("Ozone ~ Solar.R + Wind", bi.datasets.airquality()).fit(seed=1)
        >>> fit.converged
        True
        """
        options = SamplingOptions.from_locals(locals())
        self._check_pymc_unchanged()
        from bayesimp.fitting import run_fit
        from bayesimp.inference.run import limit_stored_draws

        settings = limit_stored_draws(self.plan, resolve_settings(options))
        if m is not None:
            settings = reserve_imputations(m, self._table, settings)
        result = run_fit(self.plan, self._table, lambda: self._layout, settings, options, executor)
        return Fit._from_result(result)
