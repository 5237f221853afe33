"""The `bayesimp` command. Heavy imports wait until a command needs them."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from bayesimp.cli.arguments import (
    EXIT_BAD_INPUT,
    EXIT_INTERRUPTED,
    EXIT_NOT_CONVERGED,
    parse_arguments,
)
from bayesimp.cli.commands import COMMANDS
from bayesimp.cli.interruption import report_interrupted_run
from bayesimp.cli.output import OutputWriter
from bayesimp.errors import Error
from bayesimp.progress.tracking import suppress_progress


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    arguments = parse_arguments(argv)
    output = OutputWriter(sys.stdout, arguments.json, arguments.quiet)
    try:
        # Standard output holds only results, so other output is redirected.
        with (
            warnings.catch_warnings(),
            redirect_stdout(sys.stderr),
            suppress_progress() if arguments.quiet else nullcontext(),
        ):
            warnings.showwarning = output.report_warning
            status = 0 if COMMANDS[arguments.command](arguments, output) else EXIT_NOT_CONVERGED
    except (Error, OSError) as error:
        output.report_error(f"error: {error}")
        status = EXIT_BAD_INPUT
    except KeyboardInterrupt as interrupt:
        output.report_error("interrupted")
        report_interrupted_run(interrupt)
        status = EXIT_INTERRUPTED
    output.flush_json()
    return status
