"""The log posterior density in the sampler's coordinates, written once for every backend."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from bayesimp.data.table import deduplicate_rows
from bayesimp.factors.penalties import compute_penalties
from bayesimp.factors.rows import RowData
from bayesimp.families.priors import prior_logp, stack_priors
from bayesimp.inference.constrained_position import ConstrainedPosition
from bayesimp.inference.enumeration import EnumerationTable
from bayesimp.inference.factor_groups import group_factors
from bayesimp.inference.latent_rows import GibbsInput, InputKey, LatentRows, SamplerState
from bayesimp.inference.row_chunks import RowChunk, split_blocks
from bayesimp.inference.state_layout import StateLayout
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.inference.update_blocks import expand_mask_to_clusters, sort_rows_by_block
from bayesimp.numerics.namespace import (
    NUMPY,
    Array,
    ArrayNamespace,
    Increment,
    build_block_diagonal,
    group_products,
)

# With about this many rows in a chunk, its arrays stay in cache until its gradient has read them.
CHUNK_ROWS = 8_000


def _select_informative_rows(layout: StateLayout) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows that inform the fit, marginalized blocks last, and each row's count."""
    strategies = layout.strategies
    table = layout.table
    is_informative = np.zeros(len(table), bool)
    for factor in layout.joint.factors:
        is_informative |= strategies.get_likelihood_mask(factor.name)
        for term in factor.effects:
            is_informative[term.clusters.first] = True
    is_informative = expand_mask_to_clusters(
        table, is_informative, table.visits.subject if table.visits else None
    )
    is_unique = strategies.get_row_mask(ImputationStrategy.LATENT, ImputationStrategy.GIBBS) | bool(
        table.groups
    )
    rows, repeats = deduplicate_rows(
        table.values.values(), np.flatnonzero(is_informative), is_unique
    )
    counts = np.zeros(len(table))
    counts[rows] = repeats
    is_marginalized = strategies.get_marginalized_block_mask()
    return sort_rows_by_block(table, rows, np.where(is_marginalized, strategies.blocks, -1)), counts


class JointDensity:
    """Evaluates every factor on a table in which each marginalized block has one copy for each
    combination of its levels. If `is_chunked`, it evaluates one chunk of rows after another."""

    def __init__(self, layout: StateLayout, is_chunked: bool = True) -> None:
        self.layout = layout
        strategies = layout.strategies
        rows, row_counts = _select_informative_rows(layout)
        self._enumeration = enumeration = EnumerationTable(layout.joint, strategies, rows)
        masks = {name: strategies.get_likelihood_mask(name) for name in layout.joint.by_name}
        chunk_count = max(round(len(enumeration.source_rows) / CHUNK_ROWS), 1) if is_chunked else 1
        self._chunks = [
            RowChunk(strategies, enumeration, blocks, row_counts, masks)
            for blocks in split_blocks(strategies, enumeration, chunk_count)
        ]
        self.groups = group_factors(layout.joint, layout.strategies)
        self.parameter_groups = np.empty(layout.joint.size, int)
        for index, group in enumerate(self.groups):
            for factor in group.factors:
                self.parameter_groups[factor.span] = index

    @property
    def component_rows(self) -> np.ndarray:
        """For each component of `compute_logp`, a table row of its block or cluster, or -1."""
        layout = self.layout
        coordinate_rows = np.r_[np.full(layout.joint.size, -1), layout.rows]
        return np.concatenate(
            [
                np.full(len(self.groups), -1),
                coordinate_rows[layout.transform.indices],
                *(chunk.component_rows for chunk in self._chunks),
            ]
        )

    @property
    def design_cell_count(self) -> int:
        """The number of expressions times the number of rows, as a measure of one step's work."""
        terms = {term for each in self.layout.joint.plan.conditionals for term in each.terms}
        return (1 + len(terms)) * len(self._enumeration.source_rows)

    @cached_property
    def _gibbs_inputs(self) -> dict[InputKey, GibbsInput]:
        requested: dict[InputKey, GibbsInput] = {}
        if self.layout.strategies.get_masks(ImputationStrategy.GIBBS):
            with np.errstate(all="ignore"):
                self._compute_terms(NUMPY, np.zeros(self.layout.size), {}, requested)
        return requested

    def create_inputs(self) -> list[np.ndarray]:
        """The data vectors that Gibbs updates change, at their initial values."""
        return [record.initial_values.copy() for record in self._gibbs_inputs.values()]

    def update_inputs(
        self, inputs: Sequence[Array], select_rows: Callable[[np.ndarray], RowData]
    ) -> None:
        """Recompute `inputs` in place, from the current values of the rows."""
        selections: dict[bytes, RowData] = {}
        for record, values in zip(self._gibbs_inputs.values(), inputs, strict=True):
            key = record.table_rows.tobytes()
            if key not in selections:
                selections[key] = select_rows(record.table_rows)
            values[record.indices] = selections[key].evaluate_term(record.expression)

    def compute_logp(
        self, xp: ArrayNamespace, position: Array, inputs: Sequence[Array]
    ) -> tuple[Array, Array]:
        """The log density, and two overlapping partitions of its terms as the components.

        First come the terms that depend on the parameters of each of `groups`. The log Jacobian of
        each bounded coordinate follows, and then the log likelihood of each row or block.
        """
        keyed_inputs = dict(zip(self._gibbs_inputs, inputs, strict=True))
        return self._compute_terms(xp, position, keyed_inputs, {})

    def _compute_terms(
        self,
        xp: ArrayNamespace,
        position: Array,
        inputs: Mapping[InputKey, Array],
        requested_inputs: dict[InputKey, GibbsInput],
    ) -> tuple[Array, Array]:
        layout = self.layout
        point = ConstrainedPosition(layout, xp, position)
        state, effect_jacobians = layout.compute_state(xp, point.constrained)
        (log_jacobian,) = xp.materialize(point.log_jacobian)
        split = int(layout.transform.indices.searchsorted(layout.joint.size))
        increments: list[Increment] = [
            *self._compute_priors(xp, point.unconstrained, point.constrained),
            (self.parameter_groups[layout.transform.indices[:split]], log_jacobian[..., :split]),
        ]
        effect_groups = [
            self.parameter_groups[factor.span.start]
            for factor in layout.joint.factors
            for _ in factor.effects
        ]
        increments += zip(map(int, effect_groups), effect_jacobians, strict=True)
        group_priors = xp.scatter_add(len(self.groups), increments)
        logp = xp.create_accumulator(1)
        logp.add_values(0, group_priors)
        logp.add_values(0, log_jacobian[..., split:])
        start = len(self.groups) + len(layout.transform.indices)
        row_count = sum(len(chunk.component_rows) for chunk in self._chunks)
        components = xp.create_accumulator(start + row_count)
        components.add_values(slice(len(self.groups)), group_priors)
        components.add_values(slice(len(self.groups), start), log_jacobian)
        gibbs_masks = layout.strategies.get_masks(ImputationStrategy.GIBBS)
        sampler_state = SamplerState(
            xp, point.locate_latent_cells(), gibbs_masks, inputs, requested_inputs
        )
        for chunk_index, chunk in enumerate(self._chunks):
            data = self._enumeration.expand_rows(layout.initialization.columns, chunk.span)
            rows = LatentRows(sampler_state, data, (chunk_index,))
            likelihoods = []
            for group_index, group in enumerate(self.groups):
                likelihoods.append(chunk.compute_likelihood(group, state, rows))
                total = xp.scatter_add(1, [(0, likelihoods[-1])])
                components.add_values(group_index, total)
                logp.add_values(0, total)
            stop = start + len(chunk.component_rows)
            for _, values in group_products(likelihoods):
                components.add_values(slice(start, stop), values)
            start = stop
        return logp.get_sum(), components.get_sum()

    def _compute_priors(
        self, xp: ArrayNamespace, unconstrained: Array, constrained: Array
    ) -> Iterator[Increment]:
        """Log prior densities, with the indices of their groups."""
        joint = self.layout.joint
        to_prior = build_block_diagonal(factor.to_prior for factor in joint.factors)
        priors = stack_priors(
            [p.prior for each in joint.plan.conditionals for p in each.parameters]
        )
        values = xp.multiply_matrix(to_prior, constrained[..., : joint.size])
        (prior,) = xp.materialize(prior_logp(xp, values, priors))
        yield self.parameter_groups, prior
        for index, group in enumerate(self.groups):
            for factor in group.factors:
                for penalty in compute_penalties(xp, factor, unconstrained[..., factor.span]):
                    yield index, penalty
