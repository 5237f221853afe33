"""Every family and prior written again with SciPy, in the column's own units."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

LABELS = list("abcd")


class Levels:
    """A distribution on 0, 1, ... in proportion to the weights, which broadcast."""

    def __init__(self, *weights):
        total = sum(weights)
        self.probabilities = [weight / total for weight in weights]

    def logpmf(self, y):
        return np.log(
            sum((y == k) * probability for k, probability in enumerate(self.probabilities))
        )

    def cdf(self, y):
        return sum((y >= k) * probability for k, probability in enumerate(self.probabilities))

    def rvs(self, random_state):
        uniform = random_state.random(self.probabilities[0].shape)
        return sum(uniform > self.cdf(k) for k in range(len(self.probabilities) - 1))


class Half:
    """The positive half of a distribution that is symmetric about zero."""

    def __init__(self, untruncated):
        self.untruncated = untruncated

    def logpdf(self, y):
        return np.where(y >= 0, np.log(2) + self.untruncated.logpdf(y), -np.inf)

    def ppf(self, probability):
        return self.untruncated.ppf((1 + probability) / 2)

    def support(self):
        return 0, np.inf


def ordinal(eta, *cuts):
    below = [0, *(expit(cut - eta) for cut in cuts), 1]
    return Levels(*(below[k + 1] - below[k] for k in range(len(cuts) + 1)))


def categorical(*etas):
    return Levels(1, *map(np.exp, etas))


def log_density(distribution, y, lower=-np.inf, upper=np.inf):
    """The log density or mass, of the distribution cut off at the bounds if there are any."""
    discrete = hasattr(distribution, "logpmf")
    untruncated = distribution.logpmf(y) if discrete else distribution.logpdf(y)
    if np.isinf([lower, upper]).all():
        return untruncated
    start = lower - discrete
    from_right = distribution.sf(start) - distribution.sf(upper)
    from_left = distribution.cdf(upper) - distribution.cdf(start)
    mass = np.where(distribution.sf(start) < 0.5, from_right, from_left)
    return np.where((y < lower) | (y > upper), -np.inf, untruncated - np.log(mass))


@dataclass(frozen=True)
class ReferenceFamily:
    """`law` takes the linear predictors and then the extras.

    `grid` is evenly spaced and holds all the mass that matters while the predictors are near
    `intercepts`. `bounds` cut off much of the mass at each end.
    """

    name: str
    law: Callable
    intercepts: tuple[float, ...]
    grid: np.ndarray
    extras: dict[str, float] = field(default_factory=dict)
    bounds: tuple[float, float] | None = None

    def __str__(self):
        return self.name

    def prefixes(self, column, prefixed):
        """How the rows of each linear predictor begin."""
        if len(self.intercepts) > 1:
            return [f"{column}[{label}]~" for label in LABELS[1 : len(self.intercepts) + 1]]
        return [f"{column}~" * prefixed]

    def truth(self, column, slopes, prefixed=False):
        """Parameters by row name. Further linear predictors get other slopes than the first."""
        rows = {f"{column}~" * prefixed + name: value for name, value in self.extras.items()}
        for k, prefix in enumerate(self.prefixes(column, prefixed)):
            rows |= {prefix + term: slope * (1 - 1.5 * k) for term, slope in slopes.items()}
            if self.name != "ordinal":
                rows[prefix + "Intercept"] = self.intercepts[k]
        return rows

    def given(self, p, column, terms, prefixed=False):
        """The column's distribution, from parameters by row name and the values of its terms."""
        etas = [
            p.get(prefix + "Intercept", 0) + sum(p[prefix + t] * x for t, x in terms.items())
            for prefix in self.prefixes(column, prefixed)
        ]
        return self.law(*etas, *(p[f"{column}~" * prefixed + name] for name in self.extras))

    def column(self, values):
        """Numbers with missing values, as an analyst would hold them."""
        if self.name not in ("ordinal", "categorical"):
            return values
        codes = np.nan_to_num(values, nan=-1).astype(int)
        return pd.Categorical.from_codes(codes, LABELS[: len(self.grid)], self.name == "ordinal")


def midpoints(lower, upper, count):
    return lower + (upper - lower) * (np.arange(count) + 0.5) / count


KNOWN = {
    known.name: known
    for known in (
        ReferenceFamily(
            "gaussian", stats.norm, (0.5,), midpoints(-6, 6, 48), {"sigma": 0.8}, (0, 1.5)
        ),
        ReferenceFamily(
            "student",
            lambda eta, sigma, nu: stats.t(nu, eta, sigma),
            (0.5,),
            midpoints(-9, 9, 72),
            {"sigma": 0.8, "nu": 5.0},
            (0, 1.5),
        ),
        ReferenceFamily(
            "lognormal",
            lambda eta, sigma: stats.lognorm(sigma, scale=np.exp(eta)),
            (0.3,),
            midpoints(0, 12, 120),
            {"sigma": 0.4},
            (1, 2),
        ),
        ReferenceFamily(
            "gamma",
            lambda eta, shape: stats.gamma(shape, scale=np.exp(eta) / shape),
            (0.3,),
            midpoints(0, 10, 100),
            {"shape": 5.0},
            (1, 2),
        ),
        ReferenceFamily(
            "beta",
            lambda eta, precision: stats.beta(precision * expit(eta), precision * expit(-eta)),
            (0.2,),
            midpoints(0, 1, 50),
            {"precision": 12.0},
            (0.4, 0.7),
        ),
        ReferenceFamily(
            "bernoulli", lambda eta: stats.bernoulli(expit(eta)), (-0.3,), np.arange(2)
        ),
        ReferenceFamily(
            "poisson", lambda eta: stats.poisson(np.exp(eta)), (1.0,), np.arange(30), {}, (2, 5)
        ),
        ReferenceFamily(
            "negativebinomial",
            lambda eta, shape: stats.nbinom(shape, shape / (shape + np.exp(eta))),
            (1.0,),
            np.arange(50),
            {"shape": 3.0},
            (1, 7),
        ),
        ReferenceFamily(
            "ordinal",
            ordinal,
            (0.0,),
            np.arange(4),
            {"cut[a|b]": -1.0, "cut[b|c]": 0.2, "cut[c|d]": 1.2},
        ),
        ReferenceFamily("categorical", categorical, (0.3, -0.2), np.arange(3)),
    )
}
BOUNDED = [known for known in KNOWN.values() if known.bounds]

PRIORS = {
    "Normal": lambda mu, sigma: stats.norm(mu, sigma),
    "HalfNormal": lambda sigma: stats.halfnorm(0, sigma),
    "TruncatedNormal": lambda mu, sigma, lower=-np.inf, upper=np.inf: stats.truncnorm(
        (lower - mu) / sigma, (upper - mu) / sigma, mu, sigma
    ),
    "StudentT": lambda nu, mu, sigma: stats.t(nu, mu, sigma),
    "HalfStudentT": lambda nu, sigma: Half(stats.t(nu, 0, sigma)),
    "Cauchy": lambda alpha, beta: stats.cauchy(alpha, beta),
    "HalfCauchy": lambda beta: stats.halfcauchy(0, beta),
    "Laplace": lambda mu, b: stats.laplace(mu, b),
    "Uniform": lambda lower, upper: stats.uniform(lower, upper - lower),
    "Exponential": lambda lam: stats.expon(0, 1 / lam),
    "Gamma": lambda alpha, beta: stats.gamma(alpha, 0, 1 / beta),
    "InverseGamma": lambda alpha, beta: stats.invgamma(alpha, 0, beta),
    "LogNormal": lambda mu, sigma: stats.lognorm(sigma, 0, np.exp(mu)),
    "Beta": lambda alpha, beta: stats.beta(alpha, beta),
}
