"""A fit neither depends on nor changes the configuration of its process and home directory."""

import json
import os
import shutil
import subprocess
import sys

import pytest

SCRIPT = """
import json, os, sys
environment = dict(os.environ)
import bayesimp as bi
model = bi.Model("Temp ~ Ozone + Wind", bi.datasets.airquality(), conditionals="linear")
means = model.fit(seed=1, ess=200, progress=False).summary()["mean"].tolist()
model.fit(seed=1, draws=20, sampler="nuts+gibbs")
result = {"means": means, "imports_pytensor": "pytensor" in sys.modules}
if sys.argv[1] == "pymc":
    result["dtype"] = model.pymc.logp().dtype
    result["compiledir"] = str(sys.modules["pytensor"].config.base_compiledir)
result["flags_changed"] = os.environ.get("PYTENSOR_FLAGS") != environment.get("PYTENSOR_FLAGS")
print(json.dumps(result))
"""
# Root writes to a read-only directory unless it drops that capability.
IS_ROOT = hasattr(os, "getuid") and os.getuid() == 0
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override"] if IS_ROOT else []


def run_script(home, mode, prefix=(), **variables):
    inherited = {name: value for name, value in os.environ.items() if "PYTENSOR" not in name}
    environment = inherited | {"HOME": str(home), "USERPROFILE": str(home)} | variables
    command = [*prefix, sys.executable, "-c", SCRIPT, mode]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def default_result(tmp_path_factory):
    return run_script(tmp_path_factory.mktemp("home"), "pymc")


def test_default_fit_needs_no_pytensor_and_no_cache(tmp_path):
    result = run_script(tmp_path, "fit", PYTENSOR_FLAGS="floatX=float32,numba__cache=False")
    assert not result["imports_pytensor"]
    assert not result["flags_changed"]
    assert not (tmp_path / ".pytensor").exists()


@pytest.mark.slow
def test_pytensorrc_is_respected(tmp_path, default_result):
    directory = tmp_path / "scratch"
    (tmp_path / ".pytensorrc").write_text(
        f"[global]\nfloatX = float32\nbase_compiledir = {directory}\n[numba]\ncache = False\n"
    )
    result = run_script(tmp_path, "pymc")
    assert result == default_result | {"compiledir": str(directory)}


@pytest.mark.slow
@pytest.mark.skipif(IS_ROOT and not shutil.which("setpriv"), reason="nothing is read-only to root")
def test_read_only_home_directory(tmp_path, default_result):
    tmp_path.chmod(0o555)
    result = run_script(tmp_path, "pymc", UNPRIVILEGED)
    assert result == default_result | {"compiledir": result["compiledir"]}
