"""The environment in which one side runs: its own code as a wheel, and what it needs that the user lacks."""

import os
import re
import shutil
import site
import sys
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

from build import BuildBackendException, BuildException, ProjectBuilder, check_dependency
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tfmcert.compare import cache
from tfmcert.compare.programs import call
from tfmcert.compare.sides import Checkout, Checkpoint, Release, Revision, Side
from tfmcert.compare.snapshots import gaps, snapshot
from tfmcert.errors import UnavailableError
from tfmcert.models.registry import REFUSED_RELEASES

REQUIREMENTS = "requirements.txt"


@dataclass(frozen=True)
class Overlay:
    """A virtual environment over the user's own: it sees their packages, and pip writes only into it."""

    folder: Path

    @classmethod
    def create(cls, folder: Path, code: Sequence[Path] = ()) -> "Overlay":
        """Imports look at what is installed here, then in `code`, then at the user's packages."""
        venv.create(folder, symlinks=os.name != "nt")
        overlay = cls(folder)
        # Paths are written as literals, since a line of this file that starts with `import` is run.
        lines = [f"import sys; sys.path.append({str(path)!a})" for path in (*code, *_python_path())]
        lines += [f"import site; site.addsitedir({str(path)!a})" for path in _site_folders()]
        (overlay.packages / "tfmcert-overlay.pth").write_text("\n".join(lines) + "\n")
        for settings in Path(sys.prefix).glob("pip.[ci]*"):  # The user's environment may name its own index.
            shutil.copy(settings, folder)
        return overlay

    @property
    def packages(self) -> Path:
        return self._path("purelib")

    @property
    def python(self) -> Path:
        return self._path("scripts") / "python"

    def _path(self, name: str) -> Path:
        return Path(sysconfig.get_path(name, "venv", {"base": str(self.folder)}))

    def call(
        self, cmd: Sequence[str | Path], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None
    ) -> None:
        """Run a program with this environment's own tools first on the path. `build` names the arguments."""
        path = os.pathsep.join([str(self._path("scripts")), *os.get_exec_path()])
        call(cmd, cwd, {"PATH": path, **(extra_environ or {})})

    def install(self, *arguments: str | Path, cwd: str | None = None) -> None:
        options = "--no-user", "--disable-pip-version-check"
        self.call([self.python, "-P", "-m", "pip", "install", *options, *arguments], cwd)

    def provide(self, requirements: Iterable[str], beside: Iterable[str] = ()) -> None:
        """Install what the user's environment does not already satisfy, without replacing those `beside` them."""
        needed = sorted(requirements)
        if any(unmet for requirement in needed for unmet in check_dependency(requirement)):
            self.install("--", *needed, *beside)


def underlying() -> dict[str, list[str]]:
    """What every overlay inherits, for the cache's keys. A package's version is in the name of its metadata."""
    folders = [*_python_path(), *_site_folders()]
    contents = {str(f): sorted(path.name for path in f.glob("*.*-info")) for f in folders}
    return contents | {"order": [str(folder) for folder in folders], "python": [sys.executable, sys.version]}


def _python_path() -> list[Path]:
    return [Path(entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _site_folders() -> list[Path]:
    """In the order in which this interpreter searches them."""
    folders = {*site.getsitepackages(), site.getusersitepackages()}
    return [Path(entry) for entry in dict.fromkeys(sys.path) if entry in folders]


def fetched(requirement: str) -> Path:
    """The wheel of a release. The index is asked again unless the requirement pins one version."""

    def fetch(folder: Path) -> None:
        options = "--no-deps", "--disable-pip-version-check", "--wheel-dir", folder
        call([sys.executable, "-P", "-m", "pip", "wheel", *options, "--", requirement])

    if _is_pinned(requirement):
        sources = [os.environ.get(f"PIP_{name}") for name in ("INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS")]
        return _wheel_in(cache.made_once("wheels", [requirement, sources, sys.version], fetch))
    with tempfile.TemporaryDirectory() as scratch:
        fetch(Path(scratch))
        wheel = _wheel_in(Path(scratch))
        kept = cache.made_once(
            "wheels", cache.file_digest(wheel), lambda folder: (folder / wheel.name).write_bytes(wheel.read_bytes())
        )
        return _wheel_in(kept)


def parsed(requirement: str) -> Requirement | None:
    """None for the path of an archive."""
    try:
        return Requirement(requirement)
    except InvalidRequirement:
        return None


def _is_pinned(requirement: str) -> bool:
    """To one version, or in a URL to one commit or digest."""
    if re.search(r"://.*(@[0-9a-f]{40}\b|#sha256=)", requirement):
        return True
    asked = parsed(requirement)
    return bool(asked and any(part.operator in ("==", "===") and "*" not in part.version for part in asked.specifier))


def _wheel_in(folder: Path) -> Path:
    for wheel in folder.glob("*.whl"):
        return wheel
    raise UnavailableError("pip found nothing to install for this platform")


def is_packaged(folder: Path) -> bool:
    """A pyproject.toml that only configures tools does not make a package."""
    project = folder / "pyproject.toml"
    try:
        tables = tomllib.loads(project.read_text(encoding="utf-8")) if project.is_file() else {}
    except ValueError as error:
        raise UnavailableError(f"its pyproject.toml cannot be read: {error}") from error
    return (folder / "setup.py").is_file() or "project" in tables or "build-system" in tables


def built(project: Path) -> Path:
    """The wheel of a snapshot. An isolated build would fetch tools that the user has, and torch if it is one."""

    def build(folder: Path) -> None:
        try:
            tools = ProjectBuilder(project).build_system_requires
            overlay = _with_tools(tools)
            if more := ProjectBuilder(project, str(overlay.python), overlay.call).get_requires_for_build("wheel"):
                overlay = _with_tools(tools | more)
            ProjectBuilder(project, str(overlay.python), overlay.call).build("wheel", folder)
        except (BuildBackendException, BuildException, InvalidRequirement) as error:
            cause = getattr(error, "exception", error)
            raise UnavailableError(f"it does not build: {cause}".splitlines()[0]) from error

    return _wheel_in(cache.made_once("wheels", [project, underlying()], build))


def _with_tools(tools: set[str]) -> Overlay:
    key = sorted(tools), underlying()
    return Overlay(cache.made_once("builders", key, lambda folder: Overlay.create(folder).provide(tools)))


def distribution_in(wheel: Path) -> metadata.Distribution:
    folders = zipfile.Path(wheel).iterdir()
    return metadata.PathDistribution(next(folder for folder in folders if folder.name.endswith(".dist-info")))


@dataclass(frozen=True)
class Environment:
    overlay: Overlay
    distribution: metadata.Distribution | None = None
    """The side's own package, unless it is a plain folder or a checkpoint."""
    folders: Sequence[Path] = ()
    """The folders of its snapshot that are on the import path, with the top one last."""

    @property
    def gaps(self) -> list[str]:
        return list(gaps(self.folders[-1])) if self.folders else []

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


def requirements_differ(sides: Sequence[Side]) -> bool:
    """Whether the folders and commits among `sides` ask for different packages in their requirement files."""
    contents = set()
    for side in sides:
        if isinstance(side, Checkout | Revision):
            with suppress(UnavailableError, OSError):  # Measuring that side will say why it cannot be had.
                project = snapshot(side)
                files = sorted([*project.glob("requirements*.txt"), *project.glob("requirements/*.txt")])
                contents.add(tuple(line for file in files for line in _requirement_lines(file)))
    return len(contents) > 1


def _requirement_lines(file: Path) -> list[str]:
    lines = file.read_text(encoding="utf-8-sig", errors="replace").replace("\\\n", " ").splitlines()
    return [text for line in lines if (text := re.sub(r"(^|\s)#.*", "", line).strip())]


def environment_for(side: Side, *, own_requirements: bool = False) -> Environment:
    """Install the side unless it is in the cache. Raises UnavailableError if it cannot be installed."""
    if isinstance(side, Checkpoint):
        return _prepared(None, [])
    if isinstance(side, Release):
        asked = parsed(side.requirement)
        return _prepared(fetched(side.requirement), [], asked.extras if asked else ())
    project = snapshot(side)
    if not project.is_dir():
        raise UnavailableError(f"the commit has no folder {project.name}")
    folders = [folder for folder in (project / "src", project) if folder.is_dir()]
    listed = project / REQUIREMENTS if own_requirements and (project / REQUIREMENTS).is_file() else None
    return _prepared(built(project) if is_packaged(project) else None, folders, listed=listed)


def _prepared(
    wheel: Path | None, folders: list[Path], extras: Iterable[str] = (), listed: Path | None = None
) -> Environment:
    distribution = distribution_in(wheel) if wheel else None
    _refuse_releases({distribution.name: distribution.version} if distribution else {})
    needed = _dependencies(distribution, extras) if distribution else []
    # The user's copy of the side, or of a dependency that is given by a URL, may bear the same version and be other
    # code. Pip would be content with it.
    asked = [*needed, *(_requirement_lines(listed) if listed else ())]
    linked = [fetched(line) for line in asked if "://" in line and not line.startswith("-")]
    wheels = list(dict.fromkeys(filter(None, [wheel, *linked])))

    def install(folder: Path) -> None:
        overlay = Overlay.create(folder, folders)
        if listed:
            overlay.install("--requirement", listed, cwd=str(listed.parent))
        if wheels:
            overlay.install("--no-deps", "--no-index", "--ignore-installed", *wheels)
            kept = list(map(distribution_in, wheels))
            further = [line for other in kept[bool(wheel) :] for line in _dependencies(other, ())]
            overlay.provide(needed + further, [f"{each.name}=={each.version}" for each in kept])

    key = wheels, folders, sorted(extras), listed, underlying()
    environment = Environment(Overlay(cache.made_once("environments", key, install)), distribution, folders)
    _refuse_releases(environment.added)
    for name, (_, reason) in REFUSED_RELEASES.items():
        if environment.provides(name) and name not in set(map(canonicalize_name, environment.added)):
            raise UnavailableError(f"its copy of {name} states no version, and {reason}")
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


def _refuse_releases(versions: dict[str, str]) -> None:
    for name, version in versions.items():
        if (rule := REFUSED_RELEASES.get(canonicalize_name(name))) and version not in rule[0]:
            raise UnavailableError(f"it has {name} {version}; {rule[1]}")
