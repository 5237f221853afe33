"""Choosing a faster strategy than Gibbs updates, for the missing cells where one is safe."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import Columns, RowView
from bayesimp.formula.expression_analysis import Interval, is_monotone, strip_affine
from bayesimp.inference.settings import GibbsScope
from bayesimp.inference.strategies import ImputationStrategy, StrategyMap, union_masks
from bayesimp.inference.update_blocks import expand_mask_to_clusters, get_block_level
from bayesimp.planning.term_domains import compute_value_ranges

# A block with more states than this is not marginalized.
MAX_ENUMERATED_STATES = 256
# Nor may the sums make the table more than this many times longer, plus 4,000 rows.
MAX_ENUMERATION_RATIO = 8
# Nor may they couple more parameters than this, which would then share one Metropolis test.
MAX_COUPLED_PARAMETERS = 150
# Levels that move a predictor by more than this many noise SDs split a latent into separate modes.
MODE_SEPARATION_SDS = 3.5
# Up to this many columns or cells, a cell that needs Gibbs updates takes its row's other cells
# along. A sweep then costs more, but their joint update mixes faster.
MAX_JOINT_GIBBS_COLUMNS = 10
MAX_JOINT_GIBBS_CELLS = 300


def _iter_multimodal_cells(
    joint: JointModel, strategies: StrategyMap, ranges: Mapping[str, Interval], is_local: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Columns, each with rows in which its continuous missing cell may have several modes.

    The causes are a multimodal family, a scale that depends on the cell, a term that is not
    monotone, and a term in two such cells. A rule that restricts a cell has the same effect. If
    `is_local`, the predictors of a transformation are exempt: its floor or ceiling leaves the
    likelihood log-concave in them.
    """
    gibbs_masks = strategies.get_masks(ImputationStrategy.GIBBS)
    continuous = {
        column: mask
        for column, mask in gibbs_masks.items()
        if not joint.by_name[column].distribution.is_discrete
    }
    for equation in strategies.equations:
        yield from ((name, equation.rows) for name in equation.part_masks)
    for constraint in strategies.constraints:
        names = constraint.test.columns & continuous.keys()
        yield from ((name, constraint.rows & continuous[name]) for name in names)
    for factor in joint.factors:
        nonaffine_parts: dict[str, set] = {}
        for term in factor.conditional.terms:
            names = term.columns & continuous.keys()
            for name in names:
                nonaffine_parts.setdefault(name, set()).add(strip_affine(term, name))
            if len(names) > 1:
                mask = np.sum([continuous[name] for name in names], axis=0) > 1
                yield from ((name, mask) for name in names)
        columns = [
            name
            for terms in factor.conditional.further_terms
            for e, _ in terms
            for name in e.columns
            if not factor.conditional.time_effects  # those keep the likelihood log-concave
        ]
        if (family := factor.conditional.family).is_multimodal:
            columns += [factor.name, *(() if is_local and family.has_spline else factor.parents)]
        for name, (expression, *others) in nonaffine_parts.items():
            if others or not is_monotone(expression, name, ranges):
                columns.append(name)
        yield from ((name, continuous[name]) for name in columns if name in continuous)


def _iter_separated_cells(
    joint: JointModel, strategies: StrategyMap, parameters: np.ndarray, columns: Columns
) -> Iterator[tuple[str, np.ndarray]]:
    """Columns, each with rows where a discrete missing cell splits a continuous one into modes."""
    gibbs_masks = strategies.get_masks(ImputationStrategy.GIBBS)
    continuous = {
        column: m
        for column, m in gibbs_masks.items()
        if not joint.by_name[column].distribution.is_discrete
    }
    for name, mask in gibbs_masks.items():
        levels = joint.by_name[name].response.levels
        for child in joint.get_children([name]) if levels else []:
            neighbours = continuous.keys() & {child.name, *child.parents}
            rows = np.flatnonzero(
                mask
                & strategies.get_likelihood_mask(child.name)
                & union_masks([continuous[column] for column in neighbours], strategies.row_count)
            )
            if not len(rows) or child.marker_hazard:
                continue
            level_rows = RowView(columns, rows, {name: np.c_[list(levels)]})
            eta, extra = child.compute_predictors(parameters, level_rows, lagged=False)
            noise_scale = child.distribution.compute_noise_scale(eta.mean(axis=0), extra)
            is_separated = np.zeros(strategies.row_count, bool)
            is_separated[rows] = (
                np.ptp(eta, axis=0)[: child.conditional.predictor_count].max(axis=0)
                > MODE_SEPARATION_SDS * noise_scale
            )
            yield from ((column, is_separated) for column in (name, *neighbours))


def select_strategies(
    joint: JointModel,
    strategies: StrategyMap,
    parameters: np.ndarray,
    columns: Columns,
    gibbs_scope: GibbsScope = "auto",
) -> StrategyMap:
    """Make Gibbs cells latent or marginalized, except in rows that may have several modes.

    `parameters` and `columns` are one plausible state of the model. The cells in `gibbs_scope` keep
    their Gibbs updates.
    """
    if gibbs_scope == "all":
        return strategies
    table = joint.table
    gibbs_masks = strategies.get_masks(ImputationStrategy.GIBBS)
    cell_count = sum(int(mask.sum()) for mask in gibbs_masks.values())
    is_local = len(gibbs_masks) > MAX_JOINT_GIBBS_COLUMNS and cell_count > MAX_JOINT_GIBBS_CELLS
    ranges = compute_value_ranges(joint.plan.responses, table)
    cell_masks = {name: np.zeros(len(table), bool) for name in gibbs_masks}
    for name, mask in chain(
        _iter_multimodal_cells(joint, strategies, ranges, is_local),
        _iter_separated_cells(joint, strategies, parameters, columns),
    ):
        cell_masks[name] |= mask
    multimodal_mask = union_masks(cell_masks.values(), len(table))
    if not is_local:
        factors = [joint.by_name[name] for name in gibbs_masks]
        has_counts = any(f.distribution.is_discrete and not f.response.levels for f in factors)
        if has_counts or multimodal_mask.any():
            # A sweep runs anyway, and a spline's long tail would slow Hamiltonian steps in blocks.
            spline_masks = [gibbs_masks[f.name] for f in factors if f.conditional.family.has_spline]
            multimodal_mask = union_masks([multimodal_mask, *spline_masks], len(table))
        cell_masks = dict.fromkeys(gibbs_masks, multimodal_mask)
    codes = {name: column_codes.copy() for name, column_codes in strategies.codes.items()}
    discrete = {n: m for n, m in gibbs_masks.items() if joint.by_name[n].distribution.is_discrete}
    required_masks = {
        name: mask
        & expand_mask_to_clusters(table, cell_masks[name], table.measurement_levels.get(name))
        for name, mask in gibbs_masks.items()
    }
    for name in gibbs_masks.keys() - discrete.keys():
        codes[name][gibbs_masks[name] & ~required_masks[name]] = ImputationStrategy.LATENT

    # Sums run over the clusters of one group: the subjects, or else that of the most columns.
    levels = [
        table.measurement_levels[name] for name in discrete if name in table.measurement_levels
    ]
    group = table.visits.subject if table.visits else max(levels, key=levels.count, default=None)
    blocks = np.arange(strategies.row_count)
    if group is not None:
        cluster_masks = [
            mask for name, mask in discrete.items() if get_block_level(table, name) == group
        ]
        clusters = table.groups[group]
        cluster_mask = expand_mask_to_clusters(
            table, union_masks(cluster_masks, strategies.row_count), group
        )
        blocks = np.where(cluster_mask, clusters.first[clusters.codes], blocks)
    state_counts = np.ones(strategies.row_count)
    for name, mask in discrete.items():
        if table.measurement_levels.get(name, group) != group:
            required_masks[name] = mask
        level_count = len(joint.by_name[name].response.levels) or np.inf
        with np.errstate(over="ignore"):
            np.multiply.at(
                state_counts, blocks[mask & table.get_representative_mask(name)], level_count
            )

    def find_unenumerable_rows(max_states: int) -> np.ndarray:
        """Rows of blocks that exceed `max_states`, or that depend on a Gibbs cell."""
        row_mask = state_counts[blocks] > max_states
        while True:
            updated_masks = [
                required_masks[name] | (discrete.get(name, False) & row_mask)
                for name in gibbs_masks
            ]
            affected_masks = [
                expand_mask_to_clusters(table, m, get_block_level(table, n))
                for n, m in zip(gibbs_masks, updated_masks, strict=True)
            ]
            expanded_mask = (
                np.bincount(
                    blocks,
                    union_masks([row_mask, *affected_masks], strategies.row_count),
                    strategies.row_count,
                )[blocks]
                > 0
            )
            if (expanded_mask == row_mask).all():
                return row_mask
            row_mask = expanded_mask

    coupled_factors = {*(joint.by_name[name] for name in discrete), *joint.get_children(discrete)}
    is_too_coupled = sum(factor.size for factor in coupled_factors) > MAX_COUPLED_PARAMETERS
    max_states = 1 if gibbs_scope == "discrete" or is_too_coupled else MAX_ENUMERATED_STATES
    row_state_counts = state_counts[blocks][~multimodal_mask]
    if (
        row_state_counts.max(initial=1) > max_states
        or row_state_counts.sum() > MAX_ENUMERATION_RATIO * strategies.row_count + 4000
    ):
        # Once a Gibbs sweep is required, it costs less for a cell than a long sum does.
        # A sum repeats every factor of its row, so with many columns even a short one costs more.
        max_states = min(max_states, 1 if is_local else 4)
    unenumerable_mask = find_unenumerable_rows(max_states)
    for name, mask in discrete.items():
        codes[name][mask & ~unenumerable_mask] = ImputationStrategy.MARGINALIZED
    return replace(
        strategies,
        codes=codes,
        blocks=np.where(unenumerable_mask, np.arange(strategies.row_count), blocks),
    )
