"""`tfmcert validate`."""

from math import nan
from types import SimpleNamespace

import typer

from tfmcert.cli import options as o
from tfmcert.cli.running import measure_now
from tfmcert.cli.terminal import print_json, print_table, say


def validate(
    model: o.ModelName,
    data: o.Data = "synthetic_mi",
    target: o.Target = None,
    weights: o.Weights = o.DEFAULT.weights,
    rows: o.Rows = o.DEFAULT.rows,
    contexts: o.Contexts = 1,
    queries: o.Queries = 2,
    seed: o.Seed = o.DEFAULT.seed,
    device: o.Device = o.DEFAULT.device,
    as_json: o.Json = False,
) -> None:
    """Check eager Hessian products against central differences of the native-kernel gradient."""
    from tfmcert.certification import validation

    options = dict(rows=rows, contexts=contexts, queries=queries, seed=seed, device=device)
    setting = o.setting_from(model, data, target, weights, method="none", measurements="validation", **options)
    (records,) = measure_now(setting)
    results = [
        SimpleNamespace(
            **{name.removeprefix("validation_"): nan if x is None else x for name, x in record.result.figures.items()}
        )
        for record in records
        if record.result
    ]
    passed = all(result.passed for result in results)
    described = next(record.inputs.weights.description for record in records if record.inputs)
    if as_json:
        about = {"model": setting.model, "dataset": setting.label, "weights": described, "rows": rows}
        print_json(about | {"passed": passed, "contexts": [vars(r) | {"passed": bool(r.passed)} for r in results]})
    else:
        say(f"{setting.name}, {rows} rows; weights: {described}", "")
        print_table(
            ["context", "step", "cosine (worst)", "relative error (worst)", "matched columns", "|H|/|a|", ""],
            [
                [
                    str(index),
                    f"{r.step:g}",
                    f"{r.median_cosine:.4f} ({r.min_cosine:.4f})",
                    f"{r.median_error:.2g} ({r.max_error:.2g})",
                    f"{r.matched_columns:.2f}",
                    f"{r.hessian_over_gradient:.3g}",
                    "passed" if r.passed else "FAILED",
                ]
                for index, r in enumerate(results)
            ],
        )
        say("", f"Required: cosine at least {validation.MIN_COSINE}, relative error at most {validation.MAX_ERROR}, "
            f"and {validation.MIN_MATCHED:.0%} of the columns matched.")  # fmt: skip
    raise typer.Exit(0 if passed else o.FAILED)
