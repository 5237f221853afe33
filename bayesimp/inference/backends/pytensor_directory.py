"""Imports PyTensor, with a temporary compile directory if its own is read-only.

PyTensor refuses to load without a writable one. Its configuration is otherwise left alone.
"""

import atexit
import os
import shutil
import sys
import tempfile
from importlib import import_module
from unittest.mock import patch


def _import_with_temporary_directory() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "pytensor"]:
        del sys.modules[name]
    directory = tempfile.mkdtemp(prefix="bayesimp-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    flags = [
        os.environ.get("PYTENSOR_FLAGS"),
        f"base_compiledir={directory},compiledir={directory}",
    ]
    with patch.dict(os.environ, PYTENSOR_FLAGS=",".join(filter(None, flags))):
        import_module("pytensor")


try:
    import_module("pytensor")
except (ValueError, OSError) as error:
    if isinstance(error, ValueError) and "compiledir" not in str(error):
        raise
    _import_with_temporary_directory()
