"""The run behind `Model.fit` and `Fit.extend`, with its progress, checkpoints and warnings."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from bayesimp.analysis.estimands.marginals import compute_summary_draws
from bayesimp.analysis.notices import warn_user
from bayesimp.analysis.posterior_cache import FitResult
from bayesimp.data.table import Table
from bayesimp.errors import ConvergenceWarning, ModelError
from bayesimp.inference import run
from bayesimp.inference.settings import SamplerSettings, resolve_settings
from bayesimp.inference.state_layout import StateLayout
from bayesimp.io.atomic_write import parse_path
from bayesimp.io.checkpoints import CheckpointStore, FileCheckpointStore
from bayesimp.numerics.threads import limit_blas_threads
from bayesimp.planning.records import Plan
from bayesimp.posterior import PosteriorDraws
from bayesimp.progress.display import show_progress
from bayesimp.spec.sampling import SamplingOptions, check_executor


def run_fit(
    plan: Plan,
    table: Table,
    get_layout: Callable[[], StateLayout],
    settings: SamplerSettings,
    options: SamplingOptions,
    executor: Executor | None = None,
    previous: PosteriorDraws | None = None,
) -> FitResult:
    """Continue `previous` or a stored snapshot, whichever is further, or else start new chains."""
    check_executor(executor)
    if executor is not None and settings.device != "cpu":
        raise ModelError(
            f"With device={settings.device!r}, all chains run together on the device, so they "
            "cannot run on executor. Leave out one of the two."
        )
    if not plan.outcomes:
        min_stored_draws = max(settings.min_stored_draws, 2 * settings.ess)
        settings = replace(settings, min_stored_draws=min_stored_draws)
    run.check_resources(plan, settings)
    store_arguments = plan, table, settings, options.seed is not None
    if options.checkpoint is None:
        store = CheckpointStore(*store_arguments)
    else:
        store = FileCheckpointStore(parse_path(options.checkpoint), *store_arguments)
    with (
        show_progress("Preparing the sampler", options.progress, is_immediate=True),
        limit_blas_threads(),
    ):
        candidates = [draws for draws in (store.load_snapshot(), previous) if draws is not None]
        previous = max(candidates, key=_measure_run, default=None)
        if previous is not None:
            _check_draw_limit(previous, settings)
            settings = replace(settings, seed=previous.seed)
        try:
            result = run.sample_posterior(
                get_layout(), settings, compute_summary_draws, plan, previous, store, executor
            )
        except KeyboardInterrupt as interrupt:
            if note := store.describe_snapshot():
                interrupt.add_note(note)
            raise
        store.save_result(result.draws, result.problems)
    for problem in result.problems:
        warn_user(problem, ConvergenceWarning)
    fit_result = FitResult(result.draws, result.problems)
    vars(fit_result)["summary_draws"] = result.summary_draws  # fills the cached property
    return fit_result


def extend_fit(
    draws: PosteriorDraws,
    targets: dict[str, int | None],
    progress: bool,
    checkpoint: Any,
    executor: Executor | None,
) -> FitResult:
    """`targets` has the arguments ess, draws and max_draws. With none given, the fit's apply."""
    if draws.run_state is None:
        raise ModelError(
            "This fit was saved by an earlier version of bayesimp, without the state of its "
            "chains, so it cannot be extended. Fit the model again."
        )
    settings = draws.run_state.settings
    given = {name: value for name, value in targets.items() if value is not None}
    options = SamplingOptions.from_arguments(
        **{"ess": settings.ess} | given,
        seed=settings.seed,
        chains=settings.chains,
        progress=progress,
        checkpoint=checkpoint,
    )
    if given:
        default_max_draws = max(resolve_settings(options).max_draws, draws.parameters.shape[1])
        settings = replace(
            settings,
            ess=options.ess,
            draws=options.draws,
            max_draws=options.max_draws or default_max_draws,
        )
    joint = draws.imputation_draws.joint
    plan = draws.joint.plan
    return run_fit(
        plan, draws.table, lambda: StateLayout(joint), settings, options, executor, draws
    )


def _measure_run(draws: PosteriorDraws) -> tuple[int, int]:
    assert draws.run_state is not None
    return draws.run_state.attempt, draws.parameters.shape[1]


def _check_draw_limit(previous: PosteriorDraws, settings: SamplerSettings) -> None:
    draw_count = previous.parameters.shape[1]
    name = "draws" if settings.draws else "max_draws"
    limit = settings.draws or settings.max_draws
    if limit < draw_count:
        raise ModelError(
            f"Each chain has {draw_count:,} draws already, and {name}={limit} counts those too. "
            f"Give {name} of at least {draw_count}."
        )
