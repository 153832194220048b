"""Options that several commands share. Those of a setting take their help and default from its declaration."""

import ast
import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ByteSize, JsonValue, TypeAdapter, ValidationError

from tfmcert.errors import InputError
from tfmcert.measure.options import Options, methods_reading

if TYPE_CHECKING:
    from tfmcert.measure.setting import Setting

FAILED = 1
DEFAULT = Options()


def declared(name: str, **more: Any) -> Any:
    methods = methods_reading(name)
    scope = f" For the method {' or '.join(methods)}." if methods else ""
    return typer.Option(help=f"{Options.model_fields[name].description}{scope}", **more)


ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A name from `tfmcert models`, or module:attribute.")]
Data = Annotated[str, typer.Option(help="A table's name, an OpenML id, or a CSV, TSV, ARFF, Excel or Parquet file.")]
Target = Annotated[str | None, typer.Option(help="The label column; by default the table's own, or the last.")]
Weights = Annotated[str, declared("weights")]
Task = Annotated[str | None, declared("task")]
Rows = Annotated[int, declared("rows")]
Contexts = Annotated[int, declared("contexts")]
Queries = Annotated[int, declared("queries")]
Seed = Annotated[int, declared("seed", min=0)]
Device = Annotated[str, declared("device")]
Memory = Annotated[str | None, typer.Option(help="A budget such as 6GiB; by default most of what is free.")]
Workers = Annotated[int | None, typer.Option(min=1, max=256, help="Use this many local Dask workers.")]
Scheduler = Annotated[str | None, typer.Option(help="Use the Dask cluster at this address.")]
GridWeights = Annotated[
    str | None, typer.Option(help="Instead of the grid's: pretrained, miniature, random, a path, a glob or a folder.")
]
Quick = Annotated[bool, typer.Option("--quick", help="Use the grid's small form, its [quick] table.")]
Changes = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Set a grid key everywhere, as in rows=128.")
]
EstimatorOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--option", metavar="KEY=VALUE", help="An option of the estimator, as in n_estimators=4; may be repeated."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
Baseline = Annotated[Path | None, typer.Option(help="An earlier run's folder, or a baseline file.")]
SummaryOnly = Annotated[
    bool, typer.Option("--summary-only", help="Compare verdicts, shares and NMSE only, as for a new generation.")
]
Against = Annotated[str | None, typer.Option(help="The baseline's model to compare with, if it has another name.")]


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


def estimator_options(assignments: list[str] | None) -> dict[str, Any]:
    """The values of `--option`, as a setting's `estimator` holds them."""
    return _assigned(assignments, "--option takes KEY=VALUE, as in n_estimators=4")


def grid_changes(assignments: list[str] | None, weights: str | None) -> dict[str, Any]:
    from tfmcert.grid.names import weights_from

    changes = _assigned(assignments, "--set takes KEY=VALUE, as in rows=128")
    return changes | ({} if weights is None else {"weights": weights_from(weights, Path())})


def _assigned(assignments: list[str] | None, usage: str) -> dict[str, Any]:
    """A dotted key reaches into a table, and later assignments win."""
    from tfmcert.estimator import merged

    found: dict[str, Any] = {}
    for assignment in assignments or ():
        key, equals, text = (part.strip() for part in assignment.partition("="))
        try:
            if not (equals and text and re.fullmatch(r"[\w-]+(\.[\w-]+)*", key)):
                raise ValueError("it needs a name and a value")
            value = _value(text)
        except ValueError as error:
            raise InputError(f"{usage}, not {assignment!r} ({error})") from error
        for name in reversed(key.split(".")):
            value = {name: value}
        found = merged(found, value)
    return found


def _value(text: str) -> Any:
    """It is written as in TOML or in Python. Text needs no quotes, unless it begins with a quote or a bracket."""
    with suppress(tomllib.TOMLDecodeError, ValidationError):
        return TypeAdapter(JsonValue).validate_python(tomllib.loads(f"value = {text}")["value"])
    with suppress(SyntaxError, ValueError, TypeError):
        return json.loads(json.dumps(ast.literal_eval(text)))
    if text[0] in "\"'[{(":
        raise ValueError("the value is neither TOML nor a Python literal")
    return text


def typed(context: typer.Context, *names: str) -> dict[str, Any]:
    """Those of the options that the user gave, so that only they can be warned of."""
    sources = {name: context.get_parameter_source(name) for name in names}
    return {name: context.params[name] for name, source in sources.items() if source and source.name != "DEFAULT"}


def setting_from(model: str, data: str, target: str | None, weights: str, **options: Any) -> "Setting":
    from tfmcert.grid.names import model_name, table_fields, weights_from
    from tfmcert.measure.setting import Setting

    chosen = {} if weights == DEFAULT.weights else {"weights": weights_from(weights, Path())}
    return Setting.of(model=model_name(model), **chosen, **table_fields(data, target, Path()), **options)
