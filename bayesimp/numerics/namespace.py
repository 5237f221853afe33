"""The array operations that densities are written in.

A function that takes a namespace `xp` runs on NumPy arrays, and is differentiated and compiled by
the native, JAX and PyTensor backends. The last axis of an array indexes rows or parameters. Under
NumPy, further leading axes index draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import Any

import numpy as np
from scipy import sparse, special

type Array = Any  # a NumPy array, or a symbolic array of a backend
# Where to add values on the last axis. An integer index receives their sum.
type Index = slice | np.ndarray | int
type Increment = tuple[Index, Array]

ALL = slice(None)
# Represents infinity where a product with zero has to stay zero.
HUGE = 1e100
# The number of products that one pass over the rows adds to a linear combination.
PRODUCTS_PER_PASS = 4


class ArrayNamespace(ABC):
    """Elementwise functions from the modules `general` and `special`, and structural operations."""

    is_traced = False  # leading axes are unrolled in the compiled code
    is_dense = False  # whole columns cost less than separate products for their latent cells

    def __init__(self, general: Any, special: Any) -> None:
        self.add = general.add
        self.multiply = general.multiply
        self.power = general.power
        self.abs = general.abs
        self.exp = general.exp
        self.expm1 = general.expm1
        self.log = general.log
        self.log1p = general.log1p
        self.sinh = general.sinh
        self.arcsinh = general.arcsinh
        self.maximum = general.maximum
        self.equal = general.equal
        self.where = general.where
        self.arange = general.arange
        self.gammaln = special.gammaln
        self.erfc = special.erfc
        self.gammainc = special.gammainc
        self.gammaincc = special.gammaincc
        self.betainc = special.betainc

    @abstractmethod
    def stop_gradient(self, array: Array) -> Array:
        """Return `array` as a constant for differentiation."""

    @abstractmethod
    def stack_predictors(self, arrays: Sequence[Array]) -> Array:
        """Broadcast `arrays` and stack them on a new axis before the last."""

    @abstractmethod
    def scatter_add(self, size: int, increments: Sequence[Increment]) -> Array:
        """Return a vector of `size` zeros with each of `increments` added at its index."""

    @abstractmethod
    def segment_max(self, vector: Array, starts: np.ndarray, segments: np.ndarray) -> Array:
        """Return the maximum of each run of `vector`, without a gradient.

        `starts` is the first index of each run, and `segments` the run of each element.
        """

    @abstractmethod
    def multiply_matrix(self, matrix: np.ndarray | sparse.sparray, vector: Array) -> Array:
        """Return the product of a constant `matrix` and the last axis of `vector`."""

    def create_accumulator(self, size: int) -> Accumulator:
        return Accumulator(self, size)

    def segment_sum(self, vector: Array, starts: np.ndarray, segments: np.ndarray) -> Array:
        """Return the sum of each run of `vector`. The arguments are those of `segment_max`."""
        return self.scatter_add(len(starts), [(segments, vector)])

    def select(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        """One of two finite values, by a `condition` of 0s and 1s."""
        return condition * if_true + (1 - condition) * if_false

    def gather(self, array: Array, indices: np.ndarray) -> Array:
        return array[..., indices]

    def materialize(self, *arrays: Array) -> tuple[Array, ...]:
        """Compute `arrays` of one length together. This ends a compile unit of a lazy backend."""
        return arrays


class Accumulator:
    """`scatter_add` with one increment at a time, which a lazy backend then computes at once."""

    def __init__(self, xp: ArrayNamespace, size: int) -> None:
        self._xp = xp
        self._size = size
        self._increments: list[Increment] = []

    def add_values(self, index: Index, values: Array) -> None:
        self._increments.append((index, values))

    def get_sum(self) -> Array:
        """The vector, to which nothing more may be added."""
        return self._xp.scatter_add(self._size, self._increments)


class NumpyNamespace(ArrayNamespace):
    """Immediate evaluation, with any number of leading axes."""

    def stop_gradient(self, array: Array) -> Array:
        return array

    def stack_predictors(self, arrays: Sequence[Array]) -> Array:
        if len(arrays) == 1:
            return arrays[0][..., None, :]
        return np.stack(np.broadcast_arrays(*arrays), axis=-2)

    def scatter_add(self, size: int, increments: Sequence[Increment]) -> Array:
        batch_shape = np.broadcast_shapes(*(np.shape(values)[:-1] for _, values in increments))
        total = np.zeros((*batch_shape, size))
        for index, values in increments:
            if isinstance(index, np.ndarray):
                np.add.at(total.T, index, np.broadcast_to(values, (*batch_shape, len(index))).T)
            else:
                total[..., index] += values if isinstance(index, slice) else values.sum(axis=-1)
        return total

    def segment_max(self, vector: Array, starts: np.ndarray, segments: np.ndarray) -> Array:
        return np.maximum.reduceat(vector, starts, axis=-1)

    def segment_sum(self, vector: Array, starts: np.ndarray, segments: np.ndarray) -> Array:
        return np.add.reduceat(vector, starts, axis=-1)

    def multiply_matrix(self, matrix: np.ndarray | sparse.sparray, vector: Array) -> Array:
        *batch_shape, size = vector.shape
        product = matrix @ vector.reshape(int(np.prod(batch_shape)), size).T
        return product.T.reshape(*batch_shape, matrix.shape[0])

    def gather(self, array: Array, indices: np.ndarray) -> Array:
        return array.take(indices, axis=-1)


class DifferentiableNamespace(ArrayNamespace):
    """What the backends with automatic differentiation share. Their vectors have no batch axes."""

    def __init__(self, general: Any, special: Any) -> None:
        super().__init__(general, special)
        self._where = self.where
        self.where = self._select_branch
        self._power = self.power
        self.power = self._raise_to_power
        self.gammainc = self._difference_in_shapes(self.gammainc)
        self.gammaincc = self._difference_in_shapes(self.gammaincc)
        self.betainc = self._difference_in_shapes(self.betainc)

    def multiply_matrix(self, matrix: np.ndarray | sparse.sparray, vector: Array) -> Array:
        if isinstance(matrix, np.ndarray):
            used = np.flatnonzero(matrix.any(axis=0))
            products = [vector[..., index, None] * matrix[:, index] for index in used]
            return self.scatter_add(len(matrix), group_products(products))
        entries = sparse.coo_array(matrix)
        # In the order of the diagonals, consecutive additions go to different addresses.
        order = np.argsort(entries.col - entries.row, kind="stable")
        values = entries.data[order] * self.gather(vector, entries.col[order])
        return self.scatter_add(matrix.shape[0], [(entries.row[order], values)])

    def _select_branch(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        if isinstance(condition, bool | np.bool_):
            return if_true if condition else if_false
        return self._where(condition, if_true, if_false)

    def _raise_to_power(self, base: Array, exponent: Array) -> Array:
        """A power whose gradient is finite where `base` is 0."""
        is_zero = self.equal(base, 0)
        return self.where(is_zero, 0.0, self._power(self.where(is_zero, 1.0, base), exponent))

    def _difference_in_shapes(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """Give an incomplete gamma or beta function central differences in its shape arguments."""

        def evaluate_function(*arguments: Array) -> Array:
            *shapes, x = arguments
            fixed_shapes = [self.stop_gradient(shape) for shape in shapes]
            total = function(*fixed_shapes, x)
            for index, (shape, value) in enumerate(zip(shapes, fixed_shapes, strict=True)):
                if isinstance(shape, int | float | np.ndarray):
                    continue
                step = 1e-5 * value / (1 + value) ** 0.5
                before = fixed_shapes[:index]
                after = [*fixed_shapes[index + 1 :], self.stop_gradient(x)]
                difference = function(*before, value + step, *after)
                difference = difference - function(*before, value - step, *after)
                total = total + (shape - value) * (difference / (2 * step))
            return total

        return evaluate_function


NUMPY = NumpyNamespace(np, special)


def build_block_diagonal(blocks: Iterable[np.ndarray]) -> sparse.csr_array:
    return sparse.block_diag([sparse.coo_array(block) for block in blocks], format="csr")


def group_products(products: Sequence[Array]) -> list[Increment]:
    """Split a sum into increments of bounded length, so that all sums share compile units."""
    groups = batched(products, PRODUCTS_PER_PASS, strict=False)
    return [(ALL, sum(others, first)) for first, *others in groups]


def log_sigmoid(xp: ArrayNamespace, x: Array) -> Array:
    """log(1 / (1 + exp(-x))), with one exponential that the gradient shares."""
    is_negative = x < 0
    return xp.where(is_negative, x, 0.0) - xp.log(1 + xp.exp(xp.where(is_negative, x, -x)))
