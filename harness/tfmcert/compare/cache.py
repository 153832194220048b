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
def held(folder: Path) -> Iterator[Path]:
    """Wait until no other process uses `folder`. The operating system releases the lock of one that is killed."""
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (root() / ".gitignore").write_text("*\n")  # The cache may lie inside a checkout.
        lock.acquire()
    except OSError as error:
        raise UnavailableError(f"cannot write to {root()}: {error.strerror}; set TFMCERT_CACHE to a folder") from error
    try:
        yield folder
    finally:
        lock.release()


def made_once(kind: str, key: object, make: Callable[[Path], object]) -> Path:
    """The folder for `key`, filled by `make` unless an earlier call filled it to the end."""
    folder = location(kind, key)
    finished = folder.with_suffix(".finished")
    with held(folder):
        if not (finished.exists() and any(folder.iterdir())):
            finished.unlink(missing_ok=True)
            make(emptied(folder))
            finished.touch()
    return folder


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
