"""The blocks of block HMC in models with groups, whose Metropolis tests must be independent."""

import numpy as np
import pandas as pd
import pytest
from monte_carlo import assert_agree, estimate_mean, estimate_sd

import bayesimp as bi
from bayesimp.inference import compiled_model
from bayesimp.inference.kernels.runtime import HOST
from bayesimp.inference.settings import resolve_settings
from bayesimp.spec.sampling import SamplingOptions

CROSSED = "y ~ x + b + (x | site) + (1 | rater)"


@pytest.fixture
def data(rng):
    site = np.arange(120) // 10
    rater = np.arange(120) % 8
    frame = pd.DataFrame({"site": site, "rater": rater, "b": rng.integers(2, size=120)})
    frame["x"] = rng.normal(size=120) + rng.normal(size=12)[site]
    frame["size"] = np.where(site < 2, np.nan, rng.normal(size=12)[site])
    effects = rng.normal(size=12)[site] + rng.normal(size=8)[rater]
    frame["y"] = frame.x + frame.b + effects + rng.normal(size=120)
    return frame.assign(**{name: frame[name].mask(rng.random(120) < 0.2) for name in "xby"})


def compile_formula(formula, data, sampler="auto"):
    layout = bi.Model(formula, data, conditionals="linear")._layout
    return compiled_model.compile_model(layout, resolve_settings(SamplingOptions(sampler=sampler)))


@pytest.mark.parametrize(
    ("formula", "max_block_size", "has_global_effects"),
    [
        (CROSSED, 100, True),
        ("y ~ x + b + (1 | site)", 2, True),
        ("y ~ x + b + size + (1 | site)", 100, False),
    ],
)
def test_a_block_or_group_changes_only_its_own_log_density(
    formula, max_block_size, has_global_effects, data, rng, monkeypatch
):
    monkeypatch.setattr(compiled_model, "MAX_BLOCK_SIZE", max_block_size)
    compiled = compile_formula(formula, data)
    blocks = compiled.blocks
    joint = compiled.target.layout.joint
    assert blocks.parameter_count == (joint.state_size if has_global_effects else joint.size)
    density = compiled.program.create_density()
    position = rng.uniform(-0.5, 0.5, density.size)
    start = density.evaluate(position)
    for labels, first_index, compute_parts in [
        (blocks.parameter_groups, 0, lambda components: components[: blocks.group_count]),
        (blocks.block_index, blocks.parameter_count, lambda each: blocks.logp(HOST, each)),
    ]:
        for label in np.unique(labels):
            moved = position.copy()
            indices = first_index + np.flatnonzero(labels == label)
            moved[indices] += rng.normal(size=len(indices))
            end = density.evaluate(moved)
            changes = compute_parts(end.components) - compute_parts(start.components)
            expected = (end.logp - start.logp) * (np.arange(len(changes)) == label)
            np.testing.assert_allclose(changes, expected, atol=1e-8)


def test_crossed_groups_with_a_missing_cluster_level_value_need_nuts(data):
    formula = "y ~ size + (1 | site) + (1 | rater)"
    assert compile_formula(formula, data).blocks is None
    with pytest.raises(bi.ModelError, match="are crossed"):
        compile_formula(formula, data, "block_hmc")


@pytest.mark.slow
def test_block_hmc_agrees_with_nuts_on_crossed_groups(data):
    model = bi.Model("y ~ x + b + (1 | site) + (1 | rater)", data, conditionals="linear")
    fits = [model.fit(seed=1, sampler=name, progress=False) for name in ("block_hmc", "nuts")]
    actual, expected = (fit._result.summary_draws[1] for fit in fits)
    for estimate in (estimate_mean, estimate_sd):
        assert_agree(estimate(actual), estimate(expected))
