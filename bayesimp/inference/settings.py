"""The sampling options, with the defaults that depend on other options filled in."""

import math
import secrets
from dataclasses import dataclass
from typing import Literal

from bayesimp.spec.sampling import SamplingOptions

DEFAULT_TUNE = 75
# Even for independent draws, the smallest of several estimates of the ESS is under their number.
INITIAL_DRAWS_PER_ESS = 1.2

# The missing values that take Gibbs updates, beyond those that need them.
type GibbsScope = Literal["auto", "discrete", "all"]
_GIBBS_SCOPES: dict[str, GibbsScope] = {"gibbs": "all", "discrete_gibbs": "discrete"}


@dataclass(frozen=True)
class SamplerSettings:
    """Draw counts are for one chain, except `min_stored_draws`, which is for all together."""

    seed: int
    ess: int
    chains: int
    tune: int
    draws: int | None
    max_draws: int
    device: str
    is_tune_explicit: bool
    hamiltonian_kernel: str
    gibbs_scope: GibbsScope
    min_stored_draws: int = 200

    @property
    def initial_draws(self) -> int:
        """The draw count at the first assessment of convergence."""
        draw_count = math.ceil(INITIAL_DRAWS_PER_ESS * self.ess / self.chains)
        return self.draws or min(max(100, draw_count), self.max_draws)


def resolve_settings(options: SamplingOptions) -> SamplerSettings:
    # `sampler` is a Hamiltonian kernel, a Gibbs scope, or the two joined by "+".
    parts = options.sampler.split("+")
    return SamplerSettings(
        seed=secrets.randbits(32) if options.seed is None else options.seed,
        ess=options.ess,
        chains=options.chains,
        tune=options.tune or DEFAULT_TUNE,
        draws=options.draws,
        max_draws=options.max_draws or max(10_000, 40 * options.ess // options.chains),
        device=options.device,
        is_tune_explicit=options.tune is not None,
        hamiltonian_kernel="auto" if parts[0] in _GIBBS_SCOPES else parts[0],
        gibbs_scope=_GIBBS_SCOPES.get(parts[-1], "auto"),
    )
