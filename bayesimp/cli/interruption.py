"""After Ctrl-C, saying where the run is, or asking for a file in which to keep it."""

import sys
from contextlib import suppress

from bayesimp.cli.flag_syntax import parse_path
from bayesimp.cli.output import print_to_stderr
from bayesimp.errors import Error


def report_interrupted_run(interrupt: KeyboardInterrupt) -> None:
    """`interrupt` has a note if the run had made any draws."""
    notes = getattr(interrupt, "__notes__", None)
    if not notes:
        return
    from bayesimp.io.checkpoints import interrupted_runs, write_checkpoint

    if not interrupted_runs:
        print_to_stderr(notes[0])
        return
    draws = interrupted_runs.pop()
    while name := _ask_for_file_name():
        try:
            write_checkpoint(parse_path(name), draws)
        except Error as error:
            print_to_stderr(f"error: {error}")
        else:
            print_to_stderr(f"To continue, repeat the command with --checkpoint {name}")
            return
    print_to_stderr("The draws so far were not saved. --checkpoint FILE.nc makes a run resumable.")


def _ask_for_file_name() -> str:
    """An empty name is a refusal, or means that there is no terminal at which to ask."""
    if sys.stdin is None or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return ""
    prompt = "File in which to save the draws so far and the modelled columns (Enter for none): "
    print(prompt, end="", file=sys.stderr, flush=True)
    with suppress(KeyboardInterrupt):
        name = sys.stdin.readline().strip()
        return name if not name or name.lower().endswith(".nc") else f"{name}.nc"
    return ""
