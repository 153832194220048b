"""Reading and writing documents, so that none is ever half written or misread."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

from pydantic import ValidationError

from tfmcert.errors import InputError, UnavailableError
from tfmcert.measure.options import STORED, explain
from tfmcert.measure.record import FORMAT, Document

D = TypeVar("D", bound=Document)

MAX_BYTES = 256 * 2**20
PARTIAL = ".*.partial"
_ONE_LINE = re.compile(r'\[\n[-+\d\s.,enul]+\]|(?<="dependencies": )\{\n(?:\s*"[\w.-]+": "[\w.!+-]+",?\n)+\s*\}')


class NewerFormatError(InputError):
    """Unlike a damaged file, this one must not be overwritten."""


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """A reader sees the old file or the whole new one, whenever the writer is killed or the disk fills."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file to write")
    partial = path.with_name(PARTIAL.replace("*", f"{path.name}.{os.getpid()}"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UnavailableError(f"cannot write {path}: {error.strerror}; what was finished before is kept") from error


def write_text(path: Path, text: str) -> None:
    write_atomically(path, lambda stream: stream.write(text.encode(errors="replace")))


def append_text(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise UnavailableError(f"cannot write {path}: {error.strerror}") from error


def write(path: Path, document: Document) -> None:
    """Indented, with each list of numbers on one line, so that it reads and diffs well."""
    text = document.model_dump_json(indent=2)
    write_text(path, _ONE_LINE.sub(lambda m: m[0][0] + " ".join(m[0][1:-1].split()) + m[0][-1], text) + "\n")


def read_fields(path: Path, name: str) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a {name}")
        # NaN is not JSON. One that got in by an edit must fail a check, not slip through a comparison.
        fields = json.loads(path.read_bytes(), parse_constant=lambda _: None)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a tfmcert {name}: {error}") from error
    if not isinstance(fields, dict) or not isinstance(found := fields.get("format"), int):
        raise InputError(f"{path} is not a tfmcert {name}: it has no format number")
    if found > FORMAT:
        raise NewerFormatError(f"{path} has format {found}, and this tfmcert reads up to {FORMAT}; upgrade it")
    return fields


def read(path: Path, kind: type[D]) -> D:
    name = kind.__name__.lower()
    try:
        return kind.model_validate(read_fields(path, name), context=STORED)
    except ValidationError as error:
        raise InputError(f"{path} is not a tfmcert {name}: {explain(error)}") from error
