"""A side's own code as a wheel, fetched or built without its dependencies."""

import os
import sys
import tempfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from build import BuildBackendException, BuildException, ProjectBuilder
from packaging.requirements import InvalidRequirement, Requirement

from tfmcert.errors import UnavailableError
from tfmcert.runs.releases import cache
from tfmcert.runs.releases.overlays import Overlay, underlying
from tfmcert.runs.releases.programs import call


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
