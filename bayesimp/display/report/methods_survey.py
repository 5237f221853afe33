"""The sentences of the methods draft on a survey design."""

from collections.abc import Iterator

from bayesimp.data.survey_sample import SurveySample, TaylorVariance
from bayesimp.display.report.phrases import join_phrases
from bayesimp.display.report.report_data import ReportData

_REPLICATION_PHRASES = {
    "BRR": "balanced repeated replication",
    "Fay": "Fay's balanced repeated replication",
    "JK1": "the delete-one jackknife",
    "JK2": "the paired jackknife",
    "JKn": "the stratified jackknife",
    "bootstrap": "the bootstrap",
    "successive-difference": "successive difference replication",
    "other": "replication",
}


def describe_survey_design(report_data: ReportData) -> Iterator[str]:
    survey = report_data.table.survey
    if survey is None:
        return
    subject = "Each completed data set was" if report_data.incomplete_columns else "The data were"
    weights = "survey weights"
    if survey.weight_column:
        weights += f" ({report_data.phrases.describe_column(survey.weight_column)})"
    yield f"{subject} analysed with the {weights}, so that the estimates describe the population."
    if zero_count := int((survey.weights == 0).sum()):
        yield f"Observations with a weight of zero ({zero_count:,}) were outside that population."
    yield (
        f"Design-based variances were estimated by {_describe_variance(survey)}, and intervals "
        f"used Student's t distribution with {survey.degrees_of_freedom:,} degrees of freedom."
    )


def _describe_variance(survey: SurveySample) -> str:
    if not isinstance(survey.variance, TaylorVariance):
        method = _REPLICATION_PHRASES[survey.replicate_type]
        return f"{method}, with {len(survey.replicate_columns):,} replicate weights"
    first_stage, *later_stages = survey.variance.stages
    features = []
    if (stratum_count := len(first_stage.parent_sizes)) > 1:
        features.append(f"{stratum_count:,} strata")
    if (unit_count := len(first_stage.parents)) < len(survey.weights):
        features.append(f"{unit_count:,} primary sampling units")
    if later_stages:
        features.append("subsampling within them")
    if survey.has_fpc:
        features.append("a finite-population correction")
    return "Taylor linearisation" + (f", allowing for {join_phrases(features)}" if features else "")
