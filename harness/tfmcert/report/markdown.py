"""Markdown in which names from users' files stay text."""

import re
from collections.abc import Iterable, Sequence

from tfmcert.report.text import printable


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [_row(header), "|---" * len(header) + "|", *map(_row, rows)]


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(literal, cells)) + " |"


def literal(text: str) -> str:
    """Character references are never read as markup, HTML or a link. A `_` inside a word needs none."""
    one_line = " ".join(printable(text).split())
    return re.sub(
        r"[\\`*\[\]<>|&~$@!#]|:(?! )|(?<=www)\.|\b_+|_+\b",
        lambda m: "".join(f"&#{ord(c)};" for c in m[0]),
        one_line,
    )
