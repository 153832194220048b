"""`python -m tfmcert.training [MODEL...]` trains miniatures into a folder. The shipped ones are left alone."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
import typer

from tfmcert.errors import unknown
from tfmcert.estimator import Task
from tfmcert.models.adapter import Architecture
from tfmcert.models.weights import architecture_of
from tfmcert.training.loop import train
from tfmcert.training.recipes import CLASSIFIER_RECIPES, RECIPES, Recipe

REPORT_EVERY = 200


def main(
    models: Annotated[list[str] | None, typer.Argument(help="All by default; tabpfn-v3.5 learns both tasks.")] = None,
    out: Annotated[Path, typer.Option(help="The folder to write to; classifiers go in a subfolder.")] = Path("trained"),
    seed: int = 0,
    steps: Annotated[int | None, typer.Option(min=1, help="Instead of each recipe's own number.")] = None,
    task: Task = "regression",
    every: Annotated[int | None, typer.Option(min=1, help="Also save a checkpoint every so many steps.")] = None,
) -> None:
    """Train miniatures on the synthetic prior."""
    torch.set_num_threads(1)  # the order of summation, and so the result, depends on the thread count
    recipes, folder = (RECIPES, out) if task == "regression" else (CLASSIFIER_RECIPES, out / "classifiers")
    if misspelt := set(models or ()) - set(recipes):
        raise typer.BadParameter(str(unknown("miniature", misspelt.pop(), recipes)))
    folder.mkdir(parents=True, exist_ok=True)
    for model in models or recipes:
        recipe = replace(recipes[model], steps=steps or recipes[model].steps)
        _train_and_save(model, architecture_of(model, task), recipe, folder, seed, every)


def _train_and_save(
    model: str, architecture: Architecture, recipe: Recipe, folder: Path, seed: int, every: int | None
) -> None:
    losses: list[float] = []

    def report(loss: float) -> None:
        losses.append(loss)
        if len(losses) % REPORT_EVERY == 0:
            print(f"{model} step {len(losses)}/{recipe.steps} loss {fmean(losses[-REPORT_EVERY:]):.3f}", flush=True)

    def keep(step: int, network: torch.nn.Module) -> None:
        if every and step % every == 0:
            architecture.save(network, "miniature", folder / f"step-{step:06}-{architecture.checkpoint_name}")

    network = train(architecture, recipe, seed, report, keep)
    keep(recipe.steps, network)
    architecture.save(network, "miniature", folder / architecture.checkpoint_name)


if __name__ == "__main__":
    typer.run(main)
