"""What a side's process is asked to measure, and what it says of itself afterwards."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from tfmcert.measure.setting import Setting

JOB, WITNESS, RUN = "job.json", "witness.json", "run"


class Job(BaseModel):
    """The grid is read inside the side, since the model may be known only there."""

    model_config = ConfigDict(frozen=True)

    model: str
    weights: str | None = None
    grid: Path | None = None
    """None stands for the recipe."""
    settings: list[dict[str, Any]] | None = None
    """Settings that a side has already read, to measure in place of the grid."""

    @classmethod
    def of(cls, settings: Sequence[Setting]) -> "Job":
        return cls(model=settings[0].model, settings=[setting.model_dump(mode="json") for setting in settings])


class Witness(BaseModel):
    """It covers every process that has added to the side's records, since one that reuses them imports less."""

    modules: dict[str, str] = {}
    """The file of each module that was imported."""
    files: dict[str, tuple[int, int] | None] = {}
    """The size and date of each file that was read. None if it was missing."""
    error: str | None = None
    exit_code: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Witness":
        path = folder / WITNESS
        return cls.model_validate(json.loads(path.read_bytes())) if path.exists() else cls()


def stamp(file: str) -> tuple[int, int] | None:
    try:
        status = Path(file).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
