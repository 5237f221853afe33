"""The gamma and Poisson variates of a recorded sweep, on the device.

Each is recorded as an operation on uniform noise, whose first element seeds its sampler.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from bayesimp.inference.backends.native.variates import MAX_POISSON_MEAN
from bayesimp.numerics.namespace import Array

# From this mean on, a Poisson variate is drawn by rejection.
MIN_REJECTION_MEAN = 10.0
# Below that mean, a higher count has a probability under 1e-25.
MAX_INVERTED_COUNT = 60


def _create_key(noise: Array) -> Array:
    key_data = jax.lax.bitcast_convert_type(noise[0], np.uint32)
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def draw_log_gamma(noise: Array, shape: Array) -> Array:
    return jax.random.loggamma(_create_key(noise), shape, noise.shape)


def draw_poisson(noise: Array, mean: Array) -> Array:
    """JAX's own sampler works in single precision, which distorts large counts."""
    mean = jnp.broadcast_to(mean, noise.shape)
    is_valid = mean <= MAX_POISSON_MEAN
    is_large = is_valid & (mean >= MIN_REJECTION_MEAN)
    large_counts = _draw_by_rejection(
        jax.random.fold_in(_create_key(noise), 0), jnp.where(is_large, mean, MIN_REJECTION_MEAN)
    )
    counts = jnp.where(is_large, large_counts, _invert_poisson_cdf(noise, mean))
    return jnp.where(is_valid, counts, jnp.nan)


def _invert_poisson_cdf(probability: Array, mean: Array) -> Array:
    def add_term(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, mass, remainder = state
        remainder -= mass
        return count + (remainder > 0), mass * mean / (index + 1), remainder

    start = jnp.zeros_like(probability), jnp.exp(-mean), probability
    return jax.lax.fori_loop(0, MAX_INVERTED_COUNT, add_term, start)[0]


def _draw_by_rejection(key: Array, mean: Array) -> Array:
    """The transformed rejection method of Hörmann (1993), without its squeeze."""
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    a = -0.059 + 0.02483 * b
    inverse_alpha = 1.1239 + 1.1328 / (b - 3.4)

    def propose_counts(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, counts = state
        key, subkey = jax.random.split(key)
        u, v = jax.random.uniform(subkey, (2, *mean.shape))
        distance = jnp.minimum(u, 1 - u)
        proposed = jnp.floor((2 * a / distance + b) * (u - 0.5) + mean + 0.43)
        log_mass = proposed * jnp.log(mean) - mean - gammaln(proposed + 1)
        is_accepted = jnp.log(v * inverse_alpha / (a / distance**2 + b)) <= log_mass
        return key, jnp.where((counts < 0) & is_accepted, proposed, counts)

    start = key, jnp.full(mean.shape, -1.0)
    return jax.lax.while_loop(lambda state: (state[1] < 0).any(), propose_counts, start)[1]
