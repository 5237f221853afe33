import numpy as np
import pytest

from bayesimp.families import FAMILIES

LINKS = {p.link.name: p.link for family in FAMILIES.values() for p in family.predictors.values()}


@pytest.mark.parametrize("name", LINKS)
def test_apply_inverts_invert(name, rng):
    eta = rng.normal(size=(3, 2, 5))
    np.testing.assert_allclose(LINKS[name].apply(LINKS[name].invert(eta)), eta)


def test_each_link_is_one_object():
    for family in FAMILIES.values():
        for predictor in family.predictors.values():
            assert predictor.link is LINKS[predictor.link.name]
