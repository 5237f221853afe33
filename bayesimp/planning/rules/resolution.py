"""What the observed cells imply under the rules: violations, determined cells and constraints."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from bayesimp.data.rules import OtherwiseMeaning, Rule, RuleStatus
from bayesimp.data.table import Table
from bayesimp.errors import DataError, ModelError
from bayesimp.formula.equations import is_solvable, solve_expr
from bayesimp.formula.expression import Expr, evaluate_expr
from bayesimp.formula.expression_analysis import is_affine, is_step_function, iterate_subexprs
from bayesimp.formula.rule_evaluation import (
    build_test,
    find_constrained_cells,
    find_missing_inputs,
    list_equations,
)
from bayesimp.planning.possible_values import PossibleValues, find_lattice_step
from bayesimp.planning.rules.answers import add_answer_indicators
from bayesimp.planning.rules.partial_totals import count_partial_totals

# A numeric filter with more distinct values than this is never taken to have only those.
MAX_CODE_COUNT = 20


def resolve_rules(table: Table, fitted: Table | None = None, unread: Collection[str] = ()) -> Table:
    """Check the rules, fill in the cells that they determine, and set each row's `RuleStatus`.

    A follow-up becomes its potential value. For new rows, `fitted` is the table of the fit, and
    `unread` names the columns that are absent or held out.
    """
    resolver = _RuleResolver(table, fitted)
    if fitted is None:
        resolver.check_partial_totals()
    resolver.propagate_values(reads_otherwise=False)
    if fitted is None:
        resolver.infer_otherwise_meanings()
    resolver.propagate_values(reads_otherwise=True)
    return add_answer_indicators(resolver.build_table(), table.values, fitted, unread)


class _RuleResolver:
    """`values` are as the analyst reads them, so a skipped cell may hold `otherwise`."""

    def __init__(self, table: Table, fitted: Table | None) -> None:
        self.table = table
        self.reference = fitted or table
        self.rules = dict(table.rules)
        self.values = dict(table.values)

    def _evaluate(self, expr: Expr, replaced: Mapping[str, np.ndarray] = {}) -> np.ndarray:
        return np.broadcast_to(evaluate_expr(expr, {**self.values, **replaced}), len(self.table))

    def _get_recorded_mask(self, rule: Rule) -> np.ndarray:
        return self.values[rule.status_column] == RuleStatus.RECORDED

    def _get_answered_mask(self, rule: Rule) -> np.ndarray:
        values = self.values[rule.name]
        return ~np.isnan(values) & (values != rule.otherwise)

    def check_partial_totals(self) -> None:
        for name, rule in self.rules.items():
            if rule.formula is None or not self._get_recorded_mask(rule).any():
                continue
            terms = _list_summed_terms(rule.formula)
            total = np.where(self._get_recorded_mask(rule), self.values[name], np.nan)
            if count := count_partial_totals(total, [*map(self._evaluate, terms)]):
                raise DataError(
                    f"In {count:,} rows, {name!r} was computed from its observed parts alone, so "
                    f"it says nothing about the missing ones. {rule.description} Drop the column "
                    "from the data, or make it missing wherever a part is. If a blank part means "
                    "0, fill that in."
                )

    def infer_otherwise_meanings(self) -> None:
        """From whether `otherwise` occurs where the question applies, and where it does not."""
        for name, rule in self.rules.items():
            if rule.condition is not None:
                conditions = self._evaluate(rule.condition)[self.values[name] == rule.otherwise]
                meaning: OtherwiseMeaning = "skip"
                if (conditions == 1).any():
                    meaning = "either" if (conditions == 0).any() else "answer"
                self.rules[name] = replace(rule, otherwise_meaning=meaning)

    def _iter_requirements(
        self, rule: Rule, reads_otherwise: bool
    ) -> Iterator[tuple[RuleStatus, np.ndarray]]:
        """Each status with the rows in which its test must hold."""
        if rule.condition is None:
            yield RuleStatus.RESTRICTS, self._get_recorded_mask(rule)
            return
        yield RuleStatus.MUST_APPLY, self._get_answered_mask(rule)
        if reads_otherwise:
            status = {
                "skip": RuleStatus.MUST_SKIP,
                "answer": RuleStatus.MUST_APPLY,
                "either": RuleStatus.EQUALS_OTHERWISE,
            }[rule.otherwise_meaning]
            is_undecided = np.isnan(self._evaluate(rule.condition))
            yield status, is_undecided & (self.values[rule.name] == rule.otherwise)

    def propagate_values(self, reads_otherwise: bool) -> None:
        """Fill in determined cells, until that determines no other."""
        previous_count = -1
        while previous_count != (count := sum(np.isnan(v).sum() for v in self.values.values())):
            previous_count = count
            for rule in self.rules.values():
                if rule.formula is not None and not is_step_function(rule.formula):
                    self._solve_single_parts(rule, rule.formula)
                    continue
                for status, rows in self._iter_requirements(rule, reads_otherwise):
                    self._fill_single_levels(build_test(rule, status), rows)

    def _fill_cells(self, name: str, rows: np.ndarray, cells: np.ndarray) -> None:
        if (rows & self.table.get_censored_mask(name)).any():
            raise _build_censored_error(name, self.table, rows)
        representatives = self.table.get_representative_rows(name)
        by_cell = np.full(len(self.table), np.nan)
        by_cell[representatives[rows]] = cells[rows]
        values = self.values[name]
        self.values[name] = np.where(np.isnan(values), by_cell[representatives], values)

    def _fill_single_levels(self, test: Expr, rows: np.ndarray) -> None:
        """Fill in each cell of which only one level can pass `test`."""
        rows = rows & np.isnan(self._evaluate(test))
        for name, mask in find_missing_inputs(test, self.values, rows).items():
            if not len(levels := self._list_levels(name, test)):
                continue
            is_possible = np.array([self._evaluate(test, {name: level}) != 0 for level in levels])
            is_determined = mask & (is_possible.sum(axis=0) == 1)
            self._fill_cells(name, is_determined, levels[is_possible.argmax(axis=0)])

    def _list_levels(self, name: str, test: Expr) -> np.ndarray:
        """Every value that the column can take, or none if those are not known."""
        column = self.reference.columns[name]
        levels = np.unique(self.reference.get_observed_values(name))
        if column.kind == "ordinal":
            levels = np.arange(len(column.levels), dtype=float)
        has_order = any(
            expr.op in ("less", "less_equal") and name in expr.columns
            for expr in iterate_subexprs(test)
        )
        is_code = len(levels) <= (2 if has_order else MAX_CODE_COUNT)
        return levels if column.levels or is_code else np.zeros(0)

    def _solve_single_parts(self, rule: Rule, formula: Expr) -> None:
        """Fill in each part that is the only missing one of a recorded total."""
        target = self.values[rule.recorded_column]
        masks = find_missing_inputs(formula, self.values, self._get_recorded_mask(rule))
        is_single = np.sum(list(masks.values()), axis=0) == 1
        for name, mask in masks.items():
            if not ((rows := mask & is_single).any() and is_solvable(formula, name)):
                continue
            cells = solve_expr(formula, name, target, self._evaluate)
            observed = np.unique(self.reference.get_observed_values(name))
            if step := find_lattice_step(observed) or float(not (observed % 1).any()):
                nearest = PossibleValues(step=step, origin=float(observed[0])).find_nearest(cells)
                error = np.abs(self._evaluate(formula, {name: nearest}) - target)
                cells = np.where(error <= rule.tolerance, nearest, cells)
            # Rounding of the total must not put a part beyond its observed range.
            clipped = np.clip(cells, observed[0], observed[-1])
            if (rows & (clipped != cells)).any():
                excess = self._compute_excess_errors(rule, formula, {name: clipped})
                error = np.abs(self._evaluate(formula, {name: clipped}) - target)
                # That of the other parts counts only where this one would change sign.
                is_clipped = np.where(cells * clipped <= 0, excess <= 0, error <= rule.tolerance)
                cells = np.where(is_clipped, clipped, cells)
            is_count = step >= 1 and observed[0] == 0
            if (is_invalid := rows & (~np.isfinite(cells) | (is_count & (cells < 0)))).any():
                raise DataError(
                    f"In {self.table.format_rows(is_invalid)}, {rule.name!r} is "
                    f"{target[is_invalid][0]:g}, for which {name!r} would have to be "
                    f"{cells[is_invalid][0]:g}. {rule.description} Correct the values, or make "
                    f"{rule.name!r} missing there."
                )
            self._fill_cells(name, rows, cells)

    def build_table(self) -> Table:
        table = self.table
        statuses = {
            rule.status_column: self._find_derived_statuses(rule, rule.formula)
            if rule.formula is not None
            else self._find_follow_up_statuses(rule)
            for rule in self.rules.values()
        }
        values = dict(self.values)
        for name, rule in self.rules.items():
            if rule.formula is not None:
                values[name] = np.where(
                    self._get_recorded_mask(rule),
                    values[rule.recorded_column],
                    self._evaluate(rule.formula),
                )
            else:
                is_unanswered = np.isin(
                    statuses[rule.status_column],
                    [RuleStatus.SKIPPED, RuleStatus.MUST_SKIP, RuleStatus.EQUALS_OTHERWISE],
                )
                values[name] = np.where(is_unanswered, np.nan, values[name])
        missing_masks = {
            name: table.get_frame_missing_mask(name)
            for name in table.values
            if values[name] is not table.values[name]
        }
        table = replace(
            table,
            values=values,
            rules=self.rules,
            frame_missing_masks={**table.frame_missing_masks, **missing_masks},
        )
        return table.add_derived_columns(statuses)

    def _find_follow_up_statuses(self, rule: Rule) -> np.ndarray:
        assert rule.condition is not None
        table = self.table
        condition = self._evaluate(rule.condition)
        if (is_violated := self._get_answered_mask(rule) & (condition == 0)).any():
            value = self._format_value(rule.name, self.values[rule.name][is_violated][0])
            raise DataError(
                f"{rule.name!r} is {value} in {table.format_rows(is_violated)}, where it does not "
                f"apply: {rule.description} Correct {rule.name!r} or its filter, or make one of "
                f"them missing. If {value} marks a skipped question, give otherwise={value}."
            )
        statuses = np.where(condition == 0, float(RuleStatus.SKIPPED), RuleStatus.OPEN)
        for status, rows in self._iter_requirements(rule, reads_otherwise=True):
            statuses[rows & np.isnan(condition)] = status
        return statuses

    def _format_value(self, name: str, value: float) -> str:
        levels = self.table.columns[name].levels
        return repr(levels[int(value)]) if levels else f"{value:g}"

    def _find_derived_statuses(self, rule: Rule, formula: Expr) -> np.ndarray:
        is_recorded = self._get_recorded_mask(rule)
        self._check_recorded_values(rule, formula)
        is_open = is_recorded & np.isnan(self._evaluate(formula))
        status = RuleStatus.RESTRICTS if is_step_function(formula) else RuleStatus.EQUATION
        return np.where(is_open, float(status), self.values[rule.status_column])

    def _compute_excess_errors(
        self, rule: Rule, formula: Expr, replaced: Mapping[str, np.ndarray] = {}
    ) -> np.ndarray:
        """The recorded value's error beyond its own rounding and that of each part."""
        values = {**self.values, **replaced}
        computed = self._evaluate(formula, values)
        excess = np.abs(computed - values[rule.recorded_column]) - rule.tolerance
        if not (self._get_recorded_mask(rule) & (excess > 0)).any():
            return excess
        has_exact_integers = is_affine(formula) or is_step_function(formula)
        for name in formula.columns:
            observed = np.unique(self.reference.get_observed_values(name))
            step = min(find_lattice_step(observed), 1)
            if self.table.columns[name].levels or (step == 1 and has_exact_integers):
                continue
            changes = [
                np.abs(self._evaluate(formula, {**values, name: values[name] + shift}) - computed)
                for shift in (-step / 2, step / 2)
            ]
            is_status = any(name == other.status_column for other in self.rules.values())
            excess = excess - (0 if is_status else np.nan_to_num(np.fmax(*changes)))
        return excess

    def _check_recorded_values(self, rule: Rule, formula: Expr) -> None:
        excess = self._compute_excess_errors(rule, formula)
        if (is_violated := self._get_recorded_mask(rule) & (excess > 0)).any():
            computed = self._evaluate(formula)
            recorded = self.values[rule.recorded_column]
            actual = self._format_value(rule.name, recorded[is_violated][0])
            expected = self._format_value(rule.name, computed[is_violated][0])
            raise DataError(
                f"{rule.name!r} is {actual} in {self.table.format_rows(is_violated)}, where its "
                f"parts give {expected}: {rule.description} Correct the values or the rule, or "
                f"make {rule.name!r} missing there."
            )


def _list_summed_terms(formula: Expr) -> list[Expr]:
    """The subexpressions of which `formula` is a linear function."""
    args = [arg for arg in formula.args if arg.columns]
    if formula.op == "add" or (formula.op == "multiply" and len(args) == 1):
        return [term for arg in args for term in _list_summed_terms(arg)]
    return [formula]


def _build_censored_error(name: str, table: Table, rows: np.ndarray) -> ModelError:
    return ModelError(
        f"{name!r} is censored in {table.format_rows(rows & table.get_censored_mask(name))}, and a "
        "rule restricts it there too. Remove its limits in those rows, or the rule."
    )


def check_constrained_cells(table: Table) -> None:
    """Refuse the restrictions on missing cells that no sampler here can respect."""
    for name, mask in find_constrained_cells(table).items():
        if (mask & table.get_censored_mask(name)).any():
            raise _build_censored_error(name, table, mask)
    tied_masks: dict[str, np.ndarray] = {}
    for equation in list_equations(table):
        total = equation.rule.name
        for name, mask in equation.part_masks.items():
            cause = ""
            if (is_shared := mask & tied_masks.get(name, np.False_)).any():
                cause = "it is part of another recorded total too"
                mask = is_shared
            elif not is_solvable(equation.formula, name):
                cause = "the rule cannot be solved for it"
            elif name in table.measurement_levels or table.visits is not None:
                cause = "its value is tied to other rows of its cluster"
            if cause:
                raise DataError(
                    f"{total!r} is recorded in {table.format_rows(mask)}, where {name!r} is "
                    f"missing and cannot be imputed to agree with it, since {cause}. Make "
                    f"{total!r} missing there, so that it is computed from the imputed parts."
                )
            tied_masks[name] = mask | tied_masks.get(name, np.False_)
