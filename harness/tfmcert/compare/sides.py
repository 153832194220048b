"""What one side of a comparison names: a release, a checkout, a commit or a checkpoint."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from tfmcert.compare.repository import Commit, Repository, repository_of
from tfmcert.errors import InputError

FORMS = "give a requirement such as tabicl==2.1.1, a checkout's folder, CHECKOUT@REF, or a checkpoint"
ARCHIVES = (".whl", ".tar.gz")


@dataclass(frozen=True)
class Release:
    label: str
    requirement: str
    """What pip is asked for: a requirement, or the path of a wheel or a source archive."""


@dataclass(frozen=True)
class Checkout:
    """A folder as it is now, with its uncommitted edits."""

    label: str
    folder: Path
    repository: Repository | None


@dataclass(frozen=True)
class Revision:
    label: str
    repository: Repository
    commit: Commit


@dataclass(frozen=True)
class Checkpoint:
    """Other weights for the code that is installed."""

    label: str
    weights: str


Side = Release | Checkout | Revision | Checkpoint


def parse_side(text: str) -> Side:
    """A path that exists comes first, since a folder's name may hold an `@` or look like a requirement."""
    if not text.strip():
        raise InputError(f"a side is empty; {FORMS}")
    if path := _existing(text):
        if path.is_file():
            return Release(text, str(path)) if path.name.endswith(ARCHIVES) else Checkpoint(text, str(path))
        return Checkout(text, path, repository_of(path)) if _holds_code(path) else Checkpoint(text, str(path))
    if _is_requirement(text):
        return Release(text, text)
    for at in reversed([match.start() for match in re.finditer("@", text)]):
        if folder := _existing(text[:at]):
            repository = Repository.around(folder)
            return Revision(text, repository, repository.commit(text[at + 1 :]))

    from tfmcert.models.weights import is_keyword

    if is_keyword(text):
        return Checkpoint(text, text)
    raise InputError(f"{text!r} is neither a path that exists nor a requirement with a version; {FORMS}")


def _existing(text: str) -> Path | None:
    try:
        path = Path(text).expanduser().absolute()
        # A checkpoint in the hub's cache is a link whose name matters.
        return path.resolve() if path.is_dir() else path if path.exists() else None
    except (OSError, RuntimeError):
        return None


def _holds_code(folder: Path) -> bool:
    """A checkpoint can be a folder too, as TabFM's is."""
    return (folder / "pyproject.toml").exists() or any(folder.rglob("*.py"))


def _is_requirement(text: str) -> bool:
    """A bare name does not count: a mistyped folder would install, and run, a stranger's package."""
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return False
    return bool(requirement.specifier) or "://" in (requirement.url or "")
