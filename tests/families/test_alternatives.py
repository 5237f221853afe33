import numpy as np
import pytest
from scipy import stats

from bayesimp.families import FAMILIES
from bayesimp.families.alternatives import DepartureKind, suggest_family
from bayesimp.families.parameters import SplineLayout

NORMAL = stats.norm.ppf(np.arange(1, 200) / 200)
COUNTS = stats.poisson.ppf(np.arange(1, 200) / 200, 20)
DISCRETE = FAMILIES["transformation"].bind_spline(SplineLayout((1.0,), (0.0, np.inf), True))


@pytest.mark.parametrize(
    ("fitted", "kind", "observed", "expected"),
    [
        ("gaussian", DepartureKind.SKEW, NORMAL, "skewed"),
        ("gaussian", DepartureKind.SKEW, np.minimum(NORMAL, 1), "transformation"),
        ("gaussian", DepartureKind.SKEW, np.maximum(NORMAL, 0), "twopart"),
        ("twopart", DepartureKind.SKEW, np.maximum(NORMAL, 0), "transformation"),
        ("gaussian", DepartureKind.HETEROSCEDASTICITY, NORMAL, "transformation"),
        ("lognormal", DepartureKind.HEAVY_TAILS, np.exp(NORMAL), "transformation"),
        ("gamma", DepartureKind.SKEW, np.exp(NORMAL), "transformation"),
        ("poisson", DepartureKind.OVERDISPERSION, COUNTS, "negativebinomial"),
        ("poisson", DepartureKind.UNDERDISPERSION, COUNTS, "transformation"),
    ],
)
def test_the_suggestion_for_a_covariate_and_an_outcome(fitted, kind, observed, expected):
    arguments = FAMILIES[fitted], kind, observed
    assert suggest_family(*arguments, is_outcome=False, is_transformed=False) == expected
    for_outcome = suggest_family(*arguments, is_outcome=True, is_transformed=False)
    assert for_outcome not in ("transformation", "twopart")


@pytest.mark.parametrize("observed", [COUNTS / 2, COUNTS - 20])
def test_a_lattice_of_other_values_than_counts_gets_no_count_family(observed):
    kind = DepartureKind.OVERDISPERSION
    suggested = suggest_family(DISCRETE, kind, observed, is_outcome=False, is_transformed=False)
    assert FAMILIES[suggested].accepts_values(observed).all()


@pytest.mark.parametrize(
    ("distribution", "is_overdispersed"), [(stats.binom(20, 0.6), False), (stats.geom(0.1), True)]
)
def test_a_rounded_spline_suggests_negativebinomial_only_if_the_variance_exceeds_the_mean(
    distribution, is_overdispersed
):
    observed = distribution.ppf(np.arange(1, 200) / 200)
    kind = DepartureKind.HETEROSCEDASTICITY
    suggested = suggest_family(DISCRETE, kind, observed, is_outcome=False, is_transformed=False)
    assert (suggested == "negativebinomial") == is_overdispersed


@pytest.mark.parametrize("fitted", ["poisson", "negativebinomial", "hurdle_poisson"])
@pytest.mark.parametrize("kind", [DepartureKind.SKEW, DepartureKind.UNDERDISPERSION])
def test_a_count_with_an_exposure_keeps_a_log_link(fitted, kind):
    suggested = suggest_family(
        FAMILIES[fitted], kind, COUNTS, is_outcome=True, is_transformed=False, has_offset=True
    )
    assert FAMILIES[suggested].link == FAMILIES["poisson"].link
