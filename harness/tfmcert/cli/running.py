"""How commands call the pipeline, the runner and the gate: with a progress bar, and standard output kept clean."""

import sys
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tfmcert.cli.options import memory_bytes
from tfmcert.cli.terminal import note, progress_bar
from tfmcert.errors import InputError, UnavailableError
from tfmcert.progress import part

if TYPE_CHECKING:
    from tfmcert.gate.outcome import GateOutcome
    from tfmcert.measure.record import Record
    from tfmcert.measure.setting import Setting
    from tfmcert.runs.runner import Executor, Tally


def measure_now(*settings: "Setting", memory: str | None = None, title: str = "") -> list[list["Record"]]:
    """Each setting's records, for a command that shows them and stores nothing."""
    from tfmcert.measure.pipeline import Request, measure

    budget, warn = memory_bytes(memory), cache(lambda caveat: note(f"warning: {caveat}"))
    # An estimator may print, and change the working folder.
    with progress_bar(title or settings[0].name) as progress, redirect_stdout(sys.stderr), chdir(Path.cwd()):
        return [
            measure(setting, Request(budget, part(progress, index, len(settings)), for_gate=False, warn=warn))
            for index, setting in enumerate(settings)
        ]


def execute(
    title: str, settings: list["Setting"], out: Path, workers: int | None, scheduler: str | None, memory: str | None
) -> "Tally":
    from tfmcert.runs import runner

    executor, budget = _executor(workers, scheduler), memory_bytes(memory)
    try:
        with progress_bar(title) as progress, redirect_stdout(sys.stderr):
            return runner.run(settings, out, executor, memory=budget, progress=progress, say=note)
    except KeyboardInterrupt:
        note(f"interrupted; {out} keeps the finished contexts, and the same command resumes")
        raise


def _executor(workers: int | None, scheduler: str | None) -> "Executor":
    from tfmcert.runs.local import on_this_machine

    if workers and scheduler:
        raise InputError("give --workers or --scheduler, not both")
    if not workers and not scheduler:
        return on_this_machine
    try:
        from tfmcert.runs.cluster import Cluster
    except ImportError as error:
        raise UnavailableError("scaling out needs Dask; pip install 'dask[distributed]'") from error
    return Cluster(workers, scheduler)


def gate_folder(
    folder: Path, baseline: Path | None, summary_only: bool = False, against: str | None = None, inherits: bool = False
) -> "GateOutcome":
    from tfmcert.gate.diff import Rules
    from tfmcert.gate.judging import gate
    from tfmcert.store.baselines import read_baseline
    from tfmcert.store.folder import read_run

    changes = {name: value for name, value in (("summary_only", summary_only), ("against", against)) if value}
    parts = [
        replace(one, setting=one.setting.model_copy(update={"drift": one.setting.drift.model_copy(update=changes)}))
        for one in read_run(folder)
    ]
    return gate(parts, None if baseline is None else read_baseline(baseline), Rules(inherits))
