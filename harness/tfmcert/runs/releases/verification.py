"""Whether a side's records are of the code that the side names."""

from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tfmcert.measure.record import Record
from tfmcert.provenance.code import OWN
from tfmcert.runs.releases.environments import Environment
from tfmcert.runs.releases.jobs import Witness
from tfmcert.runs.releases.sides import Checkpoint, Revision, Side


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
