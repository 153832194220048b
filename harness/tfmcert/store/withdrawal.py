"""Taking back what a folder vouches for, before a new run has done anything that can fail. It imports little."""

from pathlib import Path

from tfmcert.errors import InputError, UnavailableError
from tfmcert.store.files import read_fields

MANIFEST, WITHDRAWN = "run.json", "run.withdrawn.json"


def withdraw(folder: Path) -> None:
    """A rename needs no free space. A newer format, or another tool's file, is refused and left as it is."""
    manifest = folder / MANIFEST
    if not manifest.is_file():
        return
    if read_fields(manifest, "run").get("kind") != "run":
        raise InputError(f"{manifest} is not a tfmcert run")
    try:
        manifest.replace(folder / WITHDRAWN)
    except OSError as error:
        raise UnavailableError(f"cannot write to {folder}: {error.strerror}") from error
