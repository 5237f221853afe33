"""The five commands. Each returns whether its fit converged."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from bayesimp.cli.input_files import load_model_input
from bayesimp.cli.output import OutputWriter
from bayesimp.cli.output_paths import IMAGE_SUFFIXES, OutputTarget, check_output_targets
from bayesimp.cli.runner import CommandRunner
from bayesimp.errors import ModelError


def run_inspect(arguments: Namespace, output: OutputWriter) -> bool:
    model_file = load_model_input(arguments)
    plot = OutputTarget("--plot", arguments.patterns, IMAGE_SUFFIXES)
    check_output_targets([plot], [arguments.file, *model_file.input_paths], arguments.force)

    from bayesimp.cli.result_formats import serialize_exploration, write_plot
    from bayesimp.display.exploration import explore

    formula = model_file.model_arguments["formula"]
    auxiliary = model_file.model_arguments.get("auxiliary")
    exploration = explore(
        model_file.model_arguments["data"],
        formula,
        auxiliary if formula and auxiliary != "auto" and auxiliary != [] else None,
    )
    output.write_result(lambda: str(exploration), lambda: serialize_exploration(exploration))
    if arguments.patterns:
        write_plot(exploration.plot, arguments.patterns, arguments.force, output)
    return True


def run_fit(arguments: Namespace, output: OutputWriter) -> bool:
    runner = CommandRunner(arguments, output, accepts_saved_fit=False)
    runner.check_paths()
    if arguments.dry_run:
        runner.build_model()
        return True
    return runner.run_analyses(runner.fit_or_load())


def run_sensitivity(arguments: Namespace, output: OutputWriter) -> bool:
    runner = CommandRunner(arguments, output)
    if not (runner.analyses.deltas or runner.analyses.tipping_point):
        raise ModelError(
            "Say how missing values might differ: give --delta, --strategy, or --target and "
            "--grid, or their tables in a model file."
        )
    runner.check_paths()
    return runner.run_analyses(runner.fit_or_load())


def run_impute(arguments: Namespace, output: OutputWriter) -> bool:
    runner = CommandRunner(arguments, output)
    deltas = runner.analyses.deltas
    is_shifted = arguments.shifted or bool(arguments.settings.keys() & {"delta", "reference_based"})
    if is_shifted and not deltas:
        raise ModelError("--shifted needs a model file with a [[delta]] or [reference_based].")
    runner.restrict_to_deltas(deltas if is_shifted else {})

    from bayesimp.io.export import WRITERS

    runner.check_paths(OutputTarget("--output", arguments.output, WRITERS))
    result = runner.fit_or_load(exports_rows=True, m=arguments.m)
    runner.print_fit(result)
    source = runner.run_sensitivity(result) or result
    output.report_progress("Writing the completed data")
    source.export(arguments.output, arguments.m, arguments.escape, overwrite=arguments.force)
    description = f"the data and {arguments.m:,} completed cop{'ies' if arguments.m > 1 else 'y'}"
    if deltas:
        description += (
            " with the deltas" if is_shifted else " without the deltas (--shifted applies them)"
        )
    output.report_written_file("imputations", arguments.output, description)
    return result.converged


def run_report(arguments: Namespace, output: OutputWriter) -> bool:
    runner = CommandRunner(arguments, output)
    runner.check_paths(OutputTarget("--output", arguments.output, (".html", ".htm")))
    result = runner.fit_or_load()
    runner.print_fit(result)
    report_arguments: dict[str, Any] = {
        "sensitivity": runner.run_sensitivity(result),
        "tipping": runner.run_tipping_point(result),
        "describe": runner.analyses.describe or True,
    }
    report_arguments |= {
        name: text for name in ("title", "reasons") if (text := getattr(arguments, name))
    }
    output.report_progress("Writing the report")
    result.report(arguments.output, **report_arguments, overwrite=arguments.force)
    output.report_written_file("report", arguments.output, "the report")
    return result.converged


COMMANDS: Mapping[str, Callable[[Namespace, OutputWriter], bool]] = {
    "inspect": run_inspect,
    "fit": run_fit,
    "impute": run_impute,
    "sensitivity": run_sensitivity,
    "report": run_report,
}
