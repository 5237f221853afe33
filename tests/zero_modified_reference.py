"""Zero-inflated and hurdle distributions from SciPy. `scale` is the shape or sigma."""

import numpy as np
from scipy import stats

NAMES = (
    "zero_inflated_poisson",
    "zero_inflated_negativebinomial",
    "hurdle_poisson",
    "hurdle_negativebinomial",
    "hurdle_gamma",
    "hurdle_lognormal",
)


def get_base(name, log_mean, scale):
    mean = np.exp(log_mean)
    match name.rpartition("_")[2]:
        case "poisson":
            return stats.poisson(mean)
        case "negativebinomial":
            return stats.nbinom(scale, scale / (scale + mean))
        case "gamma":
            return stats.gamma(scale, scale=mean / scale)
    return stats.lognorm(scale, scale=mean)


def compute_weight(name, base, psi):
    return psi / base.sf(0) if name.startswith("hurdle") else psi


def compute_density(name, y, log_mean, psi, scale=None, is_log=False):
    base = get_base(name, log_mean, scale)
    weight = compute_weight(name, base, psi)
    base_logp = (base.logpmf if hasattr(base.dist, "pmf") else base.logpdf)(np.where(y > 0, y, 1))
    logp = np.where(y > 0, np.log(weight) + base_logp, np.log1p(-weight * base.sf(0)))
    return logp if is_log else np.exp(logp)


def compute_moment(name, order, log_mean, psi, scale=None):
    """The raw moment of `order` 1 or 2."""
    base = get_base(name, log_mean, scale)
    moment = base.mean() if order == 1 else base.var() + base.mean() ** 2
    return compute_weight(name, base, psi) * moment


def simulate_response(rng, name, log_mean, psi, scale=None):
    base = get_base(name, log_mean, scale)
    mass = base.sf(0) if name.startswith("hurdle") else 1
    values = base.isf(mass * rng.random(len(log_mean)))
    return np.where(rng.random(len(log_mean)) < psi, values, 0.0)
