"""A posterior with its sampling problems, and the costly quantities that derive from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from bayesimp.analysis.checks.conditionals import Check, run_checks
from bayesimp.analysis.complete_cases import build_complete_case_model
from bayesimp.analysis.estimands.marginals import compute_summary_draws
from bayesimp.analysis.notices import warn_user
from bayesimp.analysis.summaries import summarize_draws
from bayesimp.errors import ConvergenceWarning
from bayesimp.factors.factor import JointModel
from bayesimp.inference.settings import resolve_settings
from bayesimp.inference.state_layout import StateLayout
from bayesimp.numerics.threads import limit_blas_threads
from bayesimp.planning.outcome_levels import label_coefficients
from bayesimp.planning.records import Plan
from bayesimp.posterior import PosteriorDraws
from bayesimp.spec.sampling import SamplingOptions


@dataclass(frozen=True, eq=False)
class FitResult:
    """The state behind a `Fit`. Each derived quantity is computed once."""

    is_posterior: ClassVar[bool] = True  # the draws follow from a likelihood and a prior

    draws: PosteriorDraws
    problems: tuple[str, ...]
    _complete_case_cache: dict[tuple[int, int], FitResult] = field(default_factory=dict, init=False)

    @property
    def plan(self) -> Plan:
        return self.draws.joint.plan

    @cached_property
    def summary_draws(self) -> tuple[Sequence[str], np.ndarray]:
        """The names of the summary rows, and their draws shaped (rows, chains, draws)."""
        return compute_summary_draws(self.draws)

    @property
    def draws_by_row(self) -> dict[str, np.ndarray]:
        return dict(zip(*self.summary_draws, strict=True))

    @cached_property
    def arviz_groups(self) -> dict[str, xr.Dataset]:
        from bayesimp.analysis.inference_data import LikelihoodGroups, build_common_groups

        groups = build_common_groups(*self.summary_draws, self.draws)
        return groups | (LikelihoodGroups(self.draws).build_groups() if self.is_posterior else {})

    @cached_property
    def inference_data(self) -> xr.DataTree:
        """The user's tree, whose changes do not reach `arviz_groups`."""
        groups = {name: group.copy(deep=True) for name, group in self.arviz_groups.items()}
        return xr.DataTree.from_dict(groups)

    @cached_property
    def checks(self) -> list[Check]:
        with limit_blas_threads():
            return run_checks(self.draws)

    def build_summary(self, level: float = 0.95) -> pd.DataFrame:
        table = summarize_draws(*self.summary_draws, level)
        return label_coefficients(table, self.plan.reported_conditionals)

    def fit_complete_cases(self, ess: int = 1000, max_draws: int | None = None) -> FitResult:
        """Fit the analysis to the complete rows, and warn of each sampling problem."""
        from bayesimp.inference.run import sample_posterior

        draws = self.draws
        options = SamplingOptions.from_arguments(
            seed=draws.seed, ess=ess, chains=draws.shape[0], max_draws=max_draws
        )
        settings = resolve_settings(options)
        key = (settings.ess, settings.max_draws)
        if key not in self._complete_case_cache:
            with limit_blas_threads():
                plan, table = build_complete_case_model(self.plan, draws.table)
                layout = StateLayout(JointModel(plan.imputation_plan, table))
                run = sample_posterior(layout, settings, compute_summary_draws, plan)
            self._complete_case_cache[key] = FitResult(run.draws, tuple(run.problems))
        result = self._complete_case_cache[key]
        for problem in result.problems:
            warn_user(f"Complete cases: {problem}", ConvergenceWarning)
        return result
