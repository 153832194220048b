"""The folder that holds other releases' code, environments and results. Any of it can be deleted between runs."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from tfmcert.errors import UnavailableError


def root() -> Path:
    return Path(os.environ.get("TFMCERT_CACHE") or user_cache_path("tfmcert")).expanduser().resolve()


def location(kind: str, key: object) -> Path:
    """The folder for `key`, which is anything that JSON can hold, or a path."""
    return root() / kind / hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:16]


@contextmanager
def held(folder: Path) -> Iterator[bool]:
    """Wait until no other process uses `folder`, and say whether it is as it was sealed. If not, it is emptied."""
    lock, listing = FileLock(folder.with_suffix(".lock")), folder.with_suffix(".seal")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        (root() / ".gitignore").write_text("*\n")  # The cache may lie inside a checkout.
        lock.acquire()  # The operating system releases the lock of a process that is killed.
    except OSError as error:
        raise UnavailableError(f"cannot write to {root()}: {error.strerror}; set TFMCERT_CACHE to a folder") from error
    try:
        try:
            sealed = json.loads(listing.read_bytes())
            is_whole = folder.is_dir() and sealed == {name: _stamp(folder / name) for name in sealed}
        except (OSError, ValueError, TypeError):
            is_whole = False
        if not is_whole:
            discard(folder)
        yield is_whole
    finally:
        lock.release()


def seal(folder: Path) -> None:
    """Note each file's size and date, so that one that is later cut short, edited or removed is noticed."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    folder.with_suffix(".seal").write_text(json.dumps({str(file.relative_to(folder)): _stamp(file) for file in files}))


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def discard(folder: Path) -> None:
    folder.with_suffix(".seal").unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)


def made_once(kind: str, key: object, make: Callable[[Path], object]) -> Path:
    """The folder for `key`, filled by `make` unless an earlier call filled it to the end and it is undamaged."""
    folder = location(kind, key)
    with held(folder) as is_whole:
        if not is_whole:
            make(folder)
            seal(folder)
    return folder


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
