"""The rank plot marks chains that disagree, and only those."""

import numpy as np
import pytest
from scipy.signal import lfilter

from bayesimp.display.chain_plots import MAX_RANK_DRAWS, plot_chains


def count_marked_points(ax):
    return sum(len(collection.get_offsets()) for collection in ax.collections)


@pytest.mark.filterwarnings("error")
def test_only_a_shifted_or_stuck_chain_is_marked(rng):
    draws = lfilter([0.6], [1, -0.8], rng.normal(size=(4, 4000)))
    is_last_chain = np.arange(4)[:, None] == 3
    rows = {
        # Each chain is a rotation of the first, so they agree whatever the seed.
        "mixed": np.array([np.roll(draws[0], 800 * index) for index in range(4)]),
        "shifted": draws + is_last_chain,
        "stuck": draws * ~is_last_chain,
    }
    axes = plot_chains("rank", rows, None, "").axes
    is_marked = {ax.get_title(): count_marked_points(ax) > 0 for ax in axes}
    assert is_marked == {"mixed": False, "shifted": True, "stuck": True}
    assert max(len(line.get_xdata()) for line in axes[0].lines) <= MAX_RANK_DRAWS
