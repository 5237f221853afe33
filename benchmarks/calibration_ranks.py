"""Two ways to rank true values among posterior draws, for `calibration.py`.

Each `rank_*` function returns the ranks of its test quantities, with one for each independent
replication, and the imputation strategies in use. It samples inside the context `recorder`.
"""

import sys

import numpy as np
from calibration_models import (
    build_model,
    build_priors,
    compute_log_likelihood,
    delete_values,
    draw_parameters,
    get_prior_medians,
    get_stratum_names,
    is_stratum_specific,
    simulate_columns,
)

from bayesimp.errors import DataError, ModelError
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView
from bayesimp.inference.compiled_batch import compile_kernels
from bayesimp.inference.complete_data_sampler import CompleteDataSampler
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.kernels.interface import ImputationState
from bayesimp.inference.kernels.sequence import KernelSequence
from bayesimp.inference.state_layout import StateLayout
from bayesimp.inference.strategies import ImputationStrategy

DRAW_COUNT = 19


def compute_ranks(rng, true_quantities, drawn_quantities):
    """Ranks along the first axis of the draws, randomized so that they are uniform on (0, 1)."""
    ranks = {}
    for name, truth in true_quantities.items():
        draws = drawn_quantities[name]
        is_tied = np.isclose(draws, truth, rtol=1e-12, atol=0)
        lower_count = ((draws < truth) & ~is_tied).sum(axis=0)
        ranks[name] = (lower_count + rng.uniform(0, is_tied.sum(axis=0) + 1)) / (len(draws) + 1)
    return {name: np.ravel(values).tolist() for name, values in ranks.items()}


def compute_cell_quantities(model, columns, rows):
    """The missing values that `delete_values` requires at `rows`."""
    return {
        f"missing {name}": columns[name][..., rows + (name == "y")] for name in model.incomplete
    }


def get_strategy_names(layout):
    strategies = set(ImputationStrategy) - {ImputationStrategy.KNOWN}
    return {each.name.lower() for each in strategies if layout.strategies.get_masks(each)}


def check_priors(plan):
    names = [p.name for c in plan.conditionals for p in c.parameters if p.has_default_prior]
    if names:
        raise ValueError(f"The generative model has no prior for {names}.")


def sample_with_fit(fitted_model, seed, recorder, **sampling_options):
    """Draws of the parameters and the columns from `Model.fit`, and the strategies in use."""
    strategy_names = get_strategy_names(fitted_model._layout)
    with recorder:
        fit = fitted_model.fit(seed=seed, chains=1, progress=False, **sampling_options)
        draws = fit._result.draws
        batch = np.linspace(0, np.prod(draws.shape) - 1, DRAW_COUNT).astype(int)
        columns = draws.complete_columns(batch)
    return draws.reported_parameters[draws.unravel_indices(batch)], columns, strategy_names


def sample_complete_data(fitted_model, seed, recorder):
    """As `sample_with_fit`, by the sampler of `Fit.analyse`. Each draw is from its own chain."""
    table = fitted_model._table
    (factor,) = JointModel(fitted_model.plan, table).factors
    sampler = CompleteDataSampler(np.zeros(factor.size), np.random.default_rng([seed, 1]))
    rows = RowView(dict(table.values), np.arange(len(table)))
    sampler.draw_parameters(factor, rows)  # the warm-up, which tries several kernels
    with recorder:
        return sampler.draw_parameters(factor, rows), table.values, set()


def rank_tables(seed, recorder, model, row_count, stratum_count, sample_posterior, **options):
    """Sample once from `stratum_count` strata of `row_count` rows, each a replication."""
    rng = np.random.default_rng([seed, 0])
    priors = build_priors(model, stratum_count)
    first_rows = np.arange(stratum_count) * row_count
    specific_names = [name for name in model.priors if is_stratum_specific(name, stratum_count)]

    def expand_parameters(parameters):
        """Each parameter of `model`, with a last axis that broadcasts over the rows."""
        if stratum_count == 1:
            return {name: np.asarray(value)[..., None] for name, value in parameters.items()}
        return {
            name: np.stack(
                [parameters[n] for n in get_stratum_names(name, stratum_count)], -1
            ).repeat(row_count, axis=-1)
            if name in specific_names
            else np.asarray(parameters[name])[..., None]
            for name in model.priors
        }

    def compute_quantities(parameters, columns):
        by_row = compute_log_likelihood(model, parameters, columns)
        return {
            **{name: parameters[name][..., first_rows] for name in specific_names},
            **compute_cell_quantities(model, columns, first_rows),
            "log likelihood": np.add.reduceat(by_row, first_rows, axis=-1),
        }

    truth = expand_parameters(draw_parameters(rng, priors))
    columns = simulate_columns(rng, model, truth, stratum_count * row_count)
    data = delete_values(rng, model, columns, np.arange(len(columns["y"])) % row_count == 0)
    try:
        fitted_model = build_model(model, data, priors, stratum_count)
    except (DataError, ModelError) as error:  # as when a column has one observed value
        print(f"The table of seed {seed} is refused: {error}", file=sys.stderr)
        return {}, set()
    check_priors(fitted_model.plan)
    drawn, drawn_columns, strategy_names = sample_posterior(fitted_model, seed, recorder, **options)
    names = fitted_model.plan.parameter_names
    parameters = expand_parameters(dict(zip(names, drawn.T, strict=True)))
    quantities = compute_quantities(parameters, drawn_columns)
    return compute_ranks(rng, compute_quantities(truth, columns), quantities), strategy_names


def rank_rows(
    seed, recorder, model, kernel_name, row_count=4000, step_count=100, gibbs_scope="all"
):
    """Run one kernel alone at the true parameters, given which the rows are independent.

    A replication is a pair of rows, and each draw is the last state of its own chain.
    """
    rng = np.random.default_rng(seed)
    truth = get_prior_medians(model.priors)
    columns = simulate_columns(rng, model, truth, row_count)
    rows = np.arange(0, row_count, 2)
    data = delete_values(rng, model, columns, np.arange(row_count) % 2 == 0)
    fitted_model = build_model(model, data, model.priors)
    layout = StateLayout(JointModel(fitted_model.plan, fitted_model._table), gibbs_scope)
    sampler = ImputationSampler(layout.joint, layout.strategies)
    ancestral_masks = layout.strategies.get_masks(ImputationStrategy.ANCESTRAL)
    candidates = [
        *sampler.gibbs_sweep.kernels,
        *sampler.overrelaxed_sweep.kernels,
        *sampler.enumeration_kernels,
        *sampler.build_ancestral_samplers(ancestral_masks),
    ]
    kernels = {id(each): each for each in candidates if type(each).__name__ == kernel_name}
    sweep = KernelSequence(compile_kernels(kernels.values(), step_count))
    parameters = [truth[name] for name in fitted_model.plan.parameter_names]
    drawn_columns = {
        name: np.tile(values, (DRAW_COUNT, 1)) if name in model.incomplete else values
        for name, values in layout.initialization.columns.items()
    }
    state = ImputationState(np.tile(parameters, (DRAW_COUNT, 1)), drawn_columns)
    with recorder:
        for _ in range(step_count):
            sweep.step(rng, state)

    def compute_quantities(columns):
        by_row = compute_log_likelihood(model, truth, columns)
        log_likelihood = np.add.reduceat(by_row, rows, axis=-1)
        return compute_cell_quantities(model, columns, rows) | {"log likelihood": log_likelihood}

    ranks = compute_ranks(rng, compute_quantities(columns), compute_quantities(drawn_columns))
    return ranks, get_strategy_names(layout)
