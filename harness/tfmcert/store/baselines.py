"""Baseline files: the part of a run that the gate compares."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from tfmcert.errors import InputError
from tfmcert.measure.record import Document, Record
from tfmcert.measure.setting import Baselines
from tfmcert.store import files
from tfmcert.store.folder import read_run


class Baseline(Document):
    kind: Literal["baseline"] = "baseline"
    records: list[Record]


def read_baseline(path: Path) -> Baselines:
    """From an earlier run's folder, or from a baseline file."""
    if path.is_dir():
        run = read_run(path)
        if fault := next((part.fault for part in run if part.fault), None):
            raise InputError(f"{path} cannot be a baseline: {fault}")
        return {(part.setting.model, part.setting.dataset): part.records for part in run}
    if not path.exists():
        raise InputError(f"there is no baseline at {path}; write one from a good run with --update-baseline")
    grouped: Baselines = defaultdict(list)
    for record in sorted(files.read(path, Baseline).records, key=lambda record: record.context):
        grouped[record.model, record.dataset].append(record)
    return dict(grouped)


def write_baseline(records: Iterable[Record], path: Path) -> None:
    """The caller has gated the records. Their details and timings are left out."""
    if path.is_file():
        files.read(path, Baseline)  # A newer format, or a file that is something else, is never overwritten.
    untimed = {"seconds": 0.0, "peak_memory": None}
    kept = [
        record.model_copy(update={"result": result.model_copy(update={"details": {}}), **untimed})
        for record in records
        if (result := record.result)
    ]
    files.write(path, Baseline(records=kept))
