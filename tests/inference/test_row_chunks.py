"""The density of the archived fits' models, whose structures can make rows or factors dependent."""

from pathlib import Path

import numpy as np
import pytest

import bayesimp as bi
from bayesimp.inference import density
from bayesimp.inference.state_layout import StateLayout
from bayesimp.numerics.namespace import NUMPY

ARCHIVE_DIRECTORY = Path(__file__).parents[1] / "saved_fits" / "format-4"


@pytest.mark.parametrize("gibbs_scope", ["auto", "all"])
@pytest.mark.parametrize("kind", ["causes", "episodes", "joint", "rules"])
def test_chunks_of_rows_give_the_same_components(kind, gibbs_scope, rng, monkeypatch):
    joint = bi.load(ARCHIVE_DIRECTORY / f"{kind}.nc")._draws.imputation_draws.joint
    layout = StateLayout(joint, gibbs_scope)
    monkeypatch.setattr(density, "CHUNK_ROWS", 17)
    targets = [density.JointDensity(layout, is_chunked) for is_chunked in (True, False)]
    assert len(targets[0]._chunks) > 3
    position = rng.uniform(-0.5, 0.5, layout.size)
    actual, expected = (
        np.concatenate(target.compute_logp(NUMPY, position, target.create_inputs()))
        for target in targets
    )
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)
