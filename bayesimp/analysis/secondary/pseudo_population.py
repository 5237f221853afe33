"""Any statistic of a survey's population, from weighted or self-weighting frames.

A function without a parameter `weights` gets a frame that repeats each row in proportion to its
weight. The sampling error comes from Fay's generalized replication: the weights are perturbed by a
fraction of a draw of the design's noise, and the change in the statistic is divided by that
fraction.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.frames import get_column_names
from bayesimp.data.survey_sample import SamplingNoise, SurveySample
from bayesimp.errors import ModelError, format_name_list

# A perturbation has an SD of about this fraction of the weight, so about 1% are clipped.
PERTURBATION_FRACTION = 0.4
# Rounding the copies adds about 1 / copies² to the variance of a mean in a simple random sample. So
# the mean weight gets `MEAN_COPY_COUNT` copies and the smallest `SMALLEST_COPY_COUNT`, as far as
# `MAX_ROW_COUNT` allows. The mean weight always gets `MIN_MEAN_COPY_COUNT`.
MEAN_COPY_COUNT = 15
SMALLEST_COPY_COUNT = 5
MAX_ROW_COUNT = 20_000
MIN_MEAN_COPY_COUNT = 5
# The variance from rounding is estimated from this many pairs of draws, and reported if it exceeds
# this fraction of the total.
ROUNDING_PAIR_COUNT = 30
MAX_ROUNDING_FRACTION = 0.25

type Values = dict[Any, float]
type WeightedStatistic = Callable[[pd.DataFrame, np.ndarray], Values]
# A completed frame, and the mask of its rows in the subgroup.
type Sample = tuple[pd.DataFrame, np.ndarray]


@dataclass(frozen=True, eq=False)
class PseudoPopulation:
    """`evaluate` maps a frame and its rows' weights to values. Rows repeat if `repeats_rows`."""

    survey: SurveySample
    evaluate: WeightedStatistic
    repeats_rows: bool

    def draw_statistics(
        self, rng: np.random.Generator, samples: Iterable[Sample], draw_count: int
    ) -> list[Values]:
        """`draw_count` draws for each of the `samples`."""
        results = []
        for index, sample in enumerate(samples):
            results += self._draw_values(rng, sample, self.survey.draw_noise(rng, draw_count))
            if index == 0:
                self._check_invariance(rng, sample, results)
        return results

    def iter_rounding_notes(
        self, rng: np.random.Generator, sample: Sample, variances: Values
    ) -> Iterator[str]:
        """Two draws with the same noise differ by the rounding of their copies alone."""
        if not self.repeats_rows:
            return
        squares = dict.fromkeys(variances, 0.0)
        for _ in range(ROUNDING_PAIR_COUNT):
            noise = self.survey.draw_noise(rng, 1)
            (first,), (second,) = (self._draw_values(rng, sample, noise) for _ in range(2))
            for name in squares:
                squares[name] += (first.get(name, np.nan) - second.get(name, np.nan)) ** 2
        limit = MAX_ROUNDING_FRACTION * 2 * ROUNDING_PAIR_COUNT
        if names := [repr(name) for name in squares if squares[name] > limit * variances[name] > 0]:
            yield (
                f"The interval of {format_name_list(names)} is too wide, since rounding the small "
                "survey weights to whole copies of rows causes much of its variance. Give the "
                "function a parameter weights, as in lambda frame, weights: weights @ frame['x'], "
                "or select a subgroup with where."
            )

    def _draw_values(
        self, rng: np.random.Generator, sample: Sample, noise: SamplingNoise
    ) -> list[Values]:
        frame, mask = sample
        survey = self.survey
        weights = survey.weights * mask
        unit = _choose_copy_weight(weights)
        offsets = rng.random(len(frame))

        def evaluate_weights(row_weights: np.ndarray) -> Values:
            return self._evaluate_rows(frame, *self._select_rows(row_weights, unit, offsets))

        estimate = evaluate_weights(weights)
        changes = survey.variance.perturb_weights(survey.weights, noise.normal)
        # Clipping only the decreases would bias a total upwards.
        changes = np.clip(PERTURBATION_FRACTION * changes, -weights, weights)
        multipliers = noise.compute_t_multiplier(survey.count_degrees_of_freedom(mask))
        results = []
        for change, (multiplier,) in zip(changes, multipliers / PERTURBATION_FRACTION, strict=True):
            values = evaluate_weights(weights + change)
            results.append(
                {
                    name: value + multiplier * (values.get(name, np.nan) - value)
                    for name, value in estimate.items()
                }
            )
        return results

    def _select_rows(
        self, weights: np.ndarray, unit: float, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Row indices and their weights. A copy has the weight `unit`, and `offsets` round them."""
        if not self.repeats_rows:
            return np.flatnonzero(weights), weights[weights > 0]
        rows = np.repeat(np.arange(len(weights)), (weights / unit + offsets).astype(int))
        return rows, np.full(len(rows), unit)

    def _evaluate_rows(self, frame: pd.DataFrame, rows: np.ndarray, weights: np.ndarray) -> Values:
        selected = frame.take(rows).reset_index(drop=True)
        if (name := self.survey.weight_column) in (names := get_column_names(frame)):
            selected.isetitem(names.index(name), weights.copy())
        return self.evaluate(selected, weights.copy())

    def _check_invariance(
        self, rng: np.random.Generator, sample: Sample, results: list[Values]
    ) -> None:
        """The statistic must not change when rows are split into copies and then shuffled."""
        frame, mask = sample
        weights = self.survey.weights * mask
        offsets = rng.random(len(frame))
        rows, weights = self._select_rows(weights, _choose_copy_weight(weights), offsets)
        counts = np.full(len(rows), 2) if self.repeats_rows else rng.integers(1, 5, len(rows))
        copies = rng.permutation(np.repeat(np.arange(len(rows)), counts))
        split = self._evaluate_rows(frame, rows[copies], (weights / counts)[copies])
        relative_tolerance = 1e-3 if self.repeats_rows else 1e-9
        for name, value in self._evaluate_rows(frame, rows, weights).items():
            sd = np.std([result.get(name, np.nan) for result in results])
            if abs(split.get(name, np.nan) - value) > sd + relative_tolerance * abs(value):
                raise self._build_invariance_error(name)

    def _build_invariance_error(self, name: Any) -> ModelError:
        if not self.repeats_rows:
            return ModelError(
                f"The function's value for {name!r} changes when a row's weight is split among "
                "copies of it. Use weights in every value, or remove that parameter."
            )
        return ModelError(
            f"The function's value for {name!r} depends on the number or order of rows, which a "
            "survey design repeats in proportion to their weights. Use a mean, a quantile or a "
            "ratio. For a population total, give the function a parameter weights."
        )


def _choose_copy_weight(weights: np.ndarray) -> float:
    positive = weights[weights > 0]
    unit = min(positive.mean() / MEAN_COPY_COUNT, positive.min() / SMALLEST_COPY_COUNT)
    unit = max(unit, positive.sum() / MAX_ROW_COUNT)
    return min(unit, positive.mean() / MIN_MEAN_COPY_COUNT)
