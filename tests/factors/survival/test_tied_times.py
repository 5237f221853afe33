"""Survival times that are rounded to a few values."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesimp as bi


def test_a_cox_curve_follows_the_kaplan_meier_steps(rng):
    time = np.ceil(3 * rng.weibull(1.5, 500))
    last = rng.integers(2, 9, 500)
    data = pd.DataFrame({"t": np.minimum(time, last), "e": time <= last})
    fit = bi.Model("Surv(t, e) ~ 1", data).fit(seed=1, ess=400, progress=False)
    curve = fit.survival({}, [1, 2, 3, 4])
    times = np.arange(1, 5)
    steps = stats.ecdf(stats.CensoredData.right_censored(data.t, ~data.e)).sf.evaluate(times)
    # The smooth baseline may differ from the steps by a part of their sampling error.
    assert (np.abs(curve["mean"] - steps) < curve["sd"]).all()
    assert "Empty" not in str(fit)


def test_a_cox_frailty_for_every_row_is_refused(rng):
    data = pd.DataFrame({"t": rng.random(50), "e": 1, "id": range(50)})
    with pytest.raises(bi.DataError, match="has one row"):
        bi.Model("Surv(t, e) ~ 1 + (1 | id)", data)
