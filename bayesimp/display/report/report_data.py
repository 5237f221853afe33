"""The contents of a report, independent of their formatting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from bayesimp.analysis.checks.conditionals import UNTESTED_VERDICT, Check
from bayesimp.analysis.complete_cases import find_complete_rows
from bayesimp.data.table import Table
from bayesimp.display.model_diagram import is_untransformed_term
from bayesimp.display.report.phrases import PhraseBuilder
from bayesimp.display.tipping_point import TippingPoint
from bayesimp.planning.records import Plan
from bayesimp.posterior import PosteriorDraws
from bayesimp.sensitivity.delta_terms import DeltaTerm


@dataclass(frozen=True, eq=False)
class AnalysisSummary:
    """`remarks` describe the `deltas` of a sensitivity analysis."""

    summary: pd.DataFrame
    problems: Sequence[str]
    remarks: Sequence[str] = ()
    deltas: Sequence[DeltaTerm] = ()
    clipped_proportions: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ReportData:
    """A field that could not be computed holds the reason as a string."""

    draws: PosteriorDraws
    summary_draws: dict[str, np.ndarray]
    main_analysis: AnalysisSummary
    complete_case_analysis: AnalysisSummary | str
    checks: list[Check] | str
    missing_information: pd.Series | str
    sensitivities: Sequence[AnalysisSummary]
    tipping_points: Sequence[TippingPoint]
    reasons: str | None
    description: pd.DataFrame | None  # the formatted table of `Fit.describe`

    @property
    def plan(self) -> Plan:
        return self.draws.joint.plan

    @property
    def table(self) -> Table:
        """With any blank rows that the fit left out."""
        table = self.draws.table
        return table.source[0] if table.source else table

    @property
    def failed_checks(self) -> list[Check]:
        checks = [] if isinstance(self.checks, str) else self.checks
        return [c for c in checks if c.table_row["verdict"] not in ("ok", UNTESTED_VERDICT)]

    @cached_property
    def phrases(self) -> PhraseBuilder:
        return PhraseBuilder(self.draws)

    @cached_property
    def missing_counts(self) -> pd.DataFrame:
        """Each modelled column's cells, those of them that are missing, and censored ones apart."""
        table = self.table
        rows = {}
        for name in (name for name, column in table.columns.items() if not column.derived):
            representative_mask = table.get_representative_mask(name)
            representative_mask &= ~table.get_skipped_mask(name)
            censored = table.get_censored_mask(name)
            missing = representative_mask & np.isnan(table.proxy_table.values[name]) & ~censored
            rows[name] = representative_mask.sum(), missing.sum(), censored.sum()
        return pd.DataFrame(list(rows.values()), list(rows), ["cells", "missing", "censored"])

    @property
    def incomplete_columns(self) -> list[str]:
        return list(
            self.missing_counts.index[
                self.missing_counts["missing"] + self.missing_counts["censored"] > 0
            ]
        )

    @cached_property
    def complete_row_count(self) -> int:
        return int(find_complete_rows(self.plan, self.draws.table).sum())

    @cached_property
    def derived_terms(self) -> list[str]:
        """The terms that are computed from incomplete columns, with a basis named once."""
        incomplete_columns = set(self.incomplete_columns)
        names = []
        for feature in (f for c in self.plan.imputation_plan.conditionals for f in c.features):
            if feature.expr.columns & incomplete_columns and not is_untransformed_term(
                feature.expr
            ):
                is_basis = feature.expr.op == "piecewise"
                names.append(feature.name.rpartition("[")[0] if is_basis else feature.name)
        for c in (c for c in self.plan.conditionals if c.role != "answer"):
            names += ["the offset"] if c.offset and c.offset.columns & incomplete_columns else []
        return list(dict.fromkeys(names))
