"""The posterior of a joint model's markers and hazards, given each of many completed data sets.

Shared random effects leave no closed form for its mode, so it is sampled. The density is compiled
once, with the imputed cells as inputs, in coordinates that standardize it for one pilot data set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched

import numpy as np

from bayesimp.errors import SamplingError
from bayesimp.factors.centering import compute_centering_offsets
from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.rows import Columns, RowView
from bayesimp.inference.adaptation import adapt_batch_hmc_step_size
from bayesimp.inference.backends import compile_density
from bayesimp.inference.backends.interface import Evaluation, LogDensity, Program
from bayesimp.inference.density import JointDensity
from bayesimp.inference.kernels.batch_hmc import BatchHMCKernel
from bayesimp.inference.state_layout import StateLayout
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.numerics.namespace import NUMPY

WARMUP_CHAINS = 4
WARMUP_STEPS = 24
INITIAL_STEP_SIZE = 0.25
# The start is nearly a draw. After a shift that doubles a marker's residual SD, half as many steps
# left errors of up to 0.2 posterior SDs.
STEPS_PER_DATA_SET = 8
MIN_ACCEPTANCE_RATE = 0.4
# This many data sets take each step together, which shares the interpreter's overhead.
CHAINS_PER_STEP = 16

type Inputs = Sequence[np.ndarray]


def list_linked_factors(joint: JointModel) -> list[Factor]:
    """The hazards that read a marker, and those markers."""
    markers = {association.marker for association in joint.plan.associations}
    return [factor for factor in joint.factors if factor.marker_hazard or factor.name in markers]


def select_data_sets(columns: Columns, index: int | np.ndarray) -> dict[str, np.ndarray]:
    return {name: values[index] if values.ndim > 1 else values for name, values in columns.items()}


class _CachedDensity:
    """The log density and the gradient of a batch of positions, from one evaluation of each.

    `inputs` has the density's inputs for each position, or is empty if all share the current ones.
    """

    def __init__(self, density: LogDensity, inputs: Sequence[Inputs]) -> None:
        self._density = density
        self._inputs = inputs
        self._positions: np.ndarray | None = None
        self._evaluations: list[Evaluation] = []

    def _evaluate_positions(self, positions: np.ndarray) -> list[Evaluation]:
        if positions is not self._positions:
            self._positions = positions
            self._evaluations = []
            for index, position in enumerate(positions):
                if self._inputs:
                    self._density.set_inputs(self._inputs[index])
                self._evaluations.append(self._density.evaluate(position))
        return self._evaluations

    def compute_logp(self, positions: np.ndarray) -> np.ndarray:
        return np.array([each.logp for each in self._evaluate_positions(positions)])

    def compute_gradient(self, positions: np.ndarray) -> np.ndarray:
        return np.array([each.gradient for each in self._evaluate_positions(positions)])


def _create_kernel(
    density: LogDensity, step_size: float, inputs: Sequence[Inputs] = ()
) -> BatchHMCKernel:
    cached = _CachedDensity(density, inputs)
    return BatchHMCKernel(cached.compute_logp, cached.compute_gradient, np.ones(1), step_size)


class LinkedFactorPosterior:
    """The factors of `list_linked_factors`, standardized for the completed `pilot_columns`.

    `parameter_indices` and `effect_indices` locate their unknowns in the state of `joint`.
    """

    def __init__(self, joint: JointModel, pilot_columns: Mapping[str, np.ndarray]) -> None:
        factors = list_linked_factors(joint)
        indices = np.arange(joint.state_size)
        self.parameter_indices = np.concatenate([indices[factor.span] for factor in factors])
        self.effect_indices = np.concatenate(
            [indices[term.span] for factor in factors for term in factor.effects]
        )
        conditionals = tuple(factor.conditional for factor in factors)
        table = joint.table
        completed_table = replace(
            table,
            columns={name: replace(each, recording=None) for name, each in table.columns.items()},
            values=pilot_columns,
            censoring_limits={},
            rules={},
        )
        layout = StateLayout(
            JointModel(replace(joint.plan, conditionals=conditionals), completed_table)
        )
        # To the density, a cell that changes between data sets is like one that Gibbs updates do.
        input_codes = {
            name: np.isnan(values) * np.int8(ImputationStrategy.GIBBS)
            for name, values in table.values.items()
        }
        layout.strategies = replace(layout.strategies, codes=input_codes)
        self._layout = layout
        self._target = JointDensity(layout)
        self._step_size = INITIAL_STEP_SIZE

    def standardize_draws(
        self, unconstrained: np.ndarray, state: np.ndarray, columns: Columns
    ) -> np.ndarray:
        """The position of each draw, from the whole model's parameters, state and `columns`.

        A cluster's effects are an affine function of its coordinates, given the parameters and the
        coarser groups. Unit steps in those coordinates give the function's matrix.
        """
        layout = self._layout
        size = layout.joint.size
        origin = layout.to_unconstrained(np.zeros(size))
        whitening = (layout.to_unconstrained(np.eye(size)) - origin).T
        positions = np.zeros((len(state), layout.size))
        offsets = unconstrained[:, self.parameter_indices] - origin
        positions[:, :size] = np.linalg.solve(whitening, offsets.T).T
        parameters = state[:, self.parameter_indices]
        centering_offsets = compute_centering_offsets(layout.joint, parameters, columns)
        targets = np.hstack([parameters, state[:, self.effect_indices] + centering_offsets])

        def compute_state(points: np.ndarray) -> np.ndarray:
            constrained = layout.transform.constrain_values(layout.unwhiten_position(NUMPY, points))
            return layout.compute_state(NUMPY, constrained)[0]

        for term in (term for factor in layout.joint.factors for term in factor.effects):
            indices = np.arange(layout.size)[term.span].reshape(term.size, -1).T
            at_origin = compute_state(positions)[:, indices]
            steps = [np.isin(np.arange(layout.size), column) for column in indices.T]
            slopes = [compute_state(positions + step)[:, indices] - at_origin for step in steps]
            residuals = targets[:, indices] - at_origin
            solution = np.linalg.solve(np.stack(slopes, axis=-1), residuals[..., None])
            positions[:, indices] = solution[..., 0]
        return positions

    @cached_property
    def _program(self) -> Program:
        inputs = self._target.create_inputs()
        return compile_density(self._target.compute_logp, self._layout.size, inputs, "cpu")

    def warm_up(self, rng: np.random.Generator) -> None:
        """Compile the density, and adapt the step size to the pilot data set."""
        kernel = _create_kernel(self._program.create_density(), self._step_size)
        step_sizes = []
        with np.errstate(all="ignore"):
            state = kernel.create_state(rng.standard_normal((WARMUP_CHAINS, self._layout.size)))
            for _ in range(WARMUP_STEPS):
                state, info = kernel.step(rng, state)
                kernel = adapt_batch_hmc_step_size(kernel, info.acceptance_rate)
                step_sizes.append(kernel.step_size)
        self._step_size = float(np.median(step_sizes[WARMUP_STEPS // 2 :]))

    def draw_parameters(
        self, rng: np.random.Generator, columns: Columns, positions: np.ndarray
    ) -> np.ndarray:
        """Unconstrained parameters for each data set of `columns`, by HMC from `positions`."""
        density = self._program.create_density()
        final_positions = []
        acceptance_rates = []
        with np.errstate(all="ignore"):
            for indices in batched(range(len(positions)), CHAINS_PER_STEP, strict=False):
                inputs = [self._compute_inputs(select_data_sets(columns, i)) for i in indices]
                kernel = _create_kernel(density, self._step_size, inputs)
                state = kernel.create_state(positions[list(indices)])
                for _ in range(STEPS_PER_DATA_SET):
                    state, info = kernel.step(rng, state)
                    acceptance_rates += [info.acceptance_rate] * len(indices)
                final_positions.append(state.position)
        standard_error = 0.5 / np.sqrt(len(acceptance_rates))
        if (rate := np.mean(acceptance_rates)) < MIN_ACCEPTANCE_RATE - 2 * standard_error:
            raise SamplingError(
                f"On the shifted data, the joint model's sampler accepts only {rate:.0%} of its "
                "steps. Use a smaller delta, or a narrower prior for it."
            )
        return self._layout.to_unconstrained(np.concatenate(final_positions))

    def _compute_inputs(self, columns: Columns) -> Inputs:
        inputs = self._target.create_inputs()
        self._target.update_inputs(inputs, partial(RowView, columns))
        return inputs
