"""Commands that check the instrument: `validate`, `calibrate` and `models`."""

from dataclasses import asdict
from typing import Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.terminal import print_json, print_table, progress_bar, say
from tfmcert.errors import TfmcertError

FAILED = 1


def validate(
    model: o.ModelName,
    data: o.Data = "synthetic_mi",
    target: o.Target = None,
    weights: o.Weights = "pretrained",
    rows: o.Rows = 256,
    contexts: o.Contexts = 1,
    queries: o.Queries = 2,
    seed: o.Seed = 0,
    device: o.Device = "cpu",
    as_json: o.Json = False,
) -> None:
    """Check eager Hessian products against central differences of the native-kernel gradient."""
    from tfmcert.certification import validation
    from tfmcert.derivatives.memory import explaining_exhaustion
    from tfmcert.models.model import Model
    from tfmcert.progress import part
    from tfmcert.runs.unit import context_for, table_for

    setting = o.setting_from(model, data, target, weights, rows=rows, contexts=contexts, queries=queries, seed=seed)
    table = table_for(setting)
    drawn = [context_for(table, setting, index) for index in range(contexts)]
    loaded, results = Model(setting.model, setting.weights, device), []
    with progress_bar(setting.name) as progress, explaining_exhaustion():
        for index, context in enumerate(drawn):
            g = loaded.label_map(context.X, context.y, context.X_query)
            results.append(validation.validate(g, g.labels, seed, part(progress, index, contexts)))
    passed, described = all(result.passed for result in results), loaded.checkpoint.description
    if as_json:
        about = {"model": setting.model, "dataset": setting.label, "weights": described, "rows": rows}
        print_json(about | {"passed": passed, "contexts": [asdict(result) for result in results]})
    else:
        say(f"{setting.name}, {rows} rows; weights: {described}\n")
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
        say(f"\nRequired: cosine at least {validation.MIN_COSINE}, relative error at most {validation.MAX_ERROR}, "
            f"and {validation.MIN_MATCHED:.0%} of the columns matched.")  # fmt: skip
    raise typer.Exit(0 if passed else FAILED)


def calibrate(
    rows: Annotated[int, typer.Option(min=5, max=4096, help="Labels in a control map.")] = 256,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Compute every statistic on maps whose class is known (the paper's Table 3)."""
    from tfmcert.certification import calibration

    results = calibration.calibrate(rows, seed)
    passed = all(result.passed for result in results)
    if as_json:
        print_json({"rows": rows, "passed": passed, "controls": [asdict(result) for result in results]})
    else:
        statistics = {
            "delta_perm": "Δperm",
            "tangent_norm": "|PHP|",
            "a_t": "A_T",
            "x_sep": "X_sep",
            "ls": "LS",
            "delta_perm_perp": "Δperm⊥",
            "floor": "floor",
        }
        for precision in dict.fromkeys(result.precision for result in results):
            print_table(
                [precision, *statistics.values(), "verdict"],
                [
                    [r.control, *(f"{getattr(r, name):.2g}" for name in statistics), r.verdict]
                    for r in results
                    if r.precision == precision
                ],
            )
            say()
        say(f"Control maps of {rows} labels. The first two statistics fire on the affine one: that is the trap.")
        say("Every verdict is the known one." if passed else "FAILED: a verdict differs from the known one.")
    raise typer.Exit(0 if passed else FAILED)


def models(as_json: o.Json = False) -> None:
    """List the models, and whether each can run here."""
    from tfmcert.models import registry

    rows = []
    for name in registry.names():
        try:
            status, ready = f"{registry.adapter_for(name).package} {registry.package_version(name)}", True
        except TfmcertError as error:
            status, ready = str(error), False
        rows.append({"model": name, "miniature": name in registry.PAPER_MODELS, "ready": ready, "status": status})
    if as_json:
        print_json({"models": rows})
    else:
        cells = [[str(row["model"]), "yes" if row["miniature"] else "no", str(row["status"])] for row in rows]
        print_table(["model", "miniature", "package"], cells, names=3)
