"""The posterior of a joint model worked out the slow way, sharing no arithmetic with the engine.

A test writes the model as `factors(p, d)`: from the parameters by row name and the columns as
attributes, each modelled column's log density in its own units.
"""

from itertools import product
from types import SimpleNamespace

import numpy as np
from known_families import PRIORS
from monte_carlo import (
    Estimate,
    assert_agree,
    compute_ess,
    estimate_mean,
    estimate_sd,
    expect_proportion,
    get_imputed_draws,
    get_parameter_draws,
    to_numeric_codes,
)
from scipy import stats

from bayesimp.inference.backends import compile_density
from bayesimp.inference.density import JointDensity
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.numerics.namespace import NUMPY


def log_prior(plan, p):
    """The priors that the plan lists. Default intercepts and cuts apply at the terms' centres."""
    total = 0.0
    for conditional in plan.conditionals:
        regressions = conditional.parameter_regressions
        regression_centres = {r.first_parameter: r.centres for r in regressions if r.intercept}
        for at, parameter in enumerate(conditional.parameters):
            value, name = p[parameter.name], parameter.name.rpartition("~")[2]
            if parameter.has_default_prior and name == "Intercept":
                value = value + _compute_centre_offset(conditional, at + 1, p)
            elif parameter.has_default_prior and at in regression_centres:
                value = value + _compute_centre_offset(
                    conditional, at + 1, p, regression_centres[at]
                )
            elif parameter.has_default_prior and name.startswith("cut["):
                value = value - _compute_centre_offset(conditional, 0, p)
            prior = PRIORS[parameter.prior.distribution](**dict(parameter.prior.arguments))
            total = total + prior.logpdf(value)
        total = total + _compute_copula_logp(conditional.parameters, p)
    return total


def _compute_copula_logp(parameters, p):
    """The log ratio of the slopes' multivariate normal prior to the product of its marginals."""
    correlations = {
        (index, index - lag): value
        for index, parameter in enumerate(parameters)
        for lag, value in enumerate(reversed(parameter.prior_correlations), start=1)
        if value and parameter.has_default_prior and parameters[index - lag].has_default_prior
    }
    indices = sorted({index for pair in correlations for index in pair})
    if not indices:
        return 0.0
    matrix = [[correlations.get((max(i, j), min(i, j)), i == j) for j in indices] for i in indices]
    slopes = [parameters[index] for index in indices]
    z = np.stack([p[each.name] / dict(each.prior.arguments)["sigma"] for each in slopes], axis=-1)
    joint_logp = stats.multivariate_normal(cov=np.array(matrix, float)).logpdf(z)
    return np.reshape(joint_logp, z.shape[:-1]) - stats.norm.logpdf(z).sum(axis=-1)


def _compute_centre_offset(conditional, first, p, centres=None):
    slopes = conditional.parameters[first:]
    centres = conditional.centres if centres is None else centres
    return sum(p[s.name] * centre for s, centre in zip(slopes, centres, strict=False))


class Likelihood:
    """Each row is summed over every combination of `grids` values in its missing cells.

    A missing cell with no grid drops its own factor, which is right if no observation reads it.
    """

    def __init__(self, columns, factors, grids):
        self.factors, rows = factors, []
        for cells in zip(*columns.values(), strict=True):
            pairs = zip(columns, cells, strict=True)
            choices = [grids.get(name, [v]) if np.isnan(v) else [v] for name, v in pairs]
            rows.append(list(product(*choices)))
        self.sizes = np.array([len(row) for row in rows])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.columns = dict(zip(columns, np.concatenate(rows).T, strict=True))

    def __call__(self, p):
        """The log likelihood, and the probability of each completion within its row."""
        with np.errstate(all="ignore"):
            factors = self.factors(p, SimpleNamespace(**self.columns))
            logp = sum(np.where(np.isnan(self.columns[n]), 0, f) for n, f in factors.items())
            rows = np.logaddexp.reduceat(logp, self.starts, axis=-1)
            return rows.sum(axis=-1), np.exp(logp - np.repeat(rows, self.sizes, axis=-1))


def _get_unknowns(model, positions):
    """The parameters and then the cells that NUTS moves, in the user's units."""
    layout = model._layout
    free = layout.to_unconstrained(positions)
    _, cells = layout.unpack_trace(free, positions[..., layout.joint.size :])
    return np.concatenate([layout.joint.constrain_parameters(free), *cells.values()], axis=-1)


def _compute_log_posterior(model, data, factors, grids, position):
    """In the sampler's coordinates, with the change of variables actual by differences."""
    names, unknowns = model.plan.parameter_names, _get_unknowns(model, position)
    p, rest = dict(zip(names, unknowns, strict=False)), unknowns[len(names) :]
    columns = {name: to_numeric_codes(data[name]).copy() for name in data}
    for name, mask in model._layout.strategies.get_masks(ImputationStrategy.LATENT).items():
        columns[name][mask], rest = np.split(rest, [mask.sum()])
    steps = 1e-4 * np.eye(len(position))
    jacobian = _get_unknowns(model, position + steps) - _get_unknowns(model, position - steps)
    likelihood = Likelihood(columns, factors, grids)(p)[0]
    return likelihood + log_prior(model.plan, p) + np.linalg.slogdet(jacobian)[1]


def compile_model_density(model, device="cpu"):
    target = JointDensity(model._layout)
    program = compile_density(
        target.compute_logp, target.layout.size, target.create_inputs(), device
    )
    return program.create_density()


def assert_independent_groups(model, rng):
    """A group's parameters change its own component alone, by as much as the log density."""
    target = JointDensity(model._layout)
    inputs = target.create_inputs()
    position = rng.uniform(-0.5, 0.5, target.layout.size)
    logp, components = target.compute_logp(NUMPY, position, inputs)
    group_count = len(target.groups)
    for group in range(group_count):
        moved = position.copy()
        moved[np.flatnonzero(target.parameter_groups == group)] += 0.3
        moved_logp, moved_components = target.compute_logp(NUMPY, moved, inputs)
        expected = (moved_logp - logp) * (np.arange(group_count) == group)
        changes = (moved_components - components)[:group_count]
        np.testing.assert_allclose(changes, expected, atol=1e-8)


def assert_compiled_density(rng, model, data, factors, grids=None):
    """The compiled density, up to a constant, and its gradient. `grids` lists discrete levels."""
    assert not model._layout.strategies.get_masks(ImputationStrategy.GIBBS), (
        "swept cells have no place in the density"
    )
    density = compile_model_density(model)

    def expected(position):
        return _compute_log_posterior(model, data, factors, grids or {}, position)

    positions = rng.normal(size=(3, density.size))
    actual = np.array([density.evaluate(position).logp for position in positions])
    expected_values = np.array([expected(position) for position in positions])
    assert np.isfinite([actual, expected_values]).all()
    np.testing.assert_allclose(np.diff(actual), np.diff(expected_values), rtol=0, atol=1e-6)
    for position in positions[:2]:
        direction = rng.normal(size=density.size)
        slope = (
            expected(position + 1e-4 * direction) - expected(position - 1e-4 * direction)
        ) / 2e-4
        np.testing.assert_allclose(
            density.evaluate(position).gradient @ direction, slope, rtol=1e-5, atol=1e-4
        )
    assert_independent_groups(model, rng)


class Reference:
    """The posterior by importance sampling, with missing values integrated out on even grids.

    The fit only suggests where to look: the weights correct whatever it has wrong.
    """

    def __init__(self, rng, model, fit, data, factors, grids, size=2000):
        self.fit, self.data, self.names = fit, data, list(model.plan.parameter_names)
        actual = get_parameter_draws(fit)
        self.draws = np.array([actual[name] for name in self.names])
        self.values, log_weights = self._propose(rng, model.plan, size)
        self.likelihood = Likelihood(
            {name: to_numeric_codes(data[name]) for name in data}, factors, grids
        )
        self.parts = [
            self.likelihood(dict(zip(self.names, part[..., None], strict=True)))
            for part in np.array_split(self.values, size // 100, axis=1)
        ]
        log_weights += np.concatenate([likelihood for likelihood, _ in self.parts])
        weights = np.nan_to_num(np.exp(log_weights - np.nanmax(log_weights)))
        self.weights = weights / weights.sum()
        assert 1 / (self.weights**2).sum() > size / 10, "the fit is far from the posterior"

    def _propose(self, rng, plan, size):
        positive = [p.prior.kernel.lower == 0 for c in plan.conditionals for p in c.parameters]
        free = self.draws.reshape(len(self.names), -1).copy()
        free[positive] = np.log(free[positive])
        proposal = stats.multivariate_t(free.mean(axis=1), np.cov(free), df=8)
        values = proposal.rvs(size, random_state=rng).T
        log_weights = values[positive].sum(axis=0) - proposal.logpdf(values.T)
        values[positive] = np.exp(values[positive])
        return values, log_weights + log_prior(plan, dict(zip(self.names, values, strict=True)))

    def mean(self, values):
        mean = values @ self.weights
        return Estimate(mean, np.sqrt((values - mean[..., None]) ** 2 @ self.weights**2))

    def assert_parameters(self):
        mean = self.mean(self.values)
        variance, error = self.mean((self.values - mean.value[:, None]) ** 2)
        sd = np.sqrt(variance)
        assert_agree(estimate_mean(self.draws), mean, self.names)
        assert_agree(estimate_sd(self.draws), Estimate(sd, error / (2 * sd)), self.names)

    def assert_imputations(self, column, above):
        """How often the imputed value exceeds `above`, for each cell and over all of them."""
        missing_mask, likelihood = self.data[column].isna().to_numpy(), self.likelihood
        event = likelihood.columns[column] > above
        chances = [np.add.reduceat(c * event, likelihood.starts, axis=-1) for _, c in self.parts]
        chances = np.nan_to_num(np.concatenate(chances)).T[missing_mask]
        actual = get_imputed_draws(self.fit, column)[missing_mask] > above
        assert_agree(estimate_mean(actual.mean(axis=0)), self.mean(chances.mean(axis=0)))
        # Chains that stay in one mode would pass on the width of their own errors.
        sizes = np.minimum(compute_ess(actual), actual[0].size)
        assert sizes.min() > 30, f"a missing cell in {column} hardly moves"
        expected = self.mean(chances)
        spread = expect_proportion(np.clip(expected.value, 0, 1), sizes).error
        assert_agree(
            Estimate(actual.mean(axis=(1, 2)), spread), expected, np.flatnonzero(missing_mask)
        )
