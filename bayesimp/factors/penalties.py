"""The joint priors of a factor, which multiply the priors of its single parameters."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from bayesimp.factors.factor import Factor
from bayesimp.families.priors import horseshoe_logp, smoothness_logp
from bayesimp.numerics.namespace import Array, ArrayNamespace


def compute_penalties(xp: ArrayNamespace, factor: Factor, unconstrained: Array) -> Iterator[Array]:
    """The unnormalized log density of each smoothing or shrinkage prior, shaped (..., 1).

    `unconstrained` has the factor's own unconstrained parameters on its last axis.
    """
    identity = np.eye(factor.size)
    # A ridge prior has the density of a curve's second differences.
    penalties = [
        ("ridge", np.diff(identity[list(run)], 2, axis=0)) for run in factor.conditional.smooth_runs
    ]
    if shrinkage := factor.conditional.shrinkage:
        matrix = identity[list(shrinkage.parameter_indices)] / np.c_[list(shrinkage.scales)]
        penalties.append((shrinkage.kind, matrix))
    for kind, matrix in penalties:
        values = xp.multiply_matrix(sparse.csr_array(matrix), unconstrained)
        if kind == "horseshoe":
            yield horseshoe_logp(xp, values)
        else:
            yield smoothness_logp(xp, (values**2).sum(axis=-1, keepdims=True), len(matrix))
