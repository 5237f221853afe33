"""Simulated tables that several benchmarks share."""

import numpy as np
import pandas as pd
from scipy.linalg import toeplitz
from scipy.special import expit

COMPLETE_SLOPES = {"z1": 0.3, "z2": -0.2, "z3": 0.1}
INCOMPLETE_SLOPES = {"x1": 0.5, "x2": -0.4, "x3": 0.3, "x4": 0.2, "x5": -0.1, "b": 0.5}
SURVEY_SLOPES = COMPLETE_SLOPES | INCOMPLETE_SLOPES
SURVEY_FORMULAS = {
    "survey_linear": f"y ~ {' + '.join(SURVEY_SLOPES)}",
    "survey_logistic": f"event ~ {' + '.join(SURVEY_SLOPES)}",
}


def generate_survey(row_count):
    """Six of nine covariates are each a fifth missing. `y` and `event` are complete outcomes."""
    rng = np.random.default_rng(1)
    *continuous, binary = SURVEY_SLOPES
    correlations = toeplitz(0.5 ** np.arange(len(continuous)))
    scores = rng.multivariate_normal(np.zeros(len(continuous)), correlations, row_count)
    data = pd.DataFrame(scores, columns=continuous)
    data[binary] = 1.0 * (rng.random(row_count) < expit((data.z1 + data.x1) / 2))
    predictor = data @ pd.Series(SURVEY_SLOPES)
    data["y"] = 1 + predictor + rng.normal(size=row_count)
    data["event"] = 1 * (rng.random(row_count) < expit(predictor - 0.5))
    missing_probability = expit(0.6 * data.z1 + 0.4 * data.z2 - 1.6)
    for name in INCOMPLETE_SLOPES:
        data[name] = data[name].mask(rng.random(row_count) < missing_probability)
    return data


def generate_survey_job(job, row_count):
    """The job's formula and its columns. The other outcome could become an auxiliary variable."""
    formula = SURVEY_FORMULAS[job]
    return formula, generate_survey(row_count)[[formula.split()[0], *SURVEY_SLOPES]]
