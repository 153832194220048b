"""The folder that a comparison writes its runs and its report into."""

import re
import shutil
from pathlib import Path

from tfmcert.compare.measuring import Measured
from tfmcert.compare.snapshots import OUTPUT_MARK
from tfmcert.errors import InputError, UnavailableError
from tfmcert.store.folder import Writer

REPORT, SUMMARY, RUNS, SCRIPTS = "report.html", "comparison.json", "runs", "scripts"


def claim(folder: Path) -> None:
    """Remove an earlier comparison first, so that no failure leaves it passing for this one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / OUTPUT_MARK).exists():
            raise InputError(f"{folder} holds other files; give --out a new or empty folder")
        (folder / OUTPUT_MARK).touch()
        for name in RUNS, SCRIPTS:
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in REPORT, SUMMARY:
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        kind = InputError if isinstance(error, FileExistsError | NotADirectoryError) else UnavailableError
        raise kind(f"cannot use {folder} as the output folder: {error.strerror}") from error


def write_runs(folder: Path, sides: list[Measured]) -> None:
    """Each is a folder that `gate` and `report` read, numbered so that a shell lists them in order."""
    for number, side in enumerate(sides, 1):
        if side.run:
            readable = re.sub(r"[^A-Za-z0-9.]+", "-", side.label[-60:]).strip(".-")
            run = folder / RUNS / f"{number:0{len(str(len(sides)))}}-{readable or 'here'}"
            writer = Writer(run, [part.setting for part in side.run])
            for part in side.run:
                for record in filter(None, part.records):
                    writer.add(part.setting, record.context, record)
            writer.end()
