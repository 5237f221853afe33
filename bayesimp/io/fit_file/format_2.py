"""Reading a fit file of format 2, which has no imputation models."""

import numpy as np

from bayesimp.io.fit_file.contents import FitContents
from bayesimp.io.fit_file.fit_codec import decode_fit
from bayesimp.io.fit_file.manifest import Tree
from bayesimp.io.fit_file.schema import encode_record


def migrate_fit(tree: Tree) -> FitContents:
    """The records' new attributes have defaults."""
    draws = tree["draws"] | {"collapsed_rows": encode_record({}), "collapsed_cells": np.zeros(0)}
    return decode_fit(tree | {"draws": draws, "sampled_draws": None})
