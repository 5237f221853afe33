"""The analysis of completed data."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from known_families import KNOWN

import bayesimp as bi
from bayesimp.factors.factor import JointModel
from bayesimp.factors.rows import RowView
from bayesimp.inference.complete_data.posterior import CompleteDataPosterior


@pytest.mark.parametrize("known", KNOWN.values(), ids=str)
def test_each_data_set_of_a_batch_gets_its_own_mode_and_curvature(known, rng):
    x = rng.normal(1, 1, 200)
    y = known.given(known.truth("y", {"x": 0.5}), "y", {"x": x}).rvs(random_state=rng).astype(float)
    model = bi.Model("y ~ x", pd.DataFrame({"y": known.column(y), "x": x}), family=known.name)
    (factor,) = JointModel(model.plan, model._table).factors
    imputations = x + rng.normal(0, 0.5, (3, len(x)))
    rows = np.arange(len(x))
    batch = CompleteDataPosterior(factor, RowView({"y": y, "x": imputations}, rows))
    # A search ends with one short step, and its curvature is from before that step.
    mode = batch.find_mode(batch.find_mode(np.zeros((len(imputations), factor.size))).unconstrained)

    # Along the columns of `covariance_factor`, the posterior is standard normal near its mode.
    for imputation, optimum, covariance_factor in zip(
        imputations, mode.unconstrained, mode.covariance_factor, strict=True
    ):
        logp = CompleteDataPosterior(factor, RowView({"y": y, "x": imputation}, rows)).logp
        steps = 0.01 * covariance_factor.T
        gradient = (logp(optimum + steps) - logp(optimum - steps)) / 0.02
        sums = steps[:, None] + steps
        differences = steps[:, None] - steps
        second_differences = (
            logp(optimum + sums)
            + logp(optimum - sums)
            - logp(optimum + differences)
            - logp(optimum - differences)
        )
        np.testing.assert_allclose(gradient, 0, atol=0.05)
        np.testing.assert_allclose(second_differences / 0.02**2, -np.eye(factor.size), atol=0.05)


@pytest.mark.parametrize("start", [-8.0, 4.0, 31.0])
def test_a_parameter_between_bounds_reaches_its_mode_from_a_distant_start(start, rng):
    data = pd.DataFrame({"y": rng.normal(size=200)})
    model = bi.Model("y ~ 1", data, priors={"sigma": pm.Uniform.dist(0, 3)})
    (factor,) = JointModel(model.plan, model._table).factors
    mode = CompleteDataPosterior(factor, RowView(model._table.values, np.arange(200))).find_mode(
        np.array([0, start])
    )
    assert factor.constrain_parameters(mode.unconstrained)[1] == pytest.approx(
        data.y.std(), rel=0.01
    )
