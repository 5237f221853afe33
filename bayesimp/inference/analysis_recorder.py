"""The draws of the analysis models, given those of a plan's imputation models.

Each draw is completed and analysed once, before its cells are thinned. So the analysis models have
a draw for every step of the chains, and memory stays within the limit on stored cells.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesimp.factors.centering import split_by_term
from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.rows import Columns
from bayesimp.inference.complete_data.analysis_sampler import AnalysisSampler, find_initial_mode
from bayesimp.inference.complete_data.survey_analysis import SurveyAnalysis
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.numerics.threads import map_in_threads
from bayesimp.planning.records import Plan
from bayesimp.posterior import ImputedCells, PosteriorDraws

PILOT_COUNT = 4


class AnalysisRecorder:
    """`sampled_joint` is the model of `plan.imputation_plan`.

    `pilot_cells` has the missing cells of the data sets on which the samplers are calibrated. If it
    is empty, they are taken from the first segment.
    """

    def __init__(
        self, plan: Plan, sampled_joint: JointModel, pilot_cells: Mapping[str, np.ndarray]
    ) -> None:
        self.joint = JointModel(plan, sampled_joint.table)
        self.pilot_cells = pilot_cells
        self._samplers: dict[str, AnalysisSampler | SurveyAnalysis] = {}

    def analyse_segments(self, segments: Sequence[PosteriorDraws]) -> list[PosteriorDraws]:
        """Analyse draws of the imputation plan, all of which are stored draws."""
        if not self._samplers:
            self._calibrate_samplers(segments[0])
        collapsed_masks = segments[0].strategies.get_representative_masks(
            ImputationStrategy.MARGINALIZED, ImputationStrategy.ANCESTRAL
        )
        survey = self.joint.table.survey

        def analyse_batch(task: tuple[PosteriorDraws, np.ndarray]) -> list[np.ndarray]:
            segment, batch = task
            columns = segment.draw_model_columns(batch)
            rng = segment.create_rng("analysis", batch)
            sampled_state = segment.get_state(batch)
            parameters = []
            effects = []
            # Outcomes share a survey's noise, which gives their estimates its covariance.
            noise = survey.draw_noise(rng, len(batch)) if survey else None
            for factor in self.joint.factors:
                sampler = self._samplers.get(factor.name)
                if isinstance(sampler, SurveyAnalysis):
                    assert noise is not None
                    parameters.append(sampler.draw_parameters(rng, columns, noise))
                    effects.append(np.zeros((len(batch), 0)))
                elif sampler:
                    factor_parameters, factor_effects = sampler.draw_state(rng, columns, len(batch))
                    parameters.append(factor_parameters)
                    effects.append(factor_effects)
                else:
                    source = segment.joint.by_name[factor.name]
                    parameters.append(sampled_state[:, source.span])
                    effects += [sampled_state[:, term.span] for term in source.effects]
            cells = [columns[name][:, mask] for name, mask in collapsed_masks.items()]
            return [np.hstack(parameters), np.hstack(effects), *cells]

        tasks = [(segment, batch) for segment in segments for batch in segment.split_batches()]
        arrays = [
            np.concatenate(parts).reshape(len(segments), *segments[0].shape, parts[0].shape[-1])
            for parts in zip(*map_in_threads(analyse_batch, tasks), strict=True)
        ]
        analysed = []
        for segment, parameters, effects, *cells in zip(segments, *arrays, strict=True):
            collapsed_cells = {
                name: ImputedCells(np.flatnonzero(mask), values)
                for (name, mask), values in zip(collapsed_masks.items(), cells, strict=True)
            }
            analysed.append(
                PosteriorDraws(
                    joint=self.joint,
                    parameters=parameters,
                    random_effects=effects,
                    reliabilities=_reorder_reliabilities(segment, self.joint),
                    seed=segment.seed,
                    gibbs_cell_count=segment.gibbs_cell_count,
                    sampled_draws=replace(segment, collapsed_cells=collapsed_cells),
                )
            )
        return analysed

    def _calibrate_samplers(self, segment: PosteriorDraws) -> None:
        batch = np.linspace(np.prod(segment.shape) - 1, 0, PILOT_COUNT, endpoint=False).astype(int)
        columns = segment.draw_model_columns(batch)
        masks = {
            name: np.isnan(segment.table.values[name])
            for name, values in columns.items()
            if values.ndim > 1
        }
        if not self.pilot_cells:
            self.pilot_cells = {name: columns[name][:, mask] for name, mask in masks.items()}
        for name, mask in masks.items():
            columns[name][:, mask] = self.pilot_cells[name]
        pilots = [
            {name: values[index] if values.ndim > 1 else values for name, values in columns.items()}
            for index in range(PILOT_COUNT)
        ]
        factors = [self.joint.by_name[name] for name in self.joint.plan.analysed_columns]
        self._samplers = {factor.name: self._build_sampler(factor, pilots) for factor in factors}

    def _build_sampler(
        self, factor: Factor, pilots: Sequence[Columns]
    ) -> AnalysisSampler | SurveyAnalysis:
        if self.joint.table.survey is None:
            return AnalysisSampler(self.joint, factor, pilots)
        start = find_initial_mode(self.joint, factor, pilots[0])
        return SurveyAnalysis(factor, self.joint.table, pilots[0], start)


def _reorder_reliabilities(sampled: PosteriorDraws, joint: JointModel) -> np.ndarray:
    """Each random effect of an imputation model starts with the terms of its analysis model."""
    by_term = split_by_term(sampled.joint, sampled.reliabilities)
    parts = []
    for factor in (factor for factor in joint.factors if factor.effects):
        if factor.name in joint.plan.derived_outcomes:
            parts += [np.zeros(term.span.stop - term.span.start) for term in factor.effects]
            continue
        pairs = zip(factor.effects, sampled.joint.by_name[factor.name].effects, strict=True)
        parts += [by_term[source][: term.size].ravel() for term, source in pairs]
    return np.concatenate([np.zeros(0), *parts])
