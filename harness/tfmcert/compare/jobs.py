"""What a side's process is asked to measure, and what it says of itself afterwards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from tfmcert.grid.reading import read_keys
from tfmcert.measure.declarations import Task
from tfmcert.measure.record import Result
from tfmcert.measure.setting import Setting, SettingRun

JOB, RECEIPT = "job.json", "receipt.json"


class Job(BaseModel):
    """The grid is read inside the side, since the model may be known only there."""

    model_config = ConfigDict(frozen=True)

    model: str
    weights: str | None = None
    grid: Path | None = None
    """None stands for the recipe."""
    options: dict[str, Any] = {}
    """The estimator's, on top of the grid's."""
    task: Task | None = None
    """The only one to measure."""
    data: str | None = None
    """A table of the user's, on which the contracts run too."""
    target: str | None = None
    counts: bool = True
    """Whether the cost is counted, whatever the grid asks for."""
    settings: list[dict[str, Any]] | None = None
    """Settings that a side has already read, to measure in place of the grid."""
    earlier: dict[str, Result] = {}
    """What the side before gave, by setting. This side runs the same cases."""
    sides_left: int = 0
    """How many are measured after this one, for the estimate of the time."""

    @property
    def is_recipe(self) -> bool:
        """A grid that holds nothing but accepted changes adds them to the recipe."""
        return self.grid is None or read_keys(self.grid).keys() == {"accept"}

    @classmethod
    def of(cls, settings: Sequence[Setting]) -> "Job":
        return cls(model=settings[0].model, settings=[setting.model_dump(mode="json") for setting in settings])

    def after(self, run: Sequence[SettingRun], sides_left: int = 0) -> "Job":
        """The job of the side that is compared with `run`."""
        results = {part.setting.name: r.result for part in run for r in part.records[:1] if r and r.result}
        return self.model_copy(update={"earlier": results, "sides_left": sides_left})


class Receipt(BaseModel):
    modules: dict[str, str] = {}
    """The file of each module that was imported, or that the model's code imports when it needs it."""
    task: Task | None = None
    """The model's, if it can have only one."""
    error: str | None = None
    exit_code: int = 0
