"""The code that a result depends on: digests of the model's own, and the releases of what that imports."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tfmcert.provenance import UNKNOWN
from tfmcert.provenance.origins import Origin, commit_of, origin_of, origins_of, version_of

OWN = ("tfmcert", "tfmcert_controls", "tfmcert_suites")
NUMERICS = ("torch", "numpy", "scikit-learn")
"""Every measurement runs on these, on their own dependencies, and on pandas."""
LARGE_FILE = 16 * 2**20
"""A data file over this size enters a digest by its size and date."""

_FIRST_SEEN: dict[Path, str] = {}
_FOLLOWED: dict[str, str] = {}


@dataclass
class Code:
    packages: dict[str, str] = field(default_factory=dict)
    """Versions by distribution, and `MODULE source`, `MODULE files` and `MODULE commit`. Any may be UNKNOWN."""
    dependencies: dict[str, str] = field(default_factory=dict)
    """The version of every other distribution that those require or import."""


def describe(modules: Iterable[str] = (), distributions: Iterable[str] = ()) -> Code:
    """Follow the imports of `modules` and the requirements of `distributions`, as they would resolve now."""
    walk = _Walk()
    own = [origin for name in OWN if (origin := origin_of(name))]
    walk.code.packages |= {name: version_of(name) or UNKNOWN for name in ("tfmcert", *NUMERICS)}
    walk.code.packages["tfmcert source"] = _as_imported(own[0].path, _digest([f for o in own for f in _files(o)]))
    walk.note_commit(own[0])
    for name in (*NUMERICS, "pandas"):
        walk.require(name)
    for name in distributions:
        walk.code.packages[name] = version_of(name) or UNKNOWN
        for origin in origins_of(name):
            walk.read(origin, follow=not origin.installer)
        walk.require(name)
    for name in modules:
        if name.partition(".")[0] in (*OWN, *sys.stdlib_module_names):
            continue
        if not (origin := origin_of(name)):  # It was typed into an interpreter.
            walk.code.packages[f"{name} source"] = UNKNOWN
        elif not origin.installer or (installed := origin.installer.name) not in (*NUMERICS, "pandas"):
            walk.read(origin, follow=True)
            if origin.installer:
                walk.code.packages[installed] = origin.installer.version
                walk.require(installed)
    named = set(map(canonicalize_name, walk.code.packages))
    return Code(walk.code.packages, {k: v for k, v in sorted(walk.code.dependencies.items()) if k not in named})


def modules_of(*objects: object) -> list[str]:
    """Where the objects, or their classes and those classes' bases, are defined."""
    kinds = (kind for one in objects for kind in (one if isinstance(one, type) else type(one)).__mro__)
    names = (getattr(one, "__module__", None) for one in (*objects, *kinds))
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def followed_modules() -> dict[str, str]:
    """The file of each module that `describe` has read. This process need not have imported it."""
    return dict(_FOLLOWED)


class _Walk:
    def __init__(self) -> None:
        self.code = Code()
        self._read: set[Origin] = set()

    def read(self, origin: Origin, *, follow: bool) -> None:
        """In a checkout the code changes while the version does not, so its files are digested."""
        if origin in self._read or origin.module in OWN:
            return
        self._read.add(origin)
        _FOLLOWED[origin.module] = str(origin.file)
        files = _files(origin)
        sources, others = [f for f in files if f.suffix == ".py"], [f for f in files if f.suffix != ".py"]
        self.code.packages[f"{origin.module} source"] = _as_imported(origin.path, _digest(sources))
        if others:
            self.code.packages[f"{origin.module} files"] = _digest(others)
        self.note_commit(origin)
        for name in sorted({name for file in sources if follow for name in _imports(file, origin.root)}):
            if name.partition(".")[0] not in (*OWN, *sys.stdlib_module_names) and (imported := origin_of(name)):
                if imported.installer:
                    self.require(imported.installer.name)
                else:
                    self.read(imported, follow=True)

    def note_commit(self, origin: Origin) -> None:
        if commit := commit_of(origin):
            self.code.packages[f"{origin.module} commit"] = commit

    def require(self, name: str) -> None:
        if (key := canonicalize_name(name)) in self.code.dependencies or key == "tfmcert":
            return
        version, loose, required = _facts(name, tuple(sys.path))
        if version:
            self.code.dependencies[key] = version
            for origin in loose:
                self.read(origin, follow=True)
            for other in required:
                self.require(other)


@cache
def _facts(name: str, import_path: tuple[str, ...]) -> tuple[str | None, list[Origin], list[str]]:
    """A distribution's version, those of its modules that are not as installed, and what it requires."""
    required = []
    with suppress(metadata.PackageNotFoundError):
        for line in metadata.requires(name) or ():
            with suppress(InvalidRequirement):
                requirement = Requirement(line)
                if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                    required.append(requirement.name)
    return version_of(name), [origin for origin in origins_of(name) if not origin.installer], required


def _files(origin: Origin) -> list[Path]:
    if origin.path.is_file():
        return [origin.path]
    files, seen = [], set[Path]()
    for folder, subfolders, names in os.walk(origin.path, followlinks=True):
        is_new = (real := Path(folder).resolve()) not in seen  # A link may lead in a circle.
        seen.add(real)
        subfolders[:] = sorted(filter(_counts, subfolders)) if is_new else []
        files += [Path(folder, name) for name in names if is_new and _counts(name)]
    return sorted(file for file in files if file.is_file())


def _counts(name: str) -> bool:
    return not name.startswith(".") and name not in ("__pycache__", "py.typed")


def _digest(files: list[Path]) -> str:
    """Of the contents in order, which is how records of format 1 digest a source too."""
    digest = hashlib.sha256()
    try:
        for file in files:
            status = file.stat()
            digest.update(
                file.read_bytes() if status.st_size <= LARGE_FILE else f"{status.st_size} {status.st_mtime_ns}".encode()
            )
    except OSError:
        return UNKNOWN
    return digest.hexdigest()[:12]


def _as_imported(path: Path, digest: str) -> str:
    """A process that has imported a module goes on running it after an edit, so the disk no longer tells."""
    return digest if _FIRST_SEEN.setdefault(path, digest) == digest else UNKNOWN


def _imports(file: Path, root: Path) -> list[str]:
    """By their absolute names: a relative import can reach a neighbour in a folder that is no package."""
    package = ".".join(file.relative_to(root).parent.parts)
    try:
        return [util.resolve_name(name, package) for name in _imports_in(file.read_bytes()) if _reaches(name, package)]
    except (OSError, SyntaxError, ValueError):  # Python could not import it either.
        return []


def _reaches(name: str, package: str) -> bool:
    return len(name) - len(name.lstrip(".")) <= (len(package.split(".")) if package else 0)


@lru_cache(maxsize=4096)
def _imports_in(source: bytes) -> list[str]:
    return [name for node in ast.walk(ast.parse(source)) for name in _imported_by(node)]


def _imported_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ("." * node.level + ".".join(filter(None, [node.module, alias.name])) for alias in node.names)
