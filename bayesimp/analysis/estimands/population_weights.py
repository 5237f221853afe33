"""Random weights of the rows, whose weighted summaries are draws of the population's."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bayesimp.data.survey_sample import SurveySample
from bayesimp.data.table import Table
from bayesimp.posterior import PosteriorDraws


def get_outermost_groups(table: Table) -> list[str]:
    """The groups that lie within no other."""
    outermost: list[str] = []
    for name in table.groups:
        if not any(table.is_nested_in(name, outer) for outer in outermost):
            outermost.append(name)
    return outermost


class PopulationWeights:
    """For the stored draws in `batch`: a Bayesian bootstrap, or a survey's sampling error.

    The bootstrap weights a cluster of the outermost groups as a whole. In each method, `membership`
    is a mask or a multiplier of the rows, which may have an axis of draws. A draw in which it
    selects no row gives NaN.
    """

    def __init__(self, draws: PosteriorDraws, batch: np.ndarray) -> None:
        table = draws.table
        rng = draws.create_rng("bootstrap", batch)
        self._survey = table.survey
        self._shape = (len(batch), len(table))
        if table.survey is not None:
            self.noise = table.survey.draw_noise(rng, len(batch))
        elif table.groups:
            self._weights = np.ones(self._shape)
            for clusters in map(table.groups.__getitem__, get_outermost_groups(table)):
                variates = rng.standard_exponential((len(batch), len(clusters)))
                self._weights *= variates[:, clusters.codes]
        else:
            self._weights = rng.standard_exponential(self._shape)

    def _draw_survey_weights(self, survey: SurveySample, membership: np.ndarray) -> np.ndarray:
        """Shaped (draws, rows), with a sum of 1. Some are negative."""
        return survey.draw_mean_weights(self.noise, np.broadcast_to(membership * 1.0, self._shape))

    @cached_property
    def _full_sample_weights(self) -> np.ndarray:
        assert self._survey is not None
        return self._draw_survey_weights(self._survey, np.ones(self._shape[1]))

    def draw_stratum_weights(self, membership: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Shaped (draws, rows), for means over the rows with each code. Some can be negative."""
        if self._survey is None:
            return self._weights * membership
        weights = np.zeros(self._shape)
        for code in np.unique(codes[codes >= 0]):
            in_stratum = membership * (codes == code)
            weights += np.nan_to_num(self._draw_survey_weights(self._survey, in_stratum))
        return weights

    def draw_means(
        self, columns: Sequence[np.ndarray], membership: np.ndarray | None = None
    ) -> np.ndarray:
        """The mean of each of the completed `columns`, shaped (columns, draws).

        Under a survey design, a proportion's error is on the arcsine scale, to stay in range.
        """
        if self._survey is None:
            weights = self._weights if membership is None else self._weights * membership
            totals = np.array([np.vecdot(weights, values) for values in columns])
            with np.errstate(invalid="ignore"):
                return totals / weights.sum(axis=-1)
        if membership is None:
            membership = np.ones(self._shape[1])
            weights = self._full_sample_weights
        else:
            weights = self._draw_survey_weights(self._survey, membership)
        means = np.array([np.vecdot(weights, values) for values in columns])
        fixed = self._survey.weights * np.broadcast_to(membership, self._shape)
        for index, values in enumerate(columns):
            if ((values == 0) | (values == 1)).all():
                with np.errstate(invalid="ignore"):
                    proportions = np.vecdot(fixed, values) / fixed.sum(axis=-1)
                means[index] = _apply_arcsine_error(proportions, means[index] - proportions)
        return means


def _apply_arcsine_error(proportions: np.ndarray, errors: np.ndarray) -> np.ndarray:
    proportions = np.clip(proportions, 0, 1)
    slopes = 2 * np.sqrt(proportions * (1 - proportions))
    angles = np.arcsin(np.sqrt(proportions)) + errors / np.where(slopes > 0, slopes, np.inf)
    return np.sin(np.clip(angles, 0, np.pi / 2)) ** 2
