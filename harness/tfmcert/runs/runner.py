"""Run a grid's settings into a folder, resuming what is there."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from tfmcert.data.table import Table
from tfmcert.errors import InputError, TfmcertError, UnavailableError
from tfmcert.measure.pipeline import Bench, Request, context_for
from tfmcert.measure.record import Record
from tfmcert.measure.setting import Setting
from tfmcert.progress import Progress, silent
from tfmcert.runs.local import on_this_machine
from tfmcert.runs.units import Attempt, Unit, failure
from tfmcert.store.folder import Writer

Executor = Callable[[list[Unit], Request], Iterable[tuple[Unit, Attempt]]]
"""Does the units, and yields each one as it finishes."""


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

    def count(self, done: Attempt) -> str:
        """Returns the unit's status in words."""
        record, self.exit_code = done.record, max(self.exit_code, done.exit_code)
        if record is None:
            self.reused += 1
            return "unchanged"
        if record.result is None:
            self.failed.append(record)
            return f"failed: {record.error}"
        if record.result.verdict == "undecided":
            self.undecided.append(record)
            return f"undecided: {record.result.reason}"
        self.measured += 1
        return f"{record.result.verdict or 'measured'} ({record.seconds:.0f} s)"


def run(
    settings: list[Setting],
    folder: Path,
    executor: Executor = on_this_machine,
    *,
    memory: int | None = None,
    progress: Progress = silent,
    say: Callable[[str], None] = lambda _: None,
) -> Tally:
    """Only this process writes, so workers need no access to `folder`."""
    folder = folder.absolute()  # An estimator may change the working folder.
    with _exclusively(folder, say), chdir(Path.cwd()):
        writer, tally = Writer(folder, settings), Tally()

        @cache
        def warn(caveat: str) -> None:
            say(f"warning: {caveat}")

        def finish(setting: Setting, index: int, done: Attempt) -> None:
            writer.add(setting, index, done.record)
            for caveat in done.record.warnings if done.record else ():
                warn(caveat)
            say(f"{setting.name}, context {index}: {tally.count(done)}")

        units = list(_units(settings, writer, finish))
        for unit, done in executor(units, Request(memory, progress, warn=warn)) if units else ():
            finish(unit.setting, unit.index, done)
        writer.end()
        return tally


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


def _units(settings: list[Setting], writer: Writer, finish: Callable[[Setting, int, Attempt], None]) -> Iterator[Unit]:
    """A setting whose table or estimator cannot be had is recorded as failed, and the others go on."""
    bench, tables = Bench(), dict[tuple[str, str | None, bool], Table | BaseException]()

    def table_for(setting: Setting) -> Table:
        key = setting.data, setting.target, bench.wants_classes(setting)
        if key not in tables:
            try:
                tables[key] = bench.table(setting)
            except TfmcertError as error:  # A download that failed is not tried again for every context.
                tables[key] = error
        if isinstance(table := tables[key], BaseException):
            raise table
        return table

    for setting in settings:
        for index in range(setting.contexts):
            try:
                context = context_for(table_for(setting), setting, index)
            except (Exception, SystemExit) as error:
                finish(setting, index, failure(setting, index, error))
            else:
                yield Unit(setting, index, context, writer.stored[setting.name, index])
