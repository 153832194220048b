"""A user's git repository, which is only ever read."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tfmcert.compare.programs import ProgramError, call
from tfmcert.errors import InputError

SUBMODULE_MODE = "160000"


def git(folder: Path, *arguments: str | Path) -> str:
    return call(["git", "-C", folder, "-c", f"core.hooksPath={os.devnull}", *arguments]).removesuffix("\n")


def _entries(listing: str) -> list[str]:
    return listing.split("\0")[:-1]


@dataclass(frozen=True)
class Commit:
    hash: str
    subject: str

    @property
    def short(self) -> str:
        return self.hash[:10]

    def __str__(self) -> str:
        return f"{self.short} {self.subject}"


@dataclass(frozen=True)
class Repository:
    top: Path
    """The top of its working tree, or the repository itself if it is bare."""
    prefix: Path
    """The way from there to the folder that the user named."""

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        try:
            if git(folder, "rev-parse", "--is-inside-work-tree") == "false":
                return cls(Path(git(folder, "rev-parse", "--absolute-git-dir")), Path())
            top = Path(git(folder, "rev-parse", "--show-toplevel"))
        except ProgramError as error:
            raise InputError(f"{folder} cannot be read as a git repository ({error})") from error
        return cls(top, folder.resolve().relative_to(top.resolve()))

    def commit(self, ref: str) -> Commit:
        try:
            name = git(self.top, "rev-parse", "--verify", "--end-of-options", ref)
            full = git(self.top, "rev-parse", "--verify", "--end-of-options", name + "^{commit}")
        except ProgramError as error:
            shallow = git(self.top, "rev-parse", "--is-shallow-repository") == "true"
            fix = "it is a shallow clone, so try git fetch --unshallow" if shallow else "give a tag, branch or hash"
            raise InputError(f"{self.top} has no commit {ref!r}; {fix}") from error
        if full.startswith("^"):
            raise InputError(f"{ref!r} is not one commit; give a tag, branch or hash")
        return Commit(full, git(self.top, "log", "-1", "--no-show-signature", "--format=%s", full, "--"))

    def is_ancestor(self, older: Commit, newer: Commit) -> bool:
        return not git(self.top, "rev-list", "-1", older.hash, "--not", newer.hash, "--")

    def tracked(self) -> list[Path]:
        """The files that git follows below the named folder, as they lie in the working tree."""
        folder = self.top / self.prefix
        return [folder / name for name in _entries(git(folder, "ls-files", "-z"))]

    def edited(self) -> list[Path]:
        """The paths from the top that differ from HEAD: changed, deleted, or new and not ignored."""
        options = "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=none"
        return sorted({Path(entry[3:]) for entry in _entries(git(self.top, "status", *options))})

    def clone(self, commit: Commit, destination: Path) -> None:
        """A clone with no files checked out, which borrows this repository's objects."""
        git(self.top, "clone", "--quiet", "--shared", "--no-checkout", "--template=", "--", self.top, destination)
        # A shallow repository lends nothing, and its clone has only what the branches reach.
        git(destination, "fetch", "--quiet", "--update-shallow", "--", self.top, commit.hash)

    def check_out(self, commit: Commit, destination: Path) -> None:
        """A clone at `commit`, so that a version made from tags comes out right. Submodules come from the user's."""
        self.clone(commit, destination)
        git(destination, "checkout", "--quiet", "--detach", commit.hash, "--")
        for entry in _entries(git(destination, "ls-files", "-z", "--stage")):
            description, _, name = entry.partition("\t")
            mode, pinned, _ = description.split()
            if mode == SUBMODULE_MODE and (self.top / name / ".git").exists():
                submodule = Repository(self.top / name, Path())
                submodule.check_out(submodule.commit(pinned), destination / name)


def repository_of(folder: Path) -> Repository | None:
    """The repository that follows the folder's files. One that only surrounds the folder does not count."""
    if any((place / ".git").exists() for place in (folder, *folder.parents)):
        with suppress(InputError):
            repository = Repository.around(folder)
            if repository.tracked() and repository.commit("HEAD"):
                return repository
    return None
