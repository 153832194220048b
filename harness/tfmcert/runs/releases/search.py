"""Git's own bisection, in a clone that has no files checked out."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from tfmcert.runs.releases.programs import ProgramError
from tfmcert.runs.releases.repository import Commit, Repository, git

Mark = Literal["good", "bad", "skip"]


def first_bad(repository: Repository, good: Commit, bad: Commit, mark: Callable[[Commit, int], Mark]) -> list[Commit]:
    """The commits that may be the first bad one, newest first: one, unless skipped ones lie just before it.

    `mark` is given a commit and the number of suspects that are left.
    """
    with tempfile.TemporaryDirectory(prefix="tfmcert-bisect-") as scratch:
        clone = Path(scratch)
        repository.clone(bad, clone)
        git(clone, "update-ref", "--no-deref", "HEAD", bad.hash)
        git(clone, "bisect", "start", "--no-checkout", bad.hash, good.hash, "--")
        skipped: set[str] = set()
        while not skipped.issuperset((suspects := _suspects(clone))[1:]):
            commit = repository.commit(git(clone, "rev-parse", "BISECT_HEAD"))
            verdict = mark(commit, len(suspects))
            if verdict == "skip":
                skipped.add(commit.hash)
            try:
                git(clone, "bisect", verdict, commit.hash)
            except ProgramError:
                if not skipped.issuperset(_suspects(clone)[1:]):  # Git also fails when only skipped ones are left.
                    raise
        return [repository.commit(name) for name in suspects]


def _suspects(clone: Path) -> list[str]:
    """The oldest commit known to be bad, and then its ancestors that are not known to be good."""
    return git(clone, "rev-list", "--topo-order", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*").split()
