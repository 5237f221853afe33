"""How the completed data sets of a secondary analysis map to the chains of the fit."""

import numpy as np

from bayesimp.posterior import PosteriorDraws
from bayesimp.spec.value_types import validate_integer


def resolve_imputation_count(draws: PosteriorDraws, m: int) -> int:
    """About `m`, as far as the fit holds them, and equally many from each chain."""
    chains, length = draws.shape
    return chains * min(-(-validate_integer("m", m, 10) // chains), length)


def reshape_by_chain(draws: PosteriorDraws, values: np.ndarray) -> np.ndarray:
    """From (data sets, draws from each, quantities) to (quantities, chains, draws)."""
    chains = draws.shape[0]
    by_chain = values.reshape(-1, chains, *values.shape[1:])
    return by_chain.transpose(3, 1, 0, 2).reshape(values.shape[-1], chains, -1)
