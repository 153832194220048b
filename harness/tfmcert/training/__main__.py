"""`python -m tfmcert.training [MODEL...]` trains the miniatures and replaces the shipped ones."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
import typer

from tfmcert.errors import unknown
from tfmcert.models.weights import MINIATURES, architecture_of
from tfmcert.training.loop import train
from tfmcert.training.recipes import RECIPES

REPORT_EVERY = 200


def main(
    models: Annotated[list[str] | None, typer.Argument(help="All five by default.")] = None,
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = MINIATURES,
    seed: int = 0,
    steps: Annotated[int | None, typer.Option(min=1, help="Instead of each recipe's own number.")] = None,
) -> None:
    """Train miniatures on the synthetic prior."""
    torch.set_num_threads(1)  # the order of summation, and so the result, depends on the thread count
    if misspelt := set(models or ()) - set(RECIPES):
        raise typer.BadParameter(str(unknown("miniature", misspelt.pop(), RECIPES)))
    out.mkdir(parents=True, exist_ok=True)
    for model in models or RECIPES:
        _train_and_save(model, out, seed, steps)


def _train_and_save(model: str, out: Path, seed: int, steps: int | None) -> None:
    architecture, recipe = (
        architecture_of(model),
        replace(RECIPES[model], steps=steps or RECIPES[model].steps),
    )
    losses: list[float] = []

    def report(loss: float) -> None:
        losses.append(loss)
        if len(losses) % REPORT_EVERY == 0:
            print(
                f"{model} step {len(losses)}/{recipe.steps} loss {fmean(losses[-REPORT_EVERY:]):.3f}",
                flush=True,
            )

    architecture.save(train(architecture, recipe, seed, report), "miniature", out / architecture.checkpoint_name)


if __name__ == "__main__":
    typer.run(main)
