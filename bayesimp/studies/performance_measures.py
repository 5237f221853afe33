"""How well estimates recover a true value, each measure with its Monte Carlo standard error."""

import numpy as np

MEASURES = ("bias", "coverage", "width", "variance_ratio", "rmse")


def compute_performance(estimates: np.ndarray, truth: float) -> dict[str, float]:
    """From the mean, sd, lower and upper of each replication. What is undefined is NaN.

    A standard error is that of the mean of the measure's influence values: the delta method,
    which does not assume that estimates are normal.
    """
    replication_count = len(estimates)
    performance = {key: np.nan for name in MEASURES for key in (name, f"{name}_se")}
    if not replication_count:
        return performance
    mean, sd, lower, upper = estimates.T
    error = mean - truth
    covered = (lower <= truth) & (truth <= upper)
    rmse = np.sqrt(np.mean(error**2))
    measures = {
        "bias": (error.mean(), error),
        "coverage": (covered.mean(), covered),
        "width": ((upper - lower).mean(), upper - lower),
        "rmse": (rmse, error**2 / (2 * rmse or 1)),
    }
    if np.ptp(mean):
        squares = (mean - mean.mean()) ** 2 * replication_count / (replication_count - 1)
        ratio = np.mean(sd**2) / squares.mean()
        measures["variance_ratio"] = ratio, (sd**2 - ratio * squares) / squares.mean()
    for name, (value, influence) in measures.items():
        performance[name] = float(value)
        if replication_count > 1:
            performance[f"{name}_se"] = float(influence.std(ddof=1) / np.sqrt(replication_count))
    return performance
