"""The annotation that gives an option a command-line flag."""

from dataclasses import dataclass
from typing import get_type_hints

from bayesimp.spec.validation import Options, get_choices


@dataclass(frozen=True)
class Flag:
    """The flag has the option's name. `metavar` also selects its parser in `cli.flag_syntax`.

    In `help`, "{default}" and "{choices}" stand for those of the option.
    """

    metavar: str
    help: str


def get_flags(options_class: type[Options]) -> dict[str, Flag]:
    """Return the flags by option name, with their help filled in."""
    flags = {}
    for name, annotation in get_type_hints(options_class, include_extras=True).items():
        for flag in getattr(annotation, "__metadata__", ()):
            if isinstance(flag, Flag):
                help_text = flag.help.format(
                    default=getattr(options_class, name, None),
                    choices=", ".join(get_choices(annotation)),
                )
                flags[name] = Flag(flag.metavar, help_text)
    return flags
