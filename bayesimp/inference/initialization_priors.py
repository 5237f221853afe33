"""The priors under which the initialization seeks a mode. No posterior draw uses them."""

import numpy as np

from bayesimp.families.priors import Prior, PriorKernel, stack_priors
from bayesimp.planning.records import Conditional


def is_wide(conditional: Conditional) -> bool:
    """Whether there are under two observations for each coefficient.

    The posterior mode then has far too little residual variance. With a ridge prior from screening,
    that takes about one coefficient for each observation.
    """
    rows_per_coefficient = 1.1 if conditional.shrunk_columns else 2
    observed_count = conditional.cell_count - conditional.missing_count
    return rows_per_coefficient * conditional.coefficient_count > observed_count


def build_initialization_prior(conditional: Conditional) -> PriorKernel:
    """The model's priors, except where their mode would be far from the typical set.

    That is so for the scale of a wide regression, and for slopes under shrinkage.
    """
    priors = [parameter.prior for parameter in conditional.parameters]
    if shrinkage := conditional.shrinkage:
        for index, typical in zip(
            shrinkage.parameter_indices, shrinkage.typical_sizes, strict=True
        ):
            priors[index] = Prior.from_arguments("Normal", mu=0, sigma=2 * typical)
    may_be_wide = shrinkage or conditional.role in ("covariate", "auxiliary")
    if may_be_wide and is_wide(conditional) and not conditional.family.has_finite_support:
        log_sd = (2 * (conditional.cell_count - conditional.missing_count)) ** -0.5
        start = conditional.coefficient_count
        for index in range(start, start + conditional.auxiliary_count):
            if (parameter := conditional.parameters[index]).has_default_prior:
                priors[index] = Prior.from_arguments(
                    "LogNormal", mu=np.log(parameter.initial_value), sigma=log_sd
                )
    return stack_priors(priors)
