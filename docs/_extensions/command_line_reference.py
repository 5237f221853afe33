"""The directive `command-line-reference`, which documents the parsers of `bayesimp.cli`.

A group of flags that several commands share is listed once, unlike in their `--help`.
"""

import argparse
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from bayesimp.cli.arguments import build_parsers

# argparse's own groups hold the arguments that are specific to a command.
COMMAND_GROUP_TITLES = ("positional arguments", "options")


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_$<>\[\]|])", r"\\\1", text)


def format_help_text(text: str) -> str:
    """Set flags and quoted examples as code."""
    parts = re.split(r"""(--[a-z][a-z-]*|"[^"]+"|(?<!\w)'[^']+')""", text[0].upper() + text[1:])
    return "".join(
        f"`{part}`" if index % 2 else escape_markdown(part) for index, part in enumerate(parts)
    )


def format_argument(action: argparse.Action) -> str:
    """An entry of a definition list."""
    value = action.metavar or "|".join(action.choices or ())
    value = {"+": f"{value} ...", "*": f"[{value} ...]"}.get(action.nargs, value)
    invocation = f"{', '.join(action.option_strings)} {value}".strip()
    return f"`{invocation}`\n: {format_help_text(action.help).removesuffix('.')}."


def generate_markdown_blocks() -> Iterator[str]:
    _, parsers = build_parsers()
    commands_by_group_entry = defaultdict(lambda: defaultdict(list))
    for name, parser in parsers.items():
        purpose, examples = parser.description.split("examples:\n")
        yield f"## bayesimp {name}"
        yield purpose
        yield f"```sh\n{textwrap.dedent(examples).strip()}\n```"
        for group in parser._action_groups:
            for action in group._group_actions:
                if group.title not in COMMAND_GROUP_TITLES:
                    commands_by_group_entry[group.title][format_argument(action)].append(name)
                elif action.dest != "help":
                    yield format_argument(action)
    for title, commands_by_entry in commands_by_group_entry.items():
        group_commands = [
            name for name in parsers if any(name in names for names in commands_by_entry.values())
        ]
        yield f"## {title.capitalize()}"
        yield f"For {format_command_names(group_commands)}."
        for entry, names in commands_by_entry.items():
            is_restricted = names != group_commands
            yield f"{entry} Only for {format_command_names(names)}." if is_restricted else entry
    yield "## Exit status"
    yield parsers["fit"].epilog.removeprefix("exit status: ") + "."


def format_command_names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


class CommandLineReference(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        self.env.note_reread()
        text = "\n\n".join(generate_markdown_blocks())
        return self.parse_text_to_nodes(text, allow_section_headings=True)


def setup(app: Sphinx) -> dict[str, bool]:
    app.add_directive("command-line-reference", CommandLineReference)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
