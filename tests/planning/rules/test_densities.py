"""The density and the kernels under rules, against brute force."""

import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from monte_carlo import Estimate, assert_agree
from scipy import special, stats

import bayesimp as bi
from bayesimp.factors.factor import JointModel
from bayesimp.inference.imputation import ImputationSampler
from bayesimp.inference.strategies import ImputationStrategy, assign_gibbs_strategies
from bayesimp.planning.initial_imputations import draw_initial_imputations

CHAIN_COUNT = 1500


def compute_bernoulli_logp(y, eta):
    return stats.bernoulli.logpmf(y, special.expit(eta))


def test_density_with_a_missing_filter_and_a_continuous_follow_up(rng):
    data = pd.DataFrame({"z": rng.normal(size=60), "employed": np.resize([1.0, 0, 1], 60)})
    data["hours"] = rng.normal(1 + data.z / 2) * np.where(data.employed, 1, np.nan)
    data["y"] = rng.normal(0.3 * data.hours.fillna(0))
    data.loc[:11, "employed"] = data.loc[6:17, "hours"] = np.nan
    model = bi.Model(
        "y ~ z + employed + hours",
        data,
        conditionals="linear",
        applicable={"hours": bi.Applicable({"employed": 1}, otherwise=0)},
    )
    assert model._layout.strategies.get_masks(ImputationStrategy.MARGINALIZED)["employed"].any()
    data["is_undecided"] = data.employed.isna() * 1.0
    data["answered"] = data.hours.notna() * 1.0

    def compute_factors(p, d):
        hours = np.where(d.employed == 1, d.hours, 0)
        mean = p["Intercept"] + p["z"] * d.z + p["employed"] * d.employed + p["hours"] * hours
        intercept, of_y, of_z = (p[f"answered(hours)~{n}"] for n in ("Intercept", "y", "z"))
        is_answered = np.where(
            d.employed == 1,
            compute_bernoulli_logp(d.answered, intercept + of_y * d.y + of_z * d.z),
            np.log(1 - d.answered),
        )
        return {
            "employed": compute_bernoulli_logp(
                d.employed, p["employed~Intercept"] + p["employed~z"] * d.z
            ),
            "hours": stats.norm.logpdf(
                d.hours, p["hours~Intercept"] + p["hours~z"] * d.z, p["hours~sigma"]
            ),
            "y": stats.norm.logpdf(d.y, mean, p["sigma"]),
            "answered": np.where(d.is_undecided, is_answered, 0),
        }

    assert_compiled_density(rng, model, data, compute_factors, {"employed": [0, 1]})


def test_density_where_an_answer_reveals_a_set_and_otherwise_is_an_answer_too(rng):
    """The brute force has no potential values: it sums over the values that can be recorded."""
    data = pd.DataFrame({"status": np.resize([1.0, 2, 3], 72), "y": rng.normal(size=72)})
    data["paid"] = np.where(data.status < 3, rng.integers(2, size=72), 0.0)
    data.loc[:23, "status"] = data.loc[18:29, "paid"] = np.nan
    model = bi.Model(
        "y ~ paid",
        data,
        conditionals="linear",
        applicable={"paid": bi.Applicable({"status": [1, 2]}, otherwise=0)},
    )
    assert model._table.rules["paid"].otherwise_meaning == "either"
    (slope,) = (name for name in model.plan.parameter_names if name.startswith("paid~status"))

    def compute_factors(p, d):
        logits = np.array([0, p["status[2]~Intercept"], p["status[3]~Intercept"]])
        eta = p["paid~Intercept"] + p[slope] * (d.status == 2)
        return {
            "status": special.log_softmax(logits)[d.status.astype(int) - 1],
            "paid": np.where(d.status < 3, compute_bernoulli_logp(d.paid, eta), np.log(1 - d.paid)),
            "y": stats.norm.logpdf(d.y, p["Intercept"] + p["paid"] * d.paid, p["sigma"]),
        }

    assert_compiled_density(
        rng, model, data, compute_factors, {"status": [1, 2, 3], "paid": [0, 1]}
    )


def draw_first_row(rng, data, parameters, **options):
    """Independent chains for the first row's missing cells, at fixed `parameters`."""
    data.loc[0, ["a", "b"]] = np.nan
    model = bi.Model("y ~ 1", data, conditionals=["a ~ 1", "b ~ a"], **options)
    joint = JointModel(model.plan.imputation_plan, model._table)
    state = [parameters.get(name, 1.0) for name in joint.plan.parameter_names]
    assert parameters.keys() <= set(joint.plan.parameter_names), joint.plan.parameter_names
    columns = draw_initial_imputations(joint.table, joint.plan.responses)
    columns |= {name: np.tile(columns[name], (CHAIN_COUNT, 1)) for name in "ab"}
    sampler = ImputationSampler(joint, assign_gibbs_strategies(joint))
    for _ in range(40):
        sampler.run_gibbs_sweep(rng, np.tile(state, (CHAIN_COUNT, 1)), columns)
    return columns["a"][:, 0], columns["b"][:, 0]


def assert_distribution(draws, grid, weights):
    """The mean, and the probability below it."""
    mean = grid @ weights / weights.sum()
    statistics = np.array([draws, draws < mean])
    actual = Estimate(statistics.mean(axis=1), statistics.std(axis=1) / np.sqrt(len(draws)))
    assert_agree(actual, np.array([mean, weights[grid < mean].sum() / weights.sum()]))


@pytest.fixture
def parts(rng):
    return pd.DataFrame(rng.lognormal(size=(30, 3)), columns=["y", "a", "b"])


def test_parts_of_a_ratio_have_their_conditional_distribution(rng, parts):
    parts["ratio"] = parts.a / parts.b**2
    parts.loc[0, "ratio"] = 0.7
    a, b = draw_first_row(
        rng,
        parts,
        {"a~Intercept": 0.2, "a~sigma": 0.6, "b~Intercept": 0.1, "b~a": 0.1, "b~sigma": 0.5},
        family={"y": "gaussian", "a": "lognormal", "b": "lognormal"},
        derived={"ratio": "a / b**2"},
    )
    np.testing.assert_allclose(a / b**2, 0.7)
    grid = np.linspace(0.001, 12, 12_000)
    solved = 0.7 * grid**2
    density = stats.lognorm.pdf(solved, 0.6, scale=np.exp(0.2)) * grid**2
    assert_distribution(
        b, grid, density * stats.lognorm.pdf(grid, 0.5, 0, np.exp(0.1 + solved / 10))
    )


def test_counts_given_their_total_are_binomial(rng, parts):
    parts[["a", "b"]] = rng.poisson(4, (30, 2))
    parts["total"] = parts.a + parts.b
    parts.loc[0, "total"] = 12
    a, b = draw_first_row(
        rng,
        parts.astype(float),
        {"a~Intercept": np.log(2), "b~Intercept": np.log(6), "b~a": 0},
        family={"y": "gaussian", "a": "poisson", "b": "poisson"},
        derived={"total": "a + b"},
    )
    np.testing.assert_array_equal(a + b, 12)
    assert_distribution(a, np.arange(13), stats.binom.pmf(np.arange(13), 12, 0.25))


def test_a_part_with_a_point_mass_has_it_given_the_total(rng, parts):
    parts.loc[1:9, "a"] = 0
    parts["total"] = parts.a + parts.b
    parts.loc[0, "total"] = 2
    a, b = draw_first_row(
        rng,
        parts,
        {"a~Intercept": 0, "a~sigma": 0.8, "a~psi[Intercept]": 0, "b~Intercept": 0, "b~a": 0},
        family={"y": "gaussian", "a": "hurdle_lognormal", "b": "lognormal"},
        derived={"total": "a + b"},
    )
    np.testing.assert_allclose(a + b, 2)
    grid = np.linspace(0, 2, 4000, endpoint=False)
    masses = np.where(grid == 0, 1, stats.lognorm.pdf(grid, 0.8) * grid[1])
    assert_distribution(a, grid, masses * stats.lognorm.pdf(2 - grid, 1))


def test_a_recorded_class_truncates_its_source(rng, parts):
    parts["is_high"] = (parts.a + parts.b >= 3) * 1.0
    parts.loc[0, "is_high"] = 1
    a, b = draw_first_row(
        rng,
        parts,
        {"a~Intercept": 1, "b~Intercept": 0, "b~a": 0},
        family=dict.fromkeys("yab", "gaussian"),
        derived={"is_high": "a + b >= 3"},
    )
    grid = np.linspace(3, 12, 9000)
    assert (a + b >= 3).all()
    assert_distribution(a + b, grid, stats.norm.pdf(grid, 1, np.sqrt(2)))
