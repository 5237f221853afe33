"""The trials of a binomial response."""

from dataclasses import replace

import numpy as np

from bayesimp.data.table import Table
from bayesimp.errors import DataError
from bayesimp.formula.expression import ONE, evaluate_expr
from bayesimp.planning.records import Conditional, Response

# Beyond this, the log binomial coefficient has a rounding error over 0.001.
MAX_TRIALS = 1e11


def evaluate_trials(response: Response, table: Table) -> np.ndarray:
    """The number of trials in each row, which is 1 unless the response is binomial."""
    return np.broadcast_to(evaluate_expr(response.trials or ONE, table.values), len(table))


def check_trials(response: Response, table: Table) -> None:
    """Raise DataError unless each row's trials are a whole number, and at least its successes."""
    assert response.trials is not None
    name = response.column
    subject = f"The trials of {name!r}"
    for column in response.trials.columns:
        subject = f"{subject}, in {column!r},"
        if table.columns[column].kind != "numeric":
            raise DataError(f"{subject} must be numbers, not categories.")
    trials = evaluate_trials(response, table)
    if (is_missing := np.isnan(trials)).any():
        raise DataError(
            f"{subject} are missing in {table.format_rows(is_missing)}. Trials are not imputed: "
            "fill them in, or leave those rows out."
        )
    if (is_invalid := (trials < 0) | (trials > MAX_TRIALS) | (trials % 1 > 0)).any():
        raise DataError(
            f"{subject} must be whole numbers from 0 to {MAX_TRIALS:g}, unlike "
            f"{trials[is_invalid][0]:g} in {table.format_rows(is_invalid)}."
        )
    successes = table.values[name]
    if (is_excessive := successes > trials).any():
        raise DataError(
            f"{name!r} is {successes[is_excessive][0]:g} out of {trials[is_excessive][0]:g} trials "
            f"in {table.format_rows(is_excessive)}. In p(successes, trials), the second argument "
            "counts successes and failures together."
        )


def with_single_trial(conditional: Conditional) -> Conditional:
    """With one trial in each row, the mean of a binomial response is its probability."""
    if conditional.response.trials is None:
        return conditional
    response = replace(conditional.response, trials=ONE)
    return replace(
        conditional,
        response=response,
        further_terms=(((ONE, None),), *conditional.further_terms[1:]),
    )
