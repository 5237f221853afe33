"""Reading the data frames of an installed R."""

import json
import shutil
import subprocess
from functools import cache

import pandas as pd

EXPORT_SCRIPT = """
arguments <- commandArgs(TRUE)
package <- arguments[1]
name <- arguments[2]
items <- data(package = package)$results[, "Item"]
item <- items[sub(" .*", "", items) == name]
data(list = sub(".*[(](.*)[)]", "\\\\1", item), package = package)
describe <- function(x) list(values = as.vector(x), levels = levels(x), ordered = is.ordered(x))
cat(jsonlite::toJSON(lapply(get(name), describe), na = "null", null = "null", digits = NA))
"""


def read_r_table(package, name):
    """The data frame `name`, with its factors as categoricals."""
    command = ["Rscript", "-e", EXPORT_SCRIPT.strip().replace("\n", "; "), package, name]
    columns = {}
    for label, column in json.loads(subprocess.check_output(command)).items():
        columns[label] = pd.Series(column["values"])
        if column["levels"]:
            dtype = pd.CategoricalDtype(column["levels"], column["ordered"][0])
            columns[label] = columns[label].astype(dtype)
    return pd.DataFrame(columns)


@cache
def has_r_package(package):
    """Whether R is installed, with `package`."""
    command = ["Rscript", "-e", f"cat(system.file(package = '{package}'))"]
    return bool(shutil.which("Rscript") and subprocess.check_output(command))
