"""`tfmcert gain`."""

from typing import Annotated, Any

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import measure_now
from tfmcert.cli.terminal import print_json, print_table, say
from tfmcert.errors import AssumptionError, InputError


def gain(
    model: o.ModelName,
    family: Annotated[
        list[str] | None, typer.Option(help="A family of tasks; may be repeated. By default, all six.")
    ] = None,
    weights: o.Weights = o.DEFAULT.weights,
    data: Annotated[
        str | None, typer.Option(help="A table to draw the features from, instead of synthetic ones.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="That table's label column, which is left out.")] = None,
    tasks: Annotated[
        int | None, typer.Option(help="Tasks per family, 200 by default; more narrow the interval.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the tasks.")] = 0,
    ensemble: Annotated[bool, typer.Option("--ensemble", help="Fit the default ensemble, not one network.")] = False,
    device: o.Device = o.DEFAULT.device,
    as_json: o.Json = False,
) -> None:
    """Decide whether a regressor predicts better than any one-label-at-a-time map can."""
    from tfmcert.measure.measurements.gain import sheet
    from tfmcert_controls.families import QUERIES, ROWS

    if target and not data:
        raise InputError("--target names a column of --data, which is not given")
    chosen = {"gain_families": family, "gain_tasks": tasks, "gain_features": data and "table"}
    options: dict[str, Any] = {key: value for key, value in chosen.items() if value is not None}
    options |= dict(rows=ROWS, queries=QUERIES, contexts=1, seed=seed, device=device, task="regression")
    options |= dict(method="black-box" if ensemble else "none", measurements="gain")
    setting = o.setting_from(model, data or "synthetic_mi", target, weights, **options)
    ((record,),) = measure_now(setting)
    assert record.inputs is not None
    assert record.result is not None
    if record.result.verdict == "undecided":
        raise AssumptionError(record.result.reason)
    gains = record.result.readings["gains"]
    if as_json:
        about = {"model": setting.model, "weights": record.inputs.weights, "dataset": data and setting.label}
        print_json(about | {"seed": seed, "needed": any(found["needed"] for found in gains), "families": gains})
        return
    shown, features = sheet(record.result), f"the features of {setting.label}" if data else "synthetic features"
    say(f"{setting.model}: {gains[0]['tasks']} tasks per family, of {ROWS} rows on {features}; "
        f"weights: {record.inputs.weights.description}", "", f"{shown.title}:", "")  # fmt: skip
    print_table(shown.header, shown.rows, shown.names)
    say("", shown.caption)
