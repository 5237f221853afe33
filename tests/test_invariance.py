"""Row order, term order, units and reference levels change neither the plan nor the estimates."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from monte_carlo import assert_same_posterior, get_parameter_draws
from scipy.special import expit, ndtr

import bayesimp as bi

# Each maps a standard normal variable to a column.
CONTINUOUS_SHAPES = {
    "normal": lambda latent: 50 + 10 * latent,
    "lognormal": lambda latent: np.exp(0.8 * latent),
    "bimodal": lambda latent: latent + 3 * (latent > 0.2),
    "heavy_tailed": np.sinh,
    "uniform": lambda latent: 18 + 47 * ndtr(latent),
    "zero_heavy": lambda latent: np.exp(latent) * (latent > -0.2),
}
DISCRETE_SHAPES = {
    "count": lambda latent: np.floor(np.exp(0.8 + 0.7 * latent)),
    "heaped": lambda latent: 5 * np.ceil(3 * np.maximum(latent, 0)),
    "binary": lambda latent: pd.Categorical.from_codes(1 * (latent > 0.2), ["no", "yes"]),
    "nominal": lambda latent: pd.Categorical.from_codes(
        np.digitize(latent, [-0.5, 0.4]), ["c", "a", "b"]
    ),
}
SHAPES = CONTINUOUS_SHAPES | DISCRETE_SHAPES


@dataclass(frozen=True)
class Scenario:
    seed: int
    row_count: int
    covariate_shapes: tuple[str, str]
    outcome_shape: str
    outcome_count: int
    has_groups: bool
    has_tied_missing_counts: bool
    is_nonlinear: bool


@dataclass(frozen=True)
class Analysis:
    """`unit_factors` has the factor by which each continuous column has been multiplied."""

    data: pd.DataFrame
    outcomes: tuple[str, ...]
    terms: tuple[str, ...]
    unit_factors: dict[str, float]

    def build_model(self):
        formulas = [f"{outcome} ~ {' + '.join(self.terms)}" for outcome in self.outcomes]
        return bi.Model(formulas, self.data)


def simulate_analysis(scenario):
    """`x1`, `x2` and the outcomes are missing at random given `proxy`, a column in no formula."""
    rng = np.random.default_rng(scenario.seed)
    row_count = scenario.row_count
    clusters = np.arange(row_count) // 6

    def draw_noise():
        cluster_effects = 0.6 * scenario.has_groups * rng.normal(size=row_count)[clusters]
        return rng.normal(size=row_count) + cluster_effects

    def apply_shape(shape, latent):
        return SHAPES[shape]((latent - latent.mean()) / latent.std())

    z = rng.normal(size=row_count)
    site = rng.integers(3, size=row_count)
    x1 = 0.6 * z + 0.5 * site + draw_noise()
    x2 = 0.5 * x1 + 0.6 * scenario.is_nonlinear * (z**2 + z * (site == 1)) + draw_noise()
    y1 = 0.5 * (x1 - x2 + z + site) + draw_noise()
    y2 = 0.8 * y1 + draw_noise()
    columns = {
        "id": rng.permutation(row_count) + 1000,
        "cluster": clusters,
        "y1": apply_shape(scenario.outcome_shape, y1),
        "y2": apply_shape("normal", y2),
        "x1": apply_shape(scenario.covariate_shapes[0], x1),
        "x2": apply_shape(scenario.covariate_shapes[1], x2),
        "z": z,
        "site": pd.Categorical.from_codes(site, ["north", "south", "west"]),
        "proxy": y1 + rng.normal(size=row_count),
        "second_proxy": x1 + rng.normal(size=row_count),
        "noise": rng.normal(size=row_count),
    }
    data = pd.DataFrame(columns)
    outcomes = ("y1", "y2")[: scenario.outcome_count]
    weights = expit(data["proxy"].to_numpy())
    for name in ("x1", "x2", *outcomes):
        proportion = 0.25 if scenario.has_tied_missing_counts else rng.uniform(0.1, 0.35)
        missing_count = round(proportion * row_count)
        rows = rng.choice(row_count, missing_count, replace=False, p=weights / weights.sum())
        data.loc[rows, name] = np.nan
    terms = ("x1", "x2", "z", "site")
    if scenario.has_groups:
        terms += ("(1 | cluster)",)
    else:
        del data["cluster"]
    shapes = (*scenario.covariate_shapes, scenario.outcome_shape)
    shaped_columns = zip(("x1", "x2", "y1"), shapes, strict=True)
    continuous_names = [name for name, shape in shaped_columns if shape in CONTINUOUS_SHAPES]
    continuous_names += ["y2", "z", "proxy", "second_proxy", "noise"]
    return Analysis(data, outcomes, terms, dict.fromkeys(continuous_names, 1.0))


def permute_items(items, rng):
    """A random permutation other than the identity."""
    items = tuple(items)
    permuted = tuple(items[index] for index in rng.permutation(len(items)))
    return items[::-1] if permuted == items else permuted


def permute_rows(analysis, rng):
    data = analysis.data.sample(frac=1, random_state=rng, ignore_index=True)
    return replace(analysis, data=data)


def permute_terms(analysis, rng):
    """Also reverse `x1` and `x2`, whose missing counts may be tied."""
    terms = permute_items(analysis.terms, rng)
    return replace(analysis, terms=terms[::-1] if terms.index("x1") < terms.index("x2") else terms)


def reverse_outcomes(analysis, rng):
    return replace(analysis, outcomes=analysis.outcomes[::-1])


def permute_columns(analysis, rng):
    return replace(analysis, data=analysis.data[list(permute_items(analysis.data, rng))])


def change_units(analysis, rng):
    factors = {name: 10 ** rng.uniform(-3, 3) for name in analysis.unit_factors}
    columns = {name: factor * analysis.data[name] for name, factor in factors.items()}
    return replace(analysis, data=analysis.data.assign(**columns), unit_factors=factors)


def change_reference_levels(analysis, rng):
    data = analysis.data.copy()
    for name in data.select_dtypes("category"):
        reference, *other_levels = data[name].cat.categories
        other_levels = rng.permutation(other_levels).tolist()
        other_levels.insert(rng.integers(1, len(other_levels) + 1), reference)
        data[name] = data[name].cat.reorder_categories(other_levels)
    return replace(analysis, data=data)


TRANSFORMATIONS = [
    permute_rows,
    permute_terms,
    reverse_outcomes,
    permute_columns,
    change_units,
    change_reference_levels,
]


def describe_expression(expr):
    """The operations and columns of `expr`, without constants, which depend on units and coding."""
    if expr.op == "column" or not expr.columns:
        return "".join(expr.columns)
    arguments = sorted(describe_expression(arg) for arg in expr.args if arg.columns)
    if expr.op in ("add", "multiply") and len(arguments) == 1:
        return arguments[0]
    return f"{expr.op}({', '.join(arguments)})"


def describe_conditional(conditional):
    further_terms = {
        name: Counter(describe_expression(expr) for expr, _ in predictor)
        for name, predictor in conditional.further_predictors.items()
    }
    return {
        "role": conditional.role,
        "family": conditional.response.family,
        "response": describe_expression(conditional.response.expr),
        "level": conditional.level,
        "terms": Counter(describe_expression(feature.expr) for feature in conditional.features),
        "further terms": further_terms,
        "random effects": {
            (effects.group, describe_expression(expr))
            for effects in conditional.effects
            for expr in effects.terms
        },
    }


def describe_plan(plan):
    """Every choice. Outcomes keep the user's order, so theirs shows only through their terms."""
    sampled = plan.imputation_plan.conditionals
    return {
        "order": [c.column for c in sampled if c.role != "outcome"],
        "conditionals": {c.column: describe_conditional(c) for c in plan.conditionals},
        "imputation models": {c.column: describe_conditional(c) for c in plan.imputation_models},
    }


scenarios = st.builds(
    Scenario,
    seed=st.integers(0, 2**16),
    row_count=st.sampled_from([150, 60, 240]),
    covariate_shapes=st.tuples(st.sampled_from(list(SHAPES)), st.sampled_from(list(SHAPES))),
    outcome_shape=st.sampled_from(["normal", "lognormal", "heavy_tailed", "zero_heavy", "count"]),
    outcome_count=st.integers(1, 2),
    has_groups=st.booleans(),
    has_tied_missing_counts=st.booleans(),
    is_nonlinear=st.booleans(),
)
TIED_SCENARIO = Scenario(
    seed=1,
    row_count=240,
    covariate_shapes=("lognormal", "bimodal"),
    outcome_shape="lognormal",
    outcome_count=2,
    has_groups=False,
    has_tied_missing_counts=True,
    is_nonlinear=True,
)
GROUPED_SCENARIO = replace(
    TIED_SCENARIO,
    row_count=150,
    covariate_shapes=("nominal", "zero_heavy"),
    outcome_count=1,
    has_groups=True,
)


def assert_plan_is_invariant(scenario):
    """Apply all transformations together. Only a failure is traced to the first that causes it."""
    analyses = [simulate_analysis(scenario)]
    for transform in TRANSFORMATIONS:
        analyses.append(transform(analyses[-1], np.random.default_rng([scenario.seed, 1])))
    expected = describe_plan(analyses[0].build_model().plan)
    actual = describe_plan(analyses[-1].build_model().plan)
    if actual != expected:
        for transform, analysis in zip(TRANSFORMATIONS, analyses[1:], strict=True):
            assert describe_plan(analysis.build_model().plan) == expected, transform.__name__
    assert actual == expected


@pytest.mark.slow
def test_default_plan_is_invariant_under_tied_missing_counts():
    assert_plan_is_invariant(TIED_SCENARIO)


# Each failing example builds up to eight models, so shrinking would take minutes.
@pytest.mark.slow
@settings(
    max_examples=3,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
@example(scenario=GROUPED_SCENARIO)
@given(scenario=scenarios)
def test_default_plan_is_invariant(scenario):
    assert_plan_is_invariant(scenario)


def compute_invariant_draws(analysis, seed):
    """Draws of the slopes in the original units, and of the differences between levels."""
    fit = analysis.build_model().fit(seed=seed, progress=False)
    assert fit.converged
    parameter_draws = get_parameter_draws(fit)
    draws = {}
    for outcome in sorted(analysis.outcomes):
        prefix = f"{outcome}~" if len(analysis.outcomes) > 1 else ""
        outcome_factor = analysis.unit_factors.get(outcome, 1)
        for name in ("x1", "x2", "z", "site"):
            if name not in analysis.data.select_dtypes("category"):
                factor = analysis.unit_factors.get(name, 1) / outcome_factor
                draws[prefix + name] = factor * parameter_draws[prefix + name]
                continue
            reference, *other_levels = analysis.data[name].cat.categories
            effects = {level: parameter_draws[f"{prefix}{name}[{level}]"] for level in other_levels}
            effects[reference] = 0
            first_level, *later_levels = sorted(effects)
            for level in later_levels:
                difference = effects[level] - effects[first_level]
                draws[f"{prefix}{name}[{level}]"] = difference / outcome_factor
    return draws


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [TIED_SCENARIO, GROUPED_SCENARIO], ids=["tied", "grouped"])
def test_estimates_agree_within_monte_carlo_error(scenario, rng):
    analysis = simulate_analysis(scenario)
    transformed = analysis
    for transform in TRANSFORMATIONS:
        transformed = transform(transformed, rng)
    assert_same_posterior(
        compute_invariant_draws(analysis, seed=1), compute_invariant_draws(transformed, seed=2)
    )
