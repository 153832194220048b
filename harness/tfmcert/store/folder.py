"""A run's folder: a manifest that lists every unit, and a record for each one that is finished."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np

from tfmcert.errors import InputError
from tfmcert.measure.record import Document, Record
from tfmcert.measure.setting import Setting, SettingRun
from tfmcert.store import files
from tfmcert.store.withdrawal import MANIFEST, WITHDRAWN, withdraw

JOURNAL = "finished.log"
"""While a run lasts, one line for each finished record, so that the manifest is written only twice."""


class Manifest(Document):
    """The last run into a folder."""

    kind: Literal["run"] = "run"
    settings: list[Setting]
    finished: dict[str, str] = {}
    """Record file names, each with the digest of its inputs. Any other record in the folder is stale."""
    ended: bool = True


def record_path(folder: Path, setting: Setting, context: int) -> Path:
    """Safe on every file system, and different for names that differ only in what had to be replaced."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", f"{setting.model[-60:]}-{setting.dataset[:60]}").strip(".-")
    digest = hashlib.sha256(repr((setting.model, setting.dataset)).encode()).hexdigest()
    return folder / "records" / f"{readable}-{digest[:6]}-{context}.json"


def hessians_path(folder: Path, setting: Setting, context: int) -> Path:
    return folder / "hessians" / record_path(folder, setting, context).with_suffix(".npy").name


def read_run(folder: Path) -> list[SettingRun]:
    if not (folder / MANIFEST).is_file():
        if not (folder / WITHDRAWN).is_file():
            raise InputError(f"{folder} holds no run; make one with tfmcert run GRID.toml --out {folder}")
        fault = "the last run into this folder was refused, or stopped before it began; run it again"
        return [SettingRun(s, [], fault) for s in files.read(folder / WITHDRAWN, Manifest).settings]
    manifest = files.read(folder / MANIFEST, Manifest)
    finished = dict(manifest.finished)
    if not manifest.ended:
        with suppress(OSError, ValueError):
            finished |= dict(re.findall(r"(\S+) (\w+)\n", (folder / JOURNAL).read_text()))

    def vouched_for(path: Path) -> Record | None:
        record = files.read(path, Record) if path.name in finished and path.exists() else None
        return record if record and record.identity == finished[path.name] else None

    run = [(s, [vouched_for(record_path(folder, s, index)) for index in range(s.contexts)]) for s in manifest.settings]
    # Where a context is missing, that says more.
    unsealed = not manifest.ended and all(all(records) for _, records in run)
    return [SettingRun(*part, "the run did not end; run it again" if unsealed else None) for part in run]


class Writer:
    """One run's writing into a folder that it has locked."""

    def __init__(self, folder: Path, settings: list[Setting]) -> None:
        self._folder, self._settings = folder, settings
        self._finished: dict[str, str] = {}
        withdraw(folder)
        # Read first, so that a record of a newer format stops the run before anything is overwritten.
        self.stored = {(s.name, index): self._reusable(s, index) for s in settings for index in range(s.contexts)}
        litter = (path for part in ("", "records", "hessians") for path in (folder / part).glob(files.PARTIAL))
        for path in (*litter, folder / JOURNAL):
            path.unlink(missing_ok=True)
        files.write(folder / MANIFEST, Manifest(settings=settings, ended=False))
        (folder / WITHDRAWN).unlink(missing_ok=True)

    def _reusable(self, setting: Setting, index: int) -> str | None:
        """The input digest of the stored record, if it is whole and decided, and all its inputs are known."""
        if setting.save_hessians and not hessians_path(self._folder, setting, index).exists():
            return None
        try:
            record = files.read(record_path(self._folder, setting, index), Record)
        except files.NewerFormatError:
            raise
        except InputError:
            return None
        decided = record.result and record.result.verdict != "undecided"
        return record.identity if decided and record.inputs and not record.inputs.unknown else None

    def add(self, setting: Setting, index: int, record: Record | None) -> None:
        """None keeps the stored record."""
        path = record_path(self._folder, setting, index)
        if record and record.result and (hessians := record.result.hessians) is not None:
            path.unlink(missing_ok=True)  # A kill now must not leave it beside another's Hessians.
            files.write_atomically(hessians_path(self._folder, setting, index), lambda to: np.save(to, hessians))
        if record:
            files.write(path, record)
        self._finished[path.name] = record.identity if record else str(self.stored[setting.name, index])
        files.append_text(self._folder / JOURNAL, f"{path.name} {self._finished[path.name]}\n")

    def end(self) -> None:
        files.write(self._folder / MANIFEST, Manifest(settings=self._settings, finished=self._finished, ended=True))
        (self._folder / JOURNAL).unlink(missing_ok=True)
