"""Run a grid's settings into a folder, resuming what is there."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from tfmcert.data.table import Table
from tfmcert.errors import InputError, TfmcertError, UnavailableError
from tfmcert.progress import Progress, part, silent
from tfmcert.runs import storage
from tfmcert.runs.records import Manifest, Record
from tfmcert.runs.results import Request
from tfmcert.runs.settings import Setting
from tfmcert.runs.unit import Bench, Outcome, Unit, context_for, failure, table_for

Executor = Callable[[list[Unit], int | None, Progress], Iterable[tuple[Unit, Outcome]]]
"""Does the units within a memory budget, and yields each one as it finishes."""


@dataclass
class Tally:
    measured: int = 0
    reused: int = 0
    failed: list[Record] = field(default_factory=list)
    undecided: list[Record] = field(default_factory=list)
    exit_code: int = 0
    """That of bad input only if nothing else went wrong."""

    def __str__(self) -> str:
        rest = f"{len(self.undecided)} undecided, {len(self.failed)} failed"
        return f"{self.measured} measured, {self.reused} unchanged, {rest}"


def in_process(units: list[Unit], memory: int | None, progress: Progress) -> Iterator[tuple[Unit, Outcome]]:
    bench = Bench()
    for index, unit in enumerate(units):
        yield unit, bench.attempt(unit, Request(memory, part(progress, index, len(units))))


def run(
    settings: list[Setting],
    folder: Path,
    executor: Executor = in_process,
    *,
    memory: int | None = None,
    progress: Progress = silent,
    say: Callable[[str], None] = lambda _: None,
) -> Tally:
    """Only this process writes, so workers need no access to `folder`."""
    with _exclusively(folder, say):
        if (folder / storage.MANIFEST).exists():
            storage.read(folder / storage.MANIFEST, Manifest)  # refuses a newer format, or another tool's file
        writer = _Writer(folder, settings, say)
        units = list(_units(settings, writer))
        for unit, outcome in executor(units, memory, progress) if units else ():
            writer.finish(unit.setting, unit.index, outcome)
        return writer.tally


@contextmanager
def _exclusively(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """The operating system releases the lock of a run that is killed."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say(f"waiting for another run to finish with {folder}")
            lock.acquire()
    except OSError as error:
        kind = InputError if isinstance(error, FileExistsError | NotADirectoryError) else UnavailableError
        raise kind(f"cannot use {folder} as the output folder: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


class _Writer:
    def __init__(self, folder: Path, settings: list[Setting], say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        self._manifest = Manifest(settings=settings, finished={})
        self.tally = Tally()
        # Read first, so that a record of a newer format stops the run before anything is touched.
        self.stored = {(s.name, index): self._reusable(s, index) for s in settings for index in range(s.contexts)}
        self._save_manifest()

    def _save_manifest(self) -> None:
        storage.write_text(self._folder / storage.MANIFEST, storage.to_json(self._manifest))

    def _paths(self, setting: Setting, index: int) -> tuple[Path, Path]:
        name = storage.record_name(setting, index)
        return self._folder / "records" / name, (self._folder / "hessians" / name).with_suffix(".npy")

    def _reusable(self, setting: Setting, index: int) -> str | None:
        """The input digest of the stored record, if it is whole and decided."""
        record_path, hessians_path = self._paths(setting, index)
        if not record_path.exists() or (setting.save_hessians and not hessians_path.exists()):
            return None
        try:
            record = storage.read(record_path, Record)
        except storage.NewerFormatError:
            raise
        except InputError:
            return None
        decided = record.result and record.result.verdict != "undecided"
        return storage.identity(record) if decided else None

    def finish(self, setting: Setting, index: int, outcome: Outcome) -> None:
        record_path, hessians_path = self._paths(setting, index)
        record, hessians = outcome.record, outcome.hessians
        if record is None:
            record, status = storage.read(record_path, Record), "unchanged"
            self.tally.reused += 1
        else:
            if hessians is not None:
                record_path.unlink(missing_ok=True)  # or a kill now would leave it beside another's Hessians
                storage.write_atomically(hessians_path, lambda stream: np.save(stream, hessians))
            storage.write_text(record_path, storage.to_json(record))
            status = self._count(record)
            self.tally.exit_code = max(self.tally.exit_code, outcome.exit_code)
        self._manifest.finished[record_path.name] = storage.identity(record)
        self._save_manifest()
        self._say(f"{setting.name}, context {index}: {status}")

    def _count(self, record: Record) -> str:
        if record.result is None:
            self.tally.failed.append(record)
            return f"failed: {record.error}"
        if record.result.verdict == "undecided":
            self.tally.undecided.append(record)
            return f"undecided: {record.result.reason}"
        self.tally.measured += 1
        return "; ".join([f"{record.result.verdict} ({record.seconds:.0f} s)", *record.warnings])


def _units(settings: list[Setting], writer: _Writer) -> Iterator[Unit]:
    """A setting whose table cannot be had is recorded as failed, and the others go on."""
    tables: dict[tuple[str, str | None, str], Table | TfmcertError] = {}
    for setting in settings:
        key = setting.data, setting.target, setting.model if ":" in setting.model else ""
        if key not in tables:
            try:
                tables[key] = table_for(setting)
            except TfmcertError as error:
                tables[key] = error
        for index in range(setting.contexts):
            stored = writer.stored[setting.name, index]
            try:
                if isinstance(table := tables[key], TfmcertError):
                    raise table
                yield Unit(setting, index, context_for(table, setting, index), stored)
            except TfmcertError as error:
                writer.finish(setting, index, failure(setting, index, error))
