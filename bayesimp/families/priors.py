"""Priors as plain data, and one log density that covers them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from bayesimp.families.tabulated_density import TabulatedDensity
from bayesimp.numerics.namespace import ALL, Array, ArrayNamespace, Increment


class PriorKernel(NamedTuple):
    """Weights of the terms of `prior_logp`, in z = (value - location) / scale, and the support.

    The common priors are choices of these numbers, so changing one compiles nothing. Any other has
    weights of 0, and is in `densities` with its index on the last axis, or None for all values.
    """

    location: Any = 0.0
    scale: Any = 1.0
    square: Any = 0.0
    log1p_square: Any = 0.0
    absolute: Any = 0.0
    log: Any = 0.0
    log_square: Any = 0.0
    log_complement: Any = 0.0
    reciprocal: Any = 0.0
    lower: Any = -np.inf
    upper: Any = np.inf
    densities: tuple[tuple[int | None, TabulatedDensity], ...] | None = None


def prior_logp(xp: ArrayNamespace, value: Array, kernel: PriorKernel) -> Array:
    """The log density inside the support, up to a constant."""
    z = (value - kernel.location) / kernel.scale
    positive = xp.where(z > 0, z, 1.0)
    log_z = xp.log(positive)
    total = (
        log_z * (kernel.log - kernel.log_square * log_z)
        + kernel.log_complement * xp.log(xp.where(z < 1, 1 - z, 1.0))
        - kernel.reciprocal / positive
        - kernel.square * z * z
        - kernel.log1p_square * xp.log1p(z * z)
        - kernel.absolute * abs(z)
    )
    if not kernel.densities:
        return total
    increments: list[Increment] = [(ALL, total)]
    for index, density in kernel.densities:
        if index is None:
            return density.logp(xp, value[..., None])[..., 0]
        span = slice(index, index + 1)
        increments.append((span, density.logp(xp, value[..., span])))
    return xp.scatter_add(len(kernel.scale), increments)


# The second differences of a curve are normal, with an SD of about SMOOTH_SCALE that
# is itself learned: its square is scaled inverse chi-squared, and integrated out.
SMOOTH_SCALE = 0.4
SMOOTH_DF = 3


def smoothness_logp(xp: ArrayNamespace, squares: Array, count: Array) -> Array:
    """The log density of `count` second differences with this sum of squares, unnormalised."""
    return -(SMOOTH_DF + count) / 2 * xp.log1p(squares / (SMOOTH_DF * SMOOTH_SCALE**2))


# The horseshoe's global scale takes these values, with the weights of a half-Cauchy of scale 4.
GLOBAL_SCALES = np.geomspace(0.25, 4096, 40)[:, None]
GLOBAL_LOG_WEIGHTS = np.log(GLOBAL_SCALES) - np.log1p((GLOBAL_SCALES / 4) ** 2)


def horseshoe_logp(xp: ArrayNamespace, z: Array) -> Array:
    """The joint log density of the values `z`, up to a constant, with the global scale summed out.

    Given that scale t, each is Cauchy with a scale uniform on (1, 1 + t). This has a horseshoe's
    logarithmic spike and Cauchy tails (Bhadra and others, 2021), with the pole rounded off.
    """
    spikes = xp.log(
        xp.log1p(GLOBAL_SCALES * (2 + GLOBAL_SCALES) / (1 + z[..., None, :] ** 2)) / GLOBAL_SCALES
    )
    by_scale = spikes.sum(axis=-1, keepdims=True) + GLOBAL_LOG_WEIGHTS
    largest = xp.stop_gradient(by_scale.max(axis=-2))
    return largest + xp.log(xp.exp(by_scale - largest[..., None, :]).sum(axis=-2))


def compute_smoothing_precision(squares: np.ndarray, count: int) -> np.ndarray:
    """The expected precision of a second difference."""
    return (SMOOTH_DF + count) / (SMOOTH_DF * SMOOTH_SCALE**2 + squares)


def _make_student_kernel(nu: float, mu: float, sigma: float) -> PriorKernel:
    return PriorKernel(mu, sigma * np.sqrt(nu), log1p_square=(nu + 1) / 2)


def _make_normal_kernel(
    mu: float, sigma: float, lower: float = -np.inf, upper: float = np.inf
) -> PriorKernel:
    return PriorKernel(mu, sigma, square=0.5, lower=lower, upper=upper)


# Names and arguments are PyMC's, except for a beta stretched to (-1, 1) and a given value.
PRIOR_KERNELS: Mapping[str, Callable[..., PriorKernel]] = {
    "Normal": lambda mu, sigma: _make_normal_kernel(mu, sigma),
    "HalfNormal": lambda sigma: _make_normal_kernel(0, sigma, lower=0),
    "TruncatedNormal": _make_normal_kernel,
    "StudentT": _make_student_kernel,
    "HalfStudentT": lambda nu, sigma: _make_student_kernel(nu, 0, sigma)._replace(lower=0),
    "Cauchy": lambda alpha, beta: _make_student_kernel(1, alpha, beta),
    "HalfCauchy": lambda beta: _make_student_kernel(1, 0, beta)._replace(lower=0),
    "Laplace": lambda mu, b: PriorKernel(mu, b, absolute=1),
    "Uniform": lambda lower, upper: PriorKernel(lower, upper - lower, lower=lower, upper=upper),
    "Exponential": lambda lam: PriorKernel(0, 1 / lam, absolute=1, lower=0),
    "Gamma": lambda alpha, beta: PriorKernel(0, 1 / beta, absolute=1, log=alpha - 1, lower=0),
    "InverseGamma": lambda alpha, beta: PriorKernel(0, beta, log=-alpha - 1, reciprocal=1, lower=0),
    "LogNormal": lambda mu, sigma: PriorKernel(
        0, np.exp(mu), log=-1, log_square=0.5 / sigma**2, lower=0
    ),
    "Beta": lambda alpha, beta: PriorKernel(
        log=alpha - 1, log_complement=beta - 1, lower=0, upper=1
    ),
    "Correlation": lambda alpha: PriorKernel(
        -1, 2, log=alpha - 1, log_complement=alpha - 1, lower=-1, upper=1
    ),
    "Fixed": lambda value: PriorKernel(value, lower=value, upper=value),
}


def _get_scipy_distribution(kernel: PriorKernel) -> Any:
    """The SciPy distribution of z, before the support cuts it."""
    if kernel.square:
        return stats.norm()
    if kernel.log1p_square:
        return stats.t(2 * kernel.log1p_square - 1, scale=(2 * kernel.log1p_square - 1) ** -0.5)
    if kernel.log_square:
        return stats.lognorm((2 * kernel.log_square) ** -0.5)
    if kernel.reciprocal:
        return stats.invgamma(-kernel.log - 1)
    if kernel.absolute:
        return stats.laplace() if kernel.lower < 0 else stats.gamma(kernel.log + 1)
    return stats.beta(kernel.log + 1, kernel.log_complement + 1)


@dataclass(frozen=True)
class Prior:
    """A distribution from `PRIOR_KERNELS`, by name and arguments, or any other by its `density`."""

    distribution: str
    arguments: tuple[tuple[str, float], ...]
    density: TabulatedDensity | None = None

    @classmethod
    def from_density(cls, density: TabulatedDensity) -> Prior:
        """Its arguments are the median, and the SD of a normal with the same quartiles."""
        first, median, third = density.quantile(np.array([0.25, 0.5, 0.75])).tolist()
        return cls("Tabulated", (("location", median), ("scale", (third - first) / 1.349)), density)

    @classmethod
    def from_arguments(cls, distribution: str, **arguments: float) -> Prior:
        return cls(distribution, tuple((name, float(v)) for name, v in arguments.items()))

    @property
    def kernel(self) -> PriorKernel:
        if density := self.density:
            return PriorKernel(
                location=dict(self.arguments)["location"],
                scale=dict(self.arguments)["scale"],
                lower=density.coordinates.lower,
                upper=density.coordinates.upper,
                densities=((None, density),),
            )
        return PRIOR_KERNELS[self.distribution](**dict(self.arguments))

    def quantile(self, probability: np.ndarray) -> np.ndarray:
        if self.density:
            return self.density.quantile(probability)
        kernel = self.kernel
        ends = (np.array([kernel.lower, kernel.upper]) - kernel.location) / kernel.scale
        standard = _get_scipy_distribution(kernel)
        # The smaller tail has the higher relative precision.
        tail, inverse = (standard.sf, standard.isf) if ends[0] > 0 else (standard.cdf, standard.ppf)
        low, high = tail(ends)
        return kernel.location + kernel.scale * inverse(low + probability * (high - low))

    def __str__(self) -> str:
        if self.density:
            return self.density.label
        return f"{self.distribution}({', '.join(f'{v:.3g}' for _, v in self.arguments)})"


def make_vague_lognormal_prior(median: float) -> Prior:
    """A vague prior for a positive parameter, with 95% within a factor of 130 of `median`."""
    return Prior.from_arguments("LogNormal", mu=np.log(median), sigma=2.5)


def stack_priors(priors: Sequence[Prior]) -> PriorKernel:
    """One `PriorKernel` of vectors."""
    table = np.array([prior.kernel[:-1] for prior in priors], float)
    vectors = np.ascontiguousarray(table.reshape(-1, len(PriorKernel._fields) - 1).T)
    densities = tuple((index, prior.density) for index, prior in enumerate(priors) if prior.density)
    return PriorKernel(*vectors)._replace(densities=densities or None)
