"""A factor's parameters and group effects, as named variables in the user's units."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayesimp.factors.factor import Factor
from bayesimp.factors.terms.residual_lag import ResidualLagTerm
from bayesimp.inference.backends.pymc_model import priors
from bayesimp.inference.backends.pymc_model.names import NameRegistry
from bayesimp.inference.backends.pymc_model.tensors import to_float_tensor
from bayesimp.numerics import triangular
from bayesimp.numerics.namespace import Array
from bayesimp.planning.records import Effects


class FactorParameters:
    """Adds the variables to the current model. `state` is the parameters, then the group effects.

    If `is_reported`, each row of the summary is a scalar variable. Otherwise the slopes are one
    vector. A variable whose prior is on another scale than its row has a suffix.
    """

    def __init__(self, factor: Factor, names: NameRegistry, is_reported: bool) -> None:
        self._factor = factor
        self._names = names
        self._is_reported = is_reported
        self._parameters = factor.conditional.parameters
        # Each parameter's tensor, and its position if that is a vector.
        self._sources: dict[int, tuple[Array, int | None]] = {}
        # A parameter is its centred value plus its row of this matrix times the slopes.
        self._uncentering = factor.to_parameters - factor.to_centred
        is_default = np.array([parameter.has_default_prior for parameter in self._parameters])
        self._is_centred = is_default & self._uncentering.any(axis=1)
        self._add_vectors()
        self._add_scalars()
        self._add_cutpoints()
        self._add_uncentred_values()
        if factor.lags:
            self._add_residual_covariance(factor.lags)
        effects = [
            each for record in factor.conditional.effects for each in self._add_effects(record)
        ]
        self.state = pt.concatenate([self._gather_values(range(factor.size)), *effects])

    def _get_value(self, index: int) -> Array:
        tensor, position = self._sources[index]
        return tensor if position is None else tensor[position]

    def _gather_values(self, indices: Iterable[int]) -> Array:
        """A vector that depends on no other variables than those of `indices`."""

        def get_vector_id(source: tuple[Array, int | None]) -> int | None:
            return None if source[1] is None else id(source[0])

        pieces = []
        for vector_id, run in groupby((self._sources[index] for index in indices), get_vector_id):
            tensors, positions = zip(*run, strict=True)
            pieces.append(pt.stack(tensors) if vector_id is None else tensors[0][list(positions)])
        return pt.concatenate(pieces)

    def _add_row(self, index: int, value: Array) -> Array:
        return pm.Deterministic(self._names.format_name(self._parameters[index].name), value)

    def _add_vector(self, stem: str, indices: list[int], add_prior: Callable[..., Array]) -> None:
        suffix = "_centered" if self._is_centred[indices].any() else ""
        name = self._names.allocate_name(f"{self._factor.response.label}~{stem}{suffix}")
        labels = [self._parameters[index].name for index in indices]
        dimension = self._names.add_dimension(f"{name}_term", labels)
        vector = add_prior(name, self._factor, indices, dimension)
        for position, index in enumerate(indices):
            self._sources[index] = vector, position
            if self._is_reported and self._parameters[index].is_reported and not suffix:
                self._sources[index] = self._add_row(index, vector[position]), None

    def _add_vectors(self) -> None:
        factor = self._factor
        conditional = factor.conditional
        for run in conditional.smooth_runs:
            self._add_vector("spline_weights", list(run), priors.add_smoothing_prior)
        if conditional.shrinkage:
            indices = list(conditional.shrinkage.parameter_indices)
            self._add_vector("shrunk_slopes", indices, priors.add_shrinkage_prior)
        if indices := priors.find_correlated_indices(factor):
            self._add_vector("correlated_slopes", indices, priors.add_correlated_prior)
        slopes = [
            index
            for index in range(factor.coefficient_count)
            if index % conditional.coefficient_count >= conditional.intercept
            and index not in self._sources
            and self._parameters[index].prior.distribution == "Normal"
        ]
        if len(slopes) > 1 and not self._is_reported:
            self._add_vector("slopes", slopes, priors.add_normal_prior)

    def _get_cutpoint_indices(self) -> list[int]:
        """The parameters that are constrained to increase."""
        indices = list(range(self._factor.size)[self._factor.auxiliary_span])
        return indices if self._factor.conditional.family.is_ordinal and len(indices) > 1 else []

    def _find_suffixes(self) -> dict[int, str]:
        """For each parameter whose prior is on another scale than its row, a name for the scale."""
        suffixes = dict.fromkeys(np.flatnonzero(self._is_centred).tolist(), "_centered")
        if lags := self._factor.lags:
            suffixes |= dict.fromkeys(range(lags.span.start, lags.span.stop), "_conditional")
        for record in self._factor.conditional.effects:
            if any(record.centres):
                suffixes[record.first_parameter] = "_centered"
            later_terms = {j for _, j in record.pairs}
            for index, (i, _) in enumerate(
                record.pairs, record.first_parameter + len(record.terms)
            ):
                if i in later_terms:
                    suffixes[index] = "_partial"
                elif i == 0 and any(record.centres):
                    suffixes[index] = "_centered"
        return suffixes

    def _add_scalars(self) -> None:
        factor = self._factor
        suffixes = self._find_suffixes()
        cutpoints = self._get_cutpoint_indices()
        for index, parameter in enumerate(self._parameters):
            if index in self._sources or index in cutpoints:
                continue
            if factor.lower[index] == factor.upper[index]:
                value = to_float_tensor(factor.lower[index])
                if parameter.is_reported and index not in suffixes:
                    value = self._add_row(index, value)
            elif index in suffixes:
                name = self._names.allocate_name(parameter.name + suffixes[index])
                value = priors.add_scalar_prior(name, factor, index)
            else:
                name = self._names.format_name(parameter.name)
                value = priors.add_scalar_prior(name, factor, index)
            self._sources[index] = value, None

    def _compute_shift(self, index: int) -> Array:
        """The parameter less its centred value."""
        slopes = np.flatnonzero(self._uncentering[index])
        return pt.dot(self._gather_values(slopes.tolist()), self._uncentering[index, slopes])

    def _add_cutpoints(self) -> None:
        """They are ordered on the centred scale, unless every one has a given prior."""
        if not (indices := self._get_cutpoint_indices()):
            return
        is_centred = self._is_centred[indices]
        is_mixed = is_centred.any() and not is_centred.all()
        shift = self._compute_shift(indices[0]) if is_mixed else None
        self._is_centred[indices] = is_centred.any()
        self._add_vector("cuts", indices, partial(priors.add_ordered_prior, shift=shift))

    def _add_uncentred_values(self) -> None:
        for index in np.flatnonzero(self._is_centred).tolist():
            value = self._get_value(index) + self._compute_shift(index)
            is_named = self._parameters[index].is_reported
            self._sources[index] = self._add_row(index, value) if is_named else value, None

    def _add_covariance_rows(
        self,
        first_index: int,
        root: Array,
        pairs: Iterable[tuple[int, int]],
        size: int,
    ) -> None:
        """Name the SDs and correlations of `root @ root.T` that are not sampled directly."""
        suffixes = self._find_suffixes()
        sds = pt.sqrt((root**2).sum(axis=1))
        correlations = [pt.dot(root[i], root[j]) / (sds[i] * sds[j]) for i, j in pairs]
        for index, value in enumerate([*(sds[k] for k in range(size)), *correlations], first_index):
            if index in suffixes:
                self._add_row(index, value)

    def _add_residual_covariance(self, lags: ResidualLagTerm) -> None:
        size = lags.visit_count
        pairs = list(zip(lags.earlier_visits.tolist(), lags.later_visits.tolist(), strict=True))
        for start in range(lags.span.start, lags.span.stop, lags.record.parameter_count):
            values = self._gather_values(range(start, start + lags.record.parameter_count))
            matrix = pt.eye(size)[lags.later_visits, lags.earlier_visits].set(-values[size:])
            root = pt.linalg.solve_triangular(matrix, pt.diag(values[:size]), lower=True)
            self._add_covariance_rows(start, root, pairs, size)

    def _add_effects(self, record: Effects) -> list[Array]:
        """The effects on the terms as written, in a non-centred parameterisation."""
        size = len(record.terms)
        indices = range(record.parameter_slice.start, record.parameter_slice.stop)
        values = [self._get_value(index) for index in indices]
        correlations = dict(zip(record.pairs, values[size:], strict=True))
        cholesky = triangular.build_cholesky(values[:size], correlations)
        root = [
            {i: entry for i, entry in enumerate(row) if i == j or (i, j) in correlations}
            for j, row in enumerate(cholesky)
        ]
        for centre, row in zip(record.centres, root, strict=True):
            for i, entry in row.items() if centre else ():
                root[0][i] = root[0].get(i, 0.0) - centre * entry
        dense = [[to_float_tensor(row.get(i, 0.0)) for i in range(size)] for row in root]
        self._add_covariance_rows(indices[0], pt.stacklists(dense), record.pairs, size)
        dimension = self._names.get_level_dimension(record.group)
        stems = [_format_effect_name(self._parameters[index].name) for index in indices[:size]]
        offsets = [
            pm.Normal(self._names.allocate_name(f"{stem}_offset"), dims=dimension) for stem in stems
        ]
        # The predictors read these parameters through the effects alone.
        self._sources |= dict.fromkeys(indices, (to_float_tensor(0.0), None))
        return [
            pm.Deterministic(
                self._names.allocate_name(stem),
                pt.add(*(entry * offsets[i] for i, entry in row.items())),
                dims=dimension,
            )
            for stem, row in zip(stems, root, strict=True)
        ]


def _format_effect_name(sd_name: str) -> str:
    """`y~x|g` for `y~sd(x|g)`."""
    if sd_name.startswith("sd("):
        return sd_name[3:-1]
    return sd_name.replace("~sd(", "~", 1)[:-1]
