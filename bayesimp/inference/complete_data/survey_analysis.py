"""A factor's weighted fit to completed survey data, with a design-based covariance.

The estimate is the mode of the prior times the weighted likelihood, whose weights sum to the number
of rows. Its covariance is a sandwich around the design-based variance of the weighted scores
(Binder, 1983), to which the prior adds its precision.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesimp.data.survey_sample import ReplicateVariance, SamplingNoise, SurveySample
from bayesimp.data.table import Table
from bayesimp.errors import SamplingError
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import Columns, RowView
from bayesimp.inference.complete_data.independent_likelihood import IndependentLikelihood
from bayesimp.inference.complete_data.posterior import (
    CompleteDataPosterior,
    PosteriorMode,
)
from bayesimp.numerics.linear_algebra import compute_matrix_root

# In `find_mode`, no direction has a design effect below this fraction of their mean.
MIN_RELATIVE_DESIGN_EFFECT = 0.01
DRAWS_PER_DATA_SET = 20


class SurveyEstimate(NamedTuple):
    """In unconstrained parameters, with an axis of data sets unless they are all the same.

    `deviations` is shaped (..., parameters, deviations). Each factor is a matrix R for which R R'
    is a covariance: the model's, and the prior's part of the sandwich. `influences`, shaped
    (..., parameters, rows), is the change in `mode` per unit of a row's weight.
    """

    mode: np.ndarray
    deviations: np.ndarray
    covariance_factor: np.ndarray
    prior_factor: np.ndarray
    influences: np.ndarray

    @property
    def covariance(self) -> np.ndarray:
        return self.deviations @ self.deviations.mT + self.prior_factor @ self.prior_factor.mT


class SurveyAnalysis:
    """On the rows of `table`, which may be a domain. `pilot` is one completed data set.

    With replicate weights, the factor is refitted to each replicate of `pilot`. The difference from
    the linearized deviations then corrects those of every data set. A given `correction` and
    `start` are those of an earlier analysis, and `pilot` is then not read.
    """

    def __init__(
        self,
        factor: Factor,
        table: Table,
        pilot: Columns,
        start: np.ndarray,
        correction: np.ndarray | float | None = None,
    ) -> None:
        assert table.survey is not None
        self.factor = factor
        self.degrees_of_freedom = table.survey.count_degrees_of_freedom()
        self.rows = np.flatnonzero(table.survey.weights)
        self.survey = table.survey.select_rows(self.rows)
        self._weight_scale = 1 / self.survey.weights.mean()
        self.start = start
        self.correction = 0.0 if correction is None else correction
        if correction is not None:
            return
        estimate = self.estimate_parameters(pilot)
        self.start = estimate.mode
        if isinstance(variance := self.survey.variance, ReplicateVariance):
            modes = [self._maximize(pilot, weights, self.start)[0] for weights in variance.weights]
            differences = np.transpose(modes) - estimate.mode[:, None]
            self.correction = variance.scale_differences(differences) - estimate.deviations

    def _maximize(
        self, columns: Columns, weights: np.ndarray, start: np.ndarray
    ) -> tuple[np.ndarray, CompleteDataPosterior]:
        """A second search refines the mode, since the first stops within a fraction of an SD."""
        rows = RowView(columns, self.rows)
        posterior = CompleteDataPosterior(self.factor, rows, weights * self._weight_scale)
        mode = posterior.find_mode(posterior.find_mode(start).unconstrained).unconstrained
        if not np.isfinite(mode).all():
            raise self._build_mode_error()
        return mode, posterior

    def _build_mode_error(self) -> SamplingError:
        return SamplingError(
            f"{self.factor.conditional.formula!r} has no weighted estimate on some completed data "
            "sets. Remove terms, or choose another family."
        )

    def estimate_parameters(
        self, columns: Columns, start: np.ndarray | None = None
    ) -> SurveyEstimate:
        """`columns` may have an axis of data sets, and so may `start`."""
        factor = self.factor
        names = factor.response.expr.columns | factor.parents
        names |= factor.condition.columns if factor.condition else set()
        batch_shape = np.broadcast_shapes(*(columns[name].shape[:-1] for name in names))
        if start is None or not batch_shape:
            start = np.tile(self.start, (*batch_shape, 1))
        mode, posterior = self._maximize(columns, self.survey.weights, start)
        assert isinstance(posterior.likelihood, IndependentLikelihood)
        with np.errstate(all="ignore"):
            _, precision, _ = posterior.compute_derivatives(mode)
            centred = factor.transform.constrain_values(mode) @ factor.to_centred.T
            scores = posterior.likelihood.compute_row_scores(centred)
        covariance_factor = compute_matrix_root(precision, inverse=True)
        covariance = covariance_factor @ covariance_factor.mT
        jacobian, _, _ = factor.transform.compute_derivatives(mode)
        to_mode = (covariance * jacobian[..., None, :]) @ factor.to_centred.T * self._weight_scale
        influences = to_mode @ scores
        if not np.isfinite(influences).all():
            raise self._build_mode_error()
        deviations = self.survey.variance.compute_deviations(self.survey.weights, influences)
        return SurveyEstimate(
            mode,
            deviations + self.correction,
            covariance_factor,
            covariance @ compute_matrix_root(posterior.compute_prior_precision(mode)),
            influences,
        )

    def draw_parameters(
        self, rng: np.random.Generator, columns: Columns, noise: SamplingNoise
    ) -> np.ndarray:
        """One draw for each of `noise`, in the user's units."""
        estimate = self.estimate_parameters(columns)
        errors = np.matvec(estimate.deviations, noise.normal)
        errors *= noise.compute_t_multiplier(self.degrees_of_freedom)
        errors += np.matvec(estimate.prior_factor, rng.standard_normal(errors.shape))
        return self.factor.constrain_parameters(estimate.mode + errors)

    def find_mode(
        self, columns: Columns, start: np.ndarray, sandwich: bool = True
    ) -> PosteriorMode:
        """As `CompleteDataAnalysis.find_mode`, with a sandwich factor that can be inverted.

        With more parameters than degrees of freedom, the design-based covariance is singular. Its
        symmetric root is bounded away from that, and changes smoothly with the data.
        """
        estimate = self.estimate_parameters(columns, start)
        root = estimate.covariance_factor
        whitened = np.linalg.solve(root, np.linalg.solve(root, estimate.covariance).mT)
        effects, vectors = np.linalg.eigh(whitened)
        floor = MIN_RELATIVE_DESIGN_EFFECT * effects.mean(axis=-1, keepdims=True)
        symmetric = vectors * np.sqrt(np.maximum(effects, floor))[..., None, :] @ vectors.mT
        shape = (*start.shape, start.shape[-1])
        return PosteriorMode(
            np.broadcast_to(estimate.mode, start.shape),
            np.broadcast_to(root, shape),
            np.broadcast_to(root @ symmetric, shape),
        )


class SurveyDomainSampler:
    """Draws for one data set at a time, in a domain of `survey` that can differ between them."""

    def __init__(self, survey: SurveySample, start: np.ndarray, rng: np.random.Generator) -> None:
        self._survey = survey
        self._start = start
        self._rng = rng
        self._correction: np.ndarray | float | None = None

    def draw_parameters(self, factor: Factor, table: Table, mask: np.ndarray) -> np.ndarray:
        """`table` has the survey's rows in `mask`, completed."""
        table = replace(table, survey=self._survey.select_rows(np.flatnonzero(mask)))
        analysis = SurveyAnalysis(factor, table, table.values, self._start, self._correction)
        self._start = analysis.start
        self._correction = analysis.correction
        noise = self._survey.draw_noise(self._rng, DRAWS_PER_DATA_SET)
        return analysis.draw_parameters(self._rng, table.values, noise)
