"""The likely causes of slow mixing, from the draws and the plan, each with its remedy."""

from collections.abc import Iterator

import numpy as np

from bayesimp.inference.diagnostics import ess_bulk, r_hat
from bayesimp.planning.records import Conditional
from bayesimp.posterior import PosteriorDraws

# Shorter chains show too little, and a parameter with a higher ESS for each draw mixes well.
MIN_DRAW_COUNT = 100
MAX_RELATIVE_ESS = 0.1
MIN_MULTIMODAL_R_HAT = 1.2
MIN_CORRELATION = 0.9
MIN_MISSING_PROPORTION = 0.5


def describe_causes(draws: PosteriorDraws, name: str) -> tuple[str, ...]:
    """Sentences on why `name` mixes slowly, or the slowest parameter if it is none itself."""
    plan = draws.joint.plan
    values = np.moveaxis(draws.reported_parameters, -1, 0)
    if not len(values) or values.shape[-1] < MIN_DRAW_COUNT:
        return ()
    names = plan.parameter_names
    index = names.index(name) if name in names else int(ess_bulk(values).argmin())
    slowest = values[index : index + 1]
    if ess_bulk(slowest)[0] > MAX_RELATIVE_ESS * slowest.size:
        return ()
    factor = next(each for each in draws.joint.factors if index < each.span.stop)
    return (
        *_describe_modes(names[index], slowest),
        *_describe_separation(factor.conditional, values[factor.span]),
        *_describe_small_variances(factor.conditional, values[factor.span]),
        *_describe_correlation(draws, index),
        *_describe_missing_information(draws, factor.conditional),
    )


def _describe_modes(name: str, values: np.ndarray) -> Iterator[str]:
    """Each chain is stationary by itself, and they disagree."""
    means = values.mean(axis=-1, keepdims=True)
    standardized = (values - means) / np.maximum(values.std(axis=-1, keepdims=True), 1e-300)
    if r_hat(values)[0] > MIN_MULTIMODAL_R_HAT and r_hat(standardized)[0] < 1.05:
        yield (
            f"The chains are in different modes of {name}, with means from {means.min():.3g} to "
            f"{means.max():.3g}, and more draws are unlikely to help. Exclude the implausible "
            "mode with a prior or with bounds, or remove non-monotone terms of incomplete columns."
        )


def _describe_separation(conditional: Conditional, values: np.ndarray) -> Iterator[str]:
    """A slope is far from 0, and its prior is all that bounds it on that side."""
    family = conditional.family
    if not (family.is_discrete or family.is_time_to_event):
        return
    names = []
    for index in range(conditional.predictor_count * conditional.coefficient_count):
        parameter = conditional.parameters[index]
        if index % conditional.coefficient_count < conditional.intercept:
            continue
        sd = values[index].std()
        is_wide = parameter.has_default_prior and sd > 0.4 * parameter.prior.kernel.scale
        if is_wide and abs(values[index].mean()) > sd:
            names.append(parameter.name)
    if names:
        yield (
            f"Only the prior bounds {', '.join(names[:3])}, as under separation, where a term "
            f"predicts {conditional.column} perfectly. Merge rare levels, or give a narrower prior."
        )


def _describe_small_variances(conditional: Conditional, values: np.ndarray) -> Iterator[str]:
    for effects in conditional.effects:
        for index in range(effects.first_parameter, effects.first_parameter + len(effects.terms)):
            lower, median = np.quantile(values[index], [0.05, 0.5])
            if lower < 0.2 * median:
                yield (
                    f"{conditional.parameters[index].name} may be near zero. Remove that group "
                    "effect, or give it a prior that avoids zero, such as a Gamma with shape 2."
                )
    if conditional.family.is_quadratic and conditional.auxiliary_count:
        index = conditional.coefficient_count
        if np.median(values[index]) < 0.1 * conditional.response.scale:
            yield (
                f"{conditional.parameters[index].name} is near zero: {conditional.column} is "
                "almost a function of its predictors, so their missing values move in small "
                "steps. Leave out a redundant column."
            )


def _describe_correlation(draws: PosteriorDraws, index: int) -> Iterator[str]:
    """Intercepts are centred here, so that a predictor's origin causes no correlation."""
    values = draws.unconstrained_parameters
    deviations = (values - values.mean(axis=1, keepdims=True)).reshape(-1, values.shape[-1])
    deviations /= np.maximum(np.linalg.norm(deviations, axis=0), 1e-300)
    correlations = deviations[:, index] @ deviations
    correlations[index] = 0
    other = np.abs(correlations).argmax()
    if abs(correlations[other]) > MIN_CORRELATION:
        names = draws.joint.plan.parameter_names
        yield (
            f"{names[index]} and {names[other]} have a posterior correlation of "
            f"{correlations[other]:.2f}, so the data hardly separate them. Remove one of the "
            "terms, or give one an informative prior."
        )


def _describe_missing_information(draws: PosteriorDraws, conditional: Conditional) -> Iterator[str]:
    """Missing values slow a chain only where something observed depends on them."""
    table = draws.table
    is_informed = bool(draws.joint.get_children([conditional.column]))
    rows = is_informed | ~np.isnan(table.values[conditional.column])
    names = sorted({conditional.column, *conditional.parents})
    if recorded := [name for name in names if table.columns[name].recording]:
        yield (
            f"The error in {', '.join(recorded)} may be large beside the spread of the true "
            "values, which the data then hardly identify. Check its size, and consider "
            'conditionals="linear" and informative priors.'
        )
    masks = np.isnan([table.proxy_table.values[name][rows] for name in names])
    incomplete_proportion = masks.any(axis=0).mean()
    if incomplete_proportion >= MIN_MISSING_PROPORTION:
        proportions = masks.mean(axis=1)
        indices = np.argsort(-proportions, kind="stable")[:3]
        columns = [f"{names[i]} ({proportions[i]:.0%})" for i in indices if proportions[i]]
        yield (
            f"The fraction of missing information is probably high: {incomplete_proportion:.0%} "
            f"of the rows of {conditional.formula!r} lack a value, most often "
            f"{', '.join(columns)}. Add auxiliary variables that predict those columns, or leave "
            "one out."
        )
