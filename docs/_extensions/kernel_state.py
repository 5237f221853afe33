"""Runs inside a kernel, before and after each page.

One kernel executes many pages, so that imports and compiled loops are reused.
"""

import logging
import os
import warnings
from contextlib import ExitStack

import matplotlib.pyplot as plt
import pandas as pd
from IPython import get_ipython

import bayesimp as bi

_page_settings = ExitStack()


def reset_kernel(working_directory: str) -> None:
    """Discard the variables, figures and settings of the previous page."""
    _page_settings.close()
    plt.switch_backend("module://matplotlib_inline.backend_inline")
    plt.close("all")
    with warnings.catch_warnings(action="ignore"):
        pd.reset_option("all")
    _page_settings.enter_context(plt.rc_context())
    _page_settings.enter_context(warnings.catch_warnings())
    warnings.formatwarning = _format_warning
    # PyMC logs its progress to standard error.
    logging.disable(logging.INFO)
    bi.set_progress(False)
    os.chdir(working_directory)
    get_ipython().reset(new_session=False)


def check_convergence() -> None:
    """Fail on an unconverged fit whose warning was silenced, or that was loaded from a file."""
    for name, value in get_ipython().user_ns.items():
        if isinstance(value, bi.Fit) and not value.converged:
            raise RuntimeError(f"The fit {name!r} has not converged: {value.problems}")


def _format_warning(message: Warning | str, category: type[Warning], *_: object) -> str:
    """Omit the path of the cell's temporary file."""
    return f"{category.__name__}: {message}\n"
