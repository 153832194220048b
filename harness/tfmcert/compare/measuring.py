"""Measuring one side, in a process and an environment of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tfmcert.compare import cache
from tfmcert.compare.environments import Environment, environment_for
from tfmcert.compare.jobs import JOB, RUN, WITNESS, Job, Witness
from tfmcert.compare.programs import follow
from tfmcert.compare.sides import Checkpoint, Revision, Side
from tfmcert.errors import TfmcertError, UnavailableError
from tfmcert.measure.record import Record
from tfmcert.measure.setting import Baselines, SettingRun
from tfmcert.provenance.code import OWN
from tfmcert.store.folder import read_run

# MERGED
# Whether a side's records are of the code that the side names.


def doubt(side: Side, environment: Environment, witness: Witness, records: list[Record]) -> str | None:
    """Why other code than the side's may have given these records, if it may."""
    measured = [record.inputs for record in records if record.inputs]
    if not measured:
        return None
    if isinstance(side, Checkpoint):
        unused = any(inputs.weights.kind == "none" for inputs in measured)
        return "the model is a bare estimator, which takes no checkpoint" if unused else None
    files = {name: Path(file).resolve() for name, file in witness.modules.items() if name.split(".")[0] not in OWN}
    # An editable install, or the working folder, can supply a module that an older commit does not have.
    working_tree = set(side.repository.tracked()) if isinstance(side, Revision) else set()
    for name, file in files.items():
        if not environment.holds(file) and environment.provides(name):
            return f"{name} was imported from {file}, and not from this side"
        if file in working_tree:
            return f"it has no module {name}, which came from {file}; one for all sides to share must be untracked"
    if not any(environment.holds(file) and environment.provides(name) for name, file in files.items()):
        return "the model ran without importing any of this side's code"
    if own := environment.distribution:
        for name, version in (entry for inputs in measured for entry in inputs.packages.items()):
            if canonicalize_name(name) == canonicalize_name(own.name) and not _same(version, own.version):
                return f"its records are of {name} {version}, and not {own.version}"
    return None


def _same(recorded: str, installed: str) -> bool:
    try:
        return Version(recorded) == Version(installed)
    except InvalidVersion:
        return recorded == installed


Say = Callable[[str], None]


@dataclass(frozen=True)
class Measured:
    label: str
    run: list[SettingRun] = field(default_factory=list)
    problem: str | None = None
    """Why there is no run."""
    exit_code: int = 0
    """That of `tfmcert run`."""
    installed: dict[str, str] = field(default_factory=dict)
    """The packages that were installed for the side, with their versions."""

    @property
    def baselines(self) -> Baselines:
        return {(part.setting.model, part.setting.dataset): part.records for part in self.run}


@dataclass(frozen=True)
class Measurer:
    say: Say = lambda _: None
    fresh: bool = False
    """Whether to measure again what the cache holds."""
    timeout: float | None = None
    """Seconds for one side's measurements."""

    def __call__(self, side: Side, job: Job, *, repeat: int = 0) -> Measured:
        """Each `repeat` of a side is measured apart from the others."""
        self.say(f"{side.label}:")
        try:
            environment = environment_for(side)
        except (UnavailableError, OSError) as error:
            self.say(f"  cannot be installed: {error}")
            return Measured(side.label, problem=f"cannot be installed: {error}", exit_code=TfmcertError.exit_code)
        if isinstance(side, Checkpoint):
            job = job.model_copy(update={"weights": side.weights})
        key = (
            environment.overlay.folder,
            job.model_dump(),
            ":" in job.model and _working_folder(environment, job),
            repeat,
        )
        with cache.held(cache.location("runs", key)) as folder:
            if self.fresh:
                cache.emptied(folder)
            (folder / JOB).write_text(job.model_dump_json(), encoding="utf-8")
            return self._measured(side, environment, job, folder)

    def _measured(self, side: Side, environment: Environment, job: Job, folder: Path) -> Measured:
        command: list[str | Path] = [environment.overlay.python, "-P", "-u", "-m", f"{__package__}.inside", folder]
        try:
            follow(command, _working_folder(environment, job), lambda line: self.say(f"  {line}"), self.timeout)
        except UnavailableError as error:
            return Measured(side.label, problem=f"could not be run: {error}", exit_code=error.exit_code)
        witness = Witness.read(folder)
        if witness.error or not witness.modules:
            problem = f"could not be run: {witness.error or 'its process ended early'}"
            return Measured(side.label, problem=problem, exit_code=witness.exit_code or TfmcertError.exit_code)
        run = read_run(folder / RUN)
        if cause := doubt(side, environment, witness, [r for part in run for r in part.records if r]):
            (folder / WITNESS).unlink()  # Its records are not to be reused.
            return Measured(side.label, problem=f"is not what ran: {cause}", exit_code=TfmcertError.exit_code)
        return Measured(side.label, run, exit_code=witness.exit_code, installed=environment.added)


def _working_folder(environment: Environment, job: Job) -> Path:
    """A model that lives in a checkout reads that side's files by their relative paths, and not the user's."""
    module, is_import, _ = job.model.partition(":")
    lives_there = is_import and environment.folders and environment.provides(module)
    return environment.folders[-1] if lives_there else Path.cwd()
