"""Sentences, lists and numbers as text."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence

LINE_WIDTH = 100


def wrap_text(text: str, indent: int = 0, hanging: int = 2) -> str:
    """Wrap at ordinary spaces. A no-break space holds words together and prints as a space."""
    wrapper = textwrap.TextWrapper(LINE_WIDTH, " " * indent, " " * (indent + hanging))
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.fill(text).replace("\xa0", " ")


def shorten_text(text: str, indent: int = 0, width: int = LINE_WIDTH) -> str:
    """One line of at most `width` characters, which ends in "..." if `text` is longer."""
    line = " " * indent + re.sub(r"\s*\n\s*", " ", text.strip())
    if len(line) <= width:
        return line
    start = line[: width - 3]
    return f"{start[:indent]}{start[indent:].rpartition(' ')[0] or start[indent:-1]} ..."


def wrap_paragraphs(lines: Sequence[str]) -> str:
    return "\n".join(map(wrap_text, lines))


def format_list(items: Iterable[str], max_count: int = 12) -> str:
    """`a, b and c`, with any beyond the first `most` only counted."""
    shown = list(items)
    if len(shown) > max_count + 1:
        shown[max_count:] = [f"{len(shown) - max_count:,} others"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(proportion: float) -> str:
    """Only none and all are written 0% and 100%."""
    if 0 < proportion < 0.0005 or 0.9995 <= proportion < 1:
        return "<0.1%" if proportion < 0.5 else ">99.9%"
    return "" if math.isnan(proportion) else f"{proportion:.1%}".replace(".0%", "%")


def format_number(value: float, format_spec: str = ".2f") -> str:
    """Nothing for NaN."""
    return "" if math.isnan(value) else format(value, format_spec)


def choose_number_format(sd: float, significant_digits: int) -> str:
    """The format that rounds an estimate as it rounds its `sd` to `significant_digits`."""
    digits = significant_digits - 1 - math.floor(math.log10(sd)) if sd > 0 else 3
    return f".{max(digits, 0)}f" if -9 < digits < 9 else ".3e"


def format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else format_number(p_value, ".3f")
