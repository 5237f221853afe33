"""When a table is so wide that `conditionals="auto"` limits the cost of its joint model."""

import numpy as np

from bayesimp.data.table import Table
from bayesimp.planning.model_spec import ModelSpec

# With more columns than this, or a factor with more levels, predictors are screened.
MAX_NARROW_COLUMNS = 15
MAX_NARROW_LEVELS = 50
# With more incomplete columns than this, a wide table avoids what needs Gibbs updates of them all.
MAX_FLEXIBLE_COLUMNS = 10


def has_many_levels(name: str, spec: ModelSpec, table: Table) -> bool:
    is_factor = bool(table.columns[name].levels) or name in spec.get_categorical_columns()
    return is_factor and len(np.unique(table.get_observed_values(name))) > MAX_NARROW_LEVELS


def is_wide_table(spec: ModelSpec, table: Table) -> bool:
    """Columns that `auxiliary="auto"` added do not count, since they have been screened."""
    names = set(spec.columns) - set(spec.automatic_auxiliaries)
    return spec.is_automatic and (
        len(names) > MAX_NARROW_COLUMNS or any(has_many_levels(n, spec, table) for n in names)
    )


def is_costly_model(spec: ModelSpec, table: Table) -> bool:
    """Whether flexible residuals would be too slow to choose and to sample.

    They need Gibbs updates of all their incomplete predictors, and with groups a quadrature.
    """
    if spec.imputes_whole_table and table.groups:
        return True
    incomplete = [name for name in spec.columns if np.isnan(table.values[name]).any()]
    has_large_factor = any(has_many_levels(name, spec, table) for name in incomplete)
    return has_large_factor or (
        len(incomplete) > MAX_FLEXIBLE_COLUMNS and is_wide_table(spec, table)
    )
