"""Executes pages in parallel into MyST-NB's cache, and rejects errors and unexpected warnings.

As a Sphinx extension, it executes every page that is not cached, unless `execute_pages` is false.
As a script, it executes the pages given as arguments and prints their outputs.
"""

import copy
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

import nbformat
from jupyter_cache import get_cache
from jupyter_cache.base import CacheBundleIn
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from myst_nb.core.read import is_myst_markdown_notebook, read_myst_markdown_notebook
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

from bayesimp.resource_limits import get_cpu_count

EXTENSION_DIRECTORY = Path(__file__).resolve().parent
CACHE_DIRECTORY = EXTENSION_DIRECTORY.parent / "_build" / "cache"
CELL_TIMEOUT_SECONDS = 900
MAX_KERNEL_COUNT = 4
WARNING_TAG = "expected-warning"
ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*m")

logger = logging.getLogger(__name__)


@dataclass
class ExecutedPage:
    path: Path
    notebook: nbformat.NotebookNode
    seconds: float = 0.0
    errors: list[str] = field(default_factory=list)


def read_notebook(path: Path) -> nbformat.NotebookNode | None:
    """Return None for a page that is not a notebook."""
    text = path.read_text("utf-8")
    if path.suffix == ".ipynb":
        return nbformat.reads(text, as_version=4)
    if is_myst_markdown_notebook(text):
        return read_myst_markdown_notebook(text, path=path)
    return None


def read_cached_notebook(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode | None:
    """Return `notebook` with its cached outputs, or None if its code cells are not cached."""
    try:
        return get_cache(CACHE_DIRECTORY).merge_match_into_notebook(notebook)[1]
    except KeyError:
        return None


def expects_warning(cell: nbformat.NotebookNode) -> bool:
    return WARNING_TAG in cell.metadata.get("tags", [])


def find_warning_errors(notebook: nbformat.NotebookNode) -> Iterator[str]:
    """A cell must write to standard error if and only if it has `WARNING_TAG`."""
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        stderr = "".join(output.text for output in outputs if output.get("name") == "stderr")
        if stderr and not expects_warning(cell):
            yield f"A cell without the tag {WARNING_TAG!r} warned:\n{cell.source}\n---\n{stderr}"
        elif expects_warning(cell) and not stderr:
            yield f"A cell with the tag {WARNING_TAG!r} did not warn:\n{cell.source}"


@contextmanager
def start_kernel(temporary_directory: str) -> Iterator[KernelManager]:
    """Start this interpreter's kernel, ignoring the user's kernel specs and IPython profile."""
    environment = os.environ | {"IPYTHONDIR": tempfile.mkdtemp(dir=temporary_directory)}
    environment.pop("MPLBACKEND", None)
    # The kernels already use every core, so idle BLAS threads would only spin.
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")
    python_path = [str(EXTENSION_DIRECTORY), environment.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    kernel = KernelManager(
        kernel_name="python3",
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        client_class="jupyter_client.asynchronous.AsyncKernelClient",
    )
    kernel.start_kernel(env=environment, extra_arguments=["--log-level=ERROR"])
    try:
        yield kernel
    finally:
        kernel.shutdown_kernel(now=True)


def execute_page(path: Path, kernel: KernelManager, working_directory: str) -> ExecutedPage:
    notebook = read_notebook(path)
    if notebook is None:
        raise ValueError(f"{path} is not a notebook: it needs `file_format: mystnb` front matter.")
    page = ExecutedPage(path, notebook)
    setup_code = f"import kernel_state; kernel_state.reset_kernel({working_directory!r})"
    check_code = "import kernel_state; kernel_state.check_convergence()"
    # The copy shares the page's cells and metadata, which the client fills in.
    extended_notebook = copy.copy(notebook)
    extended_notebook.cells = [nbformat.v4.new_code_cell(setup_code), *notebook.cells]
    if not any(map(expects_warning, notebook.cells)):
        extended_notebook.cells.append(nbformat.v4.new_code_cell(check_code))
    client = NotebookClient(
        extended_notebook, km=kernel, timeout=CELL_TIMEOUT_SECONDS, record_timing=False
    )
    start_time = time.monotonic()
    try:
        client.execute()
    except CellExecutionError as error:
        page.errors.append(ANSI_ESCAPE.sub("", str(error)))
    except (CellTimeoutError, DeadKernelError) as error:
        page.errors.append(str(error))
        kernel.restart_kernel(now=True)
    else:
        page.errors.extend(find_warning_errors(notebook))
    finally:
        if client.kc is not None:
            client.kc.stop_channels()
    page.seconds = time.monotonic() - start_time
    return page


def execute_pages(paths: list[Path], kernel_count: int) -> Iterator[ExecutedPage]:
    """Execute each page in an empty directory, and cache those that have no errors."""
    with ExitStack() as stack:
        temporary_directory = stack.enter_context(tempfile.TemporaryDirectory())
        idle_kernels: SimpleQueue[KernelManager] = SimpleQueue()
        for _ in range(min(kernel_count, len(paths))):
            idle_kernels.put(stack.enter_context(start_kernel(temporary_directory)))

        def execute_on_idle_kernel(path: Path) -> ExecutedPage:
            kernel = idle_kernels.get()
            try:
                return execute_page(path, kernel, tempfile.mkdtemp(dir=temporary_directory))
            finally:
                idle_kernels.put(kernel)

        executor = stack.enter_context(ThreadPoolExecutor(kernel_count))
        for page in executor.map(execute_on_idle_kernel, paths):
            if not page.errors:
                get_cache(CACHE_DIRECTORY).cache_notebook_bundle(
                    CacheBundleIn(page.notebook, str(page.path)),
                    check_validity=False,
                    overwrite=True,
                )
            yield page


def update_cache(app: Sphinx, env: BuildEnvironment, *_: object) -> list[str]:
    """Execute the uncached pages, and return the names of the pages that Sphinx must read again."""
    paths = {name: Path(env.doc2path(name)) for name in sorted(env.found_docs)}
    notebooks = {name: read_notebook(path) for name, path in paths.items()}
    notebooks = {name: notebook for name, notebook in notebooks.items() if notebook is not None}
    uncached_paths = [
        paths[name] for name in notebooks if read_cached_notebook(notebooks[name]) is None
    ]
    if app.config.execute_pages:
        kernel_count = min(get_cpu_count(), MAX_KERNEL_COUNT)
        for page in execute_pages(uncached_paths.copy(), kernel_count):
            logger.info(f"executed {page.path.relative_to(app.srcdir)} in {page.seconds:.0f} s")
            for error in page.errors:
                logger.warning(error, location=f"{page.path}:")
            if not page.errors:
                uncached_paths.remove(page.path)
    # MyST-NB would otherwise execute these pages itself, without the checks.
    env.mystnb_config = env.mystnb_config.copy(
        execution_excludepatterns=[path.as_posix() for path in uncached_paths]
    )
    return list(notebooks)


def setup(app: Sphinx) -> dict[str, bool]:
    app.setup_extension("myst_nb")
    app.add_config_value("execute_pages", True, "", types=frozenset({bool}))
    app.config.nb_execution_mode = "cache"
    app.config.nb_execution_cache_path = str(CACHE_DIRECTORY)
    app.connect("env-get-outdated", update_cache)
    return {"parallel_read_safe": True, "parallel_write_safe": True}


def print_outputs(notebook: nbformat.NotebookNode) -> None:
    for cell in notebook.cells:
        if cell.cell_type == "code":
            print(re.sub(r"^", ">>> ", cell.source, flags=re.MULTILINE))
            for output in cell.outputs:
                print(output.get("text") or output.get("data", {}).get("text/plain", ""))


def main(arguments: list[str]) -> int:
    exit_status = 0
    for page in execute_pages([Path(argument) for argument in arguments], kernel_count=1):
        print_outputs(page.notebook)
        print(f"{page.path}: {page.seconds:.0f} s", *page.errors, sep="\n", flush=True)
        exit_status |= bool(page.errors)
    return exit_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
