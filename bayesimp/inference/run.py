"""Running the chains until they converge or the budget is spent, from the start or from a pause."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from bayesimp.errors import ModelError
from bayesimp.inference.backends import find_devices
from bayesimp.inference.backends.interface import StepInfo
from bayesimp.inference.chain_trace import ChainTrace, DrawBarrier
from bayesimp.inference.compiled_model import CompiledModel, compile_model, create_chains
from bayesimp.inference.convergence import (
    ConvergenceReport,
    assess_convergence,
    describe_divergences,
)
from bayesimp.inference.draw_recorder import DrawRecorder
from bayesimp.inference.run_state import RestorePoint, RunState
from bayesimp.inference.settings import DEFAULT_TUNE, SamplerSettings
from bayesimp.inference.state_layout import StateLayout
from bayesimp.memory_check import require_memory
from bayesimp.planning.records import Plan
from bayesimp.posterior import PosteriorDraws
from bayesimp.progress.tracking import report_count, report_stage

# Each is the target of one attempt. Sampling restarts with the next while steps diverge.
TARGET_ACCEPT_RATES = (0.8, 0.95, 0.99)
# Where block HMC needs more draws than this for each effective one, NUTS is usually faster.
FALLBACK_DRAWS_PER_ESS = 16
MIN_FALLBACK_DRAWS = 500
# With more unknowns than this, the usual warm-up can leave a chain with a step too short to use.
LONG_WARMUP_DIMENSION = 15_000
# With this many cells in a draw, 400 stored draws take 2 GB.
MANY_STORED_CELLS = 625_000
# A smaller change in `RunState.reference_logp` leaves a restored position in the typical set.
REFERENCE_LOGP_TOLERANCE = 0.05

# The summary's rows and their draws, shaped (rows, chains, draws).
type SummaryDraws = tuple[Sequence[str], np.ndarray]
type SummaryFunction = Callable[[PosteriorDraws], SummaryDraws]


class SnapshotStore(Protocol):
    """Receives the draws so far, with their `run_state`: when due, and on `KeyboardInterrupt`."""

    def is_due(self) -> bool: ...

    def save_snapshot(self, draws: PosteriorDraws) -> None: ...


@dataclass(frozen=True)
class SamplingResult:
    """`problems` are sentences for the user, each with a remedy."""

    draws: PosteriorDraws
    problems: tuple[str, ...]
    summary_draws: SummaryDraws


def _count_stored_cells(plan: Plan) -> int:
    """An upper bound on the missing cells of one stored draw."""
    stored_roles = (
        ("covariate", "outcome", "auxiliary") if plan.analysed_columns else ("covariate",)
    )
    conditionals = plan.imputation_plan.conditionals
    missing_count = sum(c.missing_count for c in conditionals if c.role in stored_roles)
    # A recorded cell does not count as missing, but its true value is latent.
    return missing_count + sum(c.cell_count for c in conditionals if c.role == "measurement")


def limit_stored_draws(plan: Plan, settings: SamplerSettings) -> SamplerSettings:
    """`settings` with fewer stored draws if each has over `MANY_STORED_CELLS` cells."""
    if _count_stored_cells(plan) <= MANY_STORED_CELLS:
        return settings
    return replace(settings, min_stored_draws=settings.min_stored_draws // 2)


def check_resources(plan: Plan, settings: SamplerSettings) -> None:
    """Raise before sampling if the device is absent or the memory is insufficient."""
    if settings.device != "cpu":
        find_devices(settings.device)
    missing_count = _count_stored_cells(plan)
    plan = plan.imputation_plan
    term_count = len({term for c in plan.conditionals for term in c.terms})
    predictor_count = sum(c.predictor_count for c in plan.conditionals)
    draw_count = settings.chains * settings.draws if settings.draws else settings.ess
    workspace_count = settings.chains if settings.device == "cpu" else 1
    require_memory(
        plan.row_count * (term_count + predictor_count) * (3 + 4 * workspace_count)
        + 6 * draw_count * len(plan.parameter_names)
        + 3 * missing_count * settings.min_stored_draws,
        f"A fit of {len(plan.parameter_names):,} parameters to {plan.row_count:,} rows with "
        f"{draw_count:,} draws",
        "Use fewer chains, draws, terms or rows.",
    )


def _get_parameter_draws(draws: PosteriorDraws) -> SummaryDraws:
    return draws.joint.plan.parameter_names, np.moveaxis(draws.reported_parameters, -1, 0)


def sample_posterior(
    layout: StateLayout,
    settings: SamplerSettings,
    summarize: SummaryFunction = _get_parameter_draws,
    plan: Plan | None = None,
    previous: PosteriorDraws | None = None,
    store: SnapshotStore | None = None,
    executor: Executor | None = None,
) -> SamplingResult:
    """Sample until the rows from `summarize` have converged, or until the budget is spent.

    The draws are of `plan`, by default the layout's. `layout` is that of its `imputation_plan`.
    They continue any `previous` draws, whose settings differ at most in their targets.
    """
    if not layout.size:
        # A complete table with no formula has no parameters: its means need only the bootstrap.
        empty = np.zeros(
            (settings.chains, settings.draws or 2 * settings.ess // settings.chains + 10, 0)
        )
        draws = PosteriorDraws(
            joint=layout.joint,
            parameters=empty,
            random_effects=empty,
            seed=settings.seed,
            run_state=RunState(settings=settings),
        )
        return SamplingResult(draws, (), summarize(draws))
    compiled = compile_model(layout, settings)
    state = previous.run_state if previous else None
    first_attempt = state.attempt if state else 0
    for attempt in range(first_attempt, len(TARGET_ACCEPT_RATES)):
        if compiled.has_nuts_fallback and (attempt or (state and not _has_block_steps(state))):
            compiled = compiled.switch_to_nuts()
        run = _SamplingAttempt(
            compiled,
            plan or layout.joint.plan,
            settings,
            attempt,
            previous if attempt == first_attempt else None,
        )
        try:
            with report_stage("Sampling"):
                draws, summary_draws, report = run.sample_draws(summarize, store, executor)
        except KeyboardInterrupt:
            if store is not None and (snapshot := run.take_snapshot() or previous):
                store.save_snapshot(snapshot)
            raise
        previous = draws
        divergence_problem = describe_divergences(draws.imputation_draws)
        if run.needs_fallback(report):
            continue
        if divergence_problem is None or (attempt and report.problems and settings.draws is None):
            break
    problems = [divergence_problem] if divergence_problem else []
    if report.problems:
        problems.insert(0, _describe_nonconvergence(report, draws.parameters.shape[1], settings))
    return SamplingResult(draws, tuple(problems), summary_draws)


def _has_block_steps(state: RunState) -> bool:
    return all("block_step_sizes" in point.variables for point in state.restore_points)


def _compute_growth_factor(required_draw_ratio: float) -> float:
    """Above a small ratio, and below a large one, which comes from an ESS that is often low."""
    factor = min(1.08 * required_draw_ratio, max(0.7 * required_draw_ratio, 1.6))
    return float(np.clip(factor, 1.15, 3))


def _describe_nonconvergence(
    report: ConvergenceReport, draw_count: int, settings: SamplerSettings
) -> str:
    remedy = "Raise draws, or leave it out to draw until convergence."
    if settings.draws is None:
        remedy = f"The budget is {settings.max_draws:,}: raise max_draws to draw more."
    symptoms = f"After {draw_count:,} draws in each chain, {'; '.join(report.problems)}."
    return " ".join([symptoms, *report.causes, remedy])


def _count_warmup_steps(compiled: CompiledModel, settings: SamplerSettings, attempt: int) -> int:
    is_large = compiled.target.layout.size > LONG_WARMUP_DIMENSION and compiled.blocks is None
    tune = 2 * DEFAULT_TUNE if is_large and not settings.is_tune_explicit else settings.tune
    return tune * (1 + 2 * attempt)


def _check_coordinates(state: RunState, compiled: CompiledModel) -> None:
    """Raise unless `state` has the coordinates of `compiled`, and as many blocks of block HMC."""
    step_sizes = state.restore_points[0].variables.get("block_step_sizes")
    has_other_blocks = step_sizes is not None and (
        compiled.blocks is None or step_sizes.shape != compiled.blocks.block_sizes.shape
    )
    if has_other_blocks or not math.isclose(
        state.reference_logp, compiled.reference_logp, abs_tol=REFERENCE_LOGP_TOLERANCE
    ):
        raise ModelError(
            "These chains cannot be continued, because this machine or version of bayesimp gives "
            "the sampler other coordinates. Their draws remain valid, and bi.load opens them. "
            "Continue with the machine and version that ran them, or start a new fit with another "
            "name for any checkpoint."
        )


class _SamplingAttempt:
    """The chains at one target acceptance rate. Draw counts are for one chain."""

    def __init__(
        self,
        compiled: CompiledModel,
        plan: Plan,
        settings: SamplerSettings,
        attempt: int,
        previous: PosteriorDraws | None,
    ) -> None:
        layout = compiled.target.layout
        self._compiled = compiled
        self._settings = settings
        self._attempt = attempt
        self._tune = _count_warmup_steps(compiled, settings, attempt)
        self._recorder = recorder = DrawRecorder(layout, plan, settings, previous)
        self._first_draw = recorder.draw_count
        self._target_draws = self._round_target(settings.initial_draws)
        self._previous_statistics = np.zeros((len(StepInfo._fields), settings.chains, 0))
        starts = (RestorePoint(-self._tune, {}),) * settings.chains
        if previous is not None and (state := previous.run_state):
            _check_coordinates(state, compiled)
            starts = state.restore_points
            statistics = np.array([previous.statistics[name] for name in StepInfo._fields])
            self._previous_statistics = statistics[..., : self._first_draw]
            self._target_draws = max(self._target_draws, previous.parameters.shape[1])
            if state.settings == settings:
                self._target_draws = state.target_draws
        self._barrier = DrawBarrier()
        self._traces = [
            ChainTrace(
                self._barrier, layout.joint.size, start, self._first_draw, recorder.trace_limit
            )
            for start in starts
        ]

    def sample_draws(
        self, summarize: SummaryFunction, store: SnapshotStore | None, executor: Executor | None
    ) -> tuple[PosteriorDraws, SummaryDraws, ConvergenceReport]:
        settings = self._settings
        target_accept = TARGET_ACCEPT_RATES[self._attempt]
        if executor is None:
            chains = create_chains(self._compiled, self._traces, settings.seed, target_accept)
        else:
            from bayesimp.inference.executor_chains import create_executor_chains

            chains = create_executor_chains(
                self._compiled, self._traces, settings, target_accept, executor
            )
        status = ""
        try:
            for chain in chains:
                chain.start()
            while True:
                draws = self._run_to_target(status, store)
                summary_draws = summarize(draws)
                report = assess_convergence(*summary_draws, draws, settings.ess)
                if self._is_finished(report) or self.needs_fallback(report):
                    break
                del draws  # its cells may be thinned, and would otherwise be in memory twice
                status = f"(ESS {report.ess:,.0f} so far)"
                growth = _compute_growth_factor(report.required_draw_ratio)
                self._target_draws = self._round_target(math.ceil(self._target_draws * growth))
        finally:
            self._barrier.close()
            for chain in chains:
                chain.join()
        draws = self._attach_run_state(draws)
        if report.problems:
            report = assess_convergence(*summary_draws, draws, settings.ess, final=True)
        return draws, summary_draws, report

    def take_snapshot(self) -> PosteriorDraws | None:
        """The draws that all chains have made, or None if there is no new one."""
        draw_count = self._count_logged_draws()
        if draw_count <= self._first_draw:
            return None
        self._recorder.record_draws(self._traces, draw_count)
        return self._attach_run_state(self._recorder.collect_draws(draw_count))

    def needs_fallback(self, report: ConvergenceReport) -> bool:
        """Whether block HMC mixes so slowly that the next attempt, with NUTS, should replace it."""
        settings = self._settings
        required_draws = settings.chains * self._target_draws * report.required_draw_ratio
        return (
            self._compiled.has_nuts_fallback
            and settings.draws is None
            and bool(report.problems)
            and self._target_draws >= MIN_FALLBACK_DRAWS
            and required_draws >= FALLBACK_DRAWS_PER_ESS * max(settings.ess, 1000)
        )

    def _round_target(self, draw_count: int) -> int:
        settings = self._settings
        return settings.draws or min(self._recorder.round_up(draw_count), settings.max_draws)

    def _is_finished(self, report: ConvergenceReport) -> bool:
        draw_count = self._target_draws
        max_draws = self._settings.max_draws
        exceeds_budget = (
            draw_count >= 1000 and draw_count * report.required_draw_ratio > 5 * max_draws
        )
        is_fixed = self._settings.draws is not None
        return not report.problems or is_fixed or draw_count >= max_draws or exceeds_budget

    def _count_logged_draws(self) -> int:
        logged_draws = min(trace.logged_draws for trace in self._traces)
        return self._recorder.round_down(min(logged_draws, self._target_draws))

    def _run_to_target(self, status: str, store: SnapshotStore | None) -> PosteriorDraws:
        recorder = self._recorder
        traces = self._traces
        target = recorder.round_up(self._target_draws)

        def poll_chains() -> None:
            step_count = sum(self._tune + trace.draw_count for trace in traces)
            report_count(step_count, len(traces) * (self._tune + target), "steps", status)
            logged_draws = self._count_logged_draws()
            for trace in traces:
                trace.select_restore_point(logged_draws)  # frees the earlier ones
            if store is not None and store.is_due() and (snapshot := self.take_snapshot()):
                store.save_snapshot(snapshot)

        while recorder.draw_count < target:
            stop = min(recorder.draw_count + recorder.max_pending_draws, target)
            self._barrier.run_until(stop, traces, poll_chains)
            recorder.record_draws(traces, stop)
        return recorder.collect_draws(self._target_draws)

    def _attach_run_state(self, draws: PosteriorDraws) -> PosteriorDraws:
        """`draws` with their statistics, and with the state from which they continue."""
        chain_count, draw_count, _ = draws.parameters.shape
        rows = [trace.get_statistics(self._first_draw, draw_count) for trace in self._traces]
        table = np.array(rows, float).reshape(chain_count, -1, len(StepInfo._fields))
        columns = np.concatenate([self._previous_statistics, np.moveaxis(table, -1, 0)], axis=-1)
        statistics = dict(zip(StepInfo._fields, columns, strict=True))
        statistics["diverging"] = statistics["diverging"].astype(bool)
        analysis = self._recorder.analysis
        next_draw = self._recorder.round_down(draw_count)
        state = RunState(
            settings=self._settings,
            attempt=self._attempt,
            target_draws=self._target_draws,
            reference_logp=self._compiled.reference_logp,
            restore_points=tuple(trace.select_restore_point(next_draw) for trace in self._traces),
            pilot_cells=analysis.pilot_cells if analysis else {},
        )
        sampled = draws.sampled_draws and replace(draws.sampled_draws, statistics=statistics)
        return replace(draws, statistics=statistics, sampled_draws=sampled, run_state=state)
