"""`python -m tfmcert_suites.reference` prints docs/figures.md from the declarations."""

import json
from collections.abc import Iterator
from typing import Any

from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.declarations import METHODS, Declared, Figure, Measurement, SubjectKind
from tfmcert.measure.options import Options, methods_reading

INTRODUCTION = """# Options, measurements and figures

`make docs` writes this page from the declarations in the code.

Options are keys of a [grid](gating.md#grid-files). Any figure can be bounded with `at_least.NAME` or `at_most.NAME`,
which also asks for its measurement. A figure is a mean over the queries, and a setting's is the mean over its contexts
unless its row says otherwise.
"""
AVERAGED = {
    "mean": "",
    "error": "pooled",
    "freedom": "pooled",
    "sum": "summed",
    "lowest": "the lowest",
    "highest": "the highest",
}


def page() -> str:
    known = catalogue()
    lines = [INTRODUCTION, "## Common options", "", "| Option | Default | Meaning |", "|---|---|---|"]
    for name, field in Options.model_fields.items():
        scope = "".join(f" Read by `{method}`." for method in methods_reading(name) or ())
        lines.append(f"| `{name}` | {_value(field.default)} | {field.description}{scope} |")
    groups: dict[str, list[Declared]] = {
        "Methods": [known.methods[name] for name in METHODS],
        "Measurements": list(known.measurements.values()),
        "Kinds of subject": list(known.kinds.values()),
    }
    for title, declarations in groups.items():
        lines += ["", f"## {title}"]
        listed: dict[str, str] = {}
        for declared in declarations:
            lines += _section(declared, listed)
    return "\n".join(lines) + "\n"


def _section(declared: Declared, listed: dict[str, str]) -> Iterator[str]:
    yield from ("", f"### {declared.name}", "", declared.meaning)
    facts = [f"For {' and '.join(declared.tasks)}."]
    if isinstance(declared, Measurement | SubjectKind) and declared.methods != METHODS:
        facts.append(f"Methods: {_names(declared.methods)}.")
    if isinstance(declared, Measurement) and declared.automatic:
        facts.append(f"Always taken with {_names(declared.automatic)}.")
    if shared := [figure.name for figure in declared.figures if figure.name in listed]:
        facts.append(f"It shares {_names(shared) if len(shared) < 3 else 'the figures'} with `{listed[shared[0]]}`.")
    yield " ".join(facts)
    if declared.options:
        yield from ("", "| Option | Default | Meaning |", "|---|---|---|")
        yield from (f"| `{one.name}` | {_value(one.default)} | {one.meaning} |" for one in declared.options)
    if own := [figure for figure in declared.figures if figure.name not in listed]:
        yield from ("", "| Figure | What it is | Unit |", "|---|---|---|", *map(_row, own))
        listed |= dict.fromkeys((figure.name for figure in own), declared.name)


def _row(figure: Figure) -> str:
    how = "the quotient of the two means" if figure.quotient else AVERAGED[figure.averaged]
    label = figure.label.replace("|", r"\|")
    return f"| `{figure.name}` | {label}{how and f'; {how}'} | {figure.unit} |"


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _value(default: Any) -> str:
    return f"`{json.dumps(default)}`" if default or default in (0, False) else ""


if __name__ == "__main__":
    print(page(), end="")
