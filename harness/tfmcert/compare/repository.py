"""A user's git repository, which is only ever read."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tfmcert.compare.programs import ProgramError, call
from tfmcert.errors import InputError, UnavailableError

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

    def parents(self, commit: Commit) -> list[Commit]:
        return list(map(self.commit, git(self.top, "rev-parse", f"{commit.hash}^@").split()))

    def is_ancestor(self, older: Commit, newer: Commit) -> bool:
        return not git(self.top, "rev-list", "-1", older.hash, "--not", newer.hash, "--")

    def tracked(self) -> list[Path]:
        """The files that git follows below the named folder, as they lie in the working tree."""
        folder = self.top / self.prefix
        return [folder / name for name in _entries(git(folder, "ls-files", "-z"))]

    def files(self, *, tracked: bool) -> list[Path]:
        """The paths from the top that git follows, or those that it neither follows nor ignores."""
        which = ["--cached"] if tracked else ["--others", "--exclude-standard"]
        return sorted(set(map(Path, _entries(git(self.top, "ls-files", "-z", *which)))))

    def submodules(self) -> dict[Path, str]:
        """The commit that each is pinned at."""
        entries = (entry.partition("\t") for entry in _entries(git(self.top, "ls-files", "-z", "--stage")))
        return {Path(name): about.split()[1] for about, _, name in entries if about.startswith(SUBMODULE_MODE)}

    def fetched(self) -> list[str]:
        """What a checkout draws on beside its commit: the submodules that are initialized, and Git LFS's objects."""
        store = self.top / git(self.top, "rev-parse", "--git-common-dir")
        inner = [
            Repository(self.top / name, Path()) for name in self.submodules() if (self.top / name / ".git").exists()
        ]
        objects = sorted(path.name for path in store.glob("lfs/objects/*/*/*"))
        return objects + [name for submodule in inner for name in (str(submodule.top), *submodule.fetched())]

    def clone(self, commit: Commit, destination: Path) -> None:
        """A clone at `commit` with no files checked out, which borrows this repository's objects.

        It has the tags, so that a version that is made from them comes out right.
        """
        options = "--quiet", "--shared", "--no-checkout", "--template=", "--origin=lender"
        git(self.top, "clone", *options, "--", self.top, destination)
        # A partial clone has no files of its older commits. Ours fetches them from the same remote, and keeps them.
        settings = dict(entry.partition("\n")[::2] for entry in _entries(git(self.top, "config", "--list", "-z")))
        for key, value in settings.items():
            if (remote := re.fullmatch(r"(remote\..+)\.promisor", key)) and value == "true":
                git(destination, "config", f"{remote[1]}.url", settings[f"{remote[1]}.url"])
                git(destination, "config", key, value)
        # A shallow repository lends nothing, and its clone has only what the branches reach.
        git(destination, "fetch", "--quiet", "--update-shallow", "--", self.top, commit.hash)
        git(destination, "update-ref", "--no-deref", "HEAD", commit.hash)

    def check_out(self, commit: Commit, destination: Path) -> None:
        """Submodules and Git LFS's objects come from the user's repository, as far as it has them."""
        self.clone(commit, destination)
        git(destination, "-c", "lfs.skipDownloadErrors=true", "reset", "--quiet", "--hard")
        # Git can fail to read a file, say so, and exit with 0.
        if absent := _entries(git(destination, "ls-files", "-z", "--deleted")):
            raise UnavailableError(f"git could not check out {absent[0]}; fetch the whole of {commit.short} first")
        for name, pinned in Repository(destination, Path()).submodules().items():
            if (self.top / name / ".git").exists():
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
