"""The random effects of the analysis models, by cluster and term."""

from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.summaries import summarize_draws
from bayesimp.data.frames import get_column_names, get_frame_column
from bayesimp.data.table import Table
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.factors.centering import split_by_term
from bayesimp.factors.factor import JointModel
from bayesimp.factors.terms.random_effect import RandomEffectTerm
from bayesimp.planning.outcome_levels import label_coefficients
from bayesimp.posterior import PosteriorDraws


def list_effect_terms(joint: JointModel) -> dict[str, dict[str, tuple[RandomEffectTerm, int]]]:
    """By group and then by the name of an effect, its random-effect term and its index there.

    A name is that of the effect's SD, without "sd()" and the group, as "Intercept" or "y~age".
    """
    groups: dict[str, dict[str, tuple[RandomEffectTerm, int]]] = {}
    for conditional in joint.plan.reported_conditionals:
        for term in joint.by_name[conditional.column].effects:
            group = term.record.group
            for index in range(term.size):
                sd_name = conditional.parameters[term.record.first_parameter + index].name
                name = f"~{sd_name}".replace("~sd(", "~", 1)[1:].removesuffix(f"|{group})")
                groups.setdefault(group, {})[name] = term, index
    return groups


def get_cluster_labels(table: Table, group: str) -> pd.Series:
    """The clusters' codes, indexed by their sorted ids. Combined ids are joined by colons."""
    clusters = table.groups[group]
    labels: Any = list(clusters.labels)
    if group in get_column_names(table.frame):
        labels = get_frame_column(table.frame, group).array[clusters.first]
    codes = pd.Series(np.arange(len(clusters)), pd.Index(labels, name=group, tupleize_cols=False))
    try:
        return codes.sort_index()
    except TypeError:  # the ids mix numbers and text
        return codes


def compute_group_effects(draws: PosteriorDraws, group: str) -> dict[str, np.ndarray]:
    """By name, draws shaped (chains, stored draws, clusters), in the order of the cluster labels.

    Each is a deviation from the coefficient of the term as the formula writes it.
    """
    by_term = split_by_term(draws.joint, draws.random_effects)
    codes = get_cluster_labels(draws.table, group).to_numpy()
    effects = {}
    for name, (term, index) in list_effect_terms(draws.joint)[group].items():
        values = by_term[term][..., index, :]
        if index == 0:  # the state has the intercept's effect at the centres of the other terms
            values = values - np.vecmat(np.array(term.record.centres), by_term[term])
        effects[name] = values[..., codes]
    return effects


def resolve_group(joint: JointModel, group: str | None) -> str:
    groups = list(list_effect_terms(joint))
    if not groups:
        raise ModelError("The analysis model has no group effects. Add a term such as (1 | id).")
    if group is None and len(groups) > 1:
        raise ModelError(f"Name one of the model's {len(groups)} groups: {', '.join(groups)}.")
    if group is not None and str(group) not in groups:
        raise ModelError(format_unknown_name_error("group", str(group), groups))
    return groups[0] if group is None else str(group)


def summarize_group_effects(draws: PosteriorDraws, group: str | None, level: float) -> pd.DataFrame:
    group = resolve_group(draws.joint, group)
    effects = compute_group_effects(draws, group)
    labels = get_cluster_labels(draws.table, group).index
    index = pd.MultiIndex.from_product([labels, list(effects)], names=[group, "term"])
    values = np.moveaxis(np.stack(list(effects.values()), -1).reshape(*draws.shape, -1), -1, 0)
    table = summarize_draws(range(len(index)), values, level).set_axis(index)
    conditionals = draws.joint.plan.reported_conditionals
    return label_coefficients(
        table, [c for c in conditionals if any(each.group == group for each in c.effects)]
    )
