"""Time `survey_logistic` with default settings on a GPU and on the CPU, and compare the estimates.

    uv run --extra gpu python benchmarks/gpu.py [--rows N] [--devices gpu cpu]

Each time runs from `bi.Model(...)` to the summary. The GPU fits twice: first with XLA's compiling,
and then with its code from JAX's persistent cache. Run it with nothing else on the machine.
"""

import argparse
import os
import tempfile
import time

import numpy as np
import pandas as pd
from simulated_tables import SURVEY_SLOPES, generate_survey_job

import bayesimp as bi


def time_fit(job, device, label):
    start = time.perf_counter()
    model = bi.Model(*job)
    model_seconds = time.perf_counter() - start
    fit = model.fit(seed=1, progress=False, device=device)
    summary = fit.summary()
    seconds = time.perf_counter() - start
    fit.imputations(5)
    imputation_seconds = time.perf_counter() - start - seconds
    errors = (summary["mean"] - pd.Series(SURVEY_SLOPES)) / summary.sd
    print(
        f"{label}: {seconds:.1f} s, of which Model() {model_seconds:.1f} s. "
        f"Five imputations: {imputation_seconds:.1f} s more.\n"
        f"  Converged: {fit.converged}. Least bulk ESS: {summary.ess_bulk.min():.0f}. "
        f"Largest error of a slope: {errors.abs().max():.1f} posterior SDs.",
        flush=True,
    )
    return seconds, summary


def time_device(job, device):
    if device == "cpu":
        return time_fit(job, device, device)
    time_fit(job, device, f"{device}, compiling")
    return time_fit(job, device, f"{device}, compiled")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--devices", nargs="+", default=["gpu", "cpu"])
    arguments = parser.parse_args()
    job = generate_survey_job("survey_logistic", arguments.rows)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
        (seconds, summary), *others = [time_device(job, device) for device in arguments.devices]
    for device, (other_seconds, other) in zip(arguments.devices[1:], others, strict=True):
        standard_errors = np.sqrt(sum(each.sd**2 / each.ess_bulk for each in (summary, other)))
        differences = (summary["mean"] - other["mean"]) / standard_errors
        print(
            f"{device} takes {other_seconds / seconds:.1f} times as long. Largest difference of "
            f"a mean: {differences.abs().max():.1f} Monte Carlo standard errors."
        )


if __name__ == "__main__":
    main()
