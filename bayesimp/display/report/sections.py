"""A section for each item of van Buuren's guideline for reporting missing data."""

import base64
import io
import platform
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.checks.conditionals import build_check_table
from bayesimp.analysis.checks.survey_levels import iter_survey_level_notes
from bayesimp.analysis.complete_cases import get_analysis_columns
from bayesimp.analysis.estimands.design_effects import compute_design_effects
from bayesimp.analysis.estimands.hazard_ratios import compute_hazard_ratios, has_time_effects
from bayesimp.analysis.exploration.associations import build_predictor_table
from bayesimp.analysis.exploration.variables import Variable, build_table_variables
from bayesimp.data.table import Table, format_number_label
from bayesimp.display import exploration_tables
from bayesimp.display.chain_plots import plot_chains
from bayesimp.display.coefficient_plots import plot_coefficients
from bayesimp.display.document_blocks import (
    Block,
    ImageBlock,
    StyledParagraph,
    TableBlock,
    make_heading,
    make_warning_blocks,
)
from bayesimp.display.exploration import Exploration
from bayesimp.display.hazard_ratio_plots import plot_hazard_ratio_curves
from bayesimp.display.imputation_plots import plot_imputed
from bayesimp.display.model_diagram import MAX_DIAGRAM_COLUMNS, plot_factorization
from bayesimp.display.model_summaries import (
    build_conditional_blocks,
    describe_imputation_strategies,
    format_design_effects,
    format_summary_cells,
)
from bayesimp.display.plot_style import VariableLabels
from bayesimp.display.report import methods_paragraph
from bayesimp.display.report.report_data import ReportData
from bayesimp.display.text_formatting import (
    format_count,
    format_list,
    format_number,
    format_p_value,
    format_percent,
)
from bayesimp.formula.expression import Expr, evaluate_expr
from bayesimp.formula.rule_evaluation import get_recorded_table
from bayesimp.planning.outcome_levels import describe_coefficients
from bayesimp.planning.records import Conditional
from bayesimp.planning.survival import format_survival_column
from bayesimp.planning.unknown_causes import get_status_conditional

MAX_REPORT_PANELS = 12
MAX_TRACES = 6
_PACKAGES = ("bayesimp", "pymc", "pytensor", "nutpie", "arviz", "numpy", "scipy", "pandas")


def _render_plot(create_plot: Callable[[], Any], caption: str) -> ImageBlock:
    """Render an SVG that keeps text as text, so that the reader's fonts supply any script."""
    from matplotlib import pyplot

    # This loads the backend, whose settings would be undone if it first loaded within the contexts.
    pyplot.draw_if_interactive()
    buffer = io.BytesIO()
    style = {"svg.fonttype": "none", "svg.hashsalt": "bayesimp"}
    with pyplot.ioff(), pyplot.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = create_plot().figure
        try:
            # With a layout engine, `savefig` would draw the figure twice.
            figure.get_layout_engine().execute(figure)
            figure.set_layout_engine(None)
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        finally:
            pyplot.close(figure)
    return ImageBlock(base64.b64encode(buffer.getvalue()).decode(), caption)


def _format_intervals(summary: pd.DataFrame) -> pd.Series:
    cells = format_summary_cells(summary)
    return cells["mean"] + " (" + cells["lower"] + ", " + cells["upper"] + ")"


def _find_indicator_exprs(expr: Expr) -> Iterator[Expr]:
    if expr.op == "among":
        yield expr
    for arg in expr.args:
        yield from _find_indicator_exprs(arg)


def _format_reference_levels(conditional: Conditional, table: Table) -> Iterator[str]:
    """The observed levels that have fewer rows than others of their column."""
    all_indicators = [
        indicator
        for feature in conditional.features
        for indicator in _find_indicator_exprs(feature.expr)
    ]
    for name, column in table.columns.items():
        if indicators := [indicator for indicator in all_indicators if indicator.columns == {name}]:
            observed_values = np.unique(table.get_observed_values(name))
            rows = np.sum(
                [evaluate_expr(indicator, {name: observed_values}) for indicator in indicators],
                axis=0,
            )
            for code in observed_values[rows < rows.max()]:
                level = column.levels[int(code)] if column.levels else format_number_label(code)
                yield f"{name} = {level}"


def _describe_coding(conditional: Conditional, table: Table) -> str:
    """What the coefficients are measured in, and against."""
    response = conditional.response
    reference_levels = list(_format_reference_levels(conditional, table))
    levels = f", with the levels {', '.join(response.labels)}" if response.labels else ""
    references = (
        f" Reference levels: {format_list(reference_levels, 50)}." if reference_levels else ""
    )
    link = f"The link for {response.label} is {conditional.family.link.name}{levels}."
    return " ".join([link, *describe_coefficients([conditional])]) + references


class SectionBuilder:
    def __init__(self, report_data: ReportData) -> None:
        self.report_data = report_data
        self.plan = report_data.plan
        table = report_data.table
        self.variable_labels = VariableLabels(table.frame)
        self.variables = build_table_variables(get_recorded_table(table.proxy_table))
        for event in {
            format_survival_column(c.column, "event") for c in self.plan.outcomes
        } & table.values.keys():
            if get_status_conditional(self.plan) is None:  # else the status is a variable itself
                self.variables[event] = Variable(
                    "numeric", np.zeros(len(table), bool), table.values[event]
                )
        analysed = [name for name in get_analysis_columns(self.plan) if name in self.variables]
        analysed += [
            name for name in self.variables if name not in report_data.missing_counts.index
        ]
        groups = {name: Variable("group", np.zeros(len(table), bool)) for name in table.groups}
        self.exploration = Exploration(groups | self.variables, analysed, self.variable_labels)

    def build_sections(self) -> dict[str, list[Block]]:
        parts = {
            "Amount of missing data": self._build_missing_counts,
            "Reasons for missingness": self._build_reasons,
            "Differences between complete and incomplete data": self._build_differences,
            "Method used to account for missing data": self._build_method,
            "Software": self._build_software,
            "Number of imputed datasets": self._build_imputation_count,
            "Imputation model": self._build_imputation_model,
            "Derived variables": self._build_derived_variables,
            "Diagnostics": self._build_diagnostics,
            "Pooling": self._build_pooling,
            "Listwise deletion": self._build_listwise_deletion,
            "Sensitivity analysis": self._build_sensitivity,
        }
        return {title: list(blocks()) for title, blocks in parts.items()}

    def build_results(self) -> Iterator[Block]:
        report_data = self.report_data
        cells = format_summary_cells(report_data.main_analysis.summary)
        meaning = ""
        if isinstance(report_data.missing_information, pd.Series):
            cells["missing information"] = report_data.missing_information.map(format_percent)
            cells = cells.fillna("")  # for the parameters of a measurement error
            meaning = " Missing information is the proportion of variance due to missing values."
        yield f"Posterior means, SDs and central 95% intervals.{meaning}"
        yield TableBlock(cells)
        yield from (
            _describe_coding(conditional, report_data.table)
            for conditional in self.plan.reported_conditionals
        )
        if has_time_effects(self.plan):
            yield "These hazard ratios change with time. Each has its median and 95% interval."
            ratios = compute_hazard_ratios(report_data.draws, None, 0.95).set_index("term")
            yield TableBlock(ratios[["time", "median", "lower", "upper"]].map("{:.4g}".format))
            curves = compute_hazard_ratios(report_data.draws, None, 0.95, is_curve=True)
            yield _render_plot(
                lambda: plot_hazard_ratio_curves(curves, None), "Hazard ratios over time."
            )
        if self.plan.survey:
            yield (
                f"Survey design: {self.plan.survey}. A design effect is the variance in the "
                "completed data, over that of a simple random sample of the same size."
            )
            yield TableBlock(format_design_effects(compute_design_effects(report_data.draws, [])))
            table = report_data.table
            yield from iter_survey_level_notes(self.plan.outcomes, table, table.survey)

    def _build_missing_counts(self) -> Iterator[Block]:
        missing_counts = self.report_data.missing_counts
        levels = self.report_data.table.measurement_levels
        yield " ".join(methods_paragraph.describe_missing_data(self.report_data))
        if not self.report_data.incomplete_columns:
            return
        cells = missing_counts.map("{:,}".format).drop(
            columns=(["censored"] if not missing_counts["censored"].any() else [])
        )
        cells.insert(
            2, "share", (missing_counts["missing"] / missing_counts["cells"]).map(format_percent)
        )
        if levels:
            cells["one for each"] = [levels.get(name, "row") for name in missing_counts.index]
        yield TableBlock(cells.rename(self.variable_labels), ("one for each",))
        if not self.exploration.complete.all():
            yield _render_plot(
                self.exploration.plot, "Missingness patterns in the analysis's variables."
            )

    def _build_reasons(self) -> Iterator[Block]:
        report_data = self.report_data
        if not report_data.incomplete_columns:
            yield "No value was missing."
            return
        yield report_data.reasons or StyledParagraph(
            "task", "why values were missing, which the data cannot tell. Pass it as reasons."
        )
        table = build_predictor_table(
            self.variables, report_data.incomplete_columns, list(self.variables)
        )
        rows = {}
        for name, correlations in table["with_missingness"].groupby(level=0, sort=False):
            # Three standard errors keep chance correlations out.
            observed_counts = [
                (~self.variables[other].missing_mask).sum() for _, other in correlations.index
            ]
            errors = np.minimum(observed_counts, table.attrs["rows"]) ** -0.5
            strongest = correlations[correlations > np.maximum(0.1, 3 * errors)].nlargest(4)
            if len(strongest):
                rows[name] = format_list(
                    f"{other} ({r:.2f})" for (_, other), r in strongest.items()
                )
        if rows:
            yield "Missingness is correlated with these modelled variables, in absolute value."
            yield TableBlock(pd.DataFrame({"correlated with": rows}), ("correlated with",))
        else:
            yield "No modelled variable is clearly correlated with missingness."

    def _build_differences(self) -> Iterator[Block]:
        if self.exploration.complete.all():
            yield "Every row is complete in the variables of the analysis."
            return
        if self.plan.survey:
            yield "This section describes the sample, without its survey weights."
        yield from exploration_tables.build_comparison_blocks(self.exploration.comparison)
        yield from exploration_tables.build_mcar_blocks(self.exploration.mcar)

    def _build_method(self) -> Iterator[Block]:
        yield " ".join(methods_paragraph.describe_approach(self.report_data)) or "None was needed."
        if strategies := describe_imputation_strategies(self.report_data.draws):
            yield f"The unobserved cells in the computation: {strategies}."

    def _build_software(self) -> Iterator[Block]:
        packages = format_list(f"{name} {version(name)}" for name in _PACKAGES)
        yield f"This page was made with Python {platform.python_version()}, {packages}."
        yield f"The seed of the fit was {self.report_data.draws.seed}."

    def _build_imputation_count(self) -> Iterator[Block]:
        draws = self.report_data.draws
        stored_count = int(np.prod(draws.shape))
        draw_count = int(np.prod(draws.parameters.shape[:2]))
        if not self.report_data.incomplete_columns:
            yield "Nothing was imputed."
        elif self.plan.outcomes:
            yield (
                f"The estimates rest on {draw_count:,} posterior draws and not on a fixed number "
                f"of imputations. A completed data set is available for {stored_count:,} of the "
                "draws."
            )
        else:
            yield (
                f"The estimates rest on {stored_count:,} completed data sets, each from its "
                "own draw."
            )

    def _build_imputation_model(self) -> Iterator[Block]:
        if not self.plan.conditionals:
            yield "None was needed."
            return
        yield "The joint model is the product of these regressions, in this order."
        if self.plan.imputation_models:
            yield (
                "In that product, the regression with the role imputation replaces its outcome's "
                "analysis model, which is fitted to the completed data sets."
            )
        yield from build_conditional_blocks(self.plan)
        if len(self.plan.columns) <= MAX_DIAGRAM_COLUMNS:
            yield _render_plot(
                lambda: plot_factorization(self.plan, None),
                "The joint model. An arrow leads from a predictor to its response.",
            )

    def _build_derived_variables(self) -> Iterator[Block]:
        if derived := self.report_data.derived_terms:
            yield (
                "These terms were recomputed from the imputed values, and never imputed on their "
                f"own: {format_list(derived, 60)}."
            )
        else:
            yield "No term of the model is derived from an incomplete variable."
        responses = [c.response for c in self.plan.imputation_plan.conditionals if c.missing_count]
        if scales := [
            response.label for response in responses if response.label != response.column
        ]:
            yield f"Imputed on these scales, and transformed back: {format_list(scales, 60)}."
        yield "A column that was derived before the fit counts as a variable of its own."

    def _build_diagnostics(self) -> Iterator[Block]:
        report_data = self.report_data
        yield make_heading("Convergence")
        yield from make_warning_blocks(report_data.main_analysis.problems)
        yield " ".join(methods_paragraph.describe_sampling(report_data))
        varying_rows = report_data.main_analysis.summary[
            report_data.main_analysis.summary["sd"] > 0
        ]
        if len(varying_rows) and self.plan.conditionals:
            worst = varying_rows["r_hat"].nlargest(MAX_TRACES).index
            rows = {
                self.variable_labels(n): report_data.summary_draws[n]
                for n in varying_rows.index
                if n in worst
            }
            diverging = report_data.draws.statistics.get("diverging")
            remark = (
                f", for the {len(rows)} rows of largest R-hat"
                if len(rows) < len(varying_rows)
                else ""
            )
            yield _render_plot(
                lambda: plot_chains("trace", rows, diverging, ""),
                f"Trace plots of the chains{remark}.",
            )
        yield make_heading("Checks of the regressions")
        yield from (
            [report_data.checks]
            if isinstance(report_data.checks, str)
            else _build_check_blocks(build_check_table(report_data.checks))
        )
        if any(c.missing_count for c in self.plan.conditionals):
            yield make_heading("Observed and imputed values")
            yield _render_plot(
                lambda: plot_imputed(
                    report_data.draws, [], "density", None, None, MAX_REPORT_PANELS
                ),
                "Observed and imputed values. Their distributions can differ under missing at "
                "random, if missingness depends on other variables.",
            )

    def _build_pooling(self) -> Iterator[Block]:
        yield (
            "Nothing was pooled, and Rubin's rules were not used. The estimates summarise one "
            "posterior distribution"
            + (
                ", which includes the uncertainty about the missing values."
                if self.report_data.incomplete_columns
                else "."
            )
        )

    def _build_comparison(
        self, others: Mapping[str, pd.DataFrame], caption: str
    ) -> Iterator[Block]:
        summaries = {"main analysis": self.report_data.main_analysis.summary, **others}
        cells = pd.DataFrame(
            {name: _format_intervals(summary) for name, summary in summaries.items()}
        )
        names = list(
            dict.fromkeys(name for summary in summaries.values() for name in summary.index)
        )
        yield TableBlock(cells.loc[names].fillna(""))
        if rows := list(self.report_data.main_analysis.summary.index):
            remark = (
                f"The first {MAX_REPORT_PANELS} of {len(rows)} rows"
                if len(rows) > MAX_REPORT_PANELS
                else ""
            )
            shown = rows[:MAX_REPORT_PANELS]
            yield _render_plot(
                lambda: plot_coefficients(summaries, shown, self.variable_labels, False, remark),
                caption,
            )

    def _build_listwise_deletion(self) -> Iterator[Block]:
        complete = self.report_data.complete_case_analysis
        if isinstance(complete, str):
            yield complete
            return
        yield from make_warning_blocks(
            [f"In the complete-case fit: {text}" for text in complete.problems]
        )
        subject_note = (
            " of subjects with no missing value"
            if any(c.serial for c in self.plan.outcomes)
            else ""
        )
        rows = format_count(self.report_data.complete_row_count, "complete row")
        yield f"The same analysis on only the {rows}{subject_note}, as means with 95% intervals."
        yield from self._build_comparison(
            {"complete cases": complete.summary},
            "The main analysis and the complete-case analysis.",
        )

    def _build_sensitivity(self) -> Iterator[Block]:
        report_data = self.report_data
        scenarios = {
            f"scenario {index}": analysis
            for index, analysis in enumerate(report_data.sensitivities, start=1)
        }
        for name, analysis in scenarios.items():
            yield f"{name.capitalize()}. {' '.join(f'{r.rstrip(".")}.' for r in analysis.remarks)}"
        if scenarios:
            summaries = {name: analysis.summary for name, analysis in scenarios.items()}
            yield from self._build_comparison(
                summaries, "The main analysis and the sensitivity analyses."
            )
        for tipping in report_data.tipping_points:
            yield make_heading("Tipping point")
            yield from tipping.remarks
            yield _render_plot(tipping.plot, "The estimate as the imputed values are shifted.")
        if not report_data.missing_counts["missing"].any():
            yield "No value was missing, so none is needed."
        elif not (scenarios or report_data.tipping_points):
            yield StyledParagraph(
                "task",
                "a sensitivity analysis. None was given for this page, and the data cannot confirm "
                "the assumed missingness mechanism. Pass results as sensitivity or tipping.",
            )


def _build_check_blocks(checks: pd.DataFrame) -> Iterator[Block]:
    if checks.empty:
        yield "This model has no regression that can be checked."
        return
    tests = checks.columns.intersection(["terms", "spread", "shape", "proportionality", "zeros"])
    styles: dict[str, Callable] = dict.fromkeys(tests, format_p_value)
    styles |= {
        "hellinger": format_number,
        "impossible": format_percent,
        "r_hat": lambda r: format_number(r, ".3f"),
    }
    yield TableBlock(
        checks.assign(**{n: checks[n].map(f) for n, f in styles.items()}), ("family", "verdict")
    )
    yield (
        "Terms, spread and shape are p-values for a missed curve or interaction, a changing spread "
        "and another shape of residuals. Hellinger is the distance between imputations and the "
        "values observed in similar rows. Impossible is the proportion imputed beyond a column's "
        "limits."
    )
    if "zeros" in tests:
        yield "For a model with psi, zeros is the p-value for a predictor that psi lacks."
    if "proportionality" in tests:
        yield (
            "For a hazard, proportionality is the p-value for an effect that changes with time, "
            "and shape is that for a baseline other than the Weibull."
        )
