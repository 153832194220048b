"""`tfmcert calibrate`."""

from dataclasses import asdict
from typing import Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.terminal import print_json, print_table, say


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
    raise typer.Exit(0 if passed else o.FAILED)
