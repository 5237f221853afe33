"""The log density of `model.pymc` is the engine's, for every family and structure."""

import functools
import re
from functools import partial

import numpy as np
import pytest
from examples import make_clinic_data
from pymc.model.transform.conditioning import remove_value_transforms
from pymc.pytensorf import gradient
from pytensor.compile import Mode

import bayesimp as bi
from bayesimp.factors.centering import compute_centering_offsets
from bayesimp.factors.rows import RowView
from bayesimp.families import FAMILIES
from bayesimp.formula.expression import evaluate_expr
from bayesimp.inference.backends.pymc_model.distributions import get_variable_expr
from bayesimp.inference.density import JointDensity
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.state_layout import StateLayout
from bayesimp.inference.strategies import ImputationStrategy
from bayesimp.numerics.namespace import NUMPY

INTERPRETED = Mode("py", None)
ROW_COUNT = 90


def build_table():
    rng = np.random.default_rng(2)
    rows = np.arange(ROW_COUNT)

    def mask_values(values):
        return np.where(rng.random(ROW_COUNT) < 0.15, np.nan, values)

    table = make_clinic_data(ROW_COUNT).assign(
        id=rows // 3,
        ward=rows // 18,
        visit=rows % 3,
        arm=rows // 3 % 2,
        time=1 + rng.exponential(size=ROW_COUNT),
        start=rng.uniform(0, 0.9, ROW_COUNT),
        dead=rng.integers(2, size=ROW_COUNT),
        count=mask_values(rng.poisson(3, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.7)),
        trials=rng.integers(12, 20, ROW_COUNT),
        cost=mask_values(rng.gamma(2, 3, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.7)),
        height=np.where(rows // 3 % 5, rng.normal(170, 9, ROW_COUNT)[rows // 3], np.nan),
        status=rng.choice(["none", "none", "left", "right"], ROW_COUNT),
        rare=(rows < 3) * 1.0,
    )
    return table.assign(
        share=mask_values(table.share),
        age=40 + 10 * table.age,
        even_limit=np.where(rows % 2, np.nan, 1.0),
        odd_limit=np.where(rows % 2, 2.0, np.nan),
    )


def select_column(family):
    """An incomplete column that `family` can model."""
    if family.has_finite_support:
        return "dose" if family.is_ordinal else "site" if family.is_multinomial else "smoker"
    if family.is_discrete:
        return "count"
    if family.has_point_mass:
        return "cost"
    if family.support[1] == 1:
        return "share"
    return "weight" if family.accepts_values(np.array(-1.0)) else "creat"


def describe_family_model(family):
    if family.is_time_to_event:
        return "Surv(time, dead) ~ weight + age", {"family": family.name}
    column = select_column(family)
    options = {"family": {column: family.name}}
    if family.is_always_truncated:
        options["bounds"] = {column: (-4, 4)}
    if family.has_trials:
        options["conditionals"] = [f"p({column}, trials) ~ age"]
    return f"score ~ {column} + age", options


def make_prior(distribution, **arguments):
    return {"distribution": distribution, **arguments}


STRUCTURES = {
    "several covariates": ("score ~ weight * smoker + log(creat) + site + dose", {}),
    "several outcomes": (["score ~ creat", "count ~ weight + offset(log(time))"], {}),
    "no formula": (None, {"columns": ["weight", "site", "age"]}),
    "operations": (
        "score ~ bs(weight, df=5) + I(creat > 1) + I(creat**1.5) + I(abs(weight) <= 1)",
        {},
    ),
    "no intercept": ("score ~ 0 + weight + site", {}),
    "log response": ("log(creat) ~ weight + age", {}),
    "root response": ("sqrt(creat) ~ weight", {}),
    "root conditional": ("score ~ creat", {"conditionals": ["sqrt(creat) ~ 1"]}),
    "truncated": ("score ~ weight", {"bounds": {"weight": (-5, 5)}}),
    "truncated lognormal": (
        "score ~ creat",
        {"family": {"creat": "lognormal"}, "bounds": {"creat": (None, 9)}},
    ),
    "truncated count": (
        "score ~ count",
        {"family": {"count": "poisson"}, "bounds": {"count": (None, 12)}},
    ),
    "censored": (
        "score ~ creat + weight + count",
        {
            "family": {"creat": "lognormal", "count": "poisson"},
            "censored": {
                "creat": bi.Censored(below="even_limit"),
                "weight": [bi.Censored(above=-1), bi.Censored(below="even_limit")],
                "count": bi.Censored(above=2),
            },
        },
    ),
    "censored point mass": (
        "score ~ cost",
        {
            "family": {"cost": "twopart"},
            "censored": {
                "cost": [
                    bi.Censored(below="even_limit"),
                    bi.Censored(above="odd_limit"),
                ]
            },
        },
    ),
    "auxiliary": ("score ~ weight", {"auxiliary": ["proxy"]}),
    "selection": (
        "score ~ weight",
        {
            "selection": "missing(weight) ~ age + weight",
            "priors": {"missing(weight)~weight": 0.5},
        },
    ),
    "correlated priors": ("dead ~ rare + age + weight + site", {}),
    "tabulated priors": (
        "score ~ weight + site",
        {
            "priors": {
                "site": make_prior("Logistic", mu=1, s=2),
                "weight": make_prior("Triangular", lower=-2, c=0, upper=3),
                "sigma": make_prior("Gumbel", mu=1, beta=2),
            }
        },
    ),
    "given priors": (
        "score ~ weight + age",
        {
            "family": "student",
            "priors": {
                "Intercept": make_prior("StudentT", nu=4, mu=1, sigma=2),
                "age": make_prior("Gamma", alpha=2, beta=10),
                "weight": make_prior("TruncatedNormal", mu=0, sigma=1, lower=0, upper=np.inf),
                "sigma": make_prior("Cauchy", alpha=1, beta=2),
                "nu": 5,
            },
        },
    ),
    "one given cut": (
        "dose ~ weight + age",
        {"priors": {"cut[low|middle]": make_prior("Normal", mu=0, sigma=1)}},
    ),
    "links": (
        ["smoker ~ age", "dose ~ age", "p(count, trials) ~ age", "creat ~ age"],
        {
            "family": {"count": "binomial", "creat": "gaussian"},
            "link": {"smoker": "probit", "dose": "cloglog", "count": "log", "creat": "log"},
        },
    ),
    "parameter formulas": (
        "cost ~ weight",
        {"family": "hurdle_gamma", "parameter_formulas": {"psi": "weight + age", "shape": "age"}},
    ),
    "censored outcome": ("censored(proxy, status) ~ weight", {}),
    "ridge": ("score ~ weight + age", {"shrinkage": "ridge"}),
    "horseshoe": ("score ~ weight + age", {"shrinkage": "horseshoe"}),
    "groups": ("score ~ height + smoker + (age + visit | id) + (1 | ward)", {}),
    "uncorrelated groups": ("site ~ weight + (1 | ward) + (0 + age | ward)", {}),
    "visits": ("score ~ age + us(visit | id)", {}),
    "strata and entry": ("Surv(start, time, dead) ~ weight + strata(arm) + (1 | ward)", {}),
}
MODELS = {name: describe_family_model(family) for name, family in FAMILIES.items()} | STRUCTURES


@functools.cache
def build_model(name):
    formula, options = MODELS[name]
    options = {"conditionals": "linear", "auxiliary": []} | options
    table = build_table()
    return bi.Model(formula, table[options.pop("columns", table.columns)], **options)


def draw_engine_point(layout, columns, rng):
    """A position near the mode, and `columns` imputed there. A point-mass column is drawn once."""
    position = rng.uniform(-0.5, 0.5, layout.size)
    state = layout.to_state(position, columns)
    held = {
        factor.name: columns[factor.name].copy()
        for factor in layout.joint.factors
        if factor.conditional.family.has_point_mass
    }
    sampler = ImputationSampler(layout.joint, layout.strategies)
    sampler.run_gibbs_sweep(rng, state, columns)
    sampler.draw_collapsed_cells(rng, state, columns)
    columns |= held
    return position, state


def compute_engine_logp(layout, position, state, columns):
    """The sampler's density, as a density of the variables that the PyMC model has."""
    density = JointDensity(layout)
    inputs = density.create_inputs()
    density.update_inputs(inputs, partial(RowView, columns))
    total, components = density.compute_logp(NUMPY, position, inputs)
    constrained = layout.transform.constrain_values(layout.unwhiten_position(NUMPY, position))
    log_jacobians = components[len(density.groups) :][: len(layout.transform.indices)]
    total = total.sum() - log_jacobians.sum()
    total -= sum(jacobian.sum() for jacobian in layout.compute_state(NUMPY, constrained)[1])
    visits = layout.table.visits
    order = visits.rows.ravel() if visits else np.arange(len(layout.table))
    for factor in layout.joint.factors:
        rows = RowView(columns, order)
        codes = (
            layout.strategies.codes[factor.name] * layout.table.get_representative_mask(factor.name)
        )[order]
        y = rows.evaluate_term(factor.response.expr)
        if (is_ancestral := codes == ImputationStrategy.ANCESTRAL).any():
            family = factor.response.imputation_family
            total += family.logp(NUMPY, y, *factor.compute_predictors(state, rows))[
                is_ancestral
            ].sum()
        if factor.response.family == "lognormal":
            total -= y[codes > 0].sum()
    return total


def convert_parameters(layout, position, state, columns):
    """The value of each parameter and group effect by name, with and without a suffix."""
    joint = layout.joint
    parameters = state[: joint.size]
    unconstrained = layout.to_unconstrained(position)
    centred = [
        factor.to_centred @ factor.transform.constrain_values(unconstrained[factor.span])
        for factor in joint.factors
    ]
    names = joint.plan.parameter_names
    values = dict(zip(names, joint.to_reported(parameters), strict=True))
    for suffix in ("_centered", "_partial", "_conditional"):
        values |= zip([name + suffix for name in names], np.concatenate(centred), strict=True)
    effects = state.copy()
    effects[joint.size :] -= compute_centering_offsets(joint, parameters[None], columns)[0]
    for factor in joint.factors:
        for term in factor.effects:
            cholesky = term.compute_cholesky_matrix(parameters[factor.span])
            offsets = np.linalg.solve(cholesky, effects[term.span].reshape(term.size, -1))
            sd_names = names[factor.span][term.record.parameter_slice]
            for name, offset in zip(sd_names, offsets, strict=False):
                values[re.sub(r"sd\((.*)\)", r"\1_offset", name)] = offset
    return values


def convert_point(model, layout, position, state, columns):
    """The same point as values of the variables of the PyMC `model`, and the summary's rows."""
    values = convert_parameters(layout, position, state, columns)
    point = {}
    for variable in model.free_RVs:
        name = variable.name
        if name in values:
            point[name] = values[name]
            continue
        labels = model.coords[model.named_vars_to_dims[name][0]]
        match = re.fullmatch(r"(.*)_(?:unobserved|censored|predicted)(_component|_amount)?", name)
        if not match:
            suffix = "_centered" * name.endswith("_centered")
            point[name] = np.array([values[label + suffix] for label in labels])
            continue
        (factor,) = [f for f in layout.joint.factors if match[1] in (f.name, f.response.label)]
        rows = list(labels)
        if level := factor.conditional.level:
            clusters = layout.table.groups[level]
            rows = clusters.first[[clusters.labels.index(label) for label in labels]]
        cells = evaluate_expr(get_variable_expr(factor.response), columns)[rows]
        is_mass = factor.conditional.family.mask_point_masses(cells)
        if match[2] == "_component":
            cells = is_mass
        elif match[2] == "_amount":
            cells = np.where(is_mass, 0.5, cells)
        point[name] = cells.astype(variable.dtype)
    return point, values


def sum_logp(model):
    """As `model.logp()`, whose sum has more operands than the interpreter takes."""
    return sum(term.sum() for term in model.logp(sum=False))


def mark_models(default_names=()):
    return [
        pytest.param(name, marks=() if name in default_names else pytest.mark.slow)
        for name in MODELS
    ]


@pytest.mark.parametrize("name", mark_models(["several covariates", "censored", "groups", "cox"]))
def test_log_density_equals_that_of_the_engine(name, rng):
    """The two differ by the constants that the engine omits, so three points are compared."""
    model = build_model(name)
    layout = StateLayout(model._layout.uncentered_joint, "all")
    columns = {key: values.copy() for key, values in layout.initialization.columns.items()}
    untransformed = remove_value_transforms(model.pymc)
    rows = model.plan.imputation_plan.reported_names
    outputs = untransformed.replace_rvs_by_values([untransformed[row] for row in rows])
    evaluate = untransformed.compile_fn(
        [sum_logp(untransformed), *outputs], inputs=untransformed.value_vars, mode=INTERPRETED
    )
    differences = []
    for _ in range(3):
        position, state = draw_engine_point(layout, columns, rng)
        point, expected = convert_point(untransformed, layout, position, state, columns)
        logp, *summary_rows = evaluate(point)
        np.testing.assert_allclose(summary_rows, [expected[row] for row in rows], atol=1e-9)
        differences.append(logp - compute_engine_logp(layout, position, state, columns))
    assert np.isfinite(differences).all()
    np.testing.assert_allclose(differences, differences[0], rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["transformation", "censored", "censored point mass", "visits", "cox", "horseshoe"]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_custom_distributions_have_a_gradient_at_the_initial_point(name):
    model = build_model(name).pymc
    total = sum_logp(model)
    outputs = [total, gradient(total, model.continuous_value_vars)]
    logp, derivatives = model.compile_fn(outputs, mode=INTERPRETED)(model.initial_point())
    assert np.isfinite([logp, *derivatives]).all()


@pytest.mark.parametrize("name", mark_models(["several covariates"]))
def test_prior_predictive_draws_every_variable(name):
    model = build_model(name)
    if name == "one given cut":
        with pytest.raises(bi.ModelError, match="Give a prior for every cut"):
            model.prior_predictive(5)
        return
    sample = model.prior_predictive(10, seed=1)
    variables = {**sample.prior.data_vars, **sample.prior_predictive.data_vars}
    assert set(model.plan.reported_names) <= set(variables)
    assert not [key for key, draws in variables.items() if np.isnan(draws).any()]
    assert set(sample.prior_predictive.data_vars) == set(sample.observed_data.data_vars)
