import numpy as np
import pandas as pd
import pytest
from brute_force import assert_compiled_density
from known_families import BOUNDED, KNOWN, log_density

import bayesimp as bi


@pytest.mark.parametrize("known", KNOWN.values(), ids=str)
def test_as_an_outcome(known, rng):
    x = rng.normal(1, 1, 40)
    y = known.given(known.truth("y", {"x": 0.3}), "y", {"x": x}).rvs(random_state=rng)
    data = pd.DataFrame({"y": known.column(y), "x": x})

    def compute_factors(p, columns):
        return {"y": log_density(known.given(p, "y", {"x": columns.x}), columns.y)}

    assert_compiled_density(rng, bi.Model("y ~ x", data, family=known.name), data, compute_factors)


@pytest.mark.slow
def test_truncated_on_either_side_and_both_with_latent_cells(rng):
    data = pd.DataFrame({"x": rng.normal(1, 1, 30)})
    models = {}
    bounds = {}
    for known in BOUNDED:
        lower, upper = known.bounds
        sides = {"over": (lower, np.inf), "under": (-np.inf, upper), "within": (lower, upper)}
        for side, ends in sides.items():
            name = f"{known.name}_{side}"
            distribution = known.given(known.truth("y", {"x": 0.2}), "y", {"x": data.x.to_numpy()})
            start = distribution.cdf(ends[0] - hasattr(distribution, "pmf"))
            data[name] = distribution.ppf(rng.uniform(start, distribution.cdf(ends[1])))
            models[name] = known
            bounds[name] = ends
    incomplete = ["gaussian_over", "student_under", "lognormal_within", "gamma_within", "beta_over"]
    data["y"] = data[incomplete].sum(axis=1) + rng.normal(size=30)
    for index, name in enumerate(["x", *incomplete]):
        data.loc[index : index + 2, name] = np.nan
    model = bi.Model(
        [*(f"{name} ~ x" for name in models), f"y ~ {' + '.join(incomplete)}"],
        data,
        family={name: known.name for name, known in models.items()},
        conditionals="linear",
        bounds=bounds,
    )

    def compute_factors(p, columns):
        columns = vars(columns)
        normal = KNOWN["gaussian"]
        log_densities = {
            name: log_density(
                known.given(p, name, {"x": columns["x"]}, True), columns[name], *bounds[name]
            )
            for name, known in models.items()
        }
        log_densities["x"] = normal.given(p, "x", {}, True).logpdf(columns["x"])
        log_densities["y"] = normal.given(
            p, "y", {name: columns[name] for name in incomplete}, True
        ).logpdf(columns["y"])
        return log_densities

    assert_compiled_density(rng, model, data, compute_factors)
