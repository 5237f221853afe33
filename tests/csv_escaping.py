"""The inverse of the escaping in CSV and TSV exports."""

import re


def unescape_text(text, sep):
    """With the patterns that docs/reference/data-files.md gives for R."""
    separators = ";\t\r\n" + "," * (sep == "\t")
    text = re.sub(rf"""(?<=[{separators}])'(?=(['"]|[^\S\t\r\n])*[-+=@])""", "", text)
    return re.sub(r"^'(?='*(\s*[-+=@]|[\t\r]|NA\Z))", "", text)
