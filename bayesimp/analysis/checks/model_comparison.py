"""Leave-one-out scores and the ranking of fits, through ArviZ."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from bayesimp.analysis.checks.loo import check_comparable, explain_unscorable_outcomes
from bayesimp.analysis.posterior_cache import FitResult
from bayesimp.errors import ModelError

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData


def compute_loo(result: FitResult) -> ELPDData:
    if problem := explain_unscorable_outcomes(result.draws.joint):
        raise ModelError(problem)

    import arviz_stats

    return arviz_stats.loo(xr.DataTree.from_dict(result.arviz_groups), pointwise=True)


def compare_results(results: Mapping[str, FitResult]) -> pd.DataFrame:
    import arviz_stats

    check_comparable({name: result.draws for name, result in results.items()})
    scores = {name: compute_loo(result) for name, result in results.items()}
    return arviz_stats.compare(scores, round_to="none")
