"""The cells of new rows that are marked as not applicable, as the fitted rules read them."""

import numpy as np
import pandas as pd

from bayesimp.data.frames import get_columns_by_name
from bayesimp.data.not_applicable import find_marked_cells, format_applies_column, mask_marked_cells
from bayesimp.data.table import Table


def prepare_marked_cells(frame: pd.DataFrame, fitted_table: Table) -> pd.DataFrame:
    """`frame` with NaN for a mark that is no level, and with each column that the model added."""
    columns = get_columns_by_name(frame) if fitted_table.rules else {}
    for name, rule in fitted_table.rules.items():
        if rule.condition is None:
            continue
        marked = (
            find_marked_cells({name: columns[name]}, frame).get(name) if name in columns else None
        )
        mask = np.zeros(len(frame), bool) if marked is None or marked.mask is None else marked.mask
        indicator = format_applies_column(name)
        if indicator in fitted_table.columns and indicator not in columns:
            frame = frame.assign(**{indicator: ~mask})
        if marked and mask.any() and marked.label not in fitted_table.columns[name].levels:
            frame = frame.assign(**{name: mask_marked_cells(columns[name], marked).array})
    return frame
