"""`python -m tfmcert_suites.reference` prints docs/figures.md from the declarations."""

import json
from collections.abc import Iterator
from itertools import groupby
from textwrap import fill
from typing import Any

from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.declarations import METHODS, TASKS, Declared, Figure, Measurement, SubjectKind
from tfmcert.measure.options import Options, methods_reading

INTRODUCTION = """# Options, measurements and figures

`make docs` writes this part of [the reference](reference.md#grid-files) from the declarations in the code. Options are
keys of a grid, with their defaults. A threshold can bound any figure, and a report spells each one out. A figure is a
mean over the queries and then the contexts, unless it is marked."""
AVERAGED = {
    "mean": "",
    "error": "pooled",
    "freedom": "pooled",
    "sum": "summed",
    "lowest": "lowest",
    "highest": "highest",
}


def page() -> str:
    known = catalogue()
    lines = [INTRODUCTION, "", "## Common options", ""]
    for name, field in Options.model_fields.items():
        scope = "".join(f" For `{method}`." for method in methods_reading(name) or ())
        lines.append(_item(_option(name, field.default, field.description) + scope))
    groups: dict[str, list[Declared]] = {
        "Methods": [known.methods[name] for name in METHODS],
        "Measurements": list(known.measurements.values()),
        "Kinds of subject": list(known.kinds.values()),
    }
    for title, declarations in groups.items():
        lines += ["", f"## {title}", ""]
        listed: dict[str, str] = {}
        for declared in declarations:
            lines += _entry(declared, listed)
    return "\n".join(lines) + "\n"


def _entry(declared: Declared, listed: dict[str, str]) -> Iterator[str]:
    scope: list[str] = [] if declared.tasks == TASKS else list(declared.tasks)
    if isinstance(declared, Measurement | SubjectKind) and declared.methods != METHODS:
        scope += declared.methods
    facts = [f"**{declared.name}**" + (f" ({', '.join(scope)})." if scope else "."), declared.meaning]
    if isinstance(declared, Measurement) and declared.automatic:
        facts.append(f"Always taken with {_names(declared.automatic)}.")
    if shared := [figure.name for figure in declared.figures if figure.name in listed]:
        facts.append(f"It shares {_names(shared) if len(shared) < 3 else 'the figures'} with `{listed[shared[0]]}`.")
    own = [figure for figure in declared.figures if figure.name not in listed]
    listed |= dict.fromkeys((figure.name for figure in own), declared.name)
    runs = [_names(figure.name for figure in run) + remark for remark, run in groupby(own, _remark)]
    yield _item(" ".join([*facts, *[f"Figures: {'; '.join(runs)}."] * bool(own)]))
    yield from (_item(_option(one.name, one.default, one.meaning), "  ") for one in declared.options)


def _remark(figure: Figure) -> str:
    how = "quotient of the means" if figure.quotient else AVERAGED[figure.averaged]
    return f" ({remark})" if (remark := ", ".join(filter(None, (figure.unit, how)))) else ""


def _item(text: str, indent: str = "") -> str:
    return fill(text, 120, initial_indent=f"{indent}- ", subsequent_indent=f"{indent}  ", break_on_hyphens=False)


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _option(name: str, default: Any, meaning: str | None) -> str:
    value = f" ({json.dumps(default)})" if default or default in (0, False) else ""
    return f"`{name}`{value}: {meaning}"


if __name__ == "__main__":
    print(page(), end="")
