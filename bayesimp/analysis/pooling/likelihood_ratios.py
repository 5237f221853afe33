"""Likelihood ratios of nested statsmodels fits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar

from bayesimp.analysis.pooling.estimates import ImputationEstimates
from bayesimp.errors import ModelError

SUPPORTED_MODELS = (
    *("OLS", "WLS", "GLM", "Logit", "Probit", "Poisson", "NegativeBinomial"),
    *("MNLogit", "OrderedModel", "PHReg"),
)
_FIXED_SCALE_FAMILIES = ("Binomial", "Poisson", "NegativeBinomial")
_FREE_SCALE_FAMILIES = ("Gaussian", "Gamma", "InverseGaussian")


def check_nested(full: ImputationEstimates, null: ImputationEstimates) -> None:
    if len(full.estimates) != len(null.estimates):
        raise ModelError(
            f"There are {len(full.estimates)} fits and {len(null.estimates)} of the smaller model. "
            "Fit both to the same completed data sets."
        )
    if isinstance(null.names, pd.RangeIndex):
        raise ModelError("The smaller model's rows have no names. Give the rows to test instead.")
    if extra_names := [name for name in null.names if name not in full.names]:
        raise ModelError(
            f"The smaller model has {extra_names[0]!r}, which the pooled one lacks. Pool the "
            "larger model, and test it against one with some of its terms left out."
        )
    for number, pair in enumerate(zip(full.fits, null.fits, strict=False), start=1):
        larger, smaller = (getattr(fit, "model", None) for fit in pair)
        if _get_model_type(larger) != _get_model_type(smaller):
            raise ModelError("The two models are of different kinds. Change only the terms.")
        if not _has_same_data(larger, smaller):
            raise ModelError(
                f"The two models of data set {number} were fitted to different values. Fit both "
                "to the same completed data sets, in the same order, with the same name for each "
                "term."
            )


def _get_model_type(model: Any) -> tuple[type, ...]:
    family = getattr(model, "family", None)
    return type(model), type(family), type(getattr(family, "link", None))


def _has_same_data(larger: Any, smaller: Any) -> bool:
    def get_columns(model: Any) -> dict[Any, Any]:
        exog = getattr(model, "exog", None)
        terms = {} if exog is None else dict(zip(model.exog_names, exog.T, strict=False))
        return {None: getattr(model, "endog", None), **terms}

    larger_columns = get_columns(larger)
    smaller_columns = get_columns(smaller)
    return all(
        np.array_equal(larger_columns[name], smaller_columns[name])
        for name in larger_columns.keys() & smaller_columns.keys()
    )


def compute_likelihood_ratios(
    full: ImputationEstimates, null: ImputationEstimates, pooled: bool
) -> np.ndarray:
    """Each data set's statistic, at its own estimates or at the pooled ones."""
    if not (full.fits and null.fits):
        raise ModelError(
            "A likelihood ratio needs statsmodels results for both models. With estimates and "
            "covariances alone, use d1."
        )
    return 2 * (_compute_log_likelihoods(full, pooled) - _compute_log_likelihoods(null, pooled))


def _compute_log_likelihoods(analyses: ImputationEstimates, pooled: bool) -> np.ndarray:
    parameter_sets = [np.ravel(fit.params, order="F") for fit in analyses.fits]
    if pooled and not np.array_equal(parameter_sets, analyses.estimates):
        raise ModelError("D3 needs every fit to have its terms in the same order. Refit them so.")
    log_likelihoods = []
    for fit, params in zip(analyses.fits, parameter_sets, strict=True):
        function = _get_likelihood_function(fit)
        log_likelihoods.append(
            _profile_at_pooled(function, fit, analyses) if pooled else function(params)
        )
    if not np.isfinite(log_likelihoods).all():
        raise ModelError("The likelihood cannot be computed in every data set. Use d1.")
    return np.array(log_likelihoods)


def _profile_at_pooled(
    function: Callable[[np.ndarray], float], fit: Any, analyses: ImputationEstimates
) -> float:
    """At the pooled estimates, with the intercept and the scale fitted anew as mice does."""
    params = analyses.estimates.mean(axis=0)
    exog = fit.model.exog
    if exog is None or np.ndim(fit.params) > 1:
        return function(params)
    for index in np.flatnonzero((np.ptp(exog, axis=0) == 0) & exog.any(axis=0))[:1]:
        step = (np.arange(len(params)) == index) * np.sqrt(analyses.variances[:, index].mean())
        with np.errstate(all="ignore"):
            return -minimize_scalar(
                lambda t, direction=step: -function(params + t * direction), (0, 0.01)
            ).fun
    return function(params)


def _get_likelihood_function(fit: Any) -> Callable[[np.ndarray], float]:
    model = fit.model
    model_type = type(model).__name__
    family = type(getattr(model, "family", None)).__name__
    if model_type not in SUPPORTED_MODELS:
        raise ModelError(
            f"Likelihood ratios are pooled for {', '.join(SUPPORTED_MODELS)}, and not for "
            f"{model_type}. Use d1."
        )
    if model.endog is None:
        raise ModelError("A likelihood ratio needs the data that were removed from a fit. Use d1.")
    is_robust = getattr(fit, "cov_type", "nonrobust") != "nonrobust"
    is_quasi = model_type == "GLM" and not (
        family in _FREE_SCALE_FAMILIES or (family in _FIXED_SCALE_FAMILIES and fit.scale == 1)
    )
    if is_robust or is_quasi or getattr(model, "groups", None) is not None:
        raise ModelError(
            "A likelihood ratio would ignore this fit's robust covariance or dispersion. Use d1."
        )
    if model_type != "GLM":
        return model.loglike

    def compute_glm_likelihood(params: np.ndarray) -> float:
        if family in _FIXED_SCALE_FAMILIES:
            return model.loglike(params, 1.0)
        weights = model.var_weights, model.freq_weights
        deviance = model.family.deviance(model.endog, model.predict(params), *weights)
        return model.loglike(params, deviance / model.wnobs)

    return compute_glm_likelihood
