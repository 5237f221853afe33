"""Time first fits with default settings in new processes, imports included, beside plain PyMC.

    uv run python benchmarks/first_fit.py

Caches are empty. Each model is fitted a second time, and the difference is what a first fit spends
on imports and compiling. Run it with nothing else on the machine. It takes about a minute.
"""

import os
import subprocess
import sys
import tempfile
import time

PLAIN_PYMC = """
import time
import numpy as np
import pymc as pm

rng = np.random.default_rng(1)
x = np.c_[np.ones(153), rng.normal(size=(153, 3))]
y = x @ [1.0, 0.5, -0.5, 0.2] + rng.normal(size=153)
with pm.Model():
    beta = pm.Normal("beta", 0, 10, shape=4)
    pm.Normal("y", pm.math.dot(x, beta), pm.HalfNormal("sigma", 5), observed=y)
    pm.sample(chains=4, nuts_sampler="nutpie", random_seed=1, progressbar=False)
print(time.time())
"""
# By label, the arguments of `Model`. The first is the README's example.
EXAMPLES = {
    "Linear": '"Temp ~ log(Ozone) + Wind", bi.datasets.airquality()',
    "Logistic": '"survived ~ sex * age", bi.datasets.titanic()',
    "Cox": """'Surv(time, status == "dead") ~ age + log(bili) + log(copper) + hepato',
    bi.datasets.pbc(), family="cox"
    """,
    "Mixed": """"bdi ~ month + treatment + bdi.pre + (1 | patient)",
    bi.datasets.beat_the_blues_long()
    """,
    "No formula": "None, bi.datasets.airquality()",
}
# Prints the clock after each of two fits.
TWO_FITS = """
import time
import bayesimp as bi

for seed in (1, 2):
    bi.Model({arguments}).fit(seed=seed, progress=False).summary()
    print(time.time())
"""


def time_script(script):
    """The seconds from the start of a new process to each clock reading that `script` prints."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {
            "PYTENSOR_FLAGS": f"base_compiledir={cache_directory}",
            "NUMBA_CACHE_DIR": cache_directory,
        }
        start = time.time()
        command = [sys.executable, "-c", script]
        process = subprocess.run(command, env=environment, capture_output=True, check=True)
        return [float(reading) - start for reading in process.stdout.split()]


def main():
    (reference_seconds,) = time_script(PLAIN_PYMC)
    print(f"{'Plain PyMC':12} first {reference_seconds:5.1f} s", flush=True)
    for label, arguments in EXAMPLES.items():
        first, total = time_script(TWO_FITS.format(arguments=arguments))
        line = f"{label:12} first {first:5.1f} s  second {total - first:5.1f} s"
        print(f"{line}  first over PyMC {first / reference_seconds:.2f}", flush=True)


if __name__ == "__main__":
    main()
