"""A run's folder, and reading and writing its documents."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from pydantic import ValidationError

from tfmcert.errors import InputError, UnavailableError
from tfmcert.runs.records import FORMAT, Document, Manifest, Record
from tfmcert.runs.settings import Setting, explain

D = TypeVar("D", bound=Document)

MANIFEST = "run.json"
MAX_BYTES = 256 * 2**20


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """A reader sees the old file or the whole new one, whenever the writer is killed or the disk fills."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the name of a file to write")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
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
    write_atomically(path, lambda stream: stream.write(text.encode()))


def append_text(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise UnavailableError(f"cannot write {path}: {error.strerror}") from error


def to_json(document: Document) -> str:
    """Indented, with each list of numbers on one line, so that it reads and diffs well."""
    text = document.model_dump_json(indent=2)
    return re.sub(r"\[\n[-+\d\s.,enul]+\]", lambda row: "[" + " ".join(row[0][1:-1].split()) + "]", text) + "\n"


def read(path: Path, kind: type[D]) -> D:
    name = kind.__name__.lower()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a {name}")
        # NaN is not JSON. One that got in by an edit must fail a check, not slip through a comparison.
        fields = json.loads(path.read_bytes(), parse_constant=lambda _: None)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a tfmcert {name}: {error}") from error
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise InputError(f"{path} is not a tfmcert {name}: it has no format number")
    if fields["format"] > FORMAT:
        raise NewerFormatError(
            f"{path} has format {fields['format']}, and this tfmcert reads up to {FORMAT}; upgrade it"
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{path} is not a tfmcert {name}: {explain(error)}") from error


class NewerFormatError(InputError):
    """Unlike a damaged file, this one must not be overwritten."""


def record_name(setting: Setting, context: int) -> str:
    """Safe on every file system, and different for names that differ only in what had to be replaced."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", f"{setting.model[-60:]}-{setting.dataset[:60]}").strip(".-")
    return f"{readable}-{text_digest(repr((setting.model, setting.dataset)))[:6]}-{context}.json"


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class SettingRun:
    """A setting with its records by context; None where the run has not finished one."""

    setting: Setting
    records: list[Record | None]


def read_run(folder: Path) -> list[SettingRun]:
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} holds no run; make one with tfmcert run GRID.toml --out {folder}")
    manifest = read(folder / MANIFEST, Manifest)

    def finished(setting: Setting, context: int) -> Record | None:
        path = folder / "records" / record_name(setting, context)
        if path.name not in manifest.finished or not path.exists():
            return None
        record = read(path, Record)
        return record if identity(record) == manifest.finished[path.name] else None

    return [SettingRun(s, [finished(s, context) for context in range(s.contexts)]) for s in manifest.settings]


def identity(record: Record) -> str:
    return record.inputs.digest if record.inputs else "failed"
