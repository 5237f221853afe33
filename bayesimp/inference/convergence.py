"""Whether the draws can be trusted, and if not, how many more to make or what to say."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesimp.inference.convergence_causes import describe_causes
from bayesimp.inference.diagnostics import ess_bulk, ess_tail, r_hat
from bayesimp.planning.records import Plan
from bayesimp.posterior import PosteriorDraws

MAX_R_HAT = 1.01
# The conditionals can have thousands of parameters, some of which pass 1.01 by chance.
MAX_CONDITIONAL_R_HAT = 1.03
# The largest of more R-hats than this has the wider limit, which takes about the same ESS of each.
MANY_PARAMETER_COUNT = 300
MAX_MANY_PARAMETER_R_HAT = 1.05
# The target of the tail ESS, as a fraction of that of the bulk ESS.
TAIL_ESS_FRACTION = 0.5


@dataclass(frozen=True)
class ConvergenceReport:
    """`required_draw_ratio` estimates the factor by which the run is too short.

    `causes` are sentences on why the chains mix slowly, which only a final assessment has.
    """

    problems: tuple[str, ...]
    required_draw_ratio: float
    ess: float
    causes: tuple[str, ...] = ()


def assess_convergence(
    names: Sequence[str],
    summary_draws: np.ndarray,
    draws: PosteriorDraws,
    target_ess: float,
    final: bool = False,
) -> ConvergenceReport:
    """Assess the summary's rows, shaped (rows, chains, draws), and then the other parameters.

    `target_ess` applies to the summary's rows and to a baseline hazard. The R-hats of the other
    parameters are skipped while those fail, unless this assessment is `final`.
    """
    plan = draws.joint.plan
    if not len(names):
        names = plan.parameter_names
        summary_draws = np.moveaxis(draws.reported_parameters, -1, 0)
    other_draws = {
        name: values
        for name, values in draws.get_unreported_parameters().items()
        if name not in names
    }
    parameter_draws = np.array(list(other_draws.values()))
    other_indices = {name: index for index, name in enumerate(other_draws)}
    sample_sizes = dict(zip(names, ess_bulk(summary_draws), strict=True))
    if hidden_names := [name for name in _get_hidden_names(plan) if name in other_indices]:
        hidden_draws = parameter_draws[[other_indices[name] for name in hidden_names]]
        sample_sizes.update(zip(hidden_names, ess_bulk(hidden_draws), strict=True))
    slowest = min(sample_sizes, key=sample_sizes.__getitem__)
    min_ess = sample_sizes[slowest]
    required_draw_ratio = max(1.0, target_ess / min_ess)
    problems = []
    if required_draw_ratio > 1:
        problems.append(f"{slowest} has a bulk ESS of {int(min_ess)}, under {target_ess:g}")
    else:
        tail_sizes = ess_tail(summary_draws)
        target_tail_ess = TAIL_ESS_FRACTION * target_ess
        if tail_sizes.min() < target_tail_ess:
            slowest = names[int(tail_sizes.argmin())]
            required_draw_ratio = target_tail_ess / tail_sizes.min()
            problems.append(
                f"{slowest} has a tail ESS of {int(tail_sizes.min())}, under {target_tail_ess:g}"
            )
    checks = [(names, r_hat(summary_draws), MAX_R_HAT)]
    if other_indices and (final or not problems):
        batches = np.array_split(list(other_indices.values()), -(-len(other_indices) // 200))
        r_hats = np.concatenate([r_hat(parameter_draws[batch]) for batch in batches])
        is_many = len(r_hats) > MANY_PARAMETER_COUNT
        limit = MAX_MANY_PARAMETER_R_HAT if is_many else MAX_CONDITIONAL_R_HAT
        checks.append((list(other_indices), r_hats, limit))
    for labels, r_hats, limit in checks:
        worst = int(np.nan_to_num(r_hats).argmax())
        if r_hats[worst] > limit:
            slowest = slowest if problems else labels[worst]
            problems.append(f"{labels[worst]} has an R-hat of {r_hats[worst]:.3f}, over {limit}")
            # The largest R-hat is noisy, and often falls faster than its expectation does.
            excess_ratio = (r_hats[worst] - 1) / (limit - 1)
            required_draw_ratio = max(required_draw_ratio, min(excess_ratio / 2, 2))
    causes = describe_causes(draws.imputation_draws, slowest) if final and problems else ()
    return ConvergenceReport(tuple(problems), required_draw_ratio, min_ess, causes)


def _get_hidden_names(plan: Plan) -> list[str]:
    """The analysis model's sampled parameters that the summary omits, but predictions depend on."""
    return [
        parameter.name
        for conditional in plan.reported_conditionals
        for parameter in conditional.parameters
        if not parameter.is_reported and parameter.prior.distribution != "Fixed"
    ]


def describe_divergences(draws: PosteriorDraws) -> str | None:
    """Say how many steps diverged, and near which parameter's extremes they began."""
    diverging = draws.statistics["diverging"]
    if not diverging.any():
        return None
    values = draws.unconstrained_parameters
    scales = np.maximum(values.std(axis=(0, 1)), 1e-300)
    scores = (values[diverging] - values.mean(axis=(0, 1))) / scales
    name = draws.joint.plan.parameter_names[np.abs(scores.mean(axis=0)).argmax()]
    return (
        f"{diverging.sum()} of {diverging.size} steps diverged, most clearly at extreme values of "
        f"{name}, so its tails may be wrong. Give it a narrower prior, or simplify its model."
    )
