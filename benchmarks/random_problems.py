"""A seeded generator of whole problems: a table with missing values, a formula and the truth.

`generate_problem(seed)` simulates a population of at least 100 times the rows, takes a sample and
deletes values from it. The truth is what the formula gives on the complete population: the
generating coefficients where the formula's mean is exact, and otherwise a fit to the population.
Apart from detection limits, missingness depends only on columns that are complete.

Seeds from 20000 on are for reports, and lower ones for development. A change to this module or
to `random_columns.py` invalidates recorded results. Neither imports bayesimp.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from random_columns import (
    COUNTS,
    NON_NEGATIVE,
    POSITIVE,
    SHAPES,
    Column,
    Support,
    draw_by_copula,
    draw_indicator,
    draw_standard_gamma,
    draw_standard_t,
    draw_units,
    round_to_precision,
    standardize,
)
from scipy.optimize import brentq, minimize_scalar
from scipy.special import expit, logit, ndtri
from scipy.stats import rankdata

CONTINUOUS_OUTCOMES = ("normal", "skewed", "heavy_tailed", "heteroscedastic")
COUNT_OUTCOMES = ("count", "count_with_offset")
OUTCOMES = (*CONTINUOUS_OUTCOMES, *COUNT_OUTCOMES, "cost", "score", "binary", "survival", "two")
UNSQUARED_SHAPES = ("binary", "nominal", "lognormal", "heavy_tailed", "zero_heavy")

# By outcome: the factor on standardized effects, and the limit on one term's contribution to the
# linear predictor at its 99.9th percentile, which keeps rates and odds realistic.
EFFECT_SCALES = {
    "binary": (1.0, 5.0),
    "survival": (0.7, 3.0),
    "count": (0.4, 1.5),
    "count_with_offset": (0.4, 1.5),
}
MIN_POPULATION_ROWS = 30_000
MIN_LEVEL_COUNT = 3


@dataclass(frozen=True)
class Scenario:
    """The discrete choices of a problem. `shapes` is in the order of generation."""

    row_count: int
    outcome: str
    shapes: dict[str, str]
    incomplete_covariates: tuple[str, ...]
    incomplete_outcomes: tuple[str, ...]
    relation: str
    extra_term: str
    groups: str
    mechanism: str
    tail: str
    is_censored: bool
    has_random_slope: bool
    has_omitted_term: bool

    @property
    def has_exact_mean(self) -> bool:
        return not self.has_omitted_term and self.outcome not in ("cost", "score")


@dataclass(frozen=True)
class DetectionLimit:
    """The missing values of `column` are below `limit`: all, or those where `flag` is true."""

    column: str
    limit: float
    flag: str | None


@dataclass(frozen=True)
class Problem:
    """`formulas` are valid in bayesimp and in R. `truth` has the rows of bayesimp's summary.

    `likelihood` is that of a conventional analysis, and `family` is the argument that a user has to
    give. `labels` are the problem's kinds, and `supports` has each incomplete modelled column.
    """

    seed: int
    formulas: tuple[str, ...]
    likelihood: str
    family: str | None
    data: pd.DataFrame
    complete_data: pd.DataFrame
    detection_limit: DetectionLimit | None
    truth: dict[str, float]
    supports: dict[str, Support]
    labels: tuple[str, ...]

    def count_impossible_values(self, column: str, imputed_values: Sequence) -> int:
        """`imputed_values` has one value for each missing cell of `column`, in row order."""
        is_possible = self.supports[column].contains(imputed_values)
        censoring = self.detection_limit
        if censoring is not None and censoring.column == column:
            is_above_limit = np.asarray(imputed_values, dtype=float) > censoring.limit
            if censoring.flag is not None:
                is_above_limit &= self.data[censoring.flag][self.data[column].isna()].to_numpy()
            is_possible &= ~is_above_limit
        return int((~is_possible).sum())


@dataclass
class Design:
    """The formula's `terms`, their columns by coefficient name, and a centred basis of those."""

    terms: list[str] = field(default_factory=list)
    features: dict[str, np.ndarray] = field(default_factory=dict)
    basis: list[tuple[np.ndarray, tuple[float, float]]] = field(default_factory=list)

    def add_feature(
        self, name: str, values: np.ndarray, centred: np.ndarray, effect_range: tuple[float, float]
    ) -> None:
        self.features[name] = values
        self.basis.append((standardize(centred), effect_range))


@dataclass(frozen=True)
class Outcome:
    """`linear_predictor` is the fixed part, on the scale of the formula's coefficients."""

    columns: dict[str, Column]
    linear_predictor: np.ndarray
    likelihood: str = "gaussian"


def choose_balanced[T](seed: int, factor_name: str, options: Sequence[T]) -> T:
    """Permuted-block randomization: each block of len(options) seeds has every option once."""
    block, index = divmod(seed, len(options))
    rng = np.random.default_rng([zlib.crc32(factor_name.encode()), block])
    return options[rng.permutation(len(options))[index]]


def choose_weighted(seed: int, factor_name: str, **counts: int) -> str:
    options = [option for option, count in counts.items() for _ in range(count)]
    return choose_balanced(seed, factor_name, options)


def draw_scenario(seed: int) -> Scenario:
    rng = np.random.default_rng([seed, 0])
    outcome = choose_balanced(seed, "outcome", OUTCOMES)
    groups = choose_weighted(seed, "groups", none=13, intercepts=2, slopes=2)
    if outcome == "survival":
        groups = "none"
    mechanism = choose_weighted(seed, "mechanism", mcar=2, outcome=5, covariate=2, auxiliary=3)
    is_censored = choose_weighted(seed, "censoring", no=9, yes=1) == "yes"
    extra_term = choose_weighted(seed, "term", none=4, interaction=1, square=1, log=1)

    incomplete_shapes = [choose_balanced(seed, "first shape", list(SHAPES))]
    if is_censored:
        incomplete_shapes = ["lognormal"]
    if choose_weighted(seed, "incomplete covariates", one=2, two=3) == "two":
        incomplete_shapes.append(choose_balanced(seed, "second shape", list(SHAPES)))
    complete_count = rng.integers(1, 5 - len(incomplete_shapes))
    common_shapes = ["normal", "binary"] * 4
    complete_shapes = rng.choice([*SHAPES, *common_shapes], complete_count).tolist()
    if extra_term == "log" and "lognormal" not in incomplete_shapes:
        complete_shapes[-1] = "lognormal"
    incomplete = {f"x{index}": shape for index, shape in enumerate(incomplete_shapes, 1)}
    complete = {f"z{index}": shape for index, shape in enumerate(complete_shapes, 1)}
    first_name, *later_names = complete
    order = [first_name, *rng.permutation([*later_names, *incomplete]).tolist()]
    shapes = {name: (complete | incomplete)[name] for name in order}
    if groups == "slopes":
        shapes = {"time": "time"} | {name: shapes[name] for name in order[1:]}

    incomplete_outcomes = ()
    if outcome == "two":
        is_second_incomplete = mechanism != "outcome" and rng.random() < 0.5
        incomplete_outcomes = ("y1", "y2") if is_second_incomplete else ("y1",)
    elif outcome != "survival" and mechanism != "outcome" and rng.random() < 0.8:
        incomplete_outcomes = ("y",)
    is_continuous = outcome in CONTINUOUS_OUTCOMES
    has_random_slope = is_continuous and groups == "slopes" and rng.random() < 0.6
    return Scenario(
        row_count=round(50 * 60 ** rng.random()),
        outcome=outcome,
        shapes=shapes,
        incomplete_covariates=tuple(incomplete),
        incomplete_outcomes=incomplete_outcomes,
        relation=choose_weighted(seed, "relation", additive_or_link=5, copula=3, nonlinear=2),
        extra_term=extra_term,
        groups=groups,
        mechanism=mechanism,
        tail=choose_weighted(seed, "tail", right=3, left=2, both=2),
        is_censored=is_censored,
        has_random_slope=has_random_slope,
        has_omitted_term=is_continuous and not has_random_slope and rng.random() < 0.15,
    )


def draw_clusters(rng: np.random.Generator, scenario: Scenario) -> np.ndarray:
    """Each population row's cluster index, in ascending order. A sample has about 12 or more."""
    population_rows = max(100 * scenario.row_count, MIN_POPULATION_ROWS)
    if scenario.groups == "none":
        return np.arange(population_rows)
    max_size = min(scenario.row_count // 12, 8 if scenario.groups == "slopes" else 30)
    mean_size = rng.integers(4, max_size + 1)
    sizes = np.full(population_rows // mean_size + 1, mean_size)
    if scenario.groups == "intercepts":
        sizes = 1 + rng.poisson(sizes - 1)
    return np.repeat(np.arange(len(sizes)), sizes)


def draw_cluster_effects(rng: np.random.Generator, clusters: np.ndarray) -> np.ndarray:
    return rng.normal(size=clusters[-1] + 1)[clusters]


def compute_clipped_scores(values: np.ndarray, limit: float = 4) -> np.ndarray:
    return np.clip(standardize(values), -limit, limit)


def draw_covariates(
    rng: np.random.Generator, scenario: Scenario, clusters: np.ndarray
) -> dict[str, Column]:
    """Each covariate given the earlier ones. The first is complete, and may be cluster-level."""
    (first_name, first_shape), *later_shapes = scenario.shapes.items()
    if first_shape == "time":
        first = Column((np.arange(len(clusters)) - np.searchsorted(clusters, clusters)) * 1.0)
    elif scenario.groups == "intercepts" and rng.random() < 0.4:
        by_cluster = SHAPES[first_shape](rng, np.zeros(clusters[-1] + 1))
        first = replace(by_cluster, values=by_cluster.values[clusters])
    else:
        first = SHAPES[first_shape](rng, np.zeros(len(clusters)))
    columns = {first_name: first}
    for name, shape in later_shapes:
        is_incomplete = name in scenario.incomplete_covariates
        parents = [compute_clipped_scores(column.values) for column in columns.values()]
        signal = standardize(sum(draw_signed(rng, 0.4, 1) * parent for parent in parents))
        if scenario.relation == "nonlinear" and is_incomplete:
            products = [parents[0] * parents[-1], parents[-1] ** 2, np.maximum(parents[0], 0)]
            curvature = compute_clipped_scores(products[rng.integers(3)])
            signal = standardize(signal + draw_signed(rng, 0.7, 1.5) * curvature)
        eta = rng.uniform(0.3, 0.9) * np.clip(signal, -4, 4)
        if scenario.groups != "none":
            eta += rng.uniform(0.3, 0.9) * draw_cluster_effects(rng, clusters)
        if scenario.groups == "slopes" and is_incomplete:
            eta += rng.uniform(0.5, 1) * draw_cluster_effects(rng, clusters) * parents[0]
        if scenario.relation == "copula":
            columns[name] = draw_by_copula(rng, shape, eta)
        else:
            columns[name] = SHAPES[shape](rng, eta)
    return columns


def draw_signed(rng: np.random.Generator, lower: float, upper: float) -> float:
    return rng.choice([-1, 1]) * rng.uniform(lower, upper)


def build_design(
    rng: np.random.Generator, scenario: Scenario, covariates: dict[str, Column]
) -> Design:
    """Main effects and the scenario's extra term, on an incomplete covariate where one suits it."""
    names = sorted(covariates, key=lambda name: (name not in scenario.incomplete_covariates, name))
    positive_names = [name for name in names if covariates[name].support == POSITIVE]
    logged_names = positive_names[:1] if scenario.extra_term == "log" else []
    if "x1" in positive_names and scenario.extra_term == "none" and rng.random() < 0.35:
        logged_names = ["x1"]
    design = Design()
    single_features = {}
    for name in names:
        values = covariates[name].values
        term = name
        if name in logged_names:
            values = np.log(values)
            term = f"log({name})"
        levels = covariates[name].support.levels
        features = {f"{name}[{level}]": 1.0 * (values == i) for i, level in enumerate(levels) if i}
        features = features or {term: values}
        effect_range = (0.5, 1.0) if name in scenario.incomplete_covariates else (0.2, 0.7)
        if len(features) == 1:
            single_features[name] = next(iter(features))
        else:
            effect_range = (0.2, 0.5)
        design.terms.append(term)
        for feature_name, feature in features.items():
            design.add_feature(feature_name, feature, feature, effect_range)
    squarable_names = [name for name in names if scenario.shapes[name] not in UNSQUARED_SHAPES]
    if scenario.extra_term == "square" and squarable_names:
        term = f"I({squarable_names[0]}^2)"
        values = covariates[squarable_names[0]].values
        design.terms.append(term)
        design.add_feature(term, values**2, standardize(values) ** 2, (0.25, 0.5))
    if scenario.extra_term == "interaction" and len(single_features) > 1:
        first_name, *other_names = single_features
        pair = (first_name, str(rng.choice(other_names)))
        first, second = (design.features[single_features[name]] for name in pair)
        design.terms.append(":".join(pair))
        feature_name = ":".join(single_features[name] for name in pair)
        centred = standardize(first) * standardize(second)
        design.add_feature(feature_name, first * second, centred, (0.25, 0.5))
    return design


def draw_linear_predictor(rng: np.random.Generator, design: Design, outcome: str) -> np.ndarray:
    scale, limit = EFFECT_SCALES.get(outcome, (1.0, np.inf))
    eta = 0.0
    for values, effect_range in design.basis:
        extreme = max(np.quantile(np.abs(values), 0.999), np.abs(values).max() / 4)
        coefficient = scale * draw_signed(rng, *effect_range)
        eta = eta + np.clip(coefficient, -limit / extreme, limit / extreme) * values
    return eta


def draw_random_effects(
    rng: np.random.Generator,
    scenario: Scenario,
    covariates: dict[str, Column],
    clusters: np.ndarray,
) -> np.ndarray:
    effects = np.zeros(len(clusters))
    if scenario.groups != "none":
        effects += rng.uniform(0.4, 1) * draw_cluster_effects(rng, clusters)
    if scenario.has_random_slope:
        slopes = rng.uniform(0.3, 0.6) * draw_cluster_effects(rng, clusters)
        effects += slopes * standardize(covariates["time"].values)
    return effects


def draw_residuals(
    rng: np.random.Generator, kind: str, covariates: dict[str, Column]
) -> np.ndarray:
    """Residuals whose mean is 0 given the covariates, and whose SD is about 1."""
    size = len(covariates["x1"].values)
    if kind == "skewed" and rng.random() < 0.3:
        sigma = rng.uniform(0.4, 0.7)
        return (rng.lognormal(-(sigma**2) / 2, sigma, size) - 1) / np.sqrt(np.expm1(sigma**2))
    if kind == "skewed":
        sign = rng.choice([1, -1], p=[0.8, 0.2])
        return sign * draw_standard_gamma(rng, rng.uniform(1, 4), size)
    if kind == "heavy_tailed":
        return draw_standard_t(rng, size)
    if kind == "heteroscedastic":
        scores = compute_clipped_scores(covariates[rng.choice(list(covariates))].values, 2.5)
        return rng.normal(0, np.exp(rng.uniform(0.25, 0.5) * scores))
    return rng.normal(size=size)


def draw_continuous_outcome(
    rng: np.random.Generator, name: str, eta: np.ndarray, noise: np.ndarray
) -> Outcome:
    location, scale = draw_units(rng)
    mean = location + scale * eta
    return Outcome({name: Column(round_to_precision(mean + scale * noise))}, mean)


def draw_cost_outcome(rng: np.random.Generator, eta: np.ndarray) -> Outcome:
    scores = compute_clipped_scores(eta, 2.5)
    mean = 10 ** rng.uniform(2, 3.5) * np.exp(rng.uniform(0.3, 0.6) * scores)
    if rng.random() < 0.5:
        shape = rng.uniform(1, 3)
        amounts = rng.gamma(shape, mean / shape)
    else:
        amounts = rng.lognormal(np.log(mean), rng.uniform(0.5, 0.9))
    is_positive = draw_indicator(rng, rng.uniform(0.4, 1) * scores, rng.uniform(0.6, 0.9))
    return Outcome({"y": Column((is_positive * amounts).round(2), NON_NEGATIVE)}, eta)


def draw_score_outcome(rng: np.random.Generator, eta: np.ndarray) -> Outcome:
    """A rating or a questionnaire's total, often with a floor or a ceiling."""
    lower, upper = rng.choice([(1, 5), (1, 7), (0, 10), (0, 27), (0, 100)])
    latent = rng.uniform(0.25, 0.75) + rng.uniform(0.2, 0.3) * standardize(rng.normal(eta))
    values = np.round(lower + (upper - lower) * np.clip(latent, 0, 1))
    return Outcome({"y": Column(values, Support(lower, upper, step=1))}, eta)


def draw_count_outcome(
    rng: np.random.Generator, scenario: Scenario, eta: np.ndarray, effects: np.ndarray
) -> Outcome:
    eta = eta + rng.uniform(0, 1.8)
    mean = np.exp(eta + 0.6 * effects)
    columns = {}
    if scenario.outcome == "count_with_offset":
        unit = rng.choice([1, 12, 365])
        exposure = (unit * rng.uniform(0.2, 2, len(eta))).round(2)
        columns["exposure"] = Column(exposure, POSITIVE)
        eta = eta - np.log(unit)
        mean *= exposure / unit
    likelihood = "poisson"
    if scenario.groups == "none" and rng.random() < 0.65:
        likelihood = "negativebinomial"
        shape = rng.uniform(1, 5)
        mean = rng.gamma(shape, mean / shape)
    return Outcome({"y": Column(1.0 * rng.poisson(mean), COUNTS)} | columns, eta, likelihood)


def draw_survival_outcome(rng: np.random.Generator, eta: np.ndarray) -> Outcome:
    """Weibull proportional hazards, with independent dropout and an end of follow-up."""
    times = 500 * (rng.exponential(size=len(eta)) / np.exp(eta)) ** (1 / rng.uniform(0.8, 2))
    follow_up = np.quantile(times, rng.uniform(0.45, 0.9))
    censoring_times = np.minimum(rng.exponential(3 * follow_up, len(eta)), follow_up)
    columns = {
        "days": Column(np.ceil(10 * np.minimum(times, censoring_times)) / 10, POSITIVE),
        "event": Column(1.0 * (times <= censoring_times), Support(0, 1, step=1)),
    }
    return Outcome(columns, eta, "cox")


def draw_outcomes(
    rng: np.random.Generator,
    scenario: Scenario,
    design: Design,
    covariates: dict[str, Column],
    clusters: np.ndarray,
) -> list[Outcome]:
    eta = draw_linear_predictor(rng, design, scenario.outcome)
    effects = draw_random_effects(rng, scenario, covariates, clusters)
    match scenario.outcome:
        case "cost":
            return [draw_cost_outcome(rng, eta + effects)]
        case "score":
            return [draw_score_outcome(rng, eta + effects)]
        case "binary":
            eta = eta + logit(rng.uniform(0.2, 0.55))
            column = Column(1.0 * draw_indicator(rng, eta + effects, 0.5), Support(0, 1, step=1))
            return [Outcome({"y": column}, eta, "bernoulli")]
        case "count" | "count_with_offset":
            return [draw_count_outcome(rng, scenario, eta, effects)]
        case "survival":
            return [draw_survival_outcome(rng, eta)]
        case "two":
            kind = rng.choice(["normal", "skewed"], p=[0.7, 0.3])
            correlation = rng.uniform(0.5, 0.8)
            noise = effects + draw_residuals(rng, kind, covariates)
            own_noise = draw_random_effects(rng, scenario, covariates, clusters)
            own_noise += draw_residuals(rng, kind, covariates)
            second_noise = correlation * noise + np.sqrt(1 - correlation**2) * own_noise
            second_eta = 0.6 * eta + 0.4 * draw_linear_predictor(rng, design, scenario.outcome)
            return [
                draw_continuous_outcome(rng, "y1", eta, noise),
                draw_continuous_outcome(rng, "y2", second_eta, second_noise),
            ]
    if scenario.has_omitted_term:
        first = compute_clipped_scores(covariates["x1"].values, 2.5)
        second = compute_clipped_scores(covariates[rng.choice(list(covariates))].values, 2.5)
        eta = eta + draw_signed(rng, 0.15, 0.3) * first * second
    noise = effects + draw_residuals(rng, scenario.outcome, covariates)
    return [draw_continuous_outcome(rng, "y", eta, noise)]


def fit_linear_model(
    features: dict[str, np.ndarray], response: np.ndarray, clusters: np.ndarray | None = None
) -> dict[str, float]:
    """Least squares or, with `clusters`, maximum likelihood with a random intercept."""
    means = np.array([values.mean() for values in features.values()])
    scales = np.array([values.std() for values in features.values()])
    standardized = [standardize(values) for values in features.values()]
    matrix = np.column_stack([np.ones(len(response)), *standardized, response])
    cross_products = matrix.T @ matrix
    if clusters is not None:
        cross_products = compute_gls_cross_products(matrix, clusters)
    coefficients = np.linalg.solve(cross_products[:-1, :-1], cross_products[:-1, -1])
    slopes = coefficients[1:] / scales
    intercept = float(coefficients[0] - slopes @ means)
    return {"Intercept": intercept} | dict(zip(features, slopes.tolist(), strict=True))


def compute_gls_cross_products(matrix: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """[X y]' inverse(V) [X y] at the variance ratio that maximizes the profile likelihood."""
    sizes = np.bincount(clusters)
    sums = np.column_stack([np.bincount(clusters, column) for column in matrix.T])
    unweighted = matrix.T @ matrix

    def compute_cross_products(ratio: float) -> np.ndarray:
        return unweighted - (sums.T * ratio / (1 + ratio * sizes)) @ sums

    def compute_deviance(ratio: float) -> float:
        residual_sum_of_squares = 1 / np.linalg.inv(compute_cross_products(ratio))[-1, -1]
        return len(matrix) * np.log(residual_sum_of_squares) + np.log1p(ratio * sizes).sum()

    return compute_cross_products(minimize_scalar(compute_deviance, bounds=(0, 20)).x)


def compute_truth(
    scenario: Scenario, design: Design, outcomes: list[Outcome], clusters: np.ndarray
) -> dict[str, float]:
    truth = {}
    for outcome in outcomes:
        name, column = next(iter(outcome.columns.items()))
        if scenario.has_exact_mean:
            # The fit has no residual: it converts the generating coefficients to the data's units.
            coefficients = fit_linear_model(design.features, outcome.linear_predictor)
        else:
            fitted_clusters = None if scenario.groups == "none" else clusters
            coefficients = fit_linear_model(design.features, column.values, fitted_clusters)
        if outcome.likelihood == "cox":
            del coefficients["Intercept"]
        prefix = f"{name}~" if len(outcomes) > 1 else ""
        truth |= {prefix + row: value for row, value in coefficients.items()}
    return truth


def compute_outcome_scores(scenario: Scenario, columns: dict[str, Column], name: str) -> np.ndarray:
    """The outcome `name`, or a survival outcome, as a standardized number without a long tail."""
    if scenario.outcome == "survival":
        log_days = standardize(np.log(columns["days"].values))
        return standardize(standardize(columns["event"].values) - log_days)
    if scenario.outcome in ("cost", *COUNT_OUTCOMES):
        return standardize(np.sqrt(columns[name].values))
    return standardize(columns[name].values)


def draw_proxy(rng: np.random.Generator, scenario: Scenario, columns: dict[str, Column]) -> Column:
    """A complete column outside the formula that reflects the outcome, `x1` or both."""
    outcome = compute_outcome_scores(scenario, columns, "y1" if "y1" in columns else "y")
    covariate = compute_clipped_scores(columns["x1"].values)
    sign = np.sign(outcome @ covariate)
    targets = [outcome, outcome + sign * covariate, covariate]
    target = targets[rng.integers(2 if scenario.incomplete_outcomes else 3)]
    shape = rng.choice(["normal", "lognormal", "score"], p=[0.6, 0.2, 0.2])
    return SHAPES[shape](rng, rng.uniform(1, 2) * standardize(target))


def draw_missing_mask(
    rng: np.random.Generator, driver: np.ndarray, tail: str, rate: float
) -> np.ndarray:
    """Logistic in the normal scores of `driver`. No row's probability exceeds 0.95."""
    scores = ndtri(rankdata(driver) / (len(driver) + 1))
    scores = standardize({"right": scores, "left": -scores, "both": np.abs(scores)}[tail].round(9))
    log_odds = rng.uniform(0.9, 1.6) * scores
    intercept = brentq(lambda value: 0.95 * expit(value + log_odds).mean() - rate, -30, 30)
    return rng.random(len(driver)) < 0.95 * expit(intercept + log_odds)


def select_driver(
    rng: np.random.Generator, scenario: Scenario, columns: dict[str, Column]
) -> np.ndarray:
    """The always observed values on which missingness depends."""
    match scenario.mechanism:
        case "outcome":
            return compute_outcome_scores(scenario, columns, "y2" if "y2" in columns else "y")
        case "covariate":
            names = [name for name in scenario.shapes if name not in scenario.incomplete_covariates]
            return columns[rng.choice(names)].values
        case "auxiliary":
            return columns["proxy"].values
    return np.zeros(len(columns["x1"].values))


def build_frame(
    rng: np.random.Generator, scenario: Scenario, columns: dict[str, Column], clusters: np.ndarray
) -> pd.DataFrame:
    """The complete table, with an identifier and unrelated columns."""
    row_count = len(clusters)
    frame = pd.DataFrame({"id": 1001 + np.arange(row_count)})
    if rng.random() < 0.4:
        frame["id"] = "P" + frame["id"].astype(str)
    if scenario.groups != "none":
        frame["cluster"] = clusters - clusters[0] + 1
    for name, column in columns.items():
        levels = column.support.levels
        frame[name] = np.take(levels, column.values.astype(int)) if levels else column.values
    for index in range(1, rng.integers(2, 5)):
        shape = rng.choice(["normal", "lognormal", "count", "nominal"])
        column = SHAPES[shape](rng, np.zeros(row_count))
        levels = column.support.levels
        values = np.take(levels, column.values.astype(int)) if levels else column.values
        frame[f"noise{index}"] = values
    return frame


def delete_values(
    rng: np.random.Generator,
    scenario: Scenario,
    columns: dict[str, Column],
    complete_data: pd.DataFrame,
) -> tuple[pd.DataFrame, DetectionLimit | None]:
    data = complete_data.copy()
    driver = select_driver(rng, scenario, columns)
    max_rate = rng.uniform(0.15, 0.45)
    detection_limit = None
    for index, name in enumerate((*scenario.incomplete_outcomes, *scenario.incomplete_covariates)):
        rate = rng.uniform(0.15, max_rate) if index else max_rate
        if name == "x1" and scenario.is_censored:
            limit = float(f"{data[name].quantile(rate):.2g}")
            is_missing = data[name] < limit
            flag = "below_limit" if rng.random() < 0.5 else None
            if flag is not None:
                is_unmeasured = rng.random(len(data)) < 0.08
                data[flag] = is_missing & ~is_unmeasured
                is_missing |= is_unmeasured
            detection_limit = DetectionLimit(name, limit, flag)
        else:
            is_missing = draw_missing_mask(rng, driver, scenario.tail, rate)
        data[name] = data[name].mask(is_missing)
    if "noise2" in data:
        data["noise2"] = data["noise2"].mask(rng.random(len(data)) < 0.1)
    return data, detection_limit


def has_observed_levels(data: pd.DataFrame, columns: dict[str, Column]) -> bool:
    """Whether every category is observed a few times, and no other column looks binary."""
    for name, column in columns.items():
        counts = data[name].value_counts()
        support = column.support
        level_count = 2 if support == Support(0, 1, step=1) else len(support.levels)
        if len(counts) < (level_count or 3) or (level_count and counts.min() < MIN_LEVEL_COUNT):
            return False
    return True


def has_full_rank(design: Design, row_indices: np.ndarray) -> bool:
    matrix = np.column_stack([standardize(values[row_indices]) for values, _ in design.basis])
    return np.linalg.matrix_rank(matrix - matrix.mean(axis=0), tol=1e-6) == len(design.basis)


def build_formulas(scenario: Scenario, design: Design) -> tuple[str, ...]:
    terms = list(design.terms)
    if scenario.outcome == "count_with_offset":
        terms.append("offset(log(exposure))")
    if scenario.groups != "none":
        terms.append("(1 + time | cluster)" if scenario.has_random_slope else "(1 | cluster)")
    responses = {"survival": ["Surv(days, event)"], "two": ["y1", "y2"]}
    return tuple(f"{name} ~ {' + '.join(terms)}" for name in responses.get(scenario.outcome, ["y"]))


def build_labels(scenario: Scenario, design: Design) -> tuple[str, ...]:
    size = ("50-199", "200-799", "800-3000")[np.digitize(scenario.row_count, [200, 800])]
    markers = {"log": "log(", "square": "I(", "interaction": ":"}
    extra_terms = [kind for kind, marker in markers.items() if marker in " ".join(design.terms)]
    labels = [
        *(f"covariate: {scenario.shapes[name]}" for name in scenario.incomplete_covariates),
        f"outcome: {scenario.outcome}",
        f"outcome values: {'incomplete' if scenario.incomplete_outcomes else 'complete'}",
        f"relation: {scenario.relation}",
        *(f"terms: {kind}" for kind in extra_terms or ["main_effects"]),
        f"mean: {'exact' if scenario.has_exact_mean else 'approximate'}",
        f"groups: {scenario.groups}",
        f"censoring: {'detection_limit' if scenario.is_censored else 'none'}",
        f"rows: {size}",
    ]
    is_only_censored = scenario.is_censored and not (
        scenario.incomplete_outcomes or scenario.incomplete_covariates[1:]
    )
    if not is_only_censored:
        labels.append(f"mechanism: {scenario.mechanism}")
        if scenario.mechanism != "mcar":
            labels.append(f"tail: {scenario.tail}")
    return tuple(dict.fromkeys(labels))


def generate_problem(seed: int) -> Problem:
    scenario = draw_scenario(seed)
    rng = np.random.default_rng([seed, 1])
    clusters = draw_clusters(rng, scenario)
    covariates = draw_covariates(rng, scenario, clusters)
    design = build_design(rng, scenario, covariates)
    outcomes = draw_outcomes(rng, scenario, design, covariates, clusters)
    population = {name: column for each in outcomes for name, column in each.columns.items()}
    population |= sorted(covariates.items())
    if scenario.mechanism == "auxiliary" or rng.random() < 0.25:
        population["proxy"] = draw_proxy(rng, scenario, population)

    incomplete_names = (*scenario.incomplete_outcomes, *scenario.incomplete_covariates)
    # Take the first of the population's consecutive samples in which the formula is estimable.
    for start in range(0, len(clusters) - scenario.row_count, scenario.row_count):
        first_row = np.searchsorted(clusters, clusters[start])
        rows = slice(first_row, first_row + scenario.row_count)
        sample = {name: replace(c, values=c.values[rows]) for name, c in population.items()}
        complete_data = build_frame(rng, scenario, sample, clusters[rows])
        data, detection_limit = delete_values(rng, scenario, sample, complete_data)
        observed_indices = first_row + np.flatnonzero(data[list(covariates)].notna().all(axis=1))
        is_estimable = has_observed_levels(data, sample) and has_full_rank(design, observed_indices)
        if is_estimable and data[list(incomplete_names)].isna().any().all():
            break
    else:
        raise RuntimeError(f"The formula of seed {seed} is estimable in no sample.")
    return Problem(
        seed=seed,
        formulas=build_formulas(scenario, design),
        likelihood=outcomes[0].likelihood,
        family=outcomes[0].likelihood if scenario.outcome == "count" else None,
        data=data,
        complete_data=complete_data,
        detection_limit=detection_limit,
        truth=compute_truth(scenario, design, outcomes, clusters),
        supports={name: population[name].support for name in incomplete_names},
        labels=build_labels(scenario, design),
    )
