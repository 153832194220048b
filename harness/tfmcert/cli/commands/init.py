"""`tfmcert init`."""

import shlex
from contextlib import chdir
from pathlib import Path
from typing import Annotated

import typer

from tfmcert.cli import options as o
from tfmcert.cli.terminal import say
from tfmcert.errors import InputError

GRID_PATH = Path("gate.toml")


def init(
    model: o.ModelName,
    weights: o.Weights = o.DEFAULT.weights,
    force: Annotated[bool, typer.Option("--force", help="Replace the files if they exist.")] = False,
) -> None:
    """Write the recommended grid, and a GitHub workflow that runs it, in this folder."""
    from tfmcert.compare.workflow import WORKFLOW_PATH, render_workflow, tfmcert_source
    from tfmcert.grid.names import model_name
    from tfmcert.grid.recipe import recipe_grid
    from tfmcert.store.files import write_text

    model = model_name(model)
    with chdir(Path.cwd()):  # Importing the model may change the working folder.
        texts = {GRID_PATH: recipe_grid(model, weights, Path()), WORKFLOW_PATH: render_workflow(model, weights)}
    for path, text in texts.items():
        if path.is_dir() or (path.exists() and path.read_bytes() != text.encode() and not force):
            raise InputError(f"{path} exists, and nothing was written; move it away, or give --force to replace it")
    for path, text in texts.items():
        write_text(path, text)
    say(f"Wrote {GRID_PATH} and {WORKFLOW_PATH}.")
    if not tfmcert_source():
        say("Fill in TFMCERT at the top of the workflow with where pip should install tfmcert from.")
    command = shlex.join(["tfmcert", "compare", model, ".@HEAD", ".", "--grid", str(GRID_PATH)])
    say("", "To compare your edits with the last commit:", f"  {command}")
