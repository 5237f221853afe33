"""The contents of a fit file as the tree of the current format version, and back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.frames import get_column_names
from bayesimp.data.table import Table
from bayesimp.factors.factor import JointModel
from bayesimp.io.fit_file.contents import (
    FitContents,
    ShiftContents,
    build_joint_model,
    check_draws,
)
from bayesimp.io.fit_file.frame_codec import decode_frame, encode_frame
from bayesimp.io.fit_file.manifest import Tree, Variable
from bayesimp.io.fit_file.redaction import redact_plan
from bayesimp.io.fit_file.schema import decode_record, encode_record
from bayesimp.posterior import ImputedCells, PosteriorDraws

_COVARIANCE_DESCRIPTION = (
    "The parameters at these indices as the model writes them: SDs and partial correlations of "
    "centered terms, or innovation SDs and autoregressive coefficients of visits."
)
_EFFECT_DESCRIPTION = "Beside random slopes, an intercept applies at the centers of their terms."


def encode_fit(contents: FitContents, frame: pd.DataFrame) -> Tree:
    """`frame` is saved as the data. It has the model's columns, with any blank rows."""
    draws = contents.draws
    encoded_frame, frame_notices = encode_frame(frame)
    return {
        "model": encode_record(redact_plan(draws.joint.plan, get_column_names(frame))),
        "table": encode_record(draws.table),
        "source": encode_record(draws.table.source),
        "frame": encoded_frame,
        "draws": _encode_draws("draws", draws),
        "sampled_draws": draws.sampled_draws
        and _encode_draws("sampled_draws", draws.sampled_draws),
        "diagnostics": {
            "statistics": encode_record(draws.statistics),
            "gibbs_cell_count": draws.gibbs_cell_count,
            "problems": contents.problems,
        },
        "run_state": encode_record(draws.run_state),
        "shift": contents.shift and _encode_shift(contents.shift, draws.joint),
        "notices": [*frame_notices, *contents.notices],
    }


def decode_fit(tree: Tree) -> FitContents:
    table = decode_table(tree["table"], tree["source"], decode_frame(tree["frame"]))
    plan = decode_record(tree["model"])
    diagnostics = tree["diagnostics"]
    draws = _decode_draws(tree["draws"], build_joint_model(plan, table), diagnostics)
    if plan.analysed_columns:
        sampled_joint = build_joint_model(plan.imputation_plan, table)
        sampled = _decode_draws(tree["sampled_draws"], sampled_joint, diagnostics)
        check_draws(sampled, tree["sampled_draws"]["parameters"][:, 0])
        draws = replace(draws, sampled_draws=sampled)
    check_draws(draws, tree["draws"]["parameters"][:, 0])
    draws = replace(draws, run_state=decode_record(tree.get("run_state")))
    shift = tree["shift"] and _decode_shift(tree["shift"])
    return FitContents(draws, shift, tuple(diagnostics["problems"]), tuple(tree["notices"]))


def decode_table(node: Tree, source_node: Any, frame: pd.DataFrame) -> Table:
    if source_node is None:
        return decode_record(node, frame=frame)
    source, row_mask = source_node
    return decode_record(
        node, frame=frame[row_mask], source=(decode_record(source, frame=frame), row_mask)
    )


def _encode_draws(group: str, draws: PosteriorDraws) -> Tree:
    return {
        **_encode_parameters(group, draws.joint, draws.parameters, draws.reported_parameters),
        **_encode_random_effects(group, draws),
        **_encode_cells(group, "imputed", draws.cells, draws),
        **_encode_cells(f"{group}_collapsed", "collapsed", draws.collapsed_cells, draws),
        "stride": draws.stride,
        "seed": draws.seed,
    }


def _decode_draws(node: Tree, joint: JointModel, diagnostics: Tree) -> PosteriorDraws:
    return PosteriorDraws(
        joint=joint,
        parameters=_decode_parameters(node),
        random_effects=node["random_effects"],
        reliabilities=node["reliabilities"],
        cells=_decode_cells(node, "imputed"),
        collapsed_cells=_decode_cells(node, "collapsed"),
        stride=node["stride"],
        seed=node["seed"],
        statistics=decode_record(diagnostics["statistics"]),
        gibbs_cell_count=diagnostics["gibbs_cell_count"],
    )


def _encode_parameters(
    group: str, joint: JointModel, parameters: np.ndarray, reported: np.ndarray
) -> Tree:
    """Only `reported` has the values that the names describe, but it has no exact inverse."""
    indices = np.flatnonzero((parameters != reported).any(axis=(0, 1)))
    return {
        "parameters": Variable(
            f"{group}/parameters",
            ("chain", "draw", "parameter"),
            reported,
            coordinates={"parameter": joint.plan.parameter_names},
        ),
        "covariance_indices": indices,
        "covariance_parameters": Variable(
            f"{group}/covariance_parameters",
            ("chain", "draw", "parameter_index"),
            parameters[..., indices],
            coordinates={"parameter_index": indices},
            description=_COVARIANCE_DESCRIPTION,
        ),
    }


def _decode_parameters(node: Tree) -> np.ndarray:
    parameters = node["parameters"].copy()
    parameters[..., node["covariance_indices"]] = node["covariance_parameters"]
    return parameters


def _encode_random_effects(group: str, draws: PosteriorDraws) -> Tree:
    labels = [
        (factor.conditional.parameters[term.record.first_parameter + index].name, cluster)
        for factor in draws.joint.factors
        for term in factor.effects
        for index in range(term.size)
        for cluster in term.clusters.labels
    ]
    return {
        "random_effects": Variable(
            f"{group}/random_effects",
            ("chain", "stored_draw", "effect"),
            draws.random_effects,
            coordinates={
                "sd_parameter": [name for name, _ in labels],
                "cluster": [cluster for _, cluster in labels],
            },
            description=_EFFECT_DESCRIPTION,
        ),
        "reliabilities": draws.reliabilities,
    }


def _encode_cells(
    group: str, kind: str, cells_by_column: Mapping[str, ImputedCells], draws: PosteriorDraws
) -> Tree:
    rows = {name: cells.rows for name, cells in cells_by_column.items()}
    values = [cells.values for cells in cells_by_column.values()]
    frame_rows = np.arange(len(draws.table))
    if draws.table.source is not None:
        frame_rows = np.flatnonzero(draws.table.source[1])
    return {
        f"{kind}_rows": encode_record(rows),
        f"{kind}_cells": Variable(
            f"{group}/imputed_cells",
            ("chain", "stored_draw", "cell"),
            np.concatenate([np.zeros((*draws.shape, 0)), *values], axis=-1),
            coordinates={
                "column": [name for name in rows for _ in rows[name]],
                "row": frame_rows[np.concatenate([np.zeros(0, int), *rows.values()])],
            },
        ),
    }


def _decode_cells(node: Tree, kind: str) -> dict[str, ImputedCells]:
    cells = {}
    start = 0
    for name, rows in decode_record(node[f"{kind}_rows"]).items():
        cells[name] = ImputedCells(rows, node[f"{kind}_cells"][..., start : start + len(rows)])
        start += len(rows)
    return cells


def _encode_shift(shift: ShiftContents, joint: JointModel) -> Tree:
    reported = joint.to_reported(shift.parameters)
    return {
        **_encode_parameters("shifted_draws", joint, shift.parameters, reported),
        "terms": encode_record(shift.terms),
        "deltas": encode_record(shift.deltas),
        "clipped_proportions": encode_record(shift.clipped_proportions),
    }


def _decode_shift(node: Tree) -> ShiftContents:
    return ShiftContents(
        terms=list(decode_record(node["terms"])),
        parameters=_decode_parameters(node),
        deltas=decode_record(node["deltas"]),
        clipped_proportions=decode_record(node["clipped_proportions"]),
    )
