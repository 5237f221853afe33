"""The generative models of `calibration.py`, whose densities come from SciPy and not bayesimp."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats
from scipy.special import expit

import bayesimp as bi

CLUSTER_SIZE = 4
# Multiplies the prior SD of a parameter that the strata share, which makes it nearly constant.
SHARED_PRIOR_SCALE = 1e-3


class Factor(NamedTuple):
    """`build_distribution(parameters, columns)` returns the column's distribution in each row."""

    formula: str
    family: str
    build_distribution: Callable
    priors: dict[str, dict]


class GenerativeModel(NamedTuple):
    """`factors` are by column, in the order of generation, and the last is the outcome `y`.

    The `incomplete` columns are missing at random. `total` names two columns whose sum is recorded.
    """

    factors: dict[str, Factor]
    incomplete: tuple[str, ...]
    total: tuple[str, ...] = ()

    @property
    def priors(self):
        return {name: p for factor in self.factors.values() for name, p in factor.priors.items()}


class RandomInterceptNormal(NamedTuple):
    """A normal distribution with crossed random intercepts, which are integrated out.

    Consecutive rows share a cluster g, and rows at the same index in their clusters share an h.
    """

    mean: np.ndarray
    sigma: float
    g_sd: float
    h_sd: float

    def rvs(self, size, random_state):
        g_effects = random_state.normal(0, self.g_sd, (size // CLUSTER_SIZE, 1))
        h_effects = random_state.normal(0, self.h_sd, CLUSTER_SIZE)
        return random_state.normal(self.mean + np.ravel(g_effects + h_effects), self.sigma)

    def logpdf(self, values):
        """The densities of the two-way Helmert contrasts, which are independent."""
        row_count = values.shape[-1]
        shape = row_count // CLUSTER_SIZE, CLUSTER_SIZE
        rotation = np.kron(*(linalg.helmert(size, full=True) for size in shape))
        g, h = np.divmod(np.arange(row_count), CLUSTER_SIZE)
        variances = self.sigma**2 + (h == 0) * shape[1] * self.g_sd**2
        variances = variances + (g == 0) * shape[0] * self.h_sd**2
        return stats.norm.logpdf((values - self.mean) @ rotation.T, 0, np.sqrt(variances))


class ClusterLevelNormal(NamedTuple):
    """One normal value for each cluster of consecutive rows."""

    mean: float
    sigma: float

    def rvs(self, size, random_state):
        return random_state.normal(self.mean, self.sigma, size // CLUSTER_SIZE).repeat(CLUSTER_SIZE)

    def logpdf(self, values):
        return stats.norm.logpdf(values, self.mean, self.sigma) / CLUSTER_SIZE


def build_normal_prior(mu, sigma=0.5):
    return {"distribution": "Normal", "mu": mu, "sigma": sigma}


def build_lognormal_prior(median):
    return {"distribution": "LogNormal", "mu": np.log(median), "sigma": 0.3}


def build_factor(column, family, slopes, scale=1.0, groups=()):
    """A regression of `column`. `slopes` has the prior mean of each term's coefficient."""
    prefix = "" if column == "y" else f"{column}~"
    priors = {term: build_normal_prior(mean) for term, mean in {"Intercept": 0, **slopes}.items()}
    if family in ("gaussian", "lognormal"):
        priors["sigma"] = build_lognormal_prior(scale)
    if family == "gamma":
        priors["shape"] = build_lognormal_prior(3)
    priors |= {f"sd(Intercept|{group})": build_lognormal_prior(0.7) for group in groups}

    def build_distribution(parameters, columns):
        terms = {**columns, "I(x**2)": columns.get("x", 0) ** 2}
        eta = parameters[f"{prefix}Intercept"]
        eta = eta + sum(parameters[prefix + term] * terms[term] for term in slopes)
        sigma = parameters.get(f"{prefix}sigma")
        if groups:
            sds = (parameters.get(f"{prefix}sd(Intercept|{group})", 0) for group in ("g", "h"))
            return RandomInterceptNormal(eta, sigma, *sds)
        match family:
            case "gaussian":
                return stats.norm(eta, sigma)
            case "lognormal":
                return stats.lognorm(sigma, scale=np.exp(eta))
            case "gamma":
                shape = parameters[f"{prefix}shape"]
                return stats.gamma(shape, scale=np.exp(eta) / shape)
            case "bernoulli":
                return stats.bernoulli(expit(eta))
            case "poisson":
                return stats.poisson(np.exp(eta))
        raise ValueError(f"family={family!r} has no distribution in build_factor.")

    formula = f"{column} ~ " + " + ".join([*slopes, *(f"(1 | {group})" for group in groups)])
    return Factor(formula, family, build_distribution, {prefix + n: p for n, p in priors.items()})


def build_generative_model(*factors, incomplete, total=()):
    return GenerativeModel({each.formula.split()[0]: each for each in factors}, incomplete, total)


NORMAL_COVARIATE = build_factor("x", "gaussian", {"z": 0.3})
LINEAR = build_generative_model(
    NORMAL_COVARIATE,
    build_factor("b", "bernoulli", {"x": 0.7}),
    build_factor("y", "gaussian", {"x": 1, "b": 1, "z": 0.5}),
    incomplete=("x", "b", "y"),
)
# With a strong square and little noise, a missing x has a mode on each side of the parabola.
QUADRATIC = build_generative_model(
    NORMAL_COVARIATE,
    build_factor("y", "gaussian", {"x": 0.3, "I(x**2)": 1, "z": 0.5}, scale=0.5),
    incomplete=("x",),
)
COUNT = build_generative_model(
    build_factor("x", "poisson", {"z": 0.3}),
    build_factor("y", "gaussian", {"x": 0.7, "z": 0.5}),
    incomplete=("x",),
)
BINARY_PAIR = build_generative_model(
    build_factor("a", "bernoulli", {"z": 0.7}),
    build_factor("b", "bernoulli", {"a": 1}),
    build_factor("y", "gaussian", {"a": 1, "b": -1.5, "z": 0.5}),
    incomplete=("a", "b"),
)
MIXED_TYPES = build_generative_model(
    build_factor("k", "poisson", {"z": 0.3}),
    build_factor("v", "gamma", {"k": -0.2}),
    build_factor("b", "bernoulli", {"v": 0.5}),
    build_factor("y", "gaussian", {"k": 0.5, "v": 0.7, "b": 1, "z": 0.5}),
    incomplete=("k", "v", "b"),
)
LOGISTIC = build_generative_model(
    NORMAL_COVARIATE, build_factor("y", "bernoulli", {"x": 3, "z": 0.5}), incomplete=("x",)
)
CLUSTERED = build_generative_model(
    Factor(
        "w ~ 1",
        "gaussian",
        lambda parameters, _: ClusterLevelNormal(parameters["w~Intercept"], parameters["w~sigma"]),
        {"w~Intercept": build_normal_prior(0), "w~sigma": build_lognormal_prior(1)},
    ),
    build_factor("x", "gaussian", {"w": 0.3}, groups=["g"]),
    build_factor("y", "gaussian", {"x": 1, "w": 0.5}, groups=["g"]),
    incomplete=("w", "x"),
)
CROSSED = build_generative_model(
    build_factor("x", "gaussian", {"z": 0.3}, groups=["g"]),
    build_factor("y", "gaussian", {"x": 1, "z": 0.5}, groups=["g", "h"]),
    incomplete=("x",),
)
# The lognormal part gives the equation a Jacobian that is not constant.
RECORDED_TOTAL = build_generative_model(
    NORMAL_COVARIATE,
    build_factor("v", "lognormal", {"x": 0.3}, scale=0.5),
    build_factor("y", "gaussian", {"x": 1, "v": -0.5, "z": 0.5}),
    incomplete=("x", "v"),
    total=("x", "v"),
)
INCOMPLETE_OUTCOME = build_generative_model(
    build_factor("y", "poisson", {"z": 0.7}), incomplete=("y",)
)
COMPLETE_LOGISTIC = build_generative_model(
    build_factor("y", "bernoulli", {"z": 1})._replace(
        priors={"Intercept": build_normal_prior(0, 2), "z": build_normal_prior(1, 2)}
    ),
    incomplete=(),
)


def get_stratum_names(name, stratum_count):
    """The parameters that replace the intercept `name` in a table with strata."""
    return [name.replace("Intercept", f"s[{index}]") for index in range(stratum_count)]


def is_stratum_specific(name, stratum_count):
    return stratum_count == 1 or name.endswith("Intercept")


def build_priors(model, stratum_count):
    """With several strata, each has its own intercepts and they are all but independent."""
    if stratum_count == 1:
        return model.priors
    priors = {}
    for name, prior in model.priors.items():
        if is_stratum_specific(name, stratum_count):
            priors |= dict.fromkeys(get_stratum_names(name, stratum_count), prior)
        else:
            priors[name] = prior | {"sigma": SHARED_PRIOR_SCALE * prior["sigma"]}
    return priors


def draw_parameters(rng, priors):
    return {
        name: getattr(rng, prior["distribution"].lower())(prior["mu"], prior["sigma"])
        for name, prior in priors.items()
    }


def get_prior_medians(priors):
    return {
        name: np.exp(prior["mu"]) if prior["distribution"] == "LogNormal" else prior["mu"]
        for name, prior in priors.items()
    }


def simulate_columns(rng, model, parameters, row_count):
    columns = {"z": rng.normal(size=row_count)}
    for name, factor in model.factors.items():
        distribution = factor.build_distribution(parameters, columns)
        columns[name] = distribution.rvs(size=row_count, random_state=rng).astype(float)
    return columns


def compute_log_likelihood(model, parameters, columns):
    """That of the complete data, by row."""
    total = 0
    for name, factor in model.factors.items():
        distribution = factor.build_distribution(parameters, columns)
        log_density = getattr(distribution, "logpmf", None) or distribution.logpdf
        total = total + log_density(columns[name])
    return total


def delete_values(rng, model, columns, required_mask):
    """The rows of `required_mask` lack every incomplete covariate, and the next rows lack `y`.

    In the other rows, a covariate is more often missing at high values of an observed `y`.
    """
    data = pd.DataFrame(columns)
    if model.total:
        data["total"] = sum(columns[name] for name in model.total)
    if "y" in model.incomplete:
        data["y"] = data["y"].mask(np.roll(required_mask, 1))
    score = ((data["y"] - data["y"].mean()) / data["y"].std()).fillna(0)
    for name in (name for name in model.incomplete if name != "y"):
        mask = required_mask | (rng.random(len(data)) < expit(score - 1))
        if name == "w":
            mask = mask.to_numpy()[::CLUSTER_SIZE].repeat(CLUSTER_SIZE)
        data[name] = data[name].mask(mask)
    return data


def build_model(model, data, priors, stratum_count=1):
    formulas = [factor.formula for factor in model.factors.values()]
    groups = {"g": data.index // CLUSTER_SIZE, "h": data.index % CLUSTER_SIZE}
    data = data.assign(**{n: codes for n, codes in groups.items() if f"| {n})" in formulas[-1]})
    if stratum_count > 1:
        data = data.assign(s=pd.Categorical(data.index * stratum_count // len(data)))
        formulas = [formula.replace("~", "~ 0 + s +") for formula in formulas]
    *conditionals, formula = formulas
    return bi.Model(
        formula,
        data,
        family={name: factor.family for name, factor in model.factors.items()},
        conditionals=conditionals or "linear",
        priors=priors,
        auxiliary=[],
        measured_at={"w": "g"} if "w" in data else None,
        derived={"total": " + ".join(model.total)} if model.total else None,
    )
