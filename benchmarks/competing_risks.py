"""Compare competing risks under the default settings with R, on data that R supplies.

    uv run python benchmarks/competing_risks.py [mgus2] [ex_compet]

mgus2 is complete, and is compared with survival's coxph and survfit. ex_compet lacks
half of each covariate, and is compared with 50 imputations by smcfcs.
"""

import argparse
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from r_tables import has_r_package, read_r_table
from replications import format_estimate, print_markdown

import bayesimp as bi

TIMES = [120, 240]


def run_reference(name):
    command = ["Rscript", Path(__file__).with_suffix(".R"), name]
    return pd.read_csv(io.BytesIO(subprocess.check_output(command)), index_col="quantity")


def label_curves(curves, prefix):
    return curves.set_axis(
        [f"{prefix}: {c} by {t:g}" for c, t in zip(curves.cause, curves.time, strict=True)]
    )


def fit_mgus2():
    data = read_r_table("survival", "mgus2")
    data["time"] = np.where(data.pstat == 1, data.ptime, data.futime)
    codes = np.where(data.pstat == 1, 1, 2 * data.death)
    data["cause"] = pd.Categorical.from_codes(codes, ["censored", "pcm", "death"])
    adjusted = bi.Model("Surv(time, cause) ~ age + sex", data).fit(seed=1, progress=False)
    crude = bi.Model("Surv(time, cause) ~ 1", data).fit(seed=1, progress=False)
    return pd.concat(
        [
            adjusted.summary(),
            label_curves(
                adjusted.cumulative_incidence({"age": 70, "sex": "M"}, TIMES), "man of 70"
            ),
            label_curves(crude.cumulative_incidence({}, TIMES), "all"),
        ]
    )


def fit_ex_compet():
    data = read_r_table("smcfcs", "ex_compet")
    return bi.Model("Surv(t, d) ~ x1 + x2", data).fit(seed=1, progress=False).summary()


# By data set, the R package that supplies it and the function that fits it.
CASES = {"mgus2": ("survival", fit_mgus2), "ex_compet": ("smcfcs", fit_ex_compet)}


def compare_estimates(name, fit_data):
    table = fit_data()[["mean", "sd"]].join(run_reference(name))
    rows = {
        row.Index: {
            "posterior mean (SD)": format_estimate(row.mean, row.sd, digits=4),
            "R (SE)": format_estimate(row.estimate, row.error, digits=4),
        }
        for row in table.itertuples()
    }
    return pd.DataFrame(rows).T


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=CASES)
    tables = {}
    for name in parser.parse_args().names or CASES:
        package, fit_data = CASES[name]
        if has_r_package(package):
            tables[name] = compare_estimates(name, fit_data)
        else:
            print(f"Skipping {name}: the R package {package} is not installed.", file=sys.stderr)
    if tables:
        print_markdown(pd.concat(tables, names=["data", "row"]))


if __name__ == "__main__":
    main()
