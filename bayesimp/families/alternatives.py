"""The family to try when a fitted one departs from the data."""

from enum import Enum

import numpy as np

from bayesimp.families.base import Family

MAX_ORDINAL_LEVELS = 12
# A larger proportion of values that equal the minimum or the maximum is a point mass.
MAX_TIED_PROPORTION = 0.05


class DepartureKind(Enum):
    """Each value describes the departure."""

    TERM = "{term}"
    HETEROSCEDASTICITY = "a spread that changes with {column}"
    ZERO_PROBABILITY = "a probability of 0 that changes with {column}"
    OVERDISPERSION = "more spread than the family allows"
    UNDERDISPERSION = "less spread than the family has"
    SKEW = "skewed residuals"
    HEAVY_TAILS = "heavy tails"
    LIGHT_TAILS = "light tails or several modes"
    TIME_VARYING_EFFECT = "an effect of {column} that changes with time"
    BASELINE = "a baseline hazard of another shape"


def suggest_family(
    fitted: Family,
    kind: DepartureKind,
    observed: np.ndarray,
    *,
    is_outcome: bool,
    is_transformed: bool,
    has_offset: bool = False,
) -> str:
    """The first family other than `fitted` that suits the departure and the `observed` values."""
    is_positive = not is_transformed and observed.min() > 0
    has_many_zeros = (
        not is_transformed and observed.min() == 0 and (observed == 0).mean() > MAX_TIED_PROPORTION
    )
    flexible = [] if is_outcome else ["transformation"]
    if fitted.has_finite_support:
        names = ["categorical", "ordinal"]
    elif fitted.is_discrete or (has_many_zeros and (observed % 1 == 0).all()):
        is_count = not is_transformed and observed.min() >= 0 and (observed % 1 == 0).all()
        is_overdispersed = is_count and kind is not DepartureKind.UNDERDISPERSION
        if fitted.has_spline:  # its residuals are not relative to a Poisson variance
            is_overdispersed = is_overdispersed and observed.var() > observed.mean()
        names = ["negativebinomial"] if is_overdispersed else []
        if "psi" in {*fitted.auxiliaries, *fitted.predictors}:
            prefix = "hurdle" if fitted.name.startswith("hurdle") else "zero_inflated"
            names = [f"{prefix}_negativebinomial", "hurdle_negativebinomial"]
        if has_offset and is_count:  # an exposure needs a log link
            names += ["hurdle_poisson", "poisson"]
        names += flexible
        names += ["ordinal"] if len(np.unique(observed)) <= MAX_ORDINAL_LEVELS else []
        names += ["hurdle_poisson"] if has_many_zeros else []
        names += ["skewed", "mixture"]
    elif has_many_zeros and not is_outcome:
        names = ["twopart", "transformation"]
    elif has_many_zeros:
        names = ["hurdle_gamma", "hurdle_lognormal"]
    elif _has_tied_end(observed) and not is_outcome:
        names = ["transformation", "skewed"]
    elif not (is_outcome or fitted.has_spline or fitted.accepts_values(np.array([-1.0])).all()):
        # A residual shape on the real line would lose the scale and the support of `fitted`.
        names = ["transformation", "skewed"]
    elif kind is DepartureKind.HETEROSCEDASTICITY:
        names = ["lognormal", "gamma"] if is_positive else [*flexible, "student", "skewed"]
    else:
        preferred = {DepartureKind.SKEW: "skewed", DepartureKind.HEAVY_TAILS: "student"}
        names = [preferred.get(kind, "mixture"), "skewed", "mixture"]
    return next(name for name in names if name != fitted.name)


def _has_tied_end(observed: np.ndarray) -> bool:
    tie_count = np.unique(observed, return_counts=True)[1][[0, -1]].max()
    return bool(tie_count > max(MAX_TIED_PROPORTION * len(observed), 2))
