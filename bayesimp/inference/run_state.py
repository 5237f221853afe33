"""What a run needs, besides its draws, to continue as if it had never stopped. All plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bayesimp.inference.settings import SamplerSettings


@dataclass(frozen=True, eq=False)
class RestorePoint:
    """A chain's state before the draw `draw_index`.

    With no `variables`, it is the state before the warm-up, which follows from the seed.
    """

    draw_index: int
    variables: Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False, kw_only=True)
class RunState:
    """Continuing repeats each chain's steps from its restore point to the last recorded draw.

    Attributes
    ----------
    attempt
        The number of times that the run restarted with shorter steps, after divergences or
        after block HMC mixed slowly.
    target_draws
        The draw count of each chain at the next assessment of convergence.
    reference_logp
        The log density at a fixed position. Restore points are valid only in coordinates that
        reproduce it.
    pilot_cells
        By column, the missing cells of the data sets on which the analysis models were calibrated.
    """

    settings: SamplerSettings
    attempt: int = 0
    target_draws: int = 0
    reference_logp: float = 0.0
    restore_points: tuple[RestorePoint, ...] = ()
    pilot_cells: Mapping[str, np.ndarray] = field(default_factory=dict)
