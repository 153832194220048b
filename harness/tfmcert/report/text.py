"""Text that stays text: in a terminal, in a CI log and in Markdown."""

import re
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Names from users' files may hold control characters, which would drive a terminal or break XML."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def one_line(text: str) -> str:
    """Text that can neither start another line nor be read as a command by a CI runner.

    GitHub reads `::` at the start of a line, and it and Azure read `##[` and `##vso[` anywhere.
    """
    flat = re.sub("[\n\u2028\u2029]", r"\\n", printable(text))
    return re.sub(r"^(\s*):(?=:)|#(?=#\w*\[)", lambda found: f"{found[0]} ", flat)


def count(number: int, one: str, many: str | None = None) -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value == round(value) or abs(value) >= 1000 else f"{value:#.3g}".removesuffix(".")


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few distinct names, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if distinct[most:] else "")


def clipped(text: str, length: int) -> str:
    """Without its middle: a subject or a message tells most at its start, and a path or a crash's place at its end."""
    return text if len(text) <= length else f"{text[: length * 2 // 3]}…{text[1 - length // 3 :]}"


def code(text: str) -> str:
    """A Markdown code span that nothing in the text can end."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(printable(text).splitlines())} {fence}"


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
