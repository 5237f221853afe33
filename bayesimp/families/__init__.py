"""The distributions that a response may follow, behind one interface."""

from collections.abc import Mapping

from bayesimp.families.base import Family
from bayesimp.families.binomial import Binomial
from bayesimp.families.categorical import Bernoulli, Categorical, Ordinal
from bayesimp.families.continuous import (
    Beta,
    BoundedNormal,
    Gamma,
    Gaussian,
    LogNormal,
    StudentT,
    UntransformedLogNormal,
)
from bayesimp.families.counts import NegativeBinomial, Poisson
from bayesimp.families.location_scale import HeteroscedasticNormal, NormalMixture, SinhArcsinh
from bayesimp.families.recording import NormalRecordings
from bayesimp.families.survival import Cox, Weibull
from bayesimp.families.transformation import Transformation
from bayesimp.families.two_part import TwoPart
from bayesimp.families.zero_modified import CountHurdle, Hurdle, ZeroInflated

FAMILIES: Mapping[str, Family] = {
    family.name: family
    for family in (
        Gaussian(),
        BoundedNormal(),
        StudentT(),
        HeteroscedasticNormal(),
        SinhArcsinh(),
        NormalMixture(),
        Transformation(),
        LogNormal(),
        Gamma(),
        TwoPart(),
        Beta(),
        Bernoulli(),
        Binomial(),
        Poisson(),
        NegativeBinomial(),
        ZeroInflated(Poisson()),
        ZeroInflated(NegativeBinomial()),
        ZeroInflated(Binomial()),
        CountHurdle(Poisson()),
        CountHurdle(NegativeBinomial()),
        Hurdle(Gamma()),
        Hurdle(UntransformedLogNormal()),
        Ordinal(),
        Categorical(),
        Weibull(),
        Cox(),
    )
}

# With those that only planning assigns, and that users cannot name.
ALL_FAMILIES: Mapping[str, Family] = {**FAMILIES, NormalRecordings.name: NormalRecordings()}

# A term with one of these names would collide with an auxiliary parameter's row.
# Those among `conditional_predictors` are reserved only where the family is in use.
AUXILIARY_NAMES = frozenset(
    name
    for family in FAMILIES.values()
    for name in family.auxiliaries
    if name not in family.conditional_predictors
)

__all__ = ["ALL_FAMILIES", "AUXILIARY_NAMES", "FAMILIES", "Family"]
