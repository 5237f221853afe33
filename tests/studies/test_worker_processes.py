"""`evaluate` with functions that worker processes cannot import."""

import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

import pytest
from studies import designs

import bayesimp as bi

if TYPE_CHECKING:
    from pandas import DataFrame

pytestmark = pytest.mark.filterwarnings("ignore::bayesimp.Notice")

DEFINITIONS = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

import bayesimp as bi

if TYPE_CHECKING:
    from pandas import DataFrame

SLOPE = 0.5


def draw_noise(rng: np.random.Generator, *, size=30) -> DataFrame:
    return pd.DataFrame({"x": rng.normal(size=size), "y": rng.normal(size=size)})


def generate(seed: int) -> DataFrame:
    return draw_noise(np.random.default_rng(seed)).assign(y=lambda d: d.y + SLOPE * d.x)


@dataclass
class Method:
    formula: str
    extra_rows: DataFrame | None = None

    def __call__(self, data: DataFrame, seed: int) -> DataFrame:
        return bi.baselines.complete_cases(self.formula)(data)


def run_study(executor):
    methods = {"class": Method("y ~ x"), "lambda": lambda data, seed: Method("y ~ x")(data, seed)}
    study = bi.evaluate(generate, methods, {"x": SLOPE}, None, 3, executor=executor, progress=False)
    assert study.table.fits.tolist() == [3, 3]
    return study.estimates


def compare_with_serial(executor):
    pd.testing.assert_frame_equal(run_study(executor), run_study(None), check_exact=True)

"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


def test_functions_of_an_interactive_session_run_in_a_process_pool():
    """Under `python -c`, as in a notebook, `__main__` has no file for workers to import."""
    source = """
with ProcessPoolExecutor(1) as executor:
    compare_with_serial(executor)
    SLOPE = 2.0
    compare_with_serial(executor)
"""
    process = run_python("-c", DEFINITIONS + source)
    assert process.returncode == 0, process.stderr


def test_functions_of_a_guarded_script_run_in_a_process_pool(tmp_path):
    source = """
if __name__ == "__main__":
    SLOPE = 2.0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        compare_with_serial(executor)
"""
    script = tmp_path / "study.py"
    script.write_text(DEFINITIONS + source)
    process = run_python(script)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("start_method", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_an_unguarded_script_is_told_to_add_the_guard(tmp_path, start_method):
    source = f"run_study(ProcessPoolExecutor(1, multiprocessing.get_context({start_method!r})))"
    script = tmp_path / "study.py"
    script.write_text(DEFINITIONS + source)
    last_line = run_python(script).stderr.strip().splitlines()[-1]
    assert last_line.startswith("bayesimp.errors.ModelError")
    assert 'if __name__ == "__main__":' in last_line


def test_annotations_may_name_types_that_are_not_imported():
    def generate(seed: int) -> DataFrame:
        return designs.generate(seed)

    designs.assert_studies_equal(designs.run_study(), designs.run_study(generate=generate))


def test_an_unpicklable_closure_is_refused_before_the_study_starts(tmp_path):
    lock = threading.Lock()

    def generate(seed):
        with lock:
            return designs.generate(seed)

    with ProcessPoolExecutor(1) as executor, pytest.raises(bi.ModelError, match=r"_thread\.lock"):
        designs.run_study(generate=generate, executor=executor, resume=tmp_path / "study.jsonl")
    assert not list(tmp_path.iterdir())
