"""Stored results of mice 3.15.0, from

pbc <- read.csv("bayesimp/datasets/pbc.csv", na.strings = "", stringsAsFactors = TRUE)
d <- pbc[c("age", "sex", "hepato", "bili", "chol", "copper", "trig", "platelet", "protime",
           "stage")]
md.pattern(d); flux(d); quickpred(d, mincor, minpuc)
"""

import numpy as np
import pytest

import bayesimp as bi

NAMES = ["age", "sex", "hepato", "bili", "chol", "copper", "trig", "platelet", "protime", "stage"]
DATA = bi.datasets.pbc()[NAMES]


def test_patterns():
    patterns = bi.explore(DATA).patterns
    order = "age sex bili protime stage platelet hepato copper chol trig"
    assert " ".join(patterns.columns) == f"rows gaps {order}"
    actual = {
        "".join(map(str, cells)): (n, missing_count)
        for n, missing_count, *cells in patterns.to_numpy()
    }
    assert actual == {
        "1111111111": (276, 0),
        "1111111110": (2, 1),
        "1111111100": (28, 2),
        "1111111011": (2, 1),
        "1111110000": (91, 4),
        "1111101111": (4, 1),
        "1111100000": (7, 5),
        "1111010000": (6, 5),
        "1110110000": (2, 5),
    }
    assert patterns["rows"].is_monotonic_decreasing


def test_flux():
    pobs_influx_outflux_fico = [
        [1.00000000, 0.00000000, 1.00000000, 0.33971292],
        [1.00000000, 0.00000000, 1.00000000, 0.33971292],
        [0.74641148, 0.16888768, 0.12723658, 0.11538462],
        [1.00000000, 0.00000000, 1.00000000, 0.33971292],
        [0.67942584, 0.22980691, 0.01590457, 0.02816901],
        [0.74162679, 0.17378298, 0.12326044, 0.10967742],
        [0.67464115, 0.23470220, 0.01192843, 0.02127660],
        [0.97368421, 0.01930922, 0.92246521, 0.32186732],
        [0.99521531, 0.00271961, 0.98011928, 0.33653846],
        [0.98564593, 0.00815883, 0.94035785, 0.33009709],
    ]
    np.testing.assert_allclose(
        bi.explore(DATA).flux.loc[NAMES], pobs_influx_outflux_fico, atol=1e-8
    )


# The predictor matrix's rows for the seven incomplete columns.
QUICKPRED = {
    (0.1, 0): "1001111111 1011011100 1111101011 1011110101 1010101011 1011010101 1011011110",
    (0.1, 0.25): "1001000111 1001000100 1101000011 1001000101 1010101011 1001000101 1001000110",
    (0.25, 0.05): "0001000001 0001000000 0001000001 0001010000 0000000001 0001000000 0000000100",
}


@pytest.mark.parametrize(("mincor", "minpuc"), QUICKPRED)
def test_quickpred(mincor, minpuc):
    pairs = bi.explore(DATA, min_correlation=mincor, min_usable=minpuc).auxiliary.index
    incomplete = DATA.columns[DATA.isna().any()]
    rows = ["".join(str(int((name, other) in pairs)) for other in NAMES) for name in incomplete]
    assert " ".join(rows) == QUICKPRED[mincor, minpuc]
