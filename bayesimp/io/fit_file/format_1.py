"""The migration of format version 1, which is read and never written.

That version held the sampler's unconstrained parameters, strategy codes and partially centered
random effects, the records under their Python names of the time, and the frame without Arrow.
"""

import datetime as dt
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.table import Table
from bayesimp.factors.centering import build_centered_model
from bayesimp.factors.factor import JointModel
from bayesimp.families.priors import Prior
from bayesimp.io.fit_file.arrow_stream import read_stream
from bayesimp.io.fit_file.contents import (
    FitContents,
    ShiftContents,
    build_joint_model,
    check_draws,
)
from bayesimp.io.fit_file.fit_codec import decode_table
from bayesimp.io.fit_file.frame_codec import (
    MASKED_ARRAY_TYPES,
    assemble_frame,
    build_index,
    merge_duplicate_levels,
)
from bayesimp.io.fit_file.manifest import Tree
from bayesimp.io.fit_file.schema import decode_record, encode_record
from bayesimp.io.fit_file.value_codec import decode_cell, encode_cell, validate_time_zone
from bayesimp.posterior import ImputedCells, PosteriorDraws
from bayesimp.sensitivity.delta_terms import DeltaTerm

_LATENT_CODE = 2
_GIBBS_CODE = 4
_COMPLETE_CASES_NOTE = "These are the complete cases of another fit"

# By record: its tag in version 2, and the keys that version 2 renamed.
_RENAMES: dict[str, tuple[str, dict[str, str]]] = {
    "Plan": (
        "model",
        {
            "rows": "row_count",
            "conditionals": "factors",
            "copied_rows": "copied_row_count",
            "groups": "cluster_counts",
        },
    ),
    "Conditional": (
        "factor",
        {
            "intercept": "has_intercept",
            "centres": "centers",
            "predictors": "predictor_count",
            "extras": "auxiliary_parameter_count",
            "level": "group",
            "cells": "cell_count",
            "missing": "missing_count",
            "censored": "censored_count",
            "sides": "further_predictors",
            "smooth": "smoothed_parameters",
            "effects": "random_effects",
            "serial": "residual_covariance",
        },
    ),
    "Response": (
        "response",
        {
            "expr": "transform",
            "adapted": "is_auto_selected",
            "inverse": "inverse_transform",
            "limits": "imputation_limits",
        },
    ),
    "Parameter": (
        "parameter",
        {"default": "has_default_prior", "guess": "initial_value", "shown": "is_reported"},
    ),
    "Prior": ("prior", {}),
    "Feature": ("feature", {"expr": "expression"}),
    "Expr": ("expression", {"op": "operation", "args": "arguments", "state": "constants"}),
    "Effects": (
        "random_effects",
        {
            "centres": "centers",
            "pairs": "correlated_pairs",
            "first": "first_parameter",
            "absorbed": "cluster_level_terms",
        },
    ),
    "Serial": (
        "residual_covariance",
        {"visits": "visit_count", "arms": "by_values", "first": "first_parameter"},
    ),
    "Shrinkage": (
        "shrinkage",
        {"places": "parameters", "units": "scales", "typical": "typical_sizes"},
    ),
    "Column": ("column", {"derived": "is_derived", "indicates": "indicated_column"}),
    "Clusters": ("clusters", {"first": "first_rows"}),
    "Visits": (
        "visits",
        {
            "position": "codes",
            "added": "added_row_count",
            "event": "event_visits",
            "strategy": "strategies",
            "withheld": "withheld_values",
        },
    ),
    "DeltaTerm": ("delta", {"meaning": "description"}),
    "ReferenceStrategies": ("reference_based", {"strategy": "strategies", "event": "event_visits"}),
}


def migrate_fit(tree: Tree) -> FitContents:
    source = tree["source"]
    table = decode_table(
        _convert_table(tree["table"]),
        source and [_convert_table(source["table"]), source["kept"]],
        _decode_frame(tree["frame"]),
    )
    plan = _convert_record(tree["plan"])
    plan["is_complete_cases"] = any(note.startswith(_COMPLETE_CASES_NOTE) for note in plan["notes"])
    joint = build_joint_model(decode_record(plan), table)
    return FitContents(
        draws=_decode_draws(tree, joint),
        shift=tree["shift"] and _decode_shift(tree["shift"], joint),
        problems=tuple(tree["problems"]),
        notices=tuple(tree["frame"]["changes"]),
    )


def _convert_record(node: Any) -> Any:
    match node:
        case list():
            return [_convert_record(item) for item in node]
        case {"number": text}:
            return {"type": "float", "value": text}
        case {"record": name}:
            return _convert_entries(name, {key: node[key] for key in node if key != "record"})
    return node


def _convert_entries(name: str, entries: Tree) -> Tree:
    tag, keys = _RENAMES[name]
    return {"type": tag} | {keys.get(key, key): _convert_record(v) for key, v in entries.items()}


def _convert_table(node: Tree) -> Tree:
    mappings = {
        "columns": [[each["name"], _convert_entries("Column", each)] for each in node["columns"]],
        "values": node["values"],
        "censoring_limits": node["limits"],
        "groups": [[name, _convert_entries("Clusters", each)] for name, each in node["groups"]],
        "measurement_levels": node["levels"],
        "frame_missing_masks": node["to_fill"],
    }
    return {
        "type": "table",
        "visits": node["visits"] and _convert_entries("Visits", node["visits"]),
        **{key: {"type": "mapping", "items": items} for key, items in mappings.items()},
    }


def _decode_draws(tree: Tree, joint: JointModel) -> PosteriorDraws:
    node = tree["draws"]
    weights, reliabilities = (
        np.concatenate([np.zeros(0), *(term[key].ravel() for term in tree["shares"])])
        for key in ("used", "full")
    )
    stored_rows = _find_cell_rows(tree, joint.table, [_LATENT_CODE, _GIBBS_CODE])
    gibbs_rows = _find_cell_rows(tree, joint.table, [_GIBBS_CODE])
    draws = PosteriorDraws(
        joint=build_centered_model(joint, weights),
        parameters=joint.constrain_parameters(node["free"]),
        random_effects=node["effects"],
        reliabilities=reliabilities,
        cells={name: ImputedCells(stored_rows[name], values) for name, values in node["cells"]},
        stride=node["stride"],
        seed=node["seed"],
        statistics=dict(node["statistics"]),
        gibbs_cell_count=sum(map(len, gibbs_rows.values())),
    )
    check_draws(draws, node["first"])
    return draws.remove_centering(joint)


def _find_cell_rows(tree: Tree, table: Table, strategies: list[int]) -> dict[str, np.ndarray]:
    return {
        name: np.flatnonzero(np.isin(codes, strategies) & table.get_representative_mask(name))
        for name, codes in tree["routes"]["codes"]
    }


def _decode_shift(node: Tree, joint: JointModel) -> ShiftContents:
    return ShiftContents(
        terms=[_decode_delta_term(**term) for term in node["terms"]],
        parameters=joint.constrain_parameters(node["free"]),
        deltas=dict(node["deltas"]),
        clipped_proportions=dict(node["stopped"]),
    )


def _decode_delta_term(
    distribution: str, arguments: list[Any], strategies: Tree | None, **entries: Any
) -> DeltaTerm:
    node = _convert_entries("DeltaTerm", entries)
    node["prior"] = encode_record(Prior.from_arguments(distribution, **dict(arguments)))
    node["reference_based"] = strategies and _convert_entries("ReferenceStrategies", strategies)
    return decode_record(node)


def _decode_frame(node: Tree) -> pd.DataFrame:
    arrays = [_decode_array(column) for column in node["columns"]]
    frame = assemble_frame(arrays, _decode_index(node["index"]), _decode_index(node["names"]))
    frame.attrs = _decode_cell(node["attrs"])
    frame.flags.allows_duplicate_labels = node["allows_duplicate_labels"]
    return frame


def _decode_index(node: Tree) -> pd.Index:
    names = [_decode_cell(name) for name in node["names"]]
    if node["kind"] == "range":
        return pd.RangeIndex(*node["range"], name=names[0])
    if node["kind"] == "levels":
        pairs = zip(map(_decode_index, node["levels"]), node["codes"], strict=True)
        levels, codes = zip(*(merge_duplicate_levels(*pair) for pair in pairs), strict=True)
        return pd.MultiIndex(levels, codes, names=names)
    return build_index(_decode_array(node["values"]), names[0], node["freq"])


def _decode_array(node: Tree) -> Any:
    match node:
        case {"kind": "numpy", "values": values}:
            return values
        case {"kind": "objects", "cells": cells}:
            return np.fromiter(map(_decode_cell, cells), object, len(cells))
        case {"kind": "longdouble", "cells": cells}:
            return np.array([np.longdouble(cell) for cell in cells])
        case {"kind": "masked", "values": values, "mask": mask}:
            return MASKED_ARRAY_TYPES[values.dtype.kind](values, mask, copy=True)
        case {"kind": "string", "cells": cells, "storage": storage, "missing": missing}:
            return pd.array(cells, pd.StringDtype(storage, _decode_cell(missing)))
        case {"kind": "categorical", "codes": codes, "categories": levels, "ordered": is_ordered}:
            categories, codes = merge_duplicate_levels(_decode_index(levels), codes)
            return pd.Categorical.from_codes(codes, categories, is_ordered)
        case {"kind": "zoned", "values": values, "zone": zone}:
            times = pd.array(values).tz_localize(dt.UTC)
            return times.tz_convert(validate_time_zone(_decode_cell(zone)))
        case {"kind": "period", "values": values, "freq": frequency}:
            return pd.arrays.PeriodArray(values, dtype=pd.PeriodDtype(frequency), copy=True)
        case {"kind": "interval", "ends": ends, "closed": closed}:
            left, right = map(_decode_array, ends)
            return pd.arrays.IntervalArray.from_arrays(left, right, closed)
        case {"kind": "sparse", "dense": dense, "fill": fill}:
            values = _decode_array(dense)
            dtype = pd.SparseDtype(values.dtype, _decode_cell(fill))
            return pd.arrays.SparseArray(values, dtype=dtype)
        case {"kind": "arrow", "stream": stream}:
            return pd.arrays.ArrowExtensionArray(read_stream(stream).column(0))
    raise ValueError(f"a column cannot be of the kind {node['kind']!r}")


def _decode_cell(node: Any) -> Any:
    return decode_cell(_convert_cell(node))


def _convert_cell(node: Any) -> Any:
    """An array within a cell was an array of the tree."""
    if not isinstance(node, list):
        return node
    if node[0] == "ndarray":
        return encode_cell(node[1], set())
    return [_convert_cell(part) for part in node]
