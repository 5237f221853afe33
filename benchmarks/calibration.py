"""Simulation-based calibration of every MCMC kernel.

    uv run python benchmarks/calibration.py [SCENARIO ...] [--replications N]

A replication draws parameters from their priors and data from those, and samples the posterior
under the same priors. With a correct sampler, the true value of any test quantity has a uniform
rank among the draws. The quantities are the parameters, a missing value of each column, and the
complete-data log likelihood, which depends on the data.

    fit-*        `Model.fit` on a small table, as one replication
    strata-*     `Model.fit` on many strata, each a replication with its own intercepts
    rows-*       one kernel alone at known parameters, with each pair of rows as a replication
    analyse-*    the sampler of `Fit.analyse` on complete data
    control-*    a scenario with a deliberate fault, which must fail

A run counts only if it used the scenario's kernels and imputation strategies. Their choice does not
depend on the true values, given the data, so the ranks stay uniform.
`--replications` sets the number of runs.

p-values are from Anderson-Darling tests of uniformity. The ranks' normal scores show what is wrong:
a mean other than 0 is a bias in posterior SDs, and an SD over 1 is a posterior that is too narrow.
The exit status is 1 if a kernel has no scenario, if a control passes, or if another scenario fails
at a familywise level of 1%.
"""

import importlib
import inspect
import pkgutil
import sys
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import calibration_models as models
import numpy as np
import pandas as pd
from calibration_ranks import rank_rows, rank_tables, sample_complete_data, sample_with_fit
from replications import get_results_path, parse_arguments, print_markdown, resume_records
from scipy import stats

from bayesimp.inference import kernels
from bayesimp.inference.kernels import block_hmc
from bayesimp.inference.kernels.full_conditional import FullConditional

SIGNIFICANCE_LEVEL = 0.01
MIN_COUNTED_PROPORTION = 0.25
NULL_SAMPLE_COUNT = 200_000
NULL_TERM_COUNT = 50
# The samplers of other libraries, by the module of their adapter, and the method that runs each.
EXTERNAL_KERNELS = {
    "NutpieChain": ("bayesimp.inference.backends.nutpie", "start"),
    "BlackJAXKernel": ("bayesimp.inference.backends.jax.nuts", "step"),
}


def find_kernel_classes():
    """By name, each class of `inference.kernels` with a transition of its own."""
    classes = {}
    for module_info in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        members = inspect.getmembers(importlib.import_module(module_info.name), inspect.isclass)
        classes |= {
            name: member
            for name, member in members
            if member.__module__ == module_info.name and "step" in vars(member)
        }
    return {n: each for n, each in classes.items() if n not in ("Kernel", "KernelSequence")}


class KernelRecorder(ExitStack):
    """Collects in `used` the kernels among `names` that step, with `*` if the step is compiled."""

    def __init__(self, names):
        super().__init__()
        self._names = [name.removesuffix("*") for name in names]
        self.used = set()

    def __enter__(self):
        classes = find_kernel_classes()
        for name in self._names:
            module, method = EXTERNAL_KERNELS.get(name, (None, "step"))
            owner = getattr(importlib.import_module(module), name) if module else classes[name]
            wrapper = self._wrap_method(name, getattr(owner, method))
            self.enter_context(patch.object(owner, method, wrapper))
        return self

    def _wrap_method(self, name, method):
        def record_call(kernel, *arguments):
            result = method(kernel, *arguments)
            self.used.add(name)
            # Tracing passes a symbolic generator, and raises if the kernel cannot be compiled.
            if arguments and not isinstance(arguments[0], np.random.Generator):
                self.used.add(f"{name}*")
            return result

        return record_call


def omit_kinetic_energy():
    """Make the Metropolis tests of block HMC compare log densities alone."""
    integrate = block_hmc._integrate_leapfrog

    def keep_momentum(runtime, evaluate_density, start, *arguments):
        return integrate(runtime, evaluate_density, start, *arguments)[0], start[1]

    return patch.object(block_hmc, "_integrate_leapfrog", keep_momentum)


def temper_full_conditional():
    """Raise the density to the power 0.8, which widens a normal one by 12%."""
    logp = FullConditional.logp
    return patch.object(FullConditional, "logp", lambda *arguments: 0.8 * logp(*arguments))


class Scenario(NamedTuple):
    """`kernels` and `strategies` must be in use. A kernel with `*` must be compiled."""

    compute_ranks: Callable
    run_count: int
    kernels: tuple[str, ...]
    strategies: tuple[str, ...] = ()
    inject_fault: Callable = nullcontext


def build_row_scenario(model, kernel, strategy="gibbs", **options):
    name = kernel.removesuffix("*")
    rank = partial(rank_rows, model=model, kernel_name=name, **options)
    return Scenario(rank, 2, (kernel,), (strategy,))


rank_fit = partial(rank_tables, sample_posterior=sample_with_fit, draws=600)
rank_table = partial(rank_fit, row_count=32, stratum_count=1)
rank_strata = partial(rank_fit, row_count=8, stratum_count=150)
# With more strata, a sum would couple too many parameters, and Gibbs updates would replace it.
rank_linear_strata = partial(rank_strata, model=models.LINEAR, stratum_count=60)
rank_analysis = partial(
    rank_tables, sample_posterior=sample_complete_data, model=models.COMPLETE_LOGISTIC
)
BLOCK_HMC = "BlockHMCKernel*"
SWEEP = "ImportanceResamplingKernel*", "GriddyGibbsKernel*", "LaplaceProposalKernel*"
COLLAPSED = "EnumerationKernel", "AncestralSampler"
LINEAR_STRATEGIES = "latent", "marginalized", "ancestral"
SCENARIOS = {
    "fit-block-hmc": Scenario(
        partial(rank_table, model=models.LINEAR, sampler="block_hmc"),
        200,
        (BLOCK_HMC, *COLLAPSED),
        LINEAR_STRATEGIES,
    ),
    "fit-nutpie": Scenario(
        partial(rank_table, model=models.LINEAR, sampler="nuts", draws=100),
        100,
        ("NutpieChain", *COLLAPSED),
        LINEAR_STRATEGIES,
    ),
    "fit-clusters": Scenario(
        partial(rank_table, model=models.CLUSTERED, row_count=48, sampler="block_hmc"),
        100,
        (BLOCK_HMC,),
        ("latent",),
    ),
    "fit-crossed": Scenario(
        partial(rank_table, model=models.CROSSED, sampler="block_hmc", draws=1200),
        100,
        (BLOCK_HMC,),
        ("latent",),
    ),
    "fit-two-modes": Scenario(
        partial(rank_table, model=models.QUADRATIC), 200, (BLOCK_HMC, *SWEEP), ("gibbs",)
    ),
    "fit-nuts-count": Scenario(
        partial(rank_table, model=models.COUNT, sampler="nuts", draws=200),
        100,
        ("NUTSKernel", "GriddyGibbsKernel*"),
        ("gibbs",),
    ),
    "strata-two-modes": Scenario(
        partial(rank_strata, model=models.QUADRATIC), 10, (BLOCK_HMC, *SWEEP), ("gibbs",)
    ),
    "strata-mixed-types": Scenario(
        partial(rank_strata, model=models.MIXED_TYPES, sampler="gibbs"),
        10,
        (BLOCK_HMC, *SWEEP),
        ("gibbs",),
    ),
    "strata-block-hmc": Scenario(
        partial(rank_linear_strata, sampler="block_hmc"),
        25,
        (BLOCK_HMC, *COLLAPSED),
        LINEAR_STRATEGIES,
    ),
    "strata-nuts-count": Scenario(
        partial(rank_strata, model=models.COUNT, sampler="nuts", draws=200),
        10,
        ("NUTSKernel", "GriddyGibbsKernel*"),
        ("gibbs",),
    ),
    "strata-jax-two-modes": Scenario(
        partial(rank_strata, model=models.QUADRATIC, device="jax-cpu"),
        2,
        (BLOCK_HMC, *SWEEP),
        ("gibbs",),
    ),
    "strata-jax-nuts": Scenario(
        partial(rank_linear_strata, device="jax-cpu", sampler="nuts", draws=100),
        3,
        ("BlackJAXKernel*", *COLLAPSED),
        LINEAR_STRATEGIES,
    ),
    "rows-resampling": build_row_scenario(models.QUADRATIC, "ImportanceResamplingKernel*"),
    "rows-resampling-pair": build_row_scenario(models.BINARY_PAIR, "ImportanceResamplingKernel*"),
    "rows-lattice": build_row_scenario(models.QUADRATIC, "GriddyGibbsKernel*", step_count=200),
    "rows-lattice-count": build_row_scenario(models.COUNT, "GriddyGibbsKernel*"),
    "rows-levels": build_row_scenario(models.BINARY_PAIR, "GriddyGibbsKernel*"),
    # Alone, this kernel can take hundreds of steps to leave a tail that is not normal.
    "rows-laplace": build_row_scenario(models.LOGISTIC, "LaplaceProposalKernel*", step_count=1000),
    "rows-enumeration": build_row_scenario(
        models.BINARY_PAIR, "EnumerationKernel", "marginalized", gibbs_scope="auto"
    ),
    "rows-total": build_row_scenario(models.RECORDED_TOTAL, "FixedTotalKernel", row_count=2000),
    "rows-ancestral": build_row_scenario(
        models.INCOMPLETE_OUTCOME, "AncestralSampler*", "ancestral"
    ),
    "analyse-tpcn": Scenario(
        partial(rank_analysis, row_count=15, stratum_count=1), 400, ("TPCNKernel",)
    ),
    "analyse-hmc": Scenario(
        partial(rank_analysis, row_count=4, stratum_count=50), 20, ("BatchHMCKernel",)
    ),
}
CONTROLS = {
    "control-block-hmc": SCENARIOS["fit-block-hmc"]._replace(
        run_count=50, inject_fault=omit_kinetic_energy
    ),
    "control-lattice": SCENARIOS["rows-lattice"]._replace(inject_fault=temper_full_conditional),
}


def run_once(scenario, first_seed, index):
    """The ranks of one run, and the required kernels and strategies that it did not use."""
    recorder = KernelRecorder(scenario.kernels)
    with scenario.inject_fault(), warnings.catch_warnings(action="ignore"):
        ranks, strategies = scenario.compute_ranks(first_seed + index, recorder)
    unused = {*scenario.kernels, *scenario.strategies} - recorder.used - strategies
    return {"ranks": ranks, "unused": sorted(unused)}


def collect_ranks(args, name, scenario):
    """One row for each replication and one column for each quantity, or None if too few count."""
    first_seed = zlib.crc32(f"{name} {args.seed}".encode())
    indices = range(args.replications or scenario.run_count)
    compute_record = partial(run_once, scenario, first_seed)
    records = resume_records(get_results_path(args, name), indices, compute_record)
    tables = [pd.DataFrame(record["ranks"]) for record in records if not record["unused"]]
    if len(tables) < MIN_COUNTED_PROPORTION * len(records):
        unused = sorted({each for record in records for each in record["unused"]})
        print(f"WARNING: {name}: {len(records) - len(tables)} runs did not use {unused}.")
        return None
    return pd.concat(tables)


def simulate_null_statistics():
    """Draws of the Anderson-Darling statistic from its limit, a weighted sum of chi-squares."""
    rng = np.random.default_rng(0)
    terms = range(1, NULL_TERM_COUNT + 1)
    remainder_mean = 1 / (NULL_TERM_COUNT + 1)
    return remainder_mean + sum(rng.chisquare(1, NULL_SAMPLE_COUNT) / (j * (j + 1)) for j in terms)


def compute_p_value(ranks, null_statistics):
    ranks = np.sort(ranks)
    weights = 2 * np.arange(len(ranks)) + 1
    statistic = -len(ranks) - np.mean(weights * (np.log(ranks) + np.log1p(-ranks[::-1])))
    return (1 + np.sum(null_statistics >= statistic)) / (1 + len(null_statistics))


def summarize_ranks(scenario, ranks, null_statistics):
    p_values = ranks.apply(compute_p_value, null_statistics=null_statistics)
    scores = ranks.apply(stats.norm.ppf)
    labels = [name.replace("Kernel", "").replace("*", r"\*") for name in scenario.kernels]
    return {
        "Kernels": ", ".join(labels),
        "Replications": len(ranks),
        "Quantities": len(p_values),
        "Largest bias": f"{scores.mean().abs().max():.2f} ({len(ranks) ** -0.5:.2f})",
        "SD of scores": f"{scores.std().min():.2f} to {scores.std().max():.2f}",
        "Least p-value": p_values.min(),
        "Its quantity": f"`{p_values.idxmin()}`",
    }


def main():
    scenarios = SCENARIOS | CONTROLS
    args = parse_arguments(__doc__, scenarios, replications=None)
    covered = {name.removesuffix("*") for each in SCENARIOS.values() for name in each.kernels}
    faults = [f"{name} has no scenario." for name in find_kernel_classes().keys() - covered]
    null_statistics = simulate_null_statistics()
    rows = {}
    for name in args.scenarios:
        if (ranks := collect_ranks(args, name, scenarios[name])) is None:
            faults.append(f"{name} does not exercise its kernels.")
        else:
            rows[name] = summarize_ranks(scenarios[name], ranks, null_statistics)
    if not rows:
        sys.exit("\n".join(faults))
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("Scenario")
    p_values = table["Least p-value"]
    print_markdown(table.assign(**{"Least p-value": p_values.map("{:.2g}".format)}))
    is_control = table.index.isin(CONTROLS)
    test_count = max(table["Quantities"][~is_control].sum(), 1)
    if not is_control.all():
        adjusted = min(test_count * p_values[~is_control].min(), 1)
        print(f"Without the controls, the least of {test_count} p-values is {adjusted:.2g} after")
        print("Bonferroni's correction.")
    is_rejected = test_count * p_values < SIGNIFICANCE_LEVEL
    faults += [
        f"{name} has an unexpected result." for name in table.index[is_rejected != is_control]
    ]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
