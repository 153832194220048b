"""The environment in which one side runs."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tfmcert.errors import UnavailableError
from tfmcert.runs.releases import cache, wheels
from tfmcert.runs.releases.overlays import Overlay, underlying
from tfmcert.runs.releases.sides import Checkpoint, Release, Side
from tfmcert.runs.releases.snapshots import snapshot

WITHOUT_TELEMETRY = SpecifierSet(">=8.1.0.dev0", prereleases=True)
TELEMETRY = "tabpfn before 8.1 sends telemetry, so tfmcert does not run it"


@dataclass(frozen=True)
class Environment:
    overlay: Overlay
    distribution: metadata.Distribution | None = None
    """The side's own package, unless it is a plain folder or a checkpoint."""
    folders: Sequence[Path] = ()
    """The folders of its snapshot that are on the import path, with the top one last."""

    def holds(self, file: Path) -> bool:
        return any(file.is_relative_to(folder) for folder in (self.overlay.folder, *self.folders))

    def provides(self, module: str) -> bool:
        """Whether the side has code for this dotted name."""
        parts = module.split(".")
        if parts[0] in sys.stdlib_module_names:
            return False
        names = "/".join(parts) + ".py", "/".join(parts) + "/__init__.py"
        in_folders = any((folder / name).is_file() for folder in self.folders for name in names)
        return in_folders or any(name in self._installed for name in names)

    @cached_property
    def _installed(self) -> set[str]:
        return {str(file) for file in (self.distribution.files or ())} if self.distribution else set()

    @property
    def added(self) -> dict[str, str]:
        """The versions of the packages that were installed for this side."""
        return {found.name: found.version for found in metadata.distributions(path=[str(self.overlay.packages)])}


def environment_for(side: Side) -> Environment:
    """Install the side unless it is in the cache. Raises UnavailableError if it cannot be installed."""
    if isinstance(side, Checkpoint):
        return _prepared(None, [])
    if isinstance(side, Release):
        asked = wheels.parsed(side.requirement)
        return _prepared(wheels.fetched(side.requirement), [], asked.extras if asked else ())
    project = snapshot(side)
    if not project.is_dir():
        raise UnavailableError(f"the commit has no folder {project.name}")
    folders = [folder for folder in (project / "src", project) if folder.is_dir()]
    return _prepared(wheels.built(project) if wheels.is_packaged(project) else None, folders)


def _prepared(wheel: Path | None, folders: list[Path], extras: Iterable[str] = ()) -> Environment:
    distribution = wheels.distribution_in(wheel) if wheel else None
    _refuse_telemetry({distribution.name: distribution.version} if distribution else {})

    def install(folder: Path) -> None:
        overlay = Overlay.create(folder, folders)
        if wheel and distribution:
            # The user's copy may bear the same version and be other code, such as an editable checkout.
            overlay.install("--no-deps", "--no-index", "--ignore-installed", wheel)
            overlay.provide(_dependencies(distribution, extras), [f"{distribution.name}=={distribution.version}"])

    key = wheel, folders, sorted(extras), underlying()
    environment = Environment(Overlay(cache.made_once("environments", key, install)), distribution, folders)
    _refuse_telemetry(environment.added)
    if environment.provides("tabpfn") and "tabpfn" not in map(str.lower, environment.added):
        raise UnavailableError(f"its copy of tabpfn states no version, and {TELEMETRY}")
    return environment


def _dependencies(distribution: metadata.Distribution, extras: Iterable[str]) -> list[str]:
    """Those that apply here. A package's request for its own extras is followed, and not passed on."""
    needed, chosen = [], {"", *extras}
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in chosen):
            if canonicalize_name(requirement.name) != canonicalize_name(distribution.name):
                requirement.marker = None
                needed.append(str(requirement))
            elif not requirement.extras <= chosen:
                return _dependencies(distribution, chosen | requirement.extras)
    return needed


def _refuse_telemetry(versions: dict[str, str]) -> None:
    for name, version in versions.items():
        if canonicalize_name(name) == "tabpfn" and version not in WITHOUT_TELEMETRY:
            raise UnavailableError(f"it has tabpfn {version}; {TELEMETRY}")
