"""The process that measures one side, in that side's environment."""

import os
import sys
import tomllib
import warnings
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from tfmcert.compare.costs import with_counts
from tfmcert.compare.jobs import JOB, RECEIPT, Job, Receipt
from tfmcert.data.sources import load_raw_table
from tfmcert.errors import InputError, TfmcertError, summary
from tfmcert.grid.names import model_name, table_fields
from tfmcert.grid.reading import read_keys, settings_from
from tfmcert.grid.recipe import recipe_grid
from tfmcert.measure.declarations import Task
from tfmcert.measure.measurements.contracts import CONTRACTS, ONLY, SAVES, same_cases
from tfmcert.measure.measurements.cost import COUNTS
from tfmcert.measure.options import STORED, Thresholds
from tfmcert.measure.pipeline import Bench
from tfmcert.measure.setting import Setting
from tfmcert.measure.subjects import Bare
from tfmcert.models import registry
from tfmcert.models.adapter import Adapter
from tfmcert.progress import logged
from tfmcert.provenance.code import followed_modules
from tfmcert.runs import runner
from tfmcert.store.files import write_text


def settings_of(job: Job) -> list[Setting]:
    if job.settings is not None:
        return [Setting.model_validate(fields, context=STORED) for fields in job.settings]
    model, keys = model_name(job.model), read_keys(job.grid) if job.grid else {}
    changes: dict[str, Any] = {"estimator": job.options} if job.options else {}
    if job.is_recipe:
        keys |= tomllib.loads(recipe_grid(model, job.weights or "pretrained", task=job.task, options=job.options))
    else:
        changes |= {"models": [model]} | ({"weights": job.weights} if job.weights else {})
    settings = settings_from(keys, job.grid, changes=changes)
    if job.task and not (settings := [setting for setting in settings if _task_of(setting) == job.task]):
        raise InputError(f"no setting of {model} is for {job.task}; leave --task out, or add one to the grid")
    settings = with_counts(settings) if job.counts else [s for s in settings if s.wanted != {COUNTS.name}]
    return [*settings, _on_users_table(settings, job.data, job.target)] if job.data else settings


def _task_of(setting: Setting) -> Task:
    return setting.known_task or Bench().subject(setting).task


def _on_users_table(settings: list[Setting], data: str, target: str | None) -> Setting:
    """The contracts on the user's table, for the estimator that the grid checks on that table's task."""
    candidates = sorted(settings, key=lambda setting: CONTRACTS.name in setting.wanted)
    by_task = {_task_of(setting): setting for setting in candidates}
    try:
        table = load_raw_table(data, target, next(iter(by_task)) if len(by_task) == 1 else None)
    except InputError as error:
        print(f"error: {error}")  # It may quote a cell, and what is raised goes into the job summary.
        raise InputError(f"{Path(data).name} is no table for {' or '.join(by_task)}; the log says why") from error
    print(f"{table.name} is used for {table.task} of {table.target!r}")
    alone = {"method": "none", "measurements": (CONTRACTS.name,), ONLY.name: ["data"], "contexts": 1}
    unused = {"thresholds": Thresholds(), "save_hessians": False, "stop_above": None}
    fields = table_fields(data, target, Path()) | {"variant": "your table"}
    return by_task[table.task].model_copy(update=alone | unused | fields)


def _on_same_cases(setting: Setting, job: Job) -> Setting:
    earlier = job.earlier.get(setting.name)
    if CONTRACTS.name in setting.wanted and job.settings is None:
        setting = setting.model_copy(update={SAVES.name: True})
    return same_cases(setting, earlier) if earlier and CONTRACTS.name in earlier.readings else setting


def measure(desk: Path, run: Path) -> None:
    """Do the job that lies in the folder `desk`, and leave the receipt beside it. The records go to `run`."""
    job = Job.model_validate_json((desk / JOB).read_bytes())
    try:
        settings = [_on_same_cases(setting, job) for setting in settings_of(job)]
        tally = runner.run(settings, run, progress=logged(print, job.sides_left), say=print)
        receipt = Receipt(modules=_modules(), exit_code=tally.exit_code)
    except TfmcertError as error:
        receipt = Receipt(error=str(error), exit_code=error.exit_code)
    except (Exception, SystemExit) as error:
        receipt = Receipt(error=summary(error), exit_code=TfmcertError.exit_code)
    write_text(desk / RECEIPT, receipt.model_copy(update={"task": _only_task(job)}).model_dump_json())


def _only_task(job: Job) -> Task | None:
    """That of a bare estimator. No record has it if the table suits only the other task."""
    with suppress(Exception, SystemExit):  # The receipt or the records say why it cannot be made.
        if registry.is_import(job.model) and not isinstance(source := registry.imported(job.model), Adapter):
            return Bare(source, job.options).task
    return None


def _modules() -> dict[str, str]:
    """Their own dictionaries are read, since a lazy module would import more when asked for an attribute."""
    contents = [vars(module) for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    files = followed_modules() | {str(each.get("__name__")): each.get("__file__") for each in contents}
    return {name: file for name, file in files.items() if isinstance(file, str) and name != "__main__"}


def main(desk: str, run: str) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Only standard error is passed on.
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
    measure(Path(desk), Path(run))
    os._exit(0)  # A thread that the estimator has left running would hold the process for ever.
