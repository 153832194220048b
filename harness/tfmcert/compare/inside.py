"""The process that measures one side, in that side's environment."""

import os
import sys
import tempfile
import warnings
from pathlib import Path
from types import ModuleType

from tfmcert.compare.jobs import JOB, RECEIPT, Job, Receipt
from tfmcert.errors import TfmcertError, summary
from tfmcert.grid.names import model_name
from tfmcert.grid.reading import read_grid
from tfmcert.grid.recipe import recipe_grid
from tfmcert.measure.measurements.contracts import CONTRACTS, same_cases
from tfmcert.measure.options import STORED
from tfmcert.measure.setting import Setting
from tfmcert.provenance.code import followed_modules
from tfmcert.runs import runner
from tfmcert.store.files import write_text


def settings_of(job: Job) -> list[Setting]:
    if job.settings is not None:
        return [Setting.model_validate(fields, context=STORED) for fields in job.settings]
    model = model_name(job.model)
    changes = {"estimator": job.options} if job.options else {}
    if job.grid:
        return read_grid(
            job.grid, changes=changes | {"models": [model]} | ({"weights": job.weights} if job.weights else {})
        )
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Path(scratch, "recipe.toml")
        recipe.write_text(recipe_grid(model, job.weights or "pretrained"), encoding="utf-8")
        return read_grid(recipe, changes=changes)


def _on_same_cases(setting: Setting, job: Job) -> Setting:
    earlier = job.earlier.get(setting.name)
    return same_cases(setting, earlier) if earlier and CONTRACTS.name in earlier.readings else setting


def measure(desk: Path, run: Path) -> None:
    """Do the job that lies in the folder `desk`, and leave the receipt beside it. The records go to `run`."""
    job = Job.model_validate_json((desk / JOB).read_bytes())
    try:
        tally = runner.run([_on_same_cases(setting, job) for setting in settings_of(job)], run, say=print)
        receipt = Receipt(modules=_modules(), exit_code=tally.exit_code)
    except TfmcertError as error:
        receipt = Receipt(error=str(error), exit_code=error.exit_code)
    except (Exception, SystemExit) as error:
        receipt = Receipt(error=summary(error), exit_code=TfmcertError.exit_code)
    write_text(desk / RECEIPT, receipt.model_dump_json())


def _modules() -> dict[str, str]:
    """Their own dictionaries are read, since a lazy module would import more when asked for an attribute."""
    contents = [vars(module) for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    files = followed_modules() | {str(each.get("__name__")): each.get("__file__") for each in contents}
    return {name: file for name, file in files.items() if isinstance(file, str) and name != "__main__"}


if __name__ == "__main__":
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Only standard error is passed on.
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
    measure(*map(Path, sys.argv[1:]))
    os._exit(0)  # A thread that the estimator has left running would hold the process for ever.
