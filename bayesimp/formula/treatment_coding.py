"""Treatment coding of categorical columns, and which terms keep their reference level."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from bayesimp.data.table import Table, format_number_label
from bayesimp.errors import DataError, FormulaError
from bayesimp.formula.arithmetic import make_indicator
from bayesimp.formula.expression import Expr
from bayesimp.formula.size_limits import MAX_DESIGN_COLUMNS

# The categorical columns in a block of dummies, each with whether it keeps its reference level.
type CodingBlock = dict[str, bool]


def build_dummies(name: str, table: Table) -> tuple[dict[str, Expr], list[str]]:
    """An indicator for every observed level, and a note on each level that has none."""
    declared_levels = table.columns[name].levels
    observed_codes = np.unique(table.get_observed_values(name)).tolist()
    if len(observed_codes) < 2:
        raise DataError(f"{name!r} has fewer than two observed levels. Remove it from the model.")
    if len(observed_codes) > MAX_DESIGN_COLUMNS:
        raise FormulaError(
            f"{name!r} has {len(observed_codes):,} levels, and a design is limited to "
            f"{MAX_DESIGN_COLUMNS:,} columns. Merge levels, or leave it out if it identifies rows."
        )
    if not declared_levels:
        return {
            format_number_label(value): make_indicator(name, [value]) for value in observed_codes
        }, []
    codes = {int(code): [int(code)] for code in observed_codes}
    notes = []
    for code, level in enumerate(declared_levels):
        if code in codes:
            continue
        consequence = "is left out"
        if table.columns[name].kind == "ordinal":
            target_code = int(observed_codes[max(np.searchsorted(observed_codes, code) - 1, 0)])
            codes[target_code].append(code)
            consequence = f"shares the effect of {declared_levels[target_code]!r}"
        notes.append(f"Level {level!r} of {name!r} is never observed, and {consequence}.")
    return {
        declared_levels[target_code]: make_indicator(name, sorted(merged_codes))
        for target_code, merged_codes in codes.items()
    }, notes


def build_coding_blocks(names: Sequence[str], spanned: set[frozenset[str]]) -> list[CodingBlock]:
    """Code the interaction of `names` without repeating what is `spanned`, which is updated.

    All the cells of g:h span four independent parts: the constant, g, h and g:h, each without
    reference levels. A term adds the parts that no earlier term has. Two parts that differ by
    one column join into a block in which that column keeps its reference level. This is R's coding
    wherever R's has full rank.
    """
    parts = [
        part
        for size in range(len(names) + 1)
        for part in combinations(names, size)
        if frozenset(part) not in spanned
    ]
    spanned.update(map(frozenset, parts))
    blocks = [dict.fromkeys(part, False) for part in parts]
    for name in names:
        by_key = {frozenset(block.items()): block for block in blocks}
        for key, block in list(by_key.items()):
            if name in block and by_key.pop(key - {(name, False)}, None) is not None:
                block[name] = True
        blocks = list(by_key.values())
    return blocks
