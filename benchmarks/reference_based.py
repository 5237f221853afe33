"""Reference-based imputation of the DIA antidepressant trial, against its published effects.

    uv run python benchmarks/reference_based.py [antidepressant.csv]

The data are `antidepressant_data` of the R package rbmi, from an installed R or from a CSV export.
The exit status is 1 if an estimate is outside its tolerance.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from r_tables import has_r_package, read_r_table
from replications import print_markdown

import bayesimp as bi

FORMULA = "CHANGE ~ 0 + VISIT + VISIT:BASVAL + VISIT:THERAPY + us(VISIT | PATIENT)"
ROW = "VISIT[7]:THERAPY[DRUG]"
PUBLISHED = {"MAR": (-2.80, 1.11), "J2R": (-2.12, 1.13), "CR": (-2.37, 1.11), "CIR": (-2.45, 1.11)}
TOLERANCES = 0.1, 0.06  # of the mean and the SD
# This patient missed one visit and came back.
PATIENT = 3618
VISIT = 5


def prepare_trial(data):
    return data.assign(
        PATIENT=data["PATIENT"].astype(int),
        VISIT=data["VISIT"].astype(int).astype("category"),
        THERAPY=pd.Categorical(data["THERAPY"].astype(str), ["PLACEBO", "DRUG"]),
    )


def analyse_strategies(data):
    fit = bi.Model(FORMULA, data).fit(seed=1, ess=4000, progress=False)
    results = {"MAR": fit}
    for strategy in ("J2R", "CR", "CIR"):
        assumption = bi.ReferenceBased(strategy, arm="THERAPY", reference="PLACEBO")
        results[strategy] = fit.sensitivity({"CHANGE": assumption})
    return results


def check_effects(results):
    estimates = [results[name].summary().loc[ROW, ["mean", "sd"]] for name in PUBLISHED]
    estimates = np.array(estimates, float)
    published = np.array(list(PUBLISHED.values()))
    table = pd.DataFrame(
        np.hstack([estimates, published]),
        pd.Index(PUBLISHED, name="assumption"),
        ["mean", "SD", "published mean", "published SD"],
    )
    print_markdown(table.map("{:.2f}".format))
    return results["MAR"].converged and (np.abs(estimates - published) <= TOLERANCES).all()


def check_intermittent_value(results):
    """Every strategy leaves the patient's intermittent missing value at its draws under MAR."""
    imputed = {}
    for strategy, result in results.items():
        frames = result.imputations(200)
        cell = (frames[0]["PATIENT"] == PATIENT) & (frames[0]["VISIT"] == VISIT)
        imputed[strategy] = np.array([frame.loc[cell, "CHANGE"].item() for frame in frames])
    is_unchanged = all(np.array_equal(values, imputed["MAR"]) for values in imputed.values())
    print(f"Patient {PATIENT} keeps the draws under MAR at visit {VISIT}: {is_unchanged}")
    return is_unchanged


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", type=Path, help="by default, the data come from R")
    path = parser.parse_args().path
    if path is None and not has_r_package("rbmi"):
        parser.error("install the R package rbmi, or give the path of its antidepressant_data")
    if path is not None and not path.is_file():
        parser.error(f"{path} is not a file")
    data = pd.read_csv(path) if path else read_r_table("rbmi", "antidepressant_data")
    results = analyse_strategies(prepare_trial(data))
    return 0 if all([check_effects(results), check_intermittent_value(results)]) else 1


if __name__ == "__main__":
    sys.exit(main())
