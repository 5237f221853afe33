"""The likelihood of a hazard that reads markers, against integration on a fine grid."""

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_independent_groups, compile_model_density
from joint_cohorts import HAZARD_FORMULA, MARKER_FORMULA, mask_subjects, simulate_cohort
from scipy import stats
from scipy.special import logsumexp

import bayesimp as bi
from bayesimp.factors.centering import compute_centering_offsets
from bayesimp.factors.rows import RowView
from bayesimp.inference.density import JointDensity
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.numerics.namespace import NUMPY

GRID_FRACTIONS = np.linspace(0, 1, 1001)[:, None]
# The quadrature's limit on the relative error of a subject's cumulative hazard.
RELATIVE_TOLERANCE = 0.01


def build_model(formulas, data, **options):
    return bi.Model(formulas, data, time="year", conditionals="linear", **options)


def draw_state(rng, model):
    """A state near the posterior, with uncentered random effects, and its parameters by name."""
    layout = model._layout
    columns = {name: values.copy() for name, values in layout.initialization.columns.items()}
    state = layout.to_state(rng.normal(size=layout.size) / 2, columns)
    joint = layout.uncentered_joint
    state[joint.size :] -= compute_centering_offsets(layout.joint, state[None], columns)[0]
    return state, columns, dict(zip(model.plan.parameter_names, state, strict=False))


def get_subject_effects(joint, state, name):
    """The intercepts and any slopes of a marker's subjects, for the terms as written."""
    term = joint.by_name[name].effects[-1]
    effects = state[term.span].reshape(term.size, -1).copy()
    effects[0] -= np.array(term.record.centres) @ effects
    return effects


def compute_cox_baseline(hazard, state, times, stratum_columns):
    """The cumulative baseline hazard, and its derivative on the model's time scale."""
    name = hazard.name
    columns = {name: np.ones(1), f"entry({name})": np.zeros(1), **stratum_columns}
    columns |= {f"left({name})": times, f"right({name})": times}
    rows = RowView({}, np.arange(times.shape[-1]), columns)
    return [
        rows.evaluate_predictor(t, state[hazard.span]) for t in hazard.conditional.further_terms
    ]


def integrate_hazard(compute_baseline, compute_eta, start, stop):
    edges = start + GRID_FRACTIONS * (stop - start)
    increments = np.diff(compute_baseline(edges), axis=0)
    return (increments * np.exp(compute_eta((edges[1:] + edges[:-1]) / 2))).sum(axis=0)


def compute_subject_logp(model, state, columns):
    joint = model._layout.uncentered_joint
    hazard = joint.by_name[model.plan.hazards[0].column]
    all_rows = RowView(columns, np.arange(len(joint.table)))
    return hazard.logp(state, all_rows)[joint.table.groups["id"].first]


def get_subject_rows(model, data):
    return data.iloc[model._table.groups["id"].first]


@pytest.mark.filterwarnings("ignore:. is measured before entry")
def test_weibull_likelihood_with_a_curved_marker_its_slope_and_interactions(rng):
    data = simulate_cohort(rng, 60)
    data["start"] = data["end"] * (data["id"] % 3 == 0) / 4
    hazard_formula = "Surv(start, end, dead) ~ x * value(m) + slope(m) + I(value(b)**2)"
    formulas = ["m ~ year * x + I(year**2) + (year | id)", "b ~ year + (1 | id)", hazard_formula]
    model = build_model(formulas, data, family={"end": "weibull"})
    state, columns, p = draw_state(rng, model)
    joint = model._layout.uncentered_joint
    intercepts, slopes = get_subject_effects(joint, state, "m")
    (binary_intercepts,) = get_subject_effects(joint, state, "b")
    x, start, end, dead = get_subject_rows(model, data)[["x", "start", "end", "dead"]].T.to_numpy()
    shape = p["end~shape"]

    def compute_eta(t):
        linear = p["m~year"] + p["m~year:x"] * x + slopes
        value = p["m~Intercept"] + p["m~x"] * x + intercepts + linear * t + p["m~I(year**2)"] * t**2
        binary = p["b~Intercept"] + binary_intercepts + p["b~year"] * t
        log_scale = p["end~Intercept"] + p["end~x"] * x + p["end~I(value(b)**2)"] * binary**2
        log_scale = log_scale + (p["end~value(m)"] + p["end~x:value(m)"] * x) * value
        return -shape * (log_scale + p["end~slope(m)"] * (linear + 2 * p["m~I(year**2)"] * t))

    expected = integrate_hazard(lambda t: t**shape, compute_eta, start, end)
    log_hazard = np.log(shape) + (shape - 1) * np.log(end) + compute_eta(end)
    actual = dead * log_hazard - compute_subject_logp(model, state, columns)
    np.testing.assert_allclose(actual, expected, rtol=RELATIVE_TOLERANCE)


@pytest.mark.parametrize("is_tied", [False, True])
def test_cox_likelihood_with_strata_and_a_frailty(rng, is_tied):
    data = simulate_cohort(rng, 150)
    data["end"] = np.ceil(data["end"]) if is_tied else data["end"]
    data["arm"] = data["id"] % 2
    data["site"] = data["id"] % 7
    model = build_model([MARKER_FORMULA, f"{HAZARD_FORMULA} + strata(arm) + (1 | site)"], data)
    state, columns, p = draw_state(rng, model)
    joint = model._layout.uncentered_joint
    hazard = joint.factors[-1]
    intercepts, slopes = get_subject_effects(joint, state, "m")
    subjects = get_subject_rows(model, data)
    x, end, dead, arm = subjects[["x", "end", "dead", "arm"]].T.to_numpy()
    frailties = state[hazard.effects[0].span][subjects["site"]]

    def compute_eta(t):
        value = p["m~Intercept"] + p["m~x"] * x + intercepts + (p["m~year"] + slopes) * t
        return p["end~Intercept"] + p["end~x"] * x + p["end~value(m)"] * value + frailties

    def compute_baseline(t):
        return compute_cox_baseline(hazard, state, t, {"arm": arm})[0]

    left = end - dead * is_tied
    until_left = integrate_hazard(compute_baseline, compute_eta, 0 * end, left)
    with np.errstate(divide="ignore"):
        if is_tied:
            in_interval = integrate_hazard(compute_baseline, compute_eta, left, end)
            event_logp = np.log(-np.expm1(-in_interval))
        else:
            baseline = compute_cox_baseline(hazard, state, end, {"arm": arm})[1]
            event_logp = np.log(baseline) + compute_eta(end)
    expected = np.where(dead, event_logp, 0.0) - until_left
    errors = np.abs(compute_subject_logp(model, state, columns) - expected)
    assert (errors < RELATIVE_TOLERANCE * (until_left + dead * is_tied)).all()


def test_likelihood_is_exact_without_an_association(rng):
    data = simulate_cohort(rng, 80)
    model = build_model([MARKER_FORMULA, HAZARD_FORMULA], data)
    state, columns, p = draw_state(rng, model)
    state[model.plan.parameter_names.index("end~value(m)")] = 0
    hazard = model._layout.uncentered_joint.factors[-1]
    x, end, dead = get_subject_rows(model, data)[["x", "end", "dead"]].T.to_numpy()
    cumulative, baseline = compute_cox_baseline(hazard, state, end, {})
    eta = p["end~Intercept"] + p["end~x"] * x
    expected = dead * (np.log(baseline) + eta) - cumulative * np.exp(eta)
    np.testing.assert_allclose(compute_subject_logp(model, state, columns), expected, atol=1e-10)


def test_compiled_density_has_one_unknown_for_each_subject_and_the_right_gradient(rng):
    data = simulate_cohort(rng, 60)
    data["arm"] = pd.Categorical(np.where(data["id"] % 2, "active", "control"))
    data = mask_subjects(rng, mask_subjects(rng, data, "x", 0.2), "arm", 0.2)
    model = build_model([MARKER_FORMULA, f"{HAZARD_FORMULA} + arm"], data)
    layout = model._layout
    (latents,) = layout.latents
    assert latents.span.stop - latents.span.start == data.groupby("id")["x"].first().isna().sum()
    assert list(layout.strategies.get_masks(ImputationStrategy.MARGINALIZED)) == ["arm"]
    assert "year" not in " ".join(c.formula for c in model.plan.conditionals[:2])
    codes = layout.table.groups["id"].codes
    is_unknown = data["arm"].isna().to_numpy()
    all_rows = np.arange(len(data))

    def compute_log_likelihood(position):
        """Each subject's factors are summed over both levels of a missing arm."""
        columns = {name: values.copy() for name, values in layout.initialization.columns.items()}
        state = layout.to_state(position, columns)
        by_level = []
        for level in (0.0, 1.0):
            rows = RowView(columns, all_rows, {"arm": np.where(is_unknown, level, columns["arm"])})
            total = 0
            for factor in layout.joint.factors:
                total += factor.logp(state, rows) * layout.table.get_representative_mask(
                    factor.name
                )
                total += sum(term.logp(state, state[factor.span], rows) for term in factor.effects)
            by_level.append(np.bincount(codes, total))
        return np.where(np.bincount(codes, is_unknown), logsumexp(by_level, 0), by_level[0]).sum()

    density = compile_model_density(model)
    assert_independent_groups(model, rng)
    jacobian_count = len(layout.transform.indices)
    target = JointDensity(layout)
    position = rng.normal(size=layout.size) / 2
    evaluation = density.evaluate(position)
    actual = evaluation.components[len(target.groups) + jacobian_count :].sum()
    np.testing.assert_allclose(actual, compute_log_likelihood(position))
    step = 1e-5 * stats.uniform_direction(layout.size).rvs(random_state=rng)
    upper, lower = (target.compute_logp(NUMPY, position + s, [])[0] for s in (step, -step))
    np.testing.assert_allclose(evaluation.gradient @ step, (upper - lower)[0] / 2, rtol=1e-4)
