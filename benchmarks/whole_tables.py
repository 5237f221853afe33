"""Fit `Model(None, data)` with default settings to public tables, read from an installed R.

    uv run python benchmarks/whole_tables.py [TABLE ...]

Prints each table's convergence and impossible imputations. A finished table is recorded in the
results directory and is not fitted again, so delete that record after a change to the library.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
from r_tables import has_r_package, read_r_table
from replications import get_results_path, parse_arguments, print_markdown, resume_records

import bayesimp as bi

# The R package of each table.
PACKAGES = {
    "boys": "mice",
    "mammalsleep": "mice",
    "selfreport": "mice",
    "fdd": "mice",
    "tbc": "mice",
    "colon": "survival",
    "pbc": "survival",
    "Cars93": "MASS",
    "apisrs": "survey",
    "wpbc": "TH.data",
    "wa_churn": "modeldata",
    "Soybean": "mlbench",
}
# These have many incomplete columns, and run only if they are named.
UNREPORTED_TABLES = "apisrs", "Soybean"
IMPUTATION_COUNT = 20
# A column with at most this many consecutive whole numbers from 1 is a scale.
MAX_SCALE_POINTS = 7


def find_impossible_values(observed, imputed):
    """A mask of the `imputed` values that break a property of all the `observed` ones."""
    if isinstance(observed.dtype, pd.CategoricalDtype) and observed.dtype.ordered:
        return ~imputed.isin(observed.dtype.categories)
    if not pd.api.types.is_numeric_dtype(observed) or observed.nunique() <= 2:
        return ~imputed.isin(observed.unique())
    is_impossible = ~np.isfinite(imputed)
    if observed.min() >= 0:
        is_impossible |= imputed < 0
    if (observed % 1 == 0).all():
        is_impossible |= imputed % 1 != 0
        if observed.min() == 1 and observed.max() == observed.nunique() <= MAX_SCALE_POINTS:
            is_impossible |= ~imputed.between(1, observed.max())
    return is_impossible


def count_impossible_values(data, completed):
    """By column, in the stacked `completed` data sets. Cells that stay missing do not count."""
    counts = {}
    for name in data.columns:
        imputed = completed[name][np.tile(data[name].isna(), IMPUTATION_COUNT)].dropna()
        if len(imputed) and (count := find_impossible_values(data[name].dropna(), imputed).sum()):
            counts[name] = int(count)
    return counts


def fit_table(seed, name):
    data = read_r_table(PACKAGES[name], name)
    with warnings.catch_warnings(action="ignore", category=bi.Notice):
        model = bi.Model(None, data)
        fit = model.fit(seed=seed, progress=False)
    completed = pd.concat(fit.imputations(IMPUTATION_COUNT))[data.columns]
    impossible_counts = count_impossible_values(data, completed)
    return {
        "rows": f"{len(data):,}",
        "columns": data.shape[1],
        "converged": "yes" if fit.converged else "no",
        "impossible values": ", ".join(f"{n} in `{c}`" for c, n in impossible_counts.items()) or 0,
        "columns left incomplete": int(completed.isna().any().sum()),
    }


def main():
    reported = [name for name in PACKAGES if name not in UNREPORTED_TABLES]
    args = parse_arguments(__doc__, PACKAGES, None, reported)
    rows = {}
    for name in args.scenarios:
        if not has_r_package(PACKAGES[name]):
            print(f"Skipping {name}: R lacks the package {PACKAGES[name]}.", file=sys.stderr)
            continue
        path = get_results_path(args, name)
        (rows[f"`{name}`"],) = resume_records(path, [name], partial(fit_table, args.seed))
    print_markdown(pd.DataFrame(rows).T.rename_axis("table"))


if __name__ == "__main__":
    main()
