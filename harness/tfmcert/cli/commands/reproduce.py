"""`tfmcert reproduce`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import execute
from tfmcert.cli.terminal import print_table, say
from tfmcert.errors import InputError
from tfmcert.measure.declarations import Plot
from tfmcert.report.text import literal, table_lines

if TYPE_CHECKING:
    from tfmcert.report.experiment import Experiment


def reproduce(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="An experiment from --list.")] = None,
    out: Annotated[Path | None, typer.Option(help="The folder for the records and results. A rerun resumes.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the experiments.")] = False,
    weights: o.GridWeights = None,
    quick: Annotated[bool, typer.Option("--quick", help="A small form on the miniatures.")] = False,
    model: Annotated[list[str] | None, typer.Option(help="Instead of the paper's models; may be repeated.")] = None,
    data: Annotated[list[str] | None, typer.Option(help="Instead of the paper's tables; may be repeated.")] = None,
    changes: o.Changes = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
    memory: o.Memory = None,
) -> None:
    """Rerun an experiment of the paper, and set the results beside the published ones."""
    from tfmcert.report.experiment import experiments, find_experiment

    if listing:
        print_table(["name", "paper", "measures"], [[e.name, e.source, e.subject] for e in experiments().values()], 3)
        return
    if name is None:
        raise InputError("name an experiment; tfmcert reproduce --list shows them")
    experiment = find_experiment(name)
    if out is None:
        raise InputError(f"give a folder for the records, as in --out {experiment.name}")
    from tfmcert.grid.names import table_fields
    from tfmcert.grid.reading import read_grid

    chosen: dict[str, Any] = {"models": model} if model else {}
    if data:
        chosen["datasets"] = [table_fields(given, None, Path())["data"] for given in data]
    changed = chosen | o.grid_changes(changes, weights)
    tally = execute(
        experiment.name, read_grid(experiment.grid, quick=quick, changes=changed), out, workers, scheduler, memory
    )
    departures = ["the quick form"] * quick + [f"{key} = {value}" for key, value in changed.items() if key != "weights"]
    present(experiment, out, "; ".join(departures) or "the paper's")
    say(f"{out}: {tally}")
    raise typer.Exit(tally.exit_code)


def present(experiment: "Experiment", folder: Path, protocol: str) -> None:
    """In the terminal, and as `results.md` with its plots."""
    from tfmcert.report.experiment import Findings
    from tfmcert.store import files
    from tfmcert.store.folder import read_run

    run = read_run(folder)
    findings = Findings.of(run)
    missing = sum(len(part.records) for part in run) - len(findings.found)
    title = f"{experiment.name}: {experiment.subject} (the paper's {experiment.source})"
    preamble = [
        f"Weights: {'; '.join(dict.fromkeys(finding.weights for finding in findings.found)) or 'none could be used'}.",
        f"Protocol: {protocol}.",
        *([f"Left out: {missing} contexts that failed or are undecided."] if missing else []),
    ]
    say(title, *preamble, "")
    lines = [f"# {literal(title)}", "", *(f"- {literal(line)}" for line in preamble)]
    for block in experiment.present(findings) if findings.found else ():
        lines += ["", f"## {literal(block.title)}", ""]
        if isinstance(block, Plot):
            picture = folder / f"{experiment.name}.png"
            files.write_atomically(picture, partial(block.figure.savefig, format="png", dpi=120))
            say(f"{block.title}: {picture}", "")
            lines.append(f"![{literal(block.title)}]({picture.name})")
        elif block.rows:
            say(block.title)
            print_table(block.header, block.rows, block.names)
            say()
            lines += table_lines(block.header, block.rows)
    files.write_text(folder / "results.md", "\n".join(lines) + "\n")
