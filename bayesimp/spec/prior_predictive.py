"""The options of `Model.prior_predictive`."""

from dataclasses import dataclass
from typing import Annotated

from bayesimp.spec.sampling import MAX_SEED
from bayesimp.spec.validation import Options
from bayesimp.spec.value_types import MAX_COUNT, expect_integer


@dataclass(frozen=True, kw_only=True, eq=False)
class PriorPredictiveOptions(Options):
    draws: Annotated[int, expect_integer(1, MAX_COUNT)] = 500
    seed: Annotated[int, expect_integer(0, MAX_SEED)] | None = None
