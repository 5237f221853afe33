"""The report of a fit: one self-contained HTML page, with no script."""

from bayesimp.display.description import build_description_blocks
from bayesimp.display.document_blocks import (
    Block,
    StyledParagraph,
    make_warning_blocks,
    render_template,
)
from bayesimp.display.report.methods_paragraph import build_methods_paragraphs
from bayesimp.display.report.report_data import ReportData
from bayesimp.display.report.sections import SectionBuilder
from bayesimp.display.text_formatting import format_list


def render_report(report_data: ReportData, title: str) -> str:
    sections = SectionBuilder(report_data)
    problems = report_data.main_analysis.problems
    notices = make_warning_blocks([f"The fit has not converged. {problem}" for problem in problems])
    if (
        not isinstance(report_data.complete_case_analysis, str)
        and report_data.complete_case_analysis.problems
    ):
        notices += make_warning_blocks(
            ["The complete-case fit has not converged: see Listwise deletion."]
        )
    if failed := report_data.failed_checks:
        names = format_list((check.name for check in failed), 6)
        text = f"The model for {names} failed a check: see Diagnostics."
        notices.append(StyledParagraph("caution", text))
    opening: dict[str, list[Block]] = {"Results": list(sections.build_results())}
    if report_data.description is not None:
        opening["Description of the data"] = build_description_blocks(report_data.description)
    draft = [StyledParagraph("draft", text) for text in build_methods_paragraphs(report_data)]
    opening["Methods"] = [_DRAFT_NOTICE, *draft]
    return render_template(
        "report.html",
        title=title,
        formulas=[text for outcome in report_data.plan.outcomes for text in outcome.formulas],
        notices=notices,
        opening=opening,
        items=sections.build_sections(),
    )


_DRAFT_NOTICE = "A draft for your paper. Edit it here and copy it: changes are not saved."
