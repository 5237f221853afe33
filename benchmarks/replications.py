"""Shared code of the simulation scripts: arguments, resumable runs, and Markdown tables.

Each scenario has a file in the results directory, from which a stopped run resumes and a longer one
is extended. A change to the library is not detected, so delete the files after one.
"""

import argparse
import json
import sys
import time
import warnings
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import bayesimp as bi

COLUMNS = ["mean", "sd", "lower", "upper"]
MEASURES = ["truth", "bias", "coverage"]
HEADINGS = {"rmse": "RMSE", "row": "Estimand"}
RESULTS_DIRECTORY = Path(__file__).parent / "results"


def parse_arguments(description, scenarios, replications, default_scenarios=None):
    """The defaults of `replications` and of the scenarios are those of docs/validation.md."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(scenarios))
    parser.add_argument("--replications", type=int, default=replications, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="0 is for the report")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY, metavar="DIRECTORY")
    args = parser.parse_args()
    if unknown := set(args.scenarios) - set(scenarios):
        parser.error(f"{', '.join(sorted(unknown))}: give scenarios from {', '.join(scenarios)}")
    if args.replications is not None and args.replications < 2:
        parser.error(f"--replications must be at least 2, not {args.replications}")
    args.scenarios = args.scenarios or list(default_scenarios or scenarios)
    return args


def get_results_path(args, name):
    args.results.mkdir(parents=True, exist_ok=True)
    suffix = f"-seed-{args.seed}" if args.seed else ""
    return args.results / f"{Path(sys.argv[0]).stem}-{name}{suffix}.jsonl"


@contextmanager
def report_cpu_time(path):
    start = time.process_time()
    yield
    print(f"{path}: {time.process_time() - start:.1f} CPU seconds", file=sys.stderr)


def resume_records(path, keys, compute_record):
    """`compute_record(key)` for each of `keys`, unless the JSON Lines file at `path` has it."""
    lines = path.read_text().splitlines() if path.exists() else []
    records = dict(map(json.loads, lines))
    with report_cpu_time(path), path.open("a") as file:
        for key in keys:
            if key not in records:
                records[key] = compute_record(key)
                print(json.dumps([key, records[key]]), file=file, flush=True)
    return [records[key] for key in keys]


def fit_model(model, seed, sampler="auto", ess=400, **options):
    """Fit with the settings of every study. `run_scenario` counts unconverged fits."""
    with warnings.catch_warnings(action="ignore", category=bi.ConvergenceWarning):
        return model.fit(seed=seed, ess=ess, progress=False, sampler=sampler, **options)


def attach_notes(fit, estimates=None, **notes):
    """A method's result with further numbers to record, encoded as rows with an SD of 0."""
    notes = pd.Series({"converged": fit.converged, **notes}, dtype=float)
    rows = pd.DataFrame({"mean": notes, "sd": 0.0, "lower": notes, "upper": notes})
    return rows if estimates is None else pd.concat([estimates[COLUMNS], rows])


class Results(NamedTuple):
    """`table` and `estimates` as in `bi.Study`, and the `notes` by method and replication."""

    table: pd.DataFrame
    estimates: pd.DataFrame
    notes: pd.DataFrame


def run_scenario(args, name, generate, methods, truth, ampute=None, notes=None, data_of=None):
    """Run or resume a scenario, and print how many of its fits failed or did not converge.

    Give `notes` where the methods return `attach_notes(...)`: the names of the added rows.
    A scenario has its own seed, or that of the scenario `data_of`.
    """
    notes = [] if notes is None else ["converged", *notes]
    path = get_results_path(args, name)
    with report_cpu_time(path), warnings.catch_warnings(action="ignore", category=bi.Notice):
        study = bi.evaluate(
            generate,
            methods,
            {**truth, **dict.fromkeys(notes, 0)},
            ampute,
            args.replications,
            seed=zlib.crc32((data_of or name).encode()) + args.seed,
            resume=path,
        )
    for problem in study.problems:
        print(f"WARNING: {name}: {problem}", flush=True)
    if not study.table["fits"].all():
        sys.exit(f"{name}: a method always failed. Fix it, and delete {path}.")
    is_note = study.estimates["row"].isin(notes)
    note_table = study.estimates[is_note].pivot(
        index=["method", "replication"], columns="row", values="mean"
    )
    for method in methods if notes else ():
        if unconverged_count := (note_table.loc[method, "converged"] == 0).sum():
            print(
                f"WARNING: {name}: {unconverged_count} fits of {method!r} did not converge.",
                flush=True,
            )
    table = study.table[~study.table.index.isin(notes, level="row")]
    return Results(table, study.estimates[~is_note], note_table)


def format_estimate(value, error=np.nan, digits=3):
    if np.isnan(value):
        return ""
    return f"{value:.{digits}f}" + ("" if np.isnan(error) else f" ({error:.{digits}f})")


def format_mean(values, digits=3):
    values = pd.Series(values, dtype=float)
    return format_estimate(values.mean(), values.sem(), digits)


def format_table(table, measures=MEASURES, digits=3):
    """These columns as text, each with its Monte Carlo error where the table has one."""
    table = table.reindex(columns=[*measures, *(f"{name}_se" for name in measures)])
    cells = {
        name: [
            format_estimate(*pair, digits) for pair in table[[name, f"{name}_se"]].to_numpy(float)
        ]
        for name in measures
    }
    return pd.DataFrame(cells, table.index)


def print_markdown(table):
    """Print `table` with its index as the first columns, in which repeated labels are blank."""
    index = table.index.to_frame(index=False).astype(str)
    if "row" in index:
        index["row"] = "`" + index["row"] + "`"
    is_repeated = (index == index.shift()).cummin(axis=1)
    cells = pd.concat([index.mask(is_repeated, ""), table.reset_index(drop=True)], axis=1)
    header = [HEADINGS.get(name, name[:1].upper() + name[1:]) for name in cells.columns]
    print()
    for row in [header, ["---"] * len(header), *cells.fillna("").to_numpy(object)]:
        print("|", " | ".join(str(cell).replace("|", r"\|") for cell in row), "|")
    print(flush=True)


def print_tables(args, tables):
    """Print the scenarios' tables as one, which names the methods if there are several."""
    print(f"\n{args.replications:,} replications. Monte Carlo errors are in brackets.")
    table = pd.concat(tables, names=["scenario"])
    if "method" in table.index.names and len(table.index.unique("method")) == 1:
        table = table.droplevel("method")
    print_markdown(table)
