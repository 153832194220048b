"""Measuring one side in a process and an environment of its own, and making sure that its code is what ran."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.utils import canonicalize_name, canonicalize_version

from tfmcert.compare import cache
from tfmcert.compare.environments import Environment, environment_for, requirements_differ
from tfmcert.compare.jobs import JOB, RECEIPT, Job, Receipt
from tfmcert.compare.programs import Interpreter, ProgramError, Say
from tfmcert.compare.sides import Checkpoint, Revision, Side
from tfmcert.errors import TfmcertError, UnavailableError
from tfmcert.measure.record import Inputs
from tfmcert.measure.setting import Baselines, SettingRun
from tfmcert.provenance.code import OWN
from tfmcert.store.folder import read_run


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
    side: Side | None = None
    interpreter: Interpreter | None = None
    """Both are there whenever there is a run."""
    task: str | None = None
    """The model's, if it can have only one."""

    @property
    def baselines(self) -> Baselines:
        return {(part.setting.model, part.setting.dataset): part.records for part in self.run}

    @property
    def inputs(self) -> list[Inputs]:
        return [record.inputs for part in self.run for record in part.records if record and record.inputs]


@dataclass(frozen=True)
class Measurer:
    say: Say = lambda _: None
    fresh: bool = False
    """Whether to measure again what the cache holds."""
    timeout: float | None = None
    """Seconds for one side's measurements."""
    own_requirements: bool = False
    """Whether each folder or commit is given what its own requirements.txt asks for."""

    def among(self, sides: Sequence[Side]) -> "Measurer":
        """Sides that all have the same requirements.txt run on the user's packages, whatever it pins."""
        return replace(self, own_requirements=requirements_differ(sides))

    def __call__(self, side: Side, job: Job, *, repeat: int = 0) -> Measured:
        """Each `repeat` of a side is measured apart from the others."""
        self.say(f"{side.label}:")
        try:
            environment = environment_for(side, own_requirements=self.own_requirements)
        except (UnavailableError, OSError) as error:
            self._say(f"cannot be installed: {error}")
            return Measured(side.label, problem=f"cannot be installed: {error}", exit_code=TfmcertError.exit_code)
        for gap in environment.gaps:
            self._say(f"warning: {gap}")
        if isinstance(side, Checkpoint):
            job = job.model_copy(update={"weights": side.weights})
        interpreter = Interpreter(environment.overlay.python, _working_folder(environment, job))
        # The key only keeps runs apart. Each record's provenance decides whether it is reused.
        asked = job.model_dump(exclude={"earlier", "sides_left"})
        folder = cache.location("runs", [environment.overlay.folder, asked, repeat])
        with cache.held(folder):
            if self.fresh:
                cache.discard(folder)
            receipt = self._run(interpreter, job, folder)
            if receipt.error:
                problem = f"could not be run: {receipt.error}"
                return Measured(side.label, problem=problem, exit_code=receipt.exit_code, task=receipt.task)
            run, installed = read_run(folder), environment.added
            measured = Measured(side.label, run, None, receipt.exit_code, installed, side, interpreter, receipt.task)
            if cause := _other_code(side, environment, receipt, measured.inputs):
                cache.discard(folder)
                return Measured(side.label, problem=f"is not what ran: {cause}", exit_code=TfmcertError.exit_code)
            return measured

    def _run(self, interpreter: Interpreter, job: Job, folder: Path) -> Receipt:
        with TemporaryDirectory(prefix="tfmcert-") as scratch:
            desk = Path(scratch)
            (desk / JOB).write_text(job.model_dump_json(), encoding="utf-8")
            try:
                interpreter.run(f"{__package__}.inside", desk, folder, say=self._say, timeout=self.timeout)
                return Receipt.model_validate_json((desk / RECEIPT).read_bytes())
            except ProgramError as error:
                return Receipt(error=str(error), exit_code=error.exit_code)
            except FileNotFoundError:
                return Receipt(error="its process ended early", exit_code=TfmcertError.exit_code)
            finally:
                cache.seal(folder)  # After an interruption too: a record is written whole or not at all.

    def _say(self, line: str) -> None:
        self.say(f"  {line}")


def _working_folder(environment: Environment, job: Job) -> Path:
    """A model that lives in a checkout reads that side's files by their relative paths, and not the user's."""
    module, is_import, _ = job.model.partition(":")
    lives_there = is_import and environment.folders and environment.provides(module)
    return environment.folders[-1] if lives_there else Path.cwd()


def _other_code(side: Side, environment: Environment, receipt: Receipt, inputs: list[Inputs]) -> str | None:
    """Why other code than the side's may have given the records that have these inputs, if it may."""
    if not inputs:
        return None
    if isinstance(side, Checkpoint):
        unused = any(each.weights.kind == "none" for each in inputs)
        return "the model is a bare estimator, which takes no checkpoint" if unused else None
    files = {name: Path(file).resolve() for name, file in receipt.modules.items() if name.split(".")[0] not in OWN}
    # An editable install, or the working folder, can supply a module that an older commit does not have.
    working_tree = set(side.repository.tracked()) if isinstance(side, Revision) else set()
    for name, file in files.items():
        if not environment.holds(file) and environment.provides(name):
            return f"{name} was imported from {file}, and not from this side"
        if file in working_tree:
            return f"it has no module {name}, which came from {file}; one for all sides to share must be untracked"
    own = environment.distribution
    releases = {
        version
        for each in inputs
        for name, version in (each.dependencies | each.packages).items()
        if own and canonicalize_name(name) == canonicalize_name(own.name)
    }
    if not releases and not any(environment.holds(file) and environment.provides(name) for name, file in files.items()):
        return "the model ran without importing any of this side's code"
    for version in releases:
        if own and canonicalize_version(version) != canonicalize_version(own.version):
            return f"its records are of {own.name} {version}, and not {own.version}"
    return None
