"""Scalar expressions for one iteration of a loop, and their reverse-mode derivatives."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

# These numbers are written into the code. Any other is an argument of the compiled unit.
LITERALS = (0.0, 1.0, -1.0, 2.0, 0.5, -0.5)
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal")

type Addressing = Literal["scalar", "contiguous", "indexed"]


@dataclass(eq=False, slots=True)
class Buffer:
    """A vector of doubles: the constant `data`, or else workspace that each executable allocates.

    A buffer that `is_active` depends on the position, and has an adjoint.
    """

    size: int
    data: np.ndarray | None = None
    is_active: bool = False


class View(NamedTuple):
    """`size` elements of a buffer: consecutive from `offset`, or at `offset + indices`."""

    buffer: Buffer
    offset: int
    size: int
    indices: np.ndarray | None = None

    @property
    def addressing(self) -> Addressing:
        if self.indices is not None:
            return "indexed"
        return "scalar" if self.size == 1 else "contiguous"

    def select_elements(self, index: slice | np.ndarray | int) -> View:
        """The view of the elements at `index`, with the cheapest addressing that fits."""
        if self.indices is not None:
            selected = np.atleast_1d(self.indices[index])
        elif isinstance(index, slice):
            start, stop, step = index.indices(self.size)
            if step == 1:
                return View(self.buffer, self.offset + start, max(stop - start, 0))
            selected = np.arange(start, stop, step)
        else:
            selected = np.atleast_1d(index)
            if len(selected) and not (selected.min() >= 0 and selected.max() < self.size):
                raise IndexError(f"An index is outside a vector of size {self.size}.")
        first = int(selected[0]) if len(selected) else 0
        has_run_length = not len(selected) or selected[-1] - first == len(selected) - 1
        if has_run_length and (np.diff(selected) == 1).all():
            return View(self.buffer, self.offset + first, len(selected))
        return View(
            self.buffer, self.offset, len(selected), np.ascontiguousarray(selected, np.int32)
        )


@dataclass(eq=False, slots=True)
class Node:
    """An operation on `arguments`, a "load" of `view`, or a "literal" `value`.

    `size` is the number of iterations that give it a value, and is 1 if it is loop invariant.
    """

    operation: str
    arguments: tuple[Node, ...] = ()
    size: int = 1
    is_active: bool = False
    view: View | None = None
    value: float | None = None

    def __add__(self, other: Node | float) -> Node:
        return apply_operation("add", self, other)

    def __sub__(self, other: Node | float) -> Node:
        return apply_operation("subtract", self, other)

    def __mul__(self, other: Node | float) -> Node:
        return apply_operation("multiply", self, other)

    def __truediv__(self, other: Node | float) -> Node:
        return apply_operation("divide", self, other)

    def __neg__(self) -> Node:
        return apply_operation("negative", self)


def load_view(view: View) -> Node:
    return Node("load", size=view.size, is_active=view.buffer.is_active, view=view)


def load_constant(values: np.ndarray) -> Node:
    data = np.ascontiguousarray(values, dtype=np.float64)
    return load_view(View(Buffer(len(data), data), 0, len(data)))


def as_node(value: Node | float) -> Node:
    if isinstance(value, Node):
        return value
    if value in LITERALS:
        return Node("literal", value=float(value))
    return load_constant(np.array([value]))


def broadcast_sizes(sizes: Iterable[int]) -> int:
    lengths = set(sizes) - {1}
    if len(lengths) > 1:
        raise ValueError(f"Vectors of sizes {sorted(lengths)} do not broadcast.")
    return lengths.pop() if lengths else 1


def apply_operation(operation: str, *operands: Node | float) -> Node:
    """Build the node of a NumPy or SciPy ufunc by its name, or of "where" or "stop_gradient"."""
    arguments = tuple(map(as_node, operands))
    left = arguments[0]
    right = arguments[-1]
    match operation, left.value, right.value:
        case ("add", 0.0, _) | ("multiply", 1.0, _):
            return right
        case ("add" | "subtract", _, 0.0) | ("multiply" | "divide" | "power", _, 1.0):
            return left
        case "power", _, 2.0:
            return left * left
        case "power", _, 0.5:
            return apply_operation("sqrt", left)
        case "divide", _, _ if right.size == 1 and left.size != 1:
            return left * (ONE / right)
    is_differentiable = operation != "stop_gradient" and operation not in COMPARISONS
    is_active = is_differentiable and any(argument.is_active for argument in arguments)
    size = broadcast_sizes(argument.size for argument in arguments)
    return Node(operation, arguments, size, is_active)


ZERO = as_node(0.0)
ONE = as_node(1.0)


def sort_topologically(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """Every node that `roots` need, after its arguments. The search stops at `leaves`."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in roots]
    while stack:
        node, is_expanded = stack.pop()
        if node in ordered:
            continue
        if is_expanded or not node.arguments or node in leaves:
            ordered[node] = None
        else:
            stack.append((node, True))
            stack.extend((argument, False) for argument in node.arguments)
    return list(ordered)


def _exp(x: Node) -> Node:
    return apply_operation("exp", x)


def _log(x: Node) -> Node:
    return apply_operation("log", x)


def _gammaln(x: Node) -> Node:
    return apply_operation("gammaln", x)


def _compute_gamma_density(shape: Node, x: Node) -> Node:
    return _exp((shape - 1) * _log(x) - x - _gammaln(shape))


def _compute_beta_density(a: Node, b: Node, x: Node) -> Node:
    log_beta = _gammaln(a) + _gammaln(b) - _gammaln(a + b)
    return _exp((a - 1) * _log(x) + (b - 1) * apply_operation("log1p", -x) - log_beta)


# The partial derivative in each argument, from the result and the arguments. None marks the shapes
# of the incomplete gamma and beta functions, which `DifferentiableNamespace` holds constant.
PARTIAL_DERIVATIVES: Mapping[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda _, a, b: (ONE, ONE),
    "subtract": lambda _, a, b: (ONE, as_node(-1.0)),
    "negative": lambda _, a: (as_node(-1.0),),
    "multiply": lambda _, a, b: (b, a),
    "divide": lambda result, a, b: (ONE / b, -(result * (ONE / b))),
    "power": lambda result, a, b: (b * result / a, result * _log(a)),
    "sqrt": lambda result, _: (as_node(0.5) / result,),
    "absolute": lambda _, a: (apply_operation("where", apply_operation("less", a, 0), -1, 1),),
    "exp": lambda result, _: (result,),
    "expm1": lambda _, a: (_exp(a),),
    "log": lambda _, a: (ONE / a,),
    "log1p": lambda _, a: (ONE / (a + 1),),
    "sinh": lambda result, _: (apply_operation("sqrt", result * result + 1),),
    "arcsinh": lambda _, a: (ONE / apply_operation("sqrt", a * a + 1),),
    "erfc": lambda _, a: (_exp(-(a * a)) * (-2 / math.sqrt(math.pi)),),
    "gammaln": lambda _, a: (apply_operation("psi", a),),
    "gammainc": lambda _, shape, x: (None, _compute_gamma_density(shape, x)),
    "gammaincc": lambda _, shape, x: (None, -_compute_gamma_density(shape, x)),
    "betainc": lambda _, a, b, x: (None, None, _compute_beta_density(a, b, x)),
}


def _scale_adjoint(adjoint: Node, factor: Node) -> Node:
    """`adjoint * factor`, which stays 0 on a branch not taken even if `factor` is not finite."""
    if adjoint.operation == "where" and factor is not ONE:
        condition, if_true, if_false = adjoint.arguments
        if if_false is ZERO:
            return apply_operation("where", condition, _scale_adjoint(if_true, factor), ZERO)
        if if_true is ZERO:
            return apply_operation("where", condition, ZERO, _scale_adjoint(if_false, factor))
    return adjoint * factor


def _propagate_adjoint(node: Node, adjoint: Node) -> Iterator[tuple[Node, Node]]:
    """Each active argument of `node`, with what `node` adds to its adjoint."""
    if node.operation in ("where", "maximum"):
        *conditions, if_true, if_false = node.arguments
        (condition,) = conditions or [apply_operation("greater_equal", if_true, if_false)]
        if if_true.is_active:
            yield if_true, apply_operation("where", condition, adjoint, ZERO)
        if if_false.is_active:
            yield if_false, apply_operation("where", condition, ZERO, adjoint)
        return
    partials = PARTIAL_DERIVATIVES[node.operation](node, *node.arguments)
    for argument, partial in zip(node.arguments, partials, strict=True):
        if argument.is_active:
            assert partial is not None
            yield argument, _scale_adjoint(adjoint, partial)


def differentiate_nodes(seeds: Iterable[tuple[Node, Node]]) -> list[tuple[View, Node]]:
    """From results and their adjoints, what one iteration adds to each loaded view's adjoint."""
    adjoints: dict[Node, Node] = {}

    def add_adjoint(node: Node, increment: Node) -> None:
        adjoints[node] = adjoints[node] + increment if node in adjoints else increment

    for result, adjoint in seeds:
        add_adjoint(result, adjoint)
    increments = []
    for node in reversed(sort_topologically(adjoints)):
        if node not in adjoints:
            continue
        if node.view is not None:
            increments.append((node.view, adjoints[node]))
        else:
            for argument, increment in _propagate_adjoint(node, adjoints[node]):
                add_adjoint(argument, increment)
    return increments
