"""`bi.pool` against what R's mice gave for the same completed data: see mice.R."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import bayesimp as bi

HERE = Path(__file__).parent
MICE = json.loads((HERE / "mice.json").read_text())
FRAMES = [frame for m, frame in pd.read_csv(HERE / "long.csv").groupby(".imp") if m]
FAMILIES = sm.families
MODELS = {
    "ols": lambda f, d: smf.ols(f, d).fit(),
    "gaussian": lambda f, d: smf.glm(f, d).fit(),
    "logit": lambda f, d: smf.logit(f, d).fit(disp=0),
    "binomial": lambda f, d: smf.glm(f, d, family=FAMILIES.Binomial()).fit(),
    "poisson": lambda f, d: smf.poisson(f, d).fit(disp=0),
    "gamma": lambda f, d: smf.glm(f, d, family=FAMILIES.Gamma(FAMILIES.links.Log())).fit(),
}
CASES = [
    ("linear", "ols", "y ~ g + x + z", "y ~ x + z", 6),
    ("linear", "gaussian", "y ~ g + x + z", "y ~ x + z", 6),
    ("slope", "ols", "y ~ g + x + z", "y ~ g + x", 6),
    ("few", "ols", "y ~ g + x + z", "y ~ x + z", 3),
    ("logistic", "logit", "b ~ g + x", "b ~ x", 6),
    ("logistic", "binomial", "b ~ g + x", "b ~ x", 6),
    ("poisson", "poisson", "k ~ x + z", "k ~ 1", 6),
    ("gamma", "gamma", "np.exp(y / 4) ~ x + z", "np.exp(y / 4) ~ 1", 6),
]


@cache
def fit_imputations(formula="y ~ g + x + z", model="ols"):
    return [MODELS[model](formula, frame) for frame in FRAMES]


@pytest.mark.parametrize(("case", "model", "formula", "smaller", "m"), CASES)
def test_results_match_mice(case, model, formula, smaller, m):
    full = fit_imputations(formula, model)[:m]
    null = fit_imputations(smaller, model)[:m]
    expected = MICE[case]
    # R's glm takes its covariance from the step before its last.
    tolerance = 1e-8 if formula.startswith("y") else 1e-3
    pooled = bi.pool(full)
    table = [row[1:] for row in expected["pooled"]]
    np.testing.assert_allclose(pooled.summary(), table, tolerance)
    tests = {
        "d1": pooled.d1(null),
        "d1_large": bi.pool(full, df=np.inf).d1(null),
        "d2": pooled.d2(null),
        "d2_likelihood": pooled.d2(null, use="likelihood"),
        "d3": pooled.d3(null),
    }
    if case == "few":  # mice uses Reiter's degrees of freedom where they are not defined
        np.testing.assert_allclose(tests.pop("d1")[["F", "riv"]], np.array(expected["d1"])[[0, 4]])
    for name, test in tests.items():
        np.testing.assert_allclose(test, expected[name], tolerance, err_msg=name)


def test_d1_of_one_row_with_few_imputations_is_its_t_test():
    pooled = bi.pool(fit_imputations()[:4])
    row = pooled.summary().loc["z"]
    test = pooled.d1("z")
    assert [test.F, test.df2] == pytest.approx([(row["mean"] / row.sd) ** 2, row.df])
    assert test.p_value == pytest.approx(row.p_value)


def test_every_form_of_input_gives_the_same():
    pooled = bi.pool(fit_imputations())
    df = fit_imputations()[0].df_resid
    estimates = [f.params for f in fit_imputations()]
    covariances = [f.cov_params() for f in fit_imputations()]
    reordered = [entry[::-1] if index % 2 else entry for index, entry in enumerate(estimates)]
    with_matrices = [
        bi.pool(iter(fit_imputations())),
        bi.pool(pd.DataFrame(estimates), covariances, df),
        bi.pool(reordered, covariances, df),
        bi.pool([entry.to_dict() for entry in estimates], np.array(covariances), df),
        bi.pool(list(zip(estimates, covariances, strict=True)), df=df),
    ]
    with_variances = [
        bi.pool(np.array(estimates), [f.bse.to_numpy() ** 2 for f in fit_imputations()], df),
        bi.pool(
            [pd.DataFrame({"mean": f.params, "sd": f.bse, "df": df}) for f in fit_imputations()]
        ),
    ]
    for other in with_matrices + with_variances:
        np.testing.assert_allclose(other.summary(0.9), pooled.summary(0.9))
    for other in with_matrices:
        np.testing.assert_allclose(other.d1(["g[T.c]", "g[T.b]"]), MICE["linear"]["d1"])
    single = bi.pool([entry.z for entry in estimates], [entry.z.z for entry in covariances], df)
    np.testing.assert_allclose(single.d1(0), MICE["slope"]["d1"])
    np.testing.assert_allclose(np.diag(pooled.covariance()), pooled.summary().sd ** 2)
    statistics = [f.tvalues.z**2 for f in fit_imputations()]
    np.testing.assert_allclose(bi.pool_chi2(statistics, 1), MICE["slope"]["d2"])


@pytest.mark.parametrize(
    ("fit", "k"),
    [
        (lambda f, d: smf.ols(f"y ~ {f}", d).fit(), 1),
        (lambda f, d: smf.wls(f"y ~ {f}", d, weights=d.k + 1).fit(), 1),
        (lambda f, d: smf.probit(f"b ~ {f}", d).fit(disp=0), 1),
        (lambda f, d: smf.negativebinomial(f"I(k**2) ~ {f}", d).fit(disp=0, gtol=1e-9), 1),
        (lambda f, d: smf.mnlogit(f"c ~ {f}", d.assign(c=d.k.clip(0, 2))).fit(disp=0), 2),
        (lambda f, d: smf.phreg(f"np.exp(y) ~ {f}", d, status=d.b.to_numpy()).fit(), 1),
        (
            lambda f, d: OrderedModel(d.k.clip(0, 2), d[f.split(" + ")]).fit(
                method="newton", disp=0
            ),
            1,
        ),
    ],
)
def test_with_complete_data_d3_is_the_likelihood_ratio_test(fit, k):
    full = fit("x + z", FRAMES[0])
    null = fit("x", FRAMES[0])
    pooled = bi.pool([full] * 3)
    ratio = 2 * (full.llf - null.llf)
    np.testing.assert_allclose(pooled.summary().sd, np.ravel(full.bse, order="F"))
    for test in (pooled.d3([null] * 3), pooled.d2([null] * 3, "likelihood")):
        assert [test.F, test.df1] == pytest.approx([ratio / k, k])
        assert test.p_value == pytest.approx(stats.chi2.sf(ratio, k))


def test_estimating_equations_take_their_df_from_their_clusters():
    fits = [smf.gee("y ~ x", np.arange(70) % 10, d).fit() for d in FRAMES]
    np.testing.assert_allclose(bi.pool(fits).summary(), bi.pool(fits, df=9).summary())


def test_clusters_and_mixed_models():
    groups = np.arange(70) % 10
    robust = [smf.ols("y ~ x", d).fit("pinv", "cluster", {"groups": groups}) for d in FRAMES]
    np.testing.assert_allclose(bi.pool(robust).summary(), bi.pool(robust, df=9).summary())
    mixed = [smf.mixedlm("I(y + k) ~ x", d, groups=d.k).fit() for d in FRAMES[:2]]
    table = bi.pool(mixed).summary()
    assert table["mean"].to_dict() == pytest.approx(dict(sum(f.fe_params for f in mixed) / 2))
    for results, message in ((robust, "robust"), (mixed, "not for MixedLM")):
        smaller = [
            type(f.model)(
                f.model.endog,
                pd.DataFrame({"Intercept": np.ones(70)}),
                **({"groups": f.model.groups} if results is mixed else {}),
            ).fit()
            for f in results
        ]
        with pytest.raises(bi.ModelError, match=message):
            bi.pool(results).d3(smaller)


def fit_unnamed(*columns):
    return [sm.OLS(d.y.to_numpy(), d[list(columns)].to_numpy()).fit() for d in FRAMES]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bi.pool([]), "nothing to pool"),
        (lambda: bi.pool(fit_imputations()[0]), "Give a list"),
        (lambda: bi.pool(fit_imputations()[:1]), "two or more"),
        (lambda: bi.pool(FRAMES), "analyse each one first"),
        (lambda: bi.pool([1.0, 2.0]), "together with their covariances"),
        (lambda: bi.pool([1.0, 2.0], [1.0]), "one of each"),
        (lambda: bi.pool([1.0, np.nan], [1, 1]), "Analysis 2 has no finite estimate"),
        (lambda: bi.pool([1.0, 2.0], [1, -1]), "negative variance"),
        (lambda: bi.pool([[1, 2]] * 2, [np.eye(3)] * 2), "do not go with"),
        (lambda: bi.pool([[1, 2]] * 2, [np.tri(2)] * 2), "not symmetric"),
        (lambda: bi.pool([[1, 2]] * 2, [np.ones((2, 2))] * 2).d1([0, 1]), "positive definite"),
        (lambda: bi.pool([[1, 2]] * 2, [[1, 1]] * 2).d1([0, 1]), "only variances"),
        (lambda: bi.pool(fit_imputations(), df=0), "above 0"),
        (
            lambda: bi.pool([fit_imputations()[0], fit_imputations("y ~ x + z")[1]]),
            r"differ in \['g\[T.b\]'",
        ),
        (lambda: bi.pool(fit_imputations()).d1("X"), "Did you mean 'x'"),
        (lambda: bi.pool(fit_imputations()).d1(fit_imputations()), "nothing to test"),
        (lambda: bi.pool(fit_imputations()).d1(fit_imputations("y ~ k")), "has 'k', which"),
        (lambda: bi.pool(fit_imputations()).d3("x"), "needs the fits"),
        (
            lambda: bi.pool(fit_imputations()).d3(fit_imputations("y ~ x + z")[::-1]),
            "different values",
        ),
        (lambda: bi.pool(fit_imputations()).d3(fit_imputations("y ~ x + z")[1:]), "6 fits and 5"),
        (
            lambda: bi.pool(fit_imputations()).d3(fit_imputations("y ~ x + z", "gaussian")),
            "different kinds",
        ),
        (lambda: bi.pool(fit_unnamed("x", "z")).d1(fit_unnamed("z")), "same name for each term"),
        (lambda: bi.pool_chi2([1, -1], 1), "none below 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(bi.ModelError, match=message):
        call()
