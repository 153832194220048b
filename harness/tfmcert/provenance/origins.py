"""Where a module comes from: an installed distribution, or loose files such as a checkout."""

import json
import re
import subprocess
import sys
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.utils import canonicalize_name

from tfmcert.provenance import UNKNOWN


@dataclass(frozen=True)
class Origin:
    """A package or a lone module, as the import system finds it."""

    module: str
    file: Path
    """The module itself, or the package's `__init__`."""

    @property
    def path(self) -> Path:
        return self.file.parent if self.file.stem == "__init__" else self.file

    @property
    def root(self) -> Path:
        """The entry of the import path under which it lies."""
        return self.path.parents[self.module.count(".")]

    @property
    def installer(self) -> metadata.Distribution | None:
        """The distribution that installed these very files. A checkout that shadows one has none."""
        return _installer(self.root, self.file.relative_to(self.root).as_posix())


def origin_of(name: str) -> Origin | None:
    """The outermost part of `name` that has a file, so that a namespace package is looked into."""
    for module in accumulate(name.split("."), "{}.{}".format):
        try:
            spec = None if module in sys.modules else util.find_spec(module)
        except (ImportError, ValueError):
            return None
        file = spec.origin if spec and spec.has_location else getattr(sys.modules.get(module), "__file__", None)
        if file and Path(file).is_file():
            return Origin(module, Path(file).absolute())
    return None


@cache
def _installer(root: Path, file: str) -> metadata.Distribution | None:
    likely = metadata.distributions(name=file.partition("/")[0].removesuffix(".py"), path=[str(root)])
    for candidates in (likely, metadata.distributions(path=[str(root)])):
        for distribution in candidates:
            if f"\n{file}," in "\n" + (distribution.read_text("RECORD") or ""):
                return distribution
    return None


def origins_of(name: str) -> list[Origin]:
    """What importing the modules of the distribution `name` would really load."""
    namesake, modules = name.replace("-", "_"), set[str]()
    with suppress(metadata.PackageNotFoundError):
        distribution = metadata.distribution(name)
        record = distribution.read_text("RECORD") or ""
        listed = set(re.findall(r"^([A-Za-z][\w/]*?)(?:/__init__)?\.py,", record, re.MULTILINE))
        modules = {next(filter(listed.__contains__, accumulate(path.split("/"), "{}/{}".format))) for path in listed}
        modules = {path.replace("/", ".") for path in modules}
        modules = modules or set((distribution.read_text("top_level.txt") or "").split()) or _linked(distribution)
    # Some wheels also install a `tests` or `examples`, which the user's own folder of that name would shadow.
    modules = {namesake} if namesake in modules or not modules else modules - {"tests", "test", "examples", "docs"}
    return list(dict.fromkeys(origin for module in sorted(modules) if (origin := origin_of(module))))


def _direct_url(distribution: metadata.Distribution) -> dict[str, Any]:
    return dict(json.loads(distribution.read_text("direct_url.json") or "{}"))


def _editable_project(distribution: metadata.Distribution) -> Path | None:
    link = _direct_url(distribution)
    return Path(url2pathname(urlsplit(link["url"]).path)) if link.get("dir_info", {}).get("editable") else None


def _linked(distribution: metadata.Distribution) -> set[str]:
    """An editable install may list none of its files, so its project's folder is searched."""
    project = _editable_project(distribution)
    inits = [*project.glob("*/__init__.py"), *project.glob("src/*/__init__.py")] if project else []
    return {init.parent.name for init in inits}


def version_of(name: str) -> str | None:
    """The release of `name` that would run: UNKNOWN if its files do not say, and None if it is absent."""
    origins = origins_of(name)
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        distribution = None
    if not origins:
        return distribution.version if distribution else None
    origin = origins[0]
    if installer := origin.installer:
        return installer.version
    if declared := _declared_version(name, origin):
        return declared
    if distribution:
        beside = Path(str(distribution.locate_file(""))).absolute() == origin.root
        project = _editable_project(distribution)
        if beside or (project and origin.path.resolve().is_relative_to(project.resolve())):
            return distribution.version
    return UNKNOWN


def _declared_version(name: str, origin: Origin) -> str | None:
    """What a checkout says of itself. An editable install's metadata goes stale when it moves to another commit."""
    for folder in (origin.root, origin.root.parent):
        with suppress(OSError, ValueError):
            project = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8")).get("project", {})
            if canonicalize_name(project.get("name", "")) == canonicalize_name(name) and "version" in project:
                return str(project["version"])
    for file in (origin.file, *(origin.path / f"{stem}.py" for stem in ("__about__", "_version", "version"))):
        with suppress(OSError, ValueError):
            text = file.read_text(encoding="utf-8")
            if literal := re.search(r"""^__version__\b[^"'\n(]*=\s*["'](\d[^"']*)["']""", text, re.MULTILINE):
                return literal[1]
    return None


def commit_of(origin: Origin) -> str | None:
    """The git commit that the files are of, where there is one."""
    if installer := origin.installer:
        return _direct_url(installer).get("vcs_info", {}).get("commit_id")
    if not any((folder / ".git").exists() for folder in origin.file.resolve().parents):
        return None

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *arguments]
        return subprocess.run(command, cwd=origin.file.parent, capture_output=True, text=True, check=True).stdout

    try:
        if not git("ls-files", "--", origin.file.name):  # It merely lies inside somebody's repository.
            return None
        own = [str(origin.path.resolve())]
        edited = [line for line in git("status", "--porcelain", "--", *own).splitlines() if "__pycache__" not in line]
        return git("rev-parse", "HEAD").strip() + (" with changes" if edited else "")
    except (OSError, subprocess.CalledProcessError):
        return UNKNOWN
