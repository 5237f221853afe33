"""Time fits with default settings as the rows grow tenfold, and give their peak memory.

    uv run python benchmarks/large_tables.py [JOB ...] [--rows N ...]

Each fit runs in a new process, after a small one that compiles its code. Its time runs from
`bi.Model(...)` to the summary. The job `repeats` makes 500 small fits instead, to show that memory
stays flat. Run it with nothing else on the machine.
"""

import argparse
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import psutil
from simulated_tables import SURVEY_FORMULAS, generate_survey, generate_survey_job
from timing import get_peak_megabytes, measure_seconds

import bayesimp as bi

WARMUP_ROWS = 2_000
HEADER = "Job                  Rows  Seconds  Ratio  Model(), s  Draws  Least ESS  Peak, GB"


def time_fit(job, row_count):
    """The seconds, and the cells of the table's row that follow the ratio."""
    with warnings.catch_warnings(action="ignore", category=bi.ConvergenceWarning):
        bi.Model(*generate_survey_job(job, WARMUP_ROWS)).fit(seed=1, draws=20, progress=False)
    formula, data = generate_survey_job(job, row_count)
    start = time.perf_counter()
    model, model_seconds = measure_seconds(lambda: bi.Model(formula, data))
    fit = model.fit(seed=1, progress=False)
    summary = fit.summary()
    seconds = time.perf_counter() - start
    draw_count = fit._draws.parameters.shape[1]
    return seconds, (
        f"{model_seconds:10.1f} {draw_count:6,} {summary.ess_bulk.min():10,.0f} "
        f"{get_peak_megabytes() / 1000:9.2f}"
        f"{'' if fit.converged else '  (not converged)'}"
    )


def run_repeated_fits():
    data = generate_survey(50_100)
    for seed in range(501):
        formula = "y ~ x1 + I(x1**2)" if seed % 5 == 1 else "y ~ x1"
        model = bi.Model(formula, data[100 * seed : 100 * (seed + 1)], conditionals="linear")
        model.fit(seed=seed, ess=50, chains=2, progress=False).imputations(2)
        if not seed % 100:
            megabytes = psutil.Process().memory_info().rss / 1e6
            print(f"After {seed + 1} fits: {megabytes:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", choices=[*SURVEY_FORMULAS, "repeats"], metavar="JOB")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    arguments = parser.parse_args()
    for job in arguments.jobs or SURVEY_FORMULAS:
        if job == "repeats":
            run_repeated_fits()
            continue
        print(HEADER, flush=True)
        previous_seconds = None
        for row_count in arguments.rows:
            with ProcessPoolExecutor(1) as pool:
                seconds, cells = pool.submit(time_fit, job, row_count).result()
            ratio = f"{seconds / previous_seconds:.1f}" if previous_seconds else ""
            print(f"{job:15} {row_count:9,} {seconds:8.1f} {ratio:>6}  {cells}", flush=True)
            previous_seconds = seconds


if __name__ == "__main__":
    main()
