"""For each draw of a fit, a state of the model in which the formula is the outcome's likelihood.

Leave-one-out scores and power-scaling reweight draws, which is valid only for a posterior, and
ArviZ pairs each weight with the same draw of the `posterior` group. Most fits hold such a state for
every draw. Two kinds do not:

- With an imputation model, the analysis parameters are sandwich draws. The posterior under the
  analysis model is then sampled, and each sandwich draw is transported to it.
- Where cells are thinned, only stored draws have random effects.

In both, the rest of a state is that of a *donor*, a stored posterior draw. It is adjusted by its
linear regression on the parameters, which is exact for a normal posterior.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from bayesimp.analysis.estimands.marginals import compute_summary_draws
from bayesimp.analysis.notices import warn_user
from bayesimp.errors import ConvergenceWarning
from bayesimp.factors.factor import Factor, JointModel
from bayesimp.inference.settings import resolve_settings
from bayesimp.inference.state_layout import StateLayout
from bayesimp.numerics.threads import limit_blas_threads
from bayesimp.posterior import PosteriorDraws
from bayesimp.spec.sampling import SamplingOptions

# The ESS of the run under the analysis model is half the fit's number of draws, within these.
MIN_ESS = 100
MAX_ESS = 1_000
MIN_EIGENVALUE = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class LikelihoodDraws(PosteriorDraws):
    """Every draw counts as stored. `donor_indices` has a stored draw of `donors` for each.

    `effect_adjustments` has, by factor, each draw's difference from its donor in the unconstrained
    parameters, and the slopes of the factor's random effects on them.
    """

    donors: PosteriorDraws
    donor_indices: np.ndarray
    effect_adjustments: Mapping[str, tuple[np.ndarray, np.ndarray]]

    def get_state(self, batch: np.ndarray) -> np.ndarray:
        donor_state = self.donors.get_state(self.donor_indices[batch])
        parts = [self.parameters[self.unravel_indices(batch)]]
        names = set(self.joint.plan.parameter_names)
        for factor in self.donors.joint.factors:
            if not (factor.effects and factor.conditional.parameters[0].name in names):
                continue
            effects = donor_state[:, _get_effect_span(factor)]
            if factor.name in self.effect_adjustments:
                differences, slopes = self.effect_adjustments[factor.name]
                effects = effects + differences[batch] @ slopes
            parts.append(effects)
        return np.hstack(parts)

    def draw_model_columns(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """The donors' columns. Only their cluster-level cells belong to these draws."""
        return self.donors.draw_model_columns(self.donor_indices[batch])

    def restrict_to_joint(self, joint: JointModel) -> LikelihoodDraws:
        """These draws for `joint`, whose parameters are those of some of this model's factors."""
        indices = [self.joint.plan.parameter_names.index(n) for n in joint.plan.parameter_names]
        return replace(self, joint=joint, parameters=self.parameters[..., indices])


def select_factors(joint: JointModel, roles: Collection[str]) -> JointModel:
    """The model of the factors with these `roles`, of their ancestors and of their recordings."""
    names: set[str] = set()
    for factor in reversed(joint.factors):
        if factor.conditional.role in roles or factor.name in names:
            names |= {factor.name, *factor.parents}
    names |= {each.mean_column for each in joint.table.recordings if each.column in names}
    table = joint.table.drop_columns(joint.by_name.keys() - names)
    plan = replace(
        joint.plan,
        columns=tuple(column for column in joint.plan.columns if column.name in table.columns),
        conditionals=tuple(c for c in joint.plan.conditionals if c.column in names),
        imputation_models=(),
        derived_outcomes=(),
    )
    return JointModel(plan, table)


def build_likelihood_model(joint: JointModel) -> JointModel:
    """The model of `build_likelihood_draws`.

    An auxiliary variable's terms may be undefined where the analysis model imputes, so beside an
    imputation model it is left out.
    """
    if not joint.plan.analysed_columns:
        return joint
    return select_factors(joint, ("covariate", "outcome", "competing", "selection"))


def build_likelihood_draws(draws: PosteriorDraws) -> LikelihoodDraws:
    chain_count, draw_count, _ = draws.parameters.shape
    chains, positions = np.divmod(np.arange(chain_count * draw_count), draw_count)
    is_transported = bool(draws.joint.plan.analysed_columns)
    donors = _sample_analysis_posterior(draws) if is_transported else draws
    joint = donors.joint
    stored_count = donors.shape[1]
    stored = _flatten_chains(donors.unconstrained_parameters[:, :: donors.stride])
    if is_transported:
        donor_indices = chains * stored_count + positions * stored_count // draw_count
        unconstrained = _transport_parameters(draws, donors, stored, donor_indices)
        parameters = joint.constrain_parameters(unconstrained).reshape(chain_count, draw_count, -1)
    else:
        donor_indices = chains * stored_count + positions // draws.stride
        unconstrained = _flatten_chains(draws.unconstrained_parameters)
        parameters = draws.parameters
    differences = unconstrained - stored[donor_indices]
    adjustments = {}
    for factor in joint.factors:
        if factor.effects and differences.any():
            span = _get_effect_span(factor)
            effects = donors.random_effects[..., span.start - joint.size : span.stop - joint.size]
            slopes = _fit_slopes(stored[:, factor.span], _flatten_chains(effects))
            adjustments[factor.name] = differences[:, factor.span], slopes
    return LikelihoodDraws(
        joint=joint,
        parameters=parameters,
        random_effects=parameters[..., :0],
        seed=draws.seed,
        donors=donors,
        donor_indices=donor_indices,
        effect_adjustments=adjustments,
    )


def _sample_analysis_posterior(draws: PosteriorDraws) -> PosteriorDraws:
    from bayesimp.inference.run import sample_posterior

    chain_count, draw_count, _ = draws.parameters.shape
    ess = int(np.clip(chain_count * draw_count // 2, MIN_ESS, MAX_ESS))
    options = SamplingOptions.from_arguments(seed=draws.seed, ess=ess, chains=chain_count)
    with limit_blas_threads():
        layout = StateLayout(build_likelihood_model(draws.joint))
        run = sample_posterior(layout, resolve_settings(options), compute_summary_draws)
    for problem in run.problems:
        warn_user(f"With the analysis model as the likelihood: {problem}", ConvergenceWarning)
    return run.draws


def _transport_parameters(
    draws: PosteriorDraws, donors: PosteriorDraws, stored: np.ndarray, donor_indices: np.ndarray
) -> np.ndarray:
    """Unconstrained parameters from the posterior of `donors`, one row for each of `draws`."""
    names = donors.joint.plan.parameter_names
    target = _flatten_chains(donors.unconstrained_parameters)
    reported = {p.name for c in donors.joint.plan.reported_conditionals for p in c.parameters}
    is_transported = np.isin(names, list(reported)) & (np.ptp(target, axis=0) > 0)
    source_names = draws.joint.plan.parameter_names
    source_indices = [source_names.index(names[index]) for index in np.flatnonzero(is_transported)]
    source = _flatten_chains(draws.unconstrained_parameters)[:, source_indices]
    transported = transport_sample(source, target[:, is_transported])
    unconstrained = stored[donor_indices]
    slopes = _fit_slopes(stored[:, is_transported], stored[:, ~is_transported])
    unconstrained[:, ~is_transported] += (transported - unconstrained[:, is_transported]) @ slopes
    unconstrained[:, is_transported] = transported
    return unconstrained


def transport_sample(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Map the rows of `source` to the distribution of the rows of `target`.

    Both samples are whitened by the symmetric root of their correlation matrix (ZCA-cor), which
    keeps each coordinate as close to its original as possible. Quantiles are matched there.
    """
    whitened_source = np.linalg.solve(_compute_root(source).T, (source - source.mean(axis=0)).T)
    root = _compute_root(target)
    whitened_target = np.linalg.solve(root.T, (target - target.mean(axis=0)).T)
    probabilities = (stats.rankdata(whitened_source, axis=1) - 0.5) / len(source)
    matched = [
        np.quantile(values, probability, method="hazen")
        for values, probability in zip(whitened_target, probabilities, strict=True)
    ]
    return target.mean(axis=0) + np.transpose(matched) @ root


def _compute_root(sample: np.ndarray) -> np.ndarray:
    """A matrix R for which RᵀR is the covariance of the rows."""
    eigenvalues, vectors = np.linalg.eigh(np.atleast_2d(np.corrcoef(sample, rowvar=False)))
    symmetric = vectors * np.sqrt(np.maximum(eigenvalues, MIN_EIGENVALUE)) @ vectors.T
    return symmetric * sample.std(axis=0)


def _fit_slopes(predictors: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Least-squares slopes, shaped (predictors, responses). A constant predictor gets 0."""
    scales = np.where(np.ptp(predictors, axis=0) > 0, predictors.std(axis=0), np.inf)
    standardized = (predictors - predictors.mean(axis=0)) / scales
    return np.linalg.pinv(standardized) @ (responses - responses.mean(axis=0)) / scales[:, None]


def _flatten_chains(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, values.shape[-1])


def _get_effect_span(factor: Factor) -> slice:
    """The positions of all of the factor's random effects in the joint model's state."""
    return slice(factor.effects[0].span.start, factor.effects[-1].span.stop)
