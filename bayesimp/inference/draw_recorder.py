"""The posterior draws of running chains, converted from their traces one segment at a time.

Each draw is converted once. A conversion that takes random numbers has segments of a fixed
length, each with its own seed, so that no draw depends on where a run pauses or stops.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesimp.factors.centering import get_centering_columns
from bayesimp.inference.analysis_recorder import AnalysisRecorder
from bayesimp.inference.chain_trace import ChainTrace, StorageLimit
from bayesimp.inference.settings import SamplerSettings
from bayesimp.inference.state_layout import StateLayout
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.numerics.allocator import release_free_memory
from bayesimp.numerics.threads import map_in_threads
from bayesimp.planning.records import Plan
from bayesimp.posterior import ImputedCells, PosteriorDraws

# With fixed segments, the traces hold about this many cells between two conversions.
MAX_PENDING_CELLS = 5_000_000
SEGMENT_LENGTH_RANGE = 4, 50
# Otherwise they hold about this many, which are thinned already.
MAX_THINNED_PENDING_CELLS = 12_000_000
# Cells are converted in batches of about this many, which bounds the temporary arrays.
UNPACKED_BATCH_CELLS = 500_000


class _Segment(NamedTuple):
    """The stored draws of `draws` are those whose index in the run is a multiple of its stride."""

    first_draw: int
    draws: PosteriorDraws

    @property
    def stop(self) -> int:
        return self.first_draw + self.draws.parameters.shape[1]

    def select_draws(self, stop: int, stride: int) -> _Segment:
        """Views of the draws before the index `stop`, with the stored draws thinned to `stride`."""
        stop = min(stop, self.stop)
        previous = self.draws.stride
        kept = range(self.first_draw + -self.first_draw % stride, stop, stride)
        offset = (kept.start - self.first_draw) // previous
        selected = _combine_draws(
            [self.draws],
            lambda arrays: arrays[0][:, : stop - self.first_draw],
            lambda arrays: arrays[0][:, offset :: stride // previous][:, : len(kept)],
            stride,
        )
        return _Segment(self.first_draw, selected)


class DrawRecorder:
    """Records the draws of `plan`, after any `previous` draws. Draw counts are for one chain.

    `layout` is that of the plan's `imputation_plan`. Each change of state is one assignment, so
    that a `KeyboardInterrupt` leaves the recorder valid.
    """

    def __init__(
        self,
        layout: StateLayout,
        plan: Plan,
        settings: SamplerSettings,
        previous: PosteriorDraws | None = None,
    ) -> None:
        self._layout = layout
        self._seed = settings.seed
        self.analysis: AnalysisRecorder | None = None
        strategies = layout.strategies
        gibbs_masks = strategies.get_representative_masks(ImputationStrategy.GIBBS)
        self._gibbs_cell_count = sum(int(mask.sum()) for mask in gibbs_masks.values())
        stored_masks = strategies.get_representative_masks(
            ImputationStrategy.LATENT, ImputationStrategy.GIBBS
        )
        self._stored_rows = {name: np.flatnonzero(mask) for name, mask in stored_masks.items()}
        cell_count = layout.size - layout.joint.size + self._gibbs_cell_count
        if plan.analysed_columns:
            pilot_cells = previous.run_state.pilot_cells if previous and previous.run_state else {}
            self.analysis = AnalysisRecorder(plan, layout.uncentered_joint, pilot_cells)
            missing_masks = strategies.get_representative_masks(*list(ImputationStrategy)[1:])
            missing_count = sum(int(mask.sum()) for mask in missing_masks.values())
            cell_count = missing_count + 2 * layout.joint.state_size
        self._limit = StorageLimit(
            settings.chains * cell_count,
            -(-settings.min_stored_draws // settings.chains),
            settings.initial_draws,
        )
        self._is_random = self.analysis is not None or (
            layout.joint is not layout.uncentered_joint
            and not get_centering_columns(layout.joint).isdisjoint(
                strategies.get_masks(ImputationStrategy.MARGINALIZED)
            )
        )
        # Segments begin at multiples of `alignment`.
        self.alignment = 1
        pending_draws = MAX_THINNED_PENDING_CELLS // max(self._limit.cells_per_step, 1)
        self.max_pending_draws = max(pending_draws, 1) * self._limit.compute_stride(0)
        if self._is_random:
            pending_draws = MAX_PENDING_CELLS // self._limit.cells_per_step
            self.alignment = int(np.clip(pending_draws, *SEGMENT_LENGTH_RANGE))
            self.max_pending_draws = max(self.round_down(pending_draws), self.alignment)
        self._segments: tuple[_Segment, ...] = ()
        if previous is not None and (stop := self.round_down(previous.parameters.shape[1])):
            self._segments = (_Segment(0, previous).select_draws(stop, previous.stride),)

    @property
    def draw_count(self) -> int:
        return self._segments[-1].stop if self._segments else 0

    @property
    def trace_limit(self) -> StorageLimit | None:
        """The limit under which a trace may thin its cells before they are converted."""
        return None if self._is_random else self._limit

    def round_down(self, draw_count: int) -> int:
        return draw_count - draw_count % self.alignment

    def round_up(self, draw_count: int) -> int:
        return draw_count + -draw_count % self.alignment

    def record_draws(self, traces: Sequence[ChainTrace], stop: int) -> None:
        """Move the draws before `stop`, a multiple of `alignment`, out of the `traces`."""
        start = self.draw_count
        if stop <= start:
            return
        length = self.alignment if self._is_random else stop - start
        starts = range(start, stop, length)
        segments = [self._convert_traces(traces, first, first + length) for first in starts]
        if self.analysis is not None:
            segments = self.analysis.analyse_segments(segments)
        stride = self._compute_stride(start)
        if self._segments and stride > self._segments[0].draws.stride:
            self._merge_segments(stride)
        new_segments = list(map(_Segment, starts, segments, strict=True))
        if self._is_random and stride > 1:
            new_segments = [_copy_draws([each.select_draws(stop, stride)]) for each in new_segments]
        self._segments = (*self._segments, *new_segments)
        for trace in traces:
            trace.discard_draws(stop)
        if self._limit.cells_per_step * (stop - start) > MAX_THINNED_PENDING_CELLS:
            release_free_memory()

    def collect_draws(self, draw_count: int) -> PosteriorDraws:
        """The first `draw_count` draws, without statistics."""
        stride = self._compute_stride(draw_count)
        if len(self._segments) > 1 or stride > self._segments[0].draws.stride:
            self._merge_segments(stride)
        (segment,) = self._segments
        if draw_count < segment.stop:
            segment = _copy_draws([segment.select_draws(draw_count, stride)])
        draws = segment.draws
        sampled = replace(
            draws.imputation_draws, joint=self._layout.uncentered_joint, seed=self._seed
        )
        if self.analysis is None:
            return sampled
        return replace(draws, joint=self.analysis.joint, seed=self._seed, sampled_draws=sampled)

    def _compute_stride(self, draw_count: int) -> int:
        """The stride that keeps `draw_count` draws within the storage limit."""
        stride = max((segment.draws.stride for segment in self._segments), default=1)
        return self._limit.compute_stride(draw_count, stride)

    def _merge_segments(self, stride: int) -> None:
        """Replace the segments by one, thinned to `stride`."""
        self._segments = tuple(each.select_draws(each.stop, stride) for each in self._segments)
        self._segments = (_copy_draws(self._segments),)

    def _convert_traces(
        self, traces: Sequence[ChainTrace], start: int, stop: int
    ) -> PosteriorDraws:
        """The draws of the imputation plan, with their missing cells and uncentered effects."""
        layout = self._layout
        parts = [trace.get_segment(start, stop) for trace in traces]
        # A running chain thins at any time, so this is read after its cells.
        stride = max(trace.stride for trace in traces)
        unconstrained = layout.to_unconstrained(np.array([part.positions for part in parts]))
        parameters = layout.joint.constrain_parameters(unconstrained)
        stored = slice(-start % stride, None, stride)
        indices = range(start, stop)[stored]
        if not indices:
            last = self._segments[-1].draws
            return _combine_draws(
                [last], lambda _: parameters, lambda arrays: arrays[0][:, :0], stride
            )

        recorded = [[part.cells[index] for index in indices] for part in parts]
        effects, cells = self._unpack_cells(unconstrained[:, stored], recorded)
        centered = PosteriorDraws(
            joint=layout.joint,
            parameters=parameters[:, stored],
            random_effects=effects,
            reliabilities=layout.initialization.reliabilities,
            cells=cells,
            seed=int(np.random.default_rng([self._seed, start, *b"segment"]).integers(2**63)),
            gibbs_cell_count=self._gibbs_cell_count,
        )
        uncentered = centered.remove_centering(layout.uncentered_joint)
        return replace(uncentered, parameters=parameters, stride=stride)

    def _unpack_cells(
        self, unconstrained: np.ndarray, recorded: Sequence[Sequence[np.ndarray]]
    ) -> tuple[np.ndarray, dict[str, ImputedCells]]:
        """The random effects and cells of stored draws. Both arguments index chains, then draws."""
        layout = self._layout
        chain_count, draw_count, _ = unconstrained.shape
        effects = np.empty((chain_count, draw_count, layout.joint.state_size - layout.joint.size))
        cells = {
            name: ImputedCells(rows, np.empty((chain_count, draw_count, len(rows))))
            for name, rows in self._stored_rows.items()
        }

        def unpack_batch(task: tuple[int, slice]) -> None:
            chain, batch = task
            effects[task], values = layout.unpack_trace(
                unconstrained[task], np.array(recorded[chain][batch])
            )
            for name, column in cells.items():
                column.values[task] = values[name]

        length = max(UNPACKED_BATCH_CELLS // max(len(recorded[0][0]), 1), 1)
        batches = [slice(first, first + length) for first in range(0, draw_count, length)]
        map_in_threads(unpack_batch, list(itertools.product(range(chain_count), batches)))
        return effects, cells


type _Combiner = Callable[[list[np.ndarray]], np.ndarray]


def _copy_draws(segments: Sequence[_Segment]) -> _Segment:
    """The concatenation of consecutive `segments`, whose cells become views of it."""
    parts = [segment.draws for segment in segments]
    concatenate = partial(np.concatenate, axis=1)
    draws = _combine_draws(parts, concatenate, concatenate, parts[0].stride, shares_cells=True)
    return _Segment(segments[0].first_draw, draws)


def _combine_draws(
    parts: Sequence[PosteriorDraws],
    combine: _Combiner,
    combine_stored: _Combiner,
    stride: int,
    shares_cells: bool = False,
) -> PosteriorDraws:
    """Apply `combine` to the arrays over all draws, and `combine_stored` to those over stored.

    If `shares_cells`, each column of `parts` is replaced by views of the result as soon as it is
    concatenated. So only one column is ever in memory twice.
    """

    def combine_cells(mappings: list[Any]) -> dict[str, ImputedCells]:
        combined = {}
        for name in mappings[0]:
            rows = mappings[0][name].rows
            values = combine_stored([each[name].values for each in mappings])
            combined[name] = ImputedCells(rows, values)
            if shares_cells:
                stops = np.cumsum([each[name].values.shape[1] for each in mappings])
                for mapping, view in zip(mappings, np.split(values, stops[:-1], 1), strict=True):
                    mapping[name] = ImputedCells(rows, view)
                if values.size > MAX_PENDING_CELLS:
                    release_free_memory()
        return combined

    sampled = [part.sampled_draws for part in parts if part.sampled_draws]
    return replace(
        parts[0],
        parameters=combine([part.parameters for part in parts]),
        random_effects=combine_stored([part.random_effects for part in parts]),
        cells=combine_cells([part.cells for part in parts]),
        collapsed_cells=combine_cells([part.collapsed_cells for part in parts]),
        sampled_draws=(
            _combine_draws(sampled, combine, combine_stored, stride, shares_cells)
            if sampled
            else None
        ),
        stride=stride,
    )
