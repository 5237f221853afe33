"""Coverage, convergence and impossible values under default settings, on random problems.

    uv run python benchmarks/default_validity.py 40000 40119
    uv run python benchmarks/default_validity.py 0 199 --methods bayesimp --kinds --worst 20
    uv run python benchmarks/default_validity.py 17 --no-run

The problems come from `random_problems.py`. Seeds under 20000 are for development, and each report
takes a range that no earlier one used. One seed prints its problem and each method's estimates.
The methods, of which those in R are skipped if it lacks their packages, are:

    bayesimp   Model(formula, data, censored=...).fit(seed=...); counts with no offset name a family
    mice       R's mice with its defaults, on every column but the row and cluster identifiers;
               censored cells are ordinary missing values for it
    complete   the table before deletion, in R, with robust standard errors for lm, glm and lmer

Each method has a file in the results directory, from which a run resumes. A change to the library
is not detected, so give --overwrite after one. A fit that raises an exception or exceeds --timeout
neither converges nor covers. "Impossible" counts the problems with an imputed value outside its
column's support or above its detection limit. "Width" is the median ratio of an interval's width to
the complete data's.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd
from r_tables import has_r_package
from random_problems import Problem, generate_problem
from replications import RESULTS_DIRECTORY, format_estimate, print_markdown

import bayesimp as bi

METHODS = ("bayesimp", "mice", "complete")
STATISTICS = ["estimate", "sd", "lower", "upper"]
IMPUTATION_COUNT = 20
R_BATCH_SIZE = 25
R_PACKAGES = "jsonlite", "lme4", "mice", "survival", "sandwich", "broom.mixed"
LOW_COVERAGE = 0.9


class FitTimeout(BaseException):
    """No `Exception`, so that no handler in the library catches it."""


@contextmanager
def limit_cpu_time(seconds: float):
    def raise_timeout(*_) -> None:
        raise FitTimeout(f"over {seconds:g} CPU seconds")

    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def create_record(problem: Problem, method: str) -> dict:
    """The record of a failed fit, which a successful one overwrites."""
    return {
        "seed": problem.seed,
        "method": method,
        "labels": problem.labels,
        "coefficients": {name: {"truth": value} for name, value in problem.truth.items()},
        "converged": False,
        "impossible_counts": {},
        "error": None,
    }


def build_model(problem: Problem) -> bi.Model:
    censored = None
    if (censoring := problem.detection_limit) is not None:
        where = None if censoring.flag is None else {censoring.flag: True}
        censored = {censoring.column: bi.Censored(below=censoring.limit, where=where)}
    formula = list(problem.formulas) if len(problem.formulas) > 1 else problem.formulas[0]
    return bi.Model(formula, problem.data, family=problem.family, censored=censored)


def fit_bayesimp(problem: Problem, record: dict) -> None:
    """Fill `record` step by step, so that it keeps the plan if sampling fails."""
    start = time.process_time()
    model = build_model(problem)
    record["model_seconds"] = time.process_time() - start
    conditionals = model.plan.imputation_plan.conditionals
    record["families"] = {c.column: c.response.family for c in conditionals}
    record["formulas"] = [c.formula for c in conditionals]
    record["notes"] = [*model.plan.notes, *(note for c in conditionals for note in c.notes)]
    start = time.process_time()
    fit = model.fit(seed=problem.seed, progress=False)
    summary = fit.summary().rename(columns={"mean": "estimate"})
    record["fit_seconds"] = time.process_time() - start
    estimates = summary.loc[list(problem.truth), STATISTICS].to_dict("index")
    frames = fit.imputations(IMPUTATION_COUNT)
    for column in problem.supports:
        is_missing = problem.data[column].isna()
        record["impossible_counts"][column] = sum(
            problem.count_impossible_values(column, frame[column][is_missing]) for frame in frames
        )
    for name, statistics in estimates.items():
        record["coefficients"][name] |= statistics
    record["converged"] = fit.converged
    record["convergence_problems"] = fit.problems


def run_bayesimp(seed: int, timeout: float) -> list[dict]:
    problem = generate_problem(seed)
    record = create_record(problem, "bayesimp")
    try:
        with warnings.catch_warnings(action="ignore"), limit_cpu_time(timeout):
            fit_bayesimp(problem, record)
    except (Exception, FitTimeout) as error:
        record["error"] = f"{type(error).__name__}: {error}"
        record["traceback"] = traceback.format_exc()
    return [record]


def parse_r_result(problem: Problem, method: str, result: dict) -> dict:
    record = create_record(problem, method)
    record |= {key: result.get(key) for key in ("error", "fit_seconds", "families")}
    if record["error"] is not None:
        return record
    estimates = {}
    for formula, rows in zip(problem.formulas, result["tables"], strict=True):
        prefix = f"{formula.split()[0]}~" if len(problem.formulas) > 1 else ""
        estimates |= {prefix + row["term"].replace("(Intercept)", "Intercept"): row for row in rows}
    for name, coefficient in record["coefficients"].items():
        row = estimates.get(name.replace("[", "").replace("]", ""), {})
        coefficient |= {key: row.get(key) for key in STATISTICS}
    for column, copies in result.get("imputations", {}).items():
        record["impossible_counts"][column] = sum(
            problem.count_impossible_values(column, values) for values in copies
        )
    record["converged"] = all(row["lower"] is not None for row in record["coefficients"].values())
    return record


def run_r_methods(methods_by_seed: dict[int, list[str]]) -> list[dict]:
    """Run a batch of problems in one R process."""
    problems = {seed: generate_problem(seed) for seed in methods_by_seed}
    with tempfile.TemporaryDirectory() as directory:
        jobs = []
        for seed, problem in problems.items():
            for method in methods_by_seed[seed]:
                path = Path(directory, f"{seed}-{method}.csv")
                frame = problem.complete_data if method == "complete" else problem.data
                frame.to_csv(path, index=False)
                job = {
                    "seed": seed,
                    "method": method,
                    "path": str(path),
                    "formulas": problem.formulas,
                    "likelihood": problem.likelihood,
                    "incomplete_columns": list(problem.supports),
                }
                jobs.append(job)
        jobs_path = Path(directory, "jobs.json")
        jobs_path.write_text(json.dumps(jobs))
        command = ["Rscript", Path(__file__).with_suffix(".R"), jobs_path]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [
        parse_r_result(problems[job["seed"]], job["method"], json.loads(line))
        for job, line in zip(jobs, output.splitlines(), strict=True)
    ]


def get_results_path(directory: Path, method: str) -> Path:
    return directory / f"default_validity-{method}.jsonl"


def read_records(directory: Path, method: str, seeds: range) -> dict[int, dict]:
    """The latest record of each of `seeds` that has one."""
    path = get_results_path(directory, method)
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {record["seed"]: record for record in records if record["seed"] in seeds}


def run_pending_problems(args: argparse.Namespace) -> None:
    pending_r_methods = {}
    tasks = []
    for method in args.methods:
        recorded = {} if args.overwrite else read_records(args.results, method, args.seeds)
        seeds = [seed for seed in args.seeds if seed not in recorded]
        if method == "bayesimp":
            tasks += [(run_bayesimp, seed, args.timeout) for seed in seeds]
        elif seeds and all(map(has_r_package, R_PACKAGES)):
            for seed in seeds:
                pending_r_methods.setdefault(seed, []).append(method)
        elif seeds:
            print(f"Skipping {method}: it needs R with {', '.join(R_PACKAGES)}.", file=sys.stderr)
    batches = batched(pending_r_methods.items(), R_BATCH_SIZE, strict=False)
    tasks += [(run_r_methods, dict(batch)) for batch in batches]
    args.results.mkdir(parents=True, exist_ok=True)
    executor = ProcessPoolExecutor(args.workers)
    try:
        futures = [executor.submit(*task) for task in tasks]
        for finished_count, future in enumerate(as_completed(futures), 1):
            for record in future.result():
                with get_results_path(args.results, record["method"]).open("a") as file:
                    file.write(json.dumps(record) + "\n")
            print(f"{finished_count} of {len(tasks)} tasks finished", file=sys.stderr)
    finally:
        executor.shutdown(cancel_futures=True)


def build_coefficient_table(records: list[dict]) -> pd.DataFrame:
    rows = [
        {"method": record["method"], "seed": record["seed"], "row": name, **values}
        for record in records
        for name, values in record["coefficients"].items()
    ]
    table = pd.DataFrame(rows).set_index(["method", "seed", "row"])
    table = table.reindex(columns=["truth", *STATISTICS]).astype(float)
    table["z"] = (table["estimate"] - table["truth"]) / table["sd"]
    table["covered"] = table["truth"].between(table["lower"], table["upper"])
    return table


def summarize_kind(records: list[dict], coefficients: pd.DataFrame) -> dict:
    """`coefficients` are one method's, indexed by seed and row."""
    seeds = [record["seed"] for record in records]
    selected = coefficients[coefficients.index.isin(seeds, level="seed")]
    coverage = selected["covered"].mean()
    residual_sums = (selected["covered"] - coverage).groupby("seed").sum()
    standard_error = residual_sums.std() * np.sqrt(len(records)) / len(selected)
    return {
        "problems": len(records),
        "proportion": coverage,
        "coverage": format_estimate(coverage, standard_error),
        "converged": sum(record["converged"] for record in records),
        "impossible": sum(any(record["impossible_counts"].values()) for record in records),
        "width": format_estimate(selected["relative_width"].dropna().median(), digits=2),
    }


def summarize_method(table: pd.DataFrame) -> dict:
    """`table` has the row "overall", and one for each kind."""
    proportions = table["proportion"].drop("overall").astype(float)
    worst = proportions.idxmin()
    low_count = (proportions < LOW_COVERAGE).sum()
    return table.loc["overall"].drop("proportion").to_dict() | {
        "coverage in the worst kind": f"{table.loc[worst, 'coverage']}, {worst}",
        f"kinds under {LOW_COVERAGE:.2f}": f"{low_count} of {len(proportions)}",
    }


def print_summary(records: list[dict], prints_kinds: bool) -> None:
    coefficients = build_coefficient_table(records)
    widths = coefficients["upper"] - coefficients["lower"]
    complete_widths = widths[widths.index.isin(["complete"], level="method")].droplevel("method")
    reference_widths = complete_widths.reindex(widths.index.droplevel("method")).to_numpy()
    coefficients["relative_width"] = widths / reference_widths
    labels = sorted({label for record in records for label in record["labels"]})
    tables = {}
    for method in coefficients.index.unique("method"):
        method_records = [record for record in records if record["method"] == method]
        kinds = {"overall": method_records}
        kinds |= {label: [r for r in method_records if label in r["labels"]] for label in labels}
        rows = {
            kind: summarize_kind(selected, coefficients.xs(method))
            for kind, selected in kinds.items()
            if selected
        }
        tables[method] = pd.DataFrame(rows).T
    print("Coverage of 95% intervals, with Monte Carlo errors clustered by problem in brackets.")
    overview = {method: summarize_method(table) for method, table in tables.items()}
    omitted = [] if "complete" in tables else ["width"]
    print_markdown(pd.DataFrame(overview).T.rename_axis("method").drop(columns=omitted))
    if prints_kinds:
        by_kind = pd.concat(tables, names=["method", "kind"]).swaplevel().sort_index()
        print_markdown(by_kind.drop(columns="proportion"))
    for record in records:
        if record["error"] is not None:
            print(f"{record['method']} failed on seed {record['seed']}: {record['error']}")


def print_worst_problems(records: list[dict], problem_count: int) -> None:
    """For each method, the problems with the largest absolute z-scores."""
    labels = {record["seed"]: record["labels"] for record in records}
    z_scores = build_coefficient_table(records)["z"].dropna()
    ranked = z_scores.sort_values(key=abs, ascending=False).groupby(["method", "seed"]).head(1)
    for method, method_scores in ranked.groupby("method"):
        print(f"\nThe largest z-scores of {method}:")
        for (_, seed, row), z_score in method_scores.head(problem_count).items():
            print(f"{seed:6} {z_score:6.1f} {row:16} {'; '.join(labels[seed])}")


def print_problem(seed: int, records: list[dict]) -> None:
    problem = generate_problem(seed)
    print(*problem.formulas, "; ".join(problem.labels), sep="\n")
    print(f"{len(problem.data)} rows; family {problem.family}; {problem.detection_limit}")
    for column, support in problem.supports.items():
        print(f"{column}: {problem.data[column].isna().mean():.0%} missing; {support}")
    print(problem.data.head(8).to_string())
    for record in records:
        print(f"\n{record['method']}")
        print(build_coefficient_table([record]).droplevel(["method", "seed"]).to_string())
        for key, value in record.items():
            if key not in ("seed", "method", "labels", "coefficients") and value is not None:
                print(f"{key}: {value}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first_seed", type=int)
    parser.add_argument("last_seed", type=int, nargs="?", help="inclusive; by default, the first")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="worker processes")
    parser.add_argument("--timeout", type=float, default=120, help="CPU seconds for each fit")
    parser.add_argument("--kinds", action="store_true", help="print a row for each kind of problem")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY, metavar="DIRECTORY")
    parser.add_argument("--worst", type=int, metavar="N", help="list the N largest z-scores")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--overwrite", action="store_true", help="run recorded problems again")
    mode.add_argument("--no-run", action="store_true", help="print only what is recorded")
    args = parser.parse_args()
    last_seed = args.first_seed if args.last_seed is None else args.last_seed
    if not 0 <= args.first_seed <= last_seed or args.workers < 1 or args.timeout <= 0:
        parser.error("give 0 <= first_seed <= last_seed, and a positive --workers and --timeout")
    args.seeds = range(args.first_seed, last_seed + 1)
    return args


def main() -> None:
    args = parse_arguments()
    if not args.no_run:
        run_pending_problems(args)
    records = [
        record
        for method in args.methods
        for record in read_records(args.results, method, args.seeds).values()
    ]
    if len(args.seeds) == 1:
        print_problem(args.first_seed, records)
    elif not records:
        sys.exit(f"{args.results} has no results for these seeds and methods.")
    else:
        print_summary(records, args.kinds)
        if args.worst:
            print_worst_problems(records, args.worst)


if __name__ == "__main__":
    main()
