"""Options that several commands share."""

import re
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from tfmcert.errors import InputError

if TYPE_CHECKING:
    from tfmcert.runs.settings import Setting

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A name from `tfmcert models`.")]
Data = Annotated[str, typer.Option(help="A table's name, an OpenML id, or a CSV, TSV, Excel or Parquet file.")]
Target = Annotated[str | None, typer.Option(help="The label column; by default the table's own, or the last.")]
Weights = Annotated[
    str,
    typer.Option(
        help="pretrained, miniature, a path, or a random copy: random, random-unit-gain, random-shallow, "
        "random-miniature or untrained, each with an optional :SEED."
    ),
]
Rows = Annotated[int, typer.Option(help="Rows in a context.")]
Contexts = Annotated[int, typer.Option(help="How many contexts to draw.")]
Queries = Annotated[int, typer.Option(help="Queries per context.")]
Seed = Annotated[int, typer.Option(min=0, help="Decides the rows and the probes.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N; always in strict float32.")]
Memory = Annotated[str | None, typer.Option(help="A budget such as 6GiB; by default most of what is free.")]
Workers = Annotated[int | None, typer.Option(min=1, max=256, help="Use this many local Dask workers.")]
Scheduler = Annotated[str | None, typer.Option(help="Use the Dask cluster at this address.")]
GridWeights = Annotated[
    str | None, typer.Option(help="Instead of the grid's: pretrained, miniature, random or a path.")
]
Quick = Annotated[bool, typer.Option("--quick", help="Use the grid's small form, its [quick] table.")]
Changes = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a grid key everywhere, as in rows=128.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def memory_bytes(given: str | None) -> int | None:
    if given is None:
        return None
    try:
        size = int(TypeAdapter(ByteSize).validate_python(given))
    except ValidationError:
        size = 0
    if size < 1024 or not given[-1:].isalpha():
        raise InputError(f"--memory takes a size with its unit, such as 6GiB, not {given!r}")
    return size


def grid_changes(assignments: list[str] | None, weights: str | None) -> dict[str, Any]:
    """Values are TOML, and a single word needs no quotes."""
    from tfmcert.runs.grid import deep_union
    from tfmcert.runs.names import weights_from

    changes: dict[str, Any] = {}
    for assignment in assignments or ():
        try:
            parsed = tomllib.loads(re.sub(r"=\s*(?!true$|false$)([A-Za-z][\w.:-]*)$", r'="\1"', assignment))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"--set takes KEY=VALUE, as in rows=128, not {assignment!r} ({error})") from error
        changes = deep_union(changes, parsed)
    return changes | ({} if weights is None else {"weights": weights_from(weights, Path())})


def setting_from(model: str, data: str, target: str | None, weights: str, **options: Any) -> "Setting":
    from tfmcert.runs.names import model_name, table_fields, weights_from
    from tfmcert.runs.settings import Setting, explain

    here = Path()
    try:
        return Setting(
            model=model_name(model),
            weights=weights_from(weights, here),
            **table_fields(data, target, here),
            **options,
        )
    except ValidationError as error:
        raise InputError(explain(error)) from error
