"""The complete data of reference.R. Running this module prints them as CSV."""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr


def simulate_complete_data():
    """600 rows in 40 sites. `RandomState` gives the same numbers in every version of NumPy."""
    rng = np.random.RandomState(1)
    size = 600
    site = np.arange(size) % 40
    x = rng.normal(size=size)
    z = rng.randint(2, size=size)
    site_effect = rng.normal(0, 0.6, 40)[site]
    eta = -0.5 + 0.6 * x - 0.4 * z
    trials = rng.randint(1, 15, size)
    latent = 2 + x - 0.5 * z + rng.normal(0, 1.2, size)
    kind = rng.choice(["none", "left", "right", "interval"], size, p=[0.5, 0.15, 0.15, 0.2])
    limit = rng.normal(2, 1, size)
    is_censored = np.where(kind == "left", latent < limit, (kind == "right") & (latent > limit))
    is_interval = kind == "interval"
    return pd.DataFrame(
        {
            "site": site,
            "x": x,
            "z": z,
            "trials": trials,
            "event": rng.binomial(1, ndtr(eta)),
            "rare": rng.binomial(1, np.exp(-1.5 + 0.25 * x - 0.4 * z)),
            "successes": rng.binomial(trials, expit(eta)),
            "few": rng.binomial(trials, np.exp(-1.5 + 0.25 * x - 0.4 * z)),
            "clustered": rng.binomial(trials, expit(eta + site_effect)),
            "grade": np.digitize(eta + rng.normal(size=size), [-1.5, -0.5, 0.5]),
            "amount": np.exp(1.5 + eta) + rng.normal(size=size),
            "reading": np.select([is_censored, is_interval], [limit, np.floor(latent)], latent),
            "upper": np.where(is_interval, np.floor(latent) + 1, np.nan),
            "status": np.where(is_censored | is_interval, kind, "none"),
        }
    )


if __name__ == "__main__":
    print(simulate_complete_data().to_csv(index=False), end="")
