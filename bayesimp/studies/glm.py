"""Logistic and Poisson regression by statsmodels, with a check that the maximum exists."""

import warnings

import numpy as np
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

DEVIANCE_TOLERANCE = 1e-10
MAX_GLM_ITERATIONS = 50
# Under separation the deviance converges, but a further iteration would still move the linear
# predictor of the separated rows by about 1. At a maximum that change is close to 0.
MAX_REMAINING_ETA_CHANGE = 0.01


class _PoissonFamily(families.Poisson):
    """statsmodels floors the mean in the link's derivative, but not in the variance.

    Without the same floor in both, a row with a mean below 1e-32 would get a huge weight.
    """

    def fitted(self, lin_pred: np.ndarray) -> np.ndarray:
        return np.maximum(super().fitted(lin_pred), np.finfo(float).eps)


def fit_glm(
    design: np.ndarray, y: np.ndarray, offset: np.ndarray, family: str
) -> tuple[np.ndarray, np.ndarray] | None:
    """The coefficients and their standard errors, or None if the likelihood has no maximum.

    `design` has full rank, and `family` is "bernoulli" or "poisson".
    """
    if design.shape[1] == 0:
        return np.empty(0), np.empty(0)
    # statsmodels truncates small singular values, so it gets an orthonormal design.
    q, r = np.linalg.qr(design)
    distribution = families.Binomial() if family == "bernoulli" else _PoissonFamily()
    # The default start is undefined if all counts are 0.
    start = None if y.any() else np.zeros(design.shape[1])
    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=PerfectSeparationWarning),
    ):
        model = GLM(y, q, distribution, offset=offset, hasconst=False)
        try:
            result = model.fit(start, maxiter=MAX_GLM_ITERATIONS, tol=DEVIANCE_TOLERANCE)
        except ValueError:  # the iterates diverged until the weights overflowed
            return None
        covariance = result.cov_params()
        remaining_step = covariance @ (q.T @ result.resid_response)
    if not np.abs(q @ remaining_step).max() < MAX_REMAINING_ETA_CHANGE:
        return None
    r_inverse = np.linalg.inv(r)
    return r_inverse @ result.params, np.sqrt(np.vecdot(r_inverse @ covariance, r_inverse))
