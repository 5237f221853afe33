"""The commands' flags, and their help."""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from bayesimp.cli.flag_settings import convert_flags_to_settings
from bayesimp.cli.flag_syntax import FLAG_SYNTAXES, format_flag, parse_path
from bayesimp.cli.output import print_to_stderr
from bayesimp.spec.analysis import AnalysisOptions, TippingPointOptions
from bayesimp.spec.flags import get_flags
from bayesimp.spec.model import ModelOptions
from bayesimp.spec.model_file import DataOptions
from bayesimp.spec.read_options import ParsingOptions
from bayesimp.spec.sampling import SamplingOptions
from bayesimp.spec.survey import SurveyOptions
from bayesimp.spec.validation import Options

EXIT_BAD_INPUT = 1
EXIT_BAD_USAGE = 2
EXIT_NOT_CONVERGED = 3
EXIT_INTERRUPTED = 130

_SHORT_FLAGS = {"formula": ["-f"]}
_DATA_FILE_HELP = "a data file (CSV, TSV, Excel, Parquet, Stata, SPSS or SAS)"
_EXIT_STATUS_HELP = f"""\
exit status: 0 done, {EXIT_BAD_INPUT} bad input, {EXIT_BAD_USAGE} bad usage, \
{EXIT_NOT_CONVERGED} done but not converged, {EXIT_INTERRUPTED} interrupted"""
_QUICK_START_HELP = """\
from a file to a report:
  bayesimp inspect trial.sav
  bayesimp fit trial.sav --formula "sbp ~ age + arm" --save fit.nc
  bayesimp sensitivity fit.nc --delta sbp=5 --where arm=active
  bayesimp impute fit.nc --output completed.csv
  bayesimp report fit.nc --output report.html

'bayesimp COMMAND --help' lists a command's flags."""
# Each command's purpose and examples.
_COMMAND_HELP = {
    "inspect": (
        "describe the missing values, and suggest auxiliary variables",
        """trial.csv --sep ";" --decimal , --na-values -99""",
        'trial.sav --formula "sbp ~ age + arm" --plot patterns.png',
    ),
    "fit": (
        "fit a model and print its posterior",
        'trial.csv --formula "sbp ~ age + arm" --auxiliary bmi --seed 1 --save fit.nc',
        "model.toml --json",
    ),
    "impute": (
        "write completed copies of the data",
        "trial.csv --columns age sbp smoke --output completed.csv",
        "fit.nc -m 50 --output completed.dta",
    ),
    "sensitivity": (
        "show what happens if values are not missing at random",
        "fit.nc --delta sbp=5 --where arm=active",
        'fit.nc --target "arm[active]" --grid sbp=-20:20 --where arm=active --plot tipping.png',
    ),
    "report": (
        "write one HTML page with methods, results and diagnostics",
        "model.toml --output report.html",
        'fit.nc --delta "sbp=between(0,10)" --output report.html',
    ),
}


def build_parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """The program's parser, and each command's parser by name."""
    parser = _ArgumentParser(
        prog="bayesimp",
        description="Fully Bayesian analysis of incomplete data.",
        epilog=_QUICK_START_HELP,
    )
    parser.add_argument("--version", action="version", version=f"bayesimp {version('bayesimp')}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, (purpose, *examples) in _COMMAND_HELP.items():
        lines = "".join(f"  bayesimp {name} {example}\n" for example in examples)
        output_usage = "--output FILE " if name in ("impute", "report") else ""
        command = commands.add_parser(
            name,
            help=purpose,
            usage=f"%(prog)s FILE {output_usage}[flags]",
            description=f"{purpose[0].upper()}{purpose[1:]}.\n\nexamples:\n{lines}",
            epilog=_EXIT_STATUS_HELP,
        )
        _add_command_arguments(command, name)
        _add_model_arguments(command, name)
        if name != "inspect":
            _add_option_flags(command.add_argument_group("survey design"), SurveyOptions)
            _add_delta_arguments(command, has_tipping_point=name != "impute")
            _add_option_flags(command.add_argument_group("sampling"), SamplingOptions)
        reading = command.add_argument_group("reading the data")
        _add_option_flags(reading, DataOptions)
        _add_option_flags(reading, ParsingOptions)
    return parser, commands.choices


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """The arguments, with `settings` for those that stand for keys of a model file."""
    parser, command_parsers = build_parsers()
    arguments, unknown = parser.parse_known_args(argv)
    command = command_parsers[arguments.command]
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}")
    if getattr(arguments, "keep_columns", None) and not arguments.save:
        command.error("--keep-columns applies to --save, so give that too")
    try:
        arguments.settings = convert_flags_to_settings(vars(arguments))
    except argparse.ArgumentTypeError as error:
        command.error(str(error))
    return arguments


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, --order would match --ordered in a command that lacks it.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(**options, allow_abbrev=False, formatter_class=formatter)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # -99,-98 is a value, not a flag

    def error(self, message: str) -> NoReturn:
        sentence = message if message.endswith((".", "?")) else f"{message}."
        print_to_stderr(f"error: {sentence} See '{self.prog} --help'.")
        self.exit(EXIT_BAD_USAGE)


def _add_command_arguments(command: argparse.ArgumentParser, name: str) -> None:
    add = command.add_argument
    accepts_saved_fit = name not in ("inspect", "fit")
    saved_fit_help = ", or a saved fit (.nc)" if accepts_saved_fit else ""
    add(
        "file",
        type=parse_path,
        metavar="FILE",
        help=f"a model file (.toml), {_DATA_FILE_HELP}{saved_fit_help}",
    )
    if name in ("impute", "report"):
        suffixes = ".html" if name == "report" else ".csv, .tsv, .parquet or .dta"
        help_text = f"the {suffixes} file to write"
        add("-o", "--output", type=parse_path, required=True, metavar="FILE", help=help_text)
    if name == "impute":
        add(
            "-m",
            "--m",
            type=_parse_positive_integer,
            default=20,
            metavar="N",
            help="copies (default: 20)",
        )
        add("--shifted", action="store_true", help="apply the deltas of the model file")
        help_text = "write text such as =1+1 as it is, though a spreadsheet would run it"
        add("--no-escape", dest="escape", action="store_false", help=help_text)
    if name == "report":
        add("--title", metavar="TEXT", help="the page's heading")
        add("--reasons", metavar="TEXT", help="why values are missing, in your words")
    if name == "inspect":
        help_text = "draw the patterns in a .png, .pdf or .svg file"
        add("--plot", dest="patterns", type=parse_path, metavar="FILE", help=help_text)
    else:
        add("--save", type=parse_path, metavar="FILE.nc", help="save the fit for later commands")
        help_text = "unmodelled columns that --save stores too, or all (default: none)"
        add("--keep-columns", action="extend", nargs="+", metavar="COLUMN", help=help_text)
    if accepts_saved_fit:
        help_text = (
            "a saved fit's data or model file, for its unmodelled columns (default: as recorded)"
        )
        add("--data", dest="data_file", type=parse_path, metavar="FILE", help=help_text)
    if name != "inspect":
        add("--details", action="store_true", help="print the whole model, with its priors")
    if name == "fit":
        add("--dry-run", action="store_true", help="check everything and print the model only")
    add("--force", action="store_true", help="replace output files that exist")
    add("--json", action="store_true", help="print one JSON object in place of text")
    add("-q", "--quiet", action="store_true", help="show no progress; warnings are still shown")


def _add_option_flags(
    group: Any, options_class: type[Options], names: Collection[str] | None = None
) -> None:
    """Add the flags that `options_class` declares, or only those for the options in `names`."""
    for name, flag in get_flags(options_class).items():
        if names is None or name in names:
            group.add_argument(
                *_SHORT_FLAGS.get(name, ()),
                format_flag(name),
                metavar=flag.metavar,
                help=flag.help,
                **FLAG_SYNTAXES[flag.metavar].argparse_options,
            )


def _add_model_arguments(command: argparse.ArgumentParser, name: str) -> None:
    group = command.add_argument_group("the model (these override a model file)")
    _add_option_flags(group, ModelOptions, ("formula", "auxiliary") if name == "inspect" else None)
    if name in ("fit", "sensitivity"):
        _add_option_flags(group, AnalysisOptions)
        help_text = "also print the restricted mean survival time up to this horizon"
        group.add_argument("--rmst", metavar="TIME", help=help_text)
        help_text = "compare that mean between the levels of this predictor"
        group.add_argument("--rmst-by", metavar="COLUMN", help=help_text)
    if name in ("fit", "sensitivity", "report"):
        help_text = "also print a Table 1 of these columns (default: the modelled ones)"
        group.add_argument(
            "--describe", action="extend", nargs="*", metavar="COLUMN", help=help_text
        )
        help_text = "give that table in each group of these columns"
        group.add_argument(
            "--describe-by", action="extend", nargs="+", metavar="COLUMN", help=help_text
        )
    help_text = "any line of a model file, such as 'censored.lead.below = 0.5'"
    group.add_argument("--set", action="append", metavar="'KEY = VALUE'", help=help_text)


def _add_delta_arguments(command: argparse.ArgumentParser, has_tipping_point: bool) -> None:
    """Add the flags that combine into the tables of deltas, and so stand for no single option."""
    group = command.add_argument_group("missing not at random")
    add = group.add_argument
    help_text = (
        "shift missing values by a number, between(LOW,HIGH) or normal(MEAN,SD); for a nominal "
        "column, write COLUMN[LEVEL]=VALUE"
    )
    add("--delta", action="extend", nargs="+", metavar="COLUMN=VALUE", help=help_text)
    help_text = 'the rows that --delta and --grid apply to, such as arm=active or "age > 50"'
    add("--where", action="extend", nargs="+", metavar="COLUMN=VALUE|CONDITION", help=help_text)
    help_text = "the scale of --delta and --grid, for a continuous column"
    add("--scale", choices=["units", "sd", "log", "logit"], help=help_text)
    help_text = "impute an outcome after dropout by J2R, CR, CIR, LMCF, RTB or MAR"
    add("--strategy", metavar="COLUMN=NAME", help=help_text)
    add("--reference", metavar="ARM=VALUE", help="the reference arm of --strategy")
    add("--baseline", metavar="NUMBER|COLUMN", help="the value that the strategy RTB returns to")
    add("--baseline-visit", metavar="VISIT", help="or the visit whose mean it returns to")
    help_text = "for a count of recurrent events, the exposure up to which --strategy imputes"
    add("--planned-exposure", metavar="NUMBER|COLUMN", help=help_text)
    help_text = "the rows that --strategy applies to (default: --where, with no --delta or --grid)"
    add("--strategy-where", action="extend", nargs="+", metavar="CONDITION", help=help_text)
    help_text = "for a survival time, the planned end of follow-up, up to which events are imputed"
    add("--until", metavar="TIME|COLUMN", help=help_text)
    if has_tipping_point:
        help_text = "one or two deltas to vary (21 points each)"
        add("--grid", action="extend", nargs="+", metavar="COLUMN=FROM:TO[:POINTS]", help=help_text)
        _add_option_flags(group, TippingPointOptions)


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)
