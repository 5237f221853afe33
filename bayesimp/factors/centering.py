"""Partial centering: random effects plus a weighted fixed part that depends on missing values.

A cluster's rows determine the sum of its effect and its fixed part much better than either. So a
missing cluster-level value can change freely only while such a sum is held constant. Each weight
is from 0, for the effect itself, to 1, for the whole sum.
"""

import numpy as np

from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import Columns, RowView
from bayesimp.factors.terms.random_effect import RandomEffectTerm


def split_by_term(joint: JointModel, values: np.ndarray) -> dict[RandomEffectTerm, np.ndarray]:
    """Views of `values`, whose last axis has every random effect, as (..., effects, clusters)."""
    return {
        term: values[..., term.span.start - joint.size : term.span.stop - joint.size].reshape(
            *values.shape[:-1], term.size, len(term.clusters)
        )
        for factor in joint.factors
        for term in factor.effects
    }


def build_centered_model(joint: JointModel, weights: np.ndarray) -> JointModel:
    """A model whose state has each random effect plus its offset. It is `joint` if all are 0."""
    term_weights = split_by_term(joint, weights)
    if not any(any(term.centered_terms) and each.any() for term, each in term_weights.items()):
        return joint
    centered = JointModel(joint.plan, joint.table)
    for factor, source in zip(centered.factors, joint.factors, strict=True):
        factor.set_effects([term.with_centering(term_weights[term]) for term in source.effects])
    return centered


def get_centering_columns(centered: JointModel) -> set[str]:
    """The columns that `compute_centering_offsets` reads."""
    terms = [term for factor in centered.factors for term in factor.effects]
    sides = [centered_terms for term in terms for centered_terms in term.centered_terms]
    return {
        name
        for centered_terms in sides
        for expression, _ in centered_terms
        for name in expression.columns
    }


def compute_centering_offsets(
    centered: JointModel, parameters: np.ndarray, columns: Columns
) -> np.ndarray:
    """What the state of `centered` adds to each random effect, for each row of `parameters`."""
    offsets = np.zeros((len(parameters), centered.state_size - centered.size))
    term_offsets = split_by_term(centered, offsets)
    for factor in centered.factors:
        for term in factor.effects:
            first_rows = RowView(columns, term.clusters.first)
            for index, centered_terms in enumerate(term.centered_terms):
                if centered_terms:
                    fixed_part = first_rows.evaluate_predictor(
                        centered_terms, parameters[:, factor.span]
                    )
                    term_offsets[term][:, index] = term.centering_weight[index] * fixed_part
    return offsets
