"""Private copies of a user's code, so that building and running it leaves their folder as it was."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from tfmcert.compare import cache
from tfmcert.compare.repository import Repository, git
from tfmcert.compare.sides import Checkout, Revision
from tfmcert.errors import InputError, UnavailableError

MAX_BYTES = 2 * 2**30
MAX_FILES = 50_000
OUTPUT_MARK = ".tfmcert-comparison"
# These mark a virtual environment, a conda environment, a tool's cache, and a comparison's output.
NOT_SOURCE = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", OUTPUT_MARK)
LFS_POINTER, MAX_POINTER_BYTES = b"version https://git-lfs.github.com/spec/", 1024


def snapshot(side: Checkout | Revision) -> Path:
    """The copy of the side's folder. Its name changes whenever its contents do."""
    if isinstance(side, Revision):
        repository, commit = side.repository, side.commit
        key = repository.top, commit.hash, repository.fetched()
        return cache.made_once("code", key, lambda copy: repository.check_out(commit, copy)) / repository.prefix
    if side.repository:
        return _of_working_tree(side.repository) / side.repository.prefix
    # Setuptools would take stale files from an earlier build.
    names = [Path(path.name) for path in sorted(side.folder.iterdir()) if path.name != "build"]
    digests = _digests(_sources(side.folder, names))
    return cache.made_once("code", [side.folder, digests], lambda copy: _copy(side.folder, digests, copy))


def _of_working_tree(repository: Repository) -> Path:
    """Every file is read. `git status` would hide an edit that it was told to ignore, or that kept the file's date."""
    head, digests = repository.commit("HEAD"), _digests(_working_files(repository))

    def make(copy: Path) -> None:
        repository.clone(head, copy)
        git(copy, "read-tree", "HEAD")
        _copy(repository.top, digests, copy)

    return cache.made_once("code", [repository.top, head.hash, digests], make)


def _working_files(repository: Repository) -> list[Path]:
    files, top = _sources(repository.top, repository.files(tracked=False)), repository.top.resolve()
    for name in repository.files(tracked=True):
        path = repository.top / name
        if path.parent.resolve() != top / name.parent:  # A link has replaced its folder, and is copied as a link.
            continue
        if path.is_symlink() or path.is_file():
            files.append(path)
        elif (path / ".git").exists():
            files += _working_files(Repository(path, Path()))
    return files


def _sources(top: Path, names: list[Path]) -> list[Path]:
    """The source files at or below `names`, which are paths from `top`."""
    files, size = [], 0
    for name in names:
        if not any(_is_generated(top / parent) for parent in name.parents[:-1]):
            for file in _walk(top / name):
                files.append(file)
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


def _digests(files: list[Path]) -> dict[str, str]:
    return {str(file): _digest(file) for file in files}


def _digest(file: Path) -> str:
    return str(file.readlink()) if file.is_symlink() else cache.file_digest(file)


def _copy(top: Path, digests: dict[str, str], copy: Path) -> None:
    for file, digest in digests.items():
        destination = copy / Path(file).relative_to(top)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, destination, follow_symlinks=False)
        if _digest(destination) != digest:
            raise UnavailableError(f"{file} changed while it was being copied; try again, or let git ignore it")


def gaps(copy: Path) -> Iterator[str]:
    """What a snapshot lacks because the user's clone never fetched it. The model may well run without it."""
    pointers = []
    for file in _walk(copy):
        if file.is_file() and file.stat().st_size < MAX_POINTER_BYTES and file.read_bytes().startswith(LFS_POINTER):
            pointers.append(file.relative_to(copy))
    if pointers:
        others = f", like {len(pointers) - 1} more," if pointers[1:] else ""
        yield f"{pointers[0]}{others} is only a Git LFS pointer; if the model needs it, run git lfs fetch for this side"
    has_submodules = (copy / ".gitmodules").exists() and (copy / ".git").exists()
    for name in Repository(copy, Path()).submodules() if has_submodules else ():
        if not any((copy / name).glob("*")):
            yield f"the submodule {name} is empty; if the model needs it, run git submodule update --init"
