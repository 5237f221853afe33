"""Simulated samples with the designs of R's apistrat, apiclus2 and nhanes, and with replicates."""

import numpy as np
import pandas as pd
from scipy.linalg import hadamard
from scipy.special import expit

import bayesimp as bi


def add_variables(rng, data):
    """`x` and `y` have cluster effects, and depend on the weight."""
    count = len(data)
    codes = data.groupby([name for name in ("h", "psu") if name in data]).ngroup().to_numpy()
    effects = rng.normal(0, 0.5, (2, codes.max() + 1))[:, codes]
    log_weight = np.log(data["w"] / data["w"].mean())
    x = rng.normal(0.5 * log_weight + effects[0])
    g = rng.choice(["a", "b", "c"], count, p=[0.5, 0.3, 0.2])
    eta = (0.7 + 0.3 * log_weight) * x + 0.5 * (g == "b") + effects[1]
    event = rng.binomial(1, expit(eta - 0.5))
    return data.assign(x=x, g=g, y=rng.normal(eta), event=event)


def simulate_stratified():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"h": np.repeat(["E", "H", "M"], [100, 50, 50])})
    data["size"] = data["h"].map({"E": 2_000, "H": 120, "M": 400})
    data["w"] = data["size"] / data.groupby("h")["h"].transform("size")
    return add_variables(rng, data)


def simulate_two_stage():
    """Some clusters have one unit, and others are sampled whole."""
    rng = np.random.default_rng(2)
    sizes = rng.integers(1, 20, 40)
    counts = np.minimum(sizes, 5)
    data = pd.DataFrame({"psu": np.repeat(np.arange(40), counts), "size1": 90})
    data["unit"] = data.groupby("psu").cumcount()
    data["size2"] = sizes[data["psu"]]
    data["w"] = 90 / 40 * data["size2"] / counts[data["psu"]]
    return add_variables(rng, data)


def simulate_paired():
    """Two clusters in each of 15 strata, with the ids 1 and 2, and Fay's replicate weights."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"h": np.repeat(np.arange(15), 60), "psu": np.tile([1, 2], 450)})
    data["w"] = 1_000 * rng.lognormal(0, 0.6, 900)
    signs = hadamard(16)[:, 1 + data["h"]] * np.where(data["psu"] == 1, 1, -1)
    replicates = {f"rep{k}": data["w"] * (1 + 0.7 * row) for k, row in enumerate(signs, 1)}
    return add_variables(rng, data).assign(**replicates)


def simulate_jackknife():
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"psu": np.repeat(np.arange(15), rng.integers(3, 30, 15))})
    data["w"] = rng.uniform(20, 40, len(data))
    replicates = {f"rep{k + 1}": data["w"] * (data["psu"] != k) * 15 / 14 for k in range(15)}
    return add_variables(rng, data).assign(**replicates)


PAIRED = bi.SurveyDesign(weights="w", strata="h", clusters="psu")
# By name: the data, the design, and the outcome of `~ x + g`.
CASES = {
    "stratified": (simulate_stratified, bi.SurveyDesign(weights="w", strata="h", fpc="size"), "y"),
    "two_stage": (
        simulate_two_stage,
        bi.SurveyDesign(clusters=["psu", "unit"], fpc=["size1", "size2"]),
        "y",
    ),
    "paired": (simulate_paired, PAIRED, "event"),
    "fay": (
        simulate_paired,
        bi.SurveyDesign(
            weights="w", replicate_weights="rep*", replicate_type="Fay", rho=0.3, mse=True
        ),
        "event",
    ),
    "jackknife": (
        simulate_jackknife,
        bi.SurveyDesign(weights="w", replicate_weights="rep*", replicate_type="JK1"),
        "y",
    ),
}
