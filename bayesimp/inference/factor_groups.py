"""Groups of factors whose parameters are independent, given the latent and Gibbs cells."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from bayesimp.factors.factor import Factor, JointModel
from bayesimp.inference.strategies import ImputationStrategy, StrategyMap


class FactorGroup(NamedTuple):
    """At most one group `is_marginalized`. No factor of another reads a marginalized cell."""

    factors: tuple[Factor, ...]
    is_marginalized: bool


def group_factors(joint: JointModel, strategies: StrategyMap) -> list[FactorGroup]:
    """A sum over marginalized cells couples its factors, and a hazard couples its markers."""
    indices = {factor.name: index for index, factor in enumerate(joint.factors)}
    names = strategies.get_masks(ImputationStrategy.MARGINALIZED)
    marginalized = [*names, *(child.name for child in joint.get_children(names))]
    hazards = [
        [factor.name, *(each.marker for each in factor.conditional.associations)]
        for factor in joint.factors
    ]
    is_coupled = np.zeros((len(indices), len(indices)), bool)
    for coupled_names in (marginalized, *hazards):
        members = [indices[name] for name in coupled_names]
        is_coupled[np.ix_(members, members)] = True
    group_count, labels = connected_components(is_coupled, directed=False)
    groups = []
    for label in range(group_count):
        factors = tuple(joint.factors[index] for index in np.flatnonzero(labels == label))
        groups.append(FactorGroup(factors, any(factor.name in names for factor in factors)))
    return groups
