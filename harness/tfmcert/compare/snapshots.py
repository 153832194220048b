"""Private copies of a user's code, so that building and running it leaves their folder as it was."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tfmcert.compare import cache
from tfmcert.compare.repository import Commit, Repository
from tfmcert.compare.sides import Checkout, Revision
from tfmcert.errors import InputError

MAX_BYTES = 2 * 2**30
MAX_FILES = 50_000
OUTPUT_MARK = ".tfmcert-comparison"
# These mark a virtual environment, a conda environment, a tool's cache, and a comparison's output.
NOT_SOURCE = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", OUTPUT_MARK)


def snapshot(side: Checkout | Revision) -> Path:
    """The copy of the side's folder. Its name changes whenever its contents do."""
    if isinstance(side, Revision):
        return _of_repository(side.repository, side.commit, [])
    if side.repository:
        return _of_repository(side.repository, side.repository.commit("HEAD"), side.repository.edited())
    # Setuptools would take stale files from an earlier build.
    names = [Path(path.name) for path in sorted(side.folder.iterdir()) if path.name != "build"]
    files = _files(side.folder, names)
    key = side.folder, _digests(side.folder, files)
    return cache.made_once("code", key, lambda copy: _copy(side.folder, files, copy))


def _of_repository(repository: Repository, commit: Commit, edited: list[Path]) -> Path:
    files = _files(repository.top, edited)
    deleted = [name for name in edited if not os.path.lexists(repository.top / name)]

    def make(copy: Path) -> None:
        repository.check_out(commit, copy)
        for name in edited:
            _remove(copy, name)
        _copy(repository.top, files, copy)

    key = repository.top, commit.hash, deleted, _digests(repository.top, files)
    return cache.made_once("code", key, make) / repository.prefix


def _files(top: Path, names: list[Path]) -> list[Path]:
    """The source files at or below `names`, as paths from `top`."""
    files, size = [], 0
    for name in names:
        if not any(_is_generated(top / parent) for parent in name.parents[:-1]):
            for file in _walk(top / name):
                files.append(file.relative_to(top))
                size += file.lstat().st_size
                if size > MAX_BYTES or len(files) > MAX_FILES:
                    raise InputError(
                        f"{top} has over {MAX_BYTES >> 30} GiB or {MAX_FILES} files that are neither committed nor "
                        "ignored by git; ignore them, move them out, or give CHECKOUT@HEAD"
                    )
    return files


def _walk(path: Path) -> Iterator[Path]:
    if path.name == ".git":
        return
    if path.is_symlink() or path.is_file():
        yield path
    elif path.is_dir() and not _is_generated(path):
        for child in sorted(path.iterdir()):
            yield from _walk(child)


def _is_generated(folder: Path) -> bool:
    by_name = folder.name == "__pycache__" or folder.suffix == ".egg-info" or folder == cache.root()
    return by_name or any((folder / mark).exists() for mark in NOT_SOURCE)


def _digests(top: Path, files: list[Path]) -> list[tuple[Path, object]]:
    return [(f, (top / f).readlink() if (top / f).is_symlink() else cache.file_digest(top / f)) for f in files]


def _remove(copy: Path, name: Path) -> None:
    path = copy / name
    if path.parent.resolve() != copy / name.parent:  # A committed link leads elsewhere, and not to our files.
        return
    if path.is_symlink() or path.is_file():
        path.unlink()
    elif path.is_dir():
        shutil.rmtree(path)


def _copy(top: Path, files: list[Path], copy: Path) -> None:
    for name in files:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(top / name, copy / name, follow_symlinks=False)
