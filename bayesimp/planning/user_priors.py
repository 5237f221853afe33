"""Convert the user's priors from PyMC distributions or tables, and apply them to the plan."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.families.density_tabulation import TabulationError
from bayesimp.families.parameters import Parameter
from bayesimp.families.priors import PRIOR_KERNELS, Prior
from bayesimp.formula.expression_analysis import REAL_LINE
from bayesimp.planning.prior_targets import assign_prior_keys, normalize_row_name
from bayesimp.planning.records import Conditional, Effects

_POSITIVE_ARGUMENTS = {"sigma", "nu", "b", "lam", "beta"}


def parse_prior(name: str, specification: Any) -> Prior:
    """Parse `pm.Normal.dist(0, 1)` or `{"distribution": "Normal", "mu": 0, "sigma": 1}`.

    A number is a fixed value.
    """
    if isinstance(specification, Real) and not isinstance(specification, bool):
        return _build_kernel_prior(name, "Fixed", {"value": specification})
    if isinstance(specification, Mapping):
        return _parse_table(name, dict(specification))
    if getattr(specification, "owner", None) is not None:
        return _parse_variable(name, specification)
    raise ModelError(
        f"The prior of {name!r} must be a number or a PyMC distribution such as "
        "pm.Normal.dist(0, 1)."
    )


def _build_kernel_prior(name: str, distribution: str, arguments: Mapping[str, Any]) -> Prior:
    signature = inspect.signature(PRIOR_KERNELS[distribution])
    try:
        bound_arguments = signature.bind(**arguments)
        bound_arguments.apply_defaults()
        prior = Prior.from_arguments(distribution, **bound_arguments.arguments)
    except TypeError, ValueError:
        raise ModelError(
            f"The {distribution} prior of {name!r} takes one number for each of "
            f"{', '.join(signature.parameters)}."
        ) from None
    positive_names = (
        _POSITIVE_ARGUMENTS if distribution == "Cauchy" else _POSITIVE_ARGUMENTS | {"alpha"}
    )
    if all(value > 0 for argument, value in prior.arguments if argument in positive_names):
        *weights, lower, upper, _ = prior.kernel
        if np.isfinite(weights).all() and (lower < upper or distribution == "Fixed"):
            return prior
    raise ModelError(
        f"The prior of {name!r}, {prior}, is not a distribution. Scales and shapes must be "
        "positive and finite, and lower must be less than upper."
    )


def _parse_table(name: str, arguments: dict[str, Any]) -> Prior:
    distribution = arguments.pop("distribution", None)
    if isinstance(distribution, str) and distribution in PRIOR_KERNELS:
        return _build_kernel_prior(name, distribution, arguments)
    from bayesimp.inference.backends import pymc_priors

    names = list(dict.fromkeys([*PRIOR_KERNELS, *pymc_priors.get_continuous_distributions()]))
    if distribution not in names:
        raise ModelError(
            f"The prior of {name!r} cannot be {distribution}. Choose from {', '.join(names)}."
        )
    with _explain_tabulation_error(name, distribution):
        variable = pymc_priors.create_distribution(distribution, arguments)
    return _parse_variable(name, variable)


def _parse_variable(name: str, variable: Any) -> Prior:
    """A distribution without a closed form in `PRIOR_KERNELS` is tabulated."""
    from bayesimp.inference.backends import pymc, pymc_priors

    distribution = pymc.get_distribution_name(variable) or "this expression"
    if distribution in PRIOR_KERNELS:
        if (values := pymc.get_distribution_arguments(variable)) is None:
            raise ModelError(
                f"The prior of {name!r} must have single, fixed numbers as parameters."
            )
        names = inspect.signature(PRIOR_KERNELS[distribution]).parameters
        return _build_kernel_prior(name, distribution, dict(zip(names, values, strict=True)))
    with _explain_tabulation_error(name, distribution):
        return Prior.from_density(pymc_priors.tabulate_distribution(variable))


@contextmanager
def _explain_tabulation_error(name: str, distribution: str) -> Iterator[None]:
    try:
        yield
    except TabulationError as error:
        raise ModelError(
            f"The prior of {name!r} cannot be {distribution}, which {error}. Give a number, or a "
            "proper, continuous PyMC distribution such as pm.Normal.dist(0, 1)."
        ) from None


def find_row_index(name: str, rows: Sequence[str]) -> int:
    """Return the index of a summary row, ignoring spaces and the spelling of powers."""
    if name in rows:
        return rows.index(name)
    matches = [
        index
        for index, row in enumerate(rows)
        if normalize_row_name(row) == normalize_row_name(str(name))
    ]
    if len(matches) != 1:
        raise ModelError(format_unknown_name_error("row", name, rows))
    return matches[0]


def apply_user_priors(
    conditionals: Sequence[Conditional], priors: Mapping[str, Any]
) -> tuple[Conditional, ...]:
    keys = assign_prior_keys(priors, conditionals)
    parsed = {key: parse_prior(key, specification) for key, specification in priors.items()}
    user_priors = {name: parsed[key] for name, key in keys.items()}
    return tuple(
        _apply_conditional_priors(conditional, user_priors) for conditional in conditionals
    )


def _apply_conditional_priors(
    conditional: Conditional, user_priors: Mapping[str, Prior]
) -> Conditional:
    parameters: list[Parameter] = []
    response = conditional.response
    coefficient_count = conditional.predictor_count * conditional.coefficient_count
    for index, parameter in enumerate(conditional.parameters):
        if prior := user_priors.get(parameter.name):
            if response.reason == "chosen" and response.label == response.column:
                bounds_hint = "" if response.truncation == REAL_LINE else ", with its bounds"
                raise ModelError(
                    f"The scale of {parameter.name!r} depends on the family of "
                    f"{response.column!r}, which was chosen from the data ({response.family}). "
                    f"Name it in family too{bounds_hint}."
                )
            if not parameter.is_reported or (
                conditional.serial and index >= conditional.serial.first_parameter
            ):
                raise ModelError(f"The prior of {parameter.name!r} cannot be changed. Remove it.")
            if parameter.prior.distribution == "Correlation":
                _check_correlation_prior(parameter.name, prior)
            elif index >= coefficient_count and (
                parameter.prior.kernel.lower == 0 or conditional.family.is_ordinal
            ):
                is_threshold = (
                    conditional.family.is_ordinal
                    and index < coefficient_count + conditional.auxiliary_count
                )
                _check_auxiliary_prior(parameter.name, prior, is_threshold)
                if parameter.prior.distribution == "Beta":
                    _check_probability_prior(parameter.name, prior)
            parameter = replace(parameter, prior=prior, has_default_prior=False)
        parameters.append(parameter)
    effects = tuple(_remove_centering(effects, parameters) for effects in conditional.effects)
    return replace(conditional, parameters=tuple(parameters), effects=effects)


def _check_correlation_prior(name: str, prior: Prior) -> None:
    if prior.kernel.lower >= 1 or prior.kernel.upper <= -1:
        raise ModelError(f"{name!r} lies between -1 and 1, and its prior {prior} does not.")


def _check_probability_prior(name: str, prior: Prior) -> None:
    if prior.kernel.lower >= 1:
        raise ModelError(f"{name!r} lies strictly between 0 and 1, and its prior {prior} does not.")


def _remove_centering(effects: Effects, parameters: Sequence[Parameter]) -> Effects:
    """A user's prior applies to the uncentred terms, and to a marginal correlation."""
    effect_parameters = parameters[effects.parameter_slice]
    sds = effect_parameters[: len(effects.terms)]
    correlations = effect_parameters[len(effects.terms) :]
    leading_terms = {i for i, _ in effects.pairs} - {j for _, j in effects.pairs}
    for (i, _), parameter in zip(effects.pairs, correlations, strict=True):
        if not parameter.has_default_prior and i not in leading_terms:
            raise ModelError(
                f"{parameter.name!r} cannot have its own prior: only correlations with a bar's "
                "first term can. Remove it."
            )
    if all(parameter.has_default_prior for parameter in [sds[0], *correlations]):
        return effects
    return replace(effects, centres=(0.0,) * len(effects.terms))


def _check_auxiliary_prior(name: str, prior: Prior, is_threshold: bool) -> None:
    if is_threshold and np.isfinite([prior.kernel.lower, prior.kernel.upper]).any():
        raise ModelError(f"The prior of {name!r} must allow any real number, as Normal does.")
    if not is_threshold and prior.kernel.upper <= 0:
        raise ModelError(f"{name!r} is positive, and its prior {prior} is not. Choose another.")
