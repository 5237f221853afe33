"""Categorical draws by the Gumbel-max trick.

With common random numbers, similar weights mostly give the same choice.
"""

import numpy as np


def add_gumbel_noise(rng: np.random.Generator, log_weights: np.ndarray) -> np.ndarray:
    return log_weights - np.log(rng.standard_exponential(log_weights.shape))


def sample_gumbel_max(rng: np.random.Generator, log_weights: np.ndarray) -> np.ndarray:
    """Draw an index on the first axis, which is kept, in proportion to the weights."""
    return add_gumbel_noise(rng, log_weights).argmax(axis=0, keepdims=True)


def select_candidates(candidates: np.ndarray, choice: np.ndarray) -> np.ndarray:
    """The entries at the indices `choice` from `sample_gumbel_max`, without the first axis."""
    if candidates.shape[1:] != choice.shape[1:]:
        return np.take_along_axis(candidates, choice, 0)[0]
    return candidates.take(choice.size * choice.ravel() + np.arange(choice.size)).reshape(
        choice.shape[1:]
    )
