"""The density of the known cells of some rows, with their missing cells integrated out."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from itertools import batched

import numpy as np
from scipy.stats import qmc

from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import Columns
from bayesimp.inference.compiled_batch import BatchFunction
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.ancestral import AncestralSampler, LogisticProposal
from bayesimp.inference.kernels.full_conditional import MarkovBlanketDensity
from bayesimp.inference.kernels.interface import ImputationState
from bayesimp.inference.strategies import ImputationStrategy, StrategyMap
from bayesimp.inference.update_blocks import UpdateBlock
from bayesimp.numerics.namespace import Array, Increment

MIN_DRAWS = 16
PILOT_DRAWS = 64
MAX_DRAWS = 1024
# The effective number of importance draws to reach for each block.
TARGET_ESS = 40
SUMMED_CHUNK_SIZE = 8


class MarginalLikelihoodEstimator:
    """Importance sampling, with the Gibbs cells of `strategies` drawn from their own factors.

    The density is that of the factors that read those cells or the columns `names`, in `blocks`.
    """

    def __init__(
        self,
        joint: JointModel,
        strategies: StrategyMap,
        names: Collection[str],
        blocks: UpdateBlock,
    ) -> None:
        table = joint.table
        masks = strategies.get_masks(ImputationStrategy.GIBBS)
        assert not strategies.equations
        self.blocks = blocks
        self.missing_masks = masks
        self.draw_count = MIN_DRAWS if masks else 1
        self._samplers = ImputationSampler(joint, strategies).build_ancestral_samplers(
            masks, uses_inverse_cdf=True
        )
        self._density = MarkovBlanketDensity(
            joint, strategies, [*names, *masks], blocks.rows, proposed_masks=masks
        )
        self._censoring_bounds = {
            joint.by_name[name]: strategies.get_bounds(joint.by_name[name], blocks.rows)
            for name in masks.keys() & strategies.limits.keys()
        }
        # Rows that share no missing cell are averaged separately, which has a far lower variance.
        self._is_row_level = table.visits is None and masks.keys().isdisjoint(
            table.measurement_levels
        )
        self._can_adapt = self._is_row_level or table.episodes is not None
        self._row_count = len(table)
        self._proposals: dict[AncestralSampler, LogisticProposal] = {}
        self._reset_compilation()

    def _reset_compilation(self) -> None:
        """The compiled code holds the proposals. A single evaluation would not repay it."""
        self._draw_batch_weights: Callable[..., np.ndarray] = self._draw_log_weight
        if self._samplers:
            self._draw_batch_weights = BatchFunction(
                self._draw_log_weight, len(self.blocks.rows), PILOT_DRAWS
            )

    def adapt_proposals(self, columns: Columns) -> None:
        """Center half the draws of each continuous cell on its imputations in `columns`.

        The row's other cells may confine it to a region to which its own factor gives little mass.
        """
        for sampler in self._samplers if self._can_adapt else []:
            factor = sampler.factor
            if not factor.distribution.is_discrete:
                cells = columns[factor.name][:, sampler.block.cell_rows]
                transformed = factor.transform_response(cells)
                sd = np.maximum(transformed.std(axis=0), 1e-9 * factor.response.scale)
                self._proposals[sampler] = LogisticProposal(transformed.mean(axis=0), 0.7 * sd)
        self._reset_compilation()

    def calibrate_draw_count(self, parameters: np.ndarray, columns: Columns) -> None:
        """Set `draw_count` from a few posterior draws."""
        if not self.missing_masks:
            return
        self.draw_count = PILOT_DRAWS
        log_weights = self._iter_log_weights(0, ImputationState(parameters, columns))
        log_sum, log_square_sum = _compute_log_sum_exp(np.stack([w, 2 * w]) for w in log_weights)
        weight_variance = self.draw_count * np.exp(np.nan_to_num(log_square_sum - 2 * log_sum)) - 1
        required_count = TARGET_ESS * np.quantile(weight_variance.mean(axis=0), 0.9)
        self.draw_count = int(np.clip(required_count, MIN_DRAWS, MAX_DRAWS))

    def __call__(self, seed: int, parameters: np.ndarray, columns: Columns) -> np.ndarray:
        """The log density of each block. One `seed` gives the same random numbers."""
        log_weights = self._iter_log_weights(seed, ImputationState(parameters, columns))
        log_mean = _compute_log_sum_exp(log_weights) - np.log(self.draw_count)
        return self.blocks.sum_by_block(log_mean) if self._is_row_level else log_mean

    def _iter_log_weights(self, seed: int, state: ImputationState) -> Iterator[np.ndarray]:
        """The log importance weights of each draw."""
        state = state.copy_columns(self.missing_masks)
        rng = np.random.default_rng(seed)
        # Randomized quasi-Monte Carlo: Halton points, with a random shift for each cell.
        shifts = [rng.random(len(sampler.block.cell_rows)) for sampler in self._samplers]
        points = qmc.Halton(len(shifts), rng=0).random(self.draw_count) if shifts else [()]
        for point in points:
            uniforms = [(u + shift) % 1 for u, shift in zip(point, shifts, strict=True)]
            yield self._draw_batch_weights(None, state, *uniforms)

    def _draw_log_weight(self, _rng: None, state: ImputationState, *uniforms: Array) -> Array:
        """Overwrite the missing cells of `state`, given `uniforms` for each sampler."""
        log_ratios: list[Increment] = []
        for sampler, uniform in zip(self._samplers, uniforms, strict=True):
            if sampler in self._proposals:
                log_ratio = sampler.draw_defensive_mixture(uniform, self._proposals[sampler], state)
                log_ratios.append((sampler.block.cell_rows, log_ratio))
            else:
                sampler.draw_from_uniform(uniform, state)
        rows = state.select_rows(self.blocks.rows)
        log_weight = self._density.logp(state.parameters, rows)
        if log_ratios:
            log_ratio = rows.xp.scatter_add(self._row_count, log_ratios)
            log_weight = log_weight + log_ratio.take(self.blocks.rows, axis=-1)
        for factor, (lower, upper) in self._censoring_bounds.items():
            transformed = rows.evaluate_term(factor.response.expr)
            is_outside = (transformed < lower) | (transformed > upper)
            log_weight = np.where(is_outside, log_weight - 1e4, log_weight)
        return log_weight if self._is_row_level else self.blocks.sum_by_block(log_weight, rows.xp)


def _compute_log_sum_exp(terms: Iterable[np.ndarray]) -> np.ndarray:
    """The terms are scaled by their running maximum, at far less than the cost of `logaddexp`."""
    maximum = np.array(np.finfo(float).min)
    total = np.zeros(1)
    with np.errstate(all="ignore"):
        for chunk in batched(terms, SUMMED_CHUNK_SIZE, strict=False):
            previous = maximum
            maximum = reduce(np.maximum, chunk, maximum)
            total = total * np.exp(previous - maximum)
            for term in chunk:
                total += np.exp(term - maximum)
        return np.log(total) + maximum
