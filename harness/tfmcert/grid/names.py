"""From the models, weights and tables that a user types to what a setting stores."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from tfmcert.data.sources import is_named, known_name
from tfmcert.errors import InputError, unknown
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.options import as_list
from tfmcert.models import registry
from tfmcert.models.weights import is_keyword

CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth", ".safetensors")


def model_name(given: str) -> str:
    if registry.is_import(given):
        if not re.fullmatch(r"[\w.]+:[\w.]*", given):
            raise InputError(f"cannot import {given!r}; write it as package.module:Name")
        return given
    names = [*registry.names(), *(name for kind in catalogue().kinds.values() for name in kind.names)]
    for name in names:
        if name.lower() == given.lower():
            return name
    raise unknown("model", given, names)


def path_from(given: str | Path, folder: Path = Path()) -> Path:
    return (folder / os.path.expanduser(given)).absolute()  # noqa: PTH111 - pathlib's raises for ~nouser


def weights_from(given: str, folder: Path) -> str:
    return given.lower() if is_keyword(given) else str(path_from(given, folder))


def checkpoints(given: str | list[str], model: str, folder: Path) -> dict[str, str]:
    """The weights of a list, a glob or a folder, by the name of each step. One set of weights has no such name."""
    found = [weights for entry in as_list(given) for weights in _expand(entry, model, folder)]
    if isinstance(given, str) and found == [weights_from(given, folder)]:
        return {"": found[0]}
    paths = [weights for weights in found if not is_keyword(weights)]
    common = os.path.commonpath([Path(path).parent for path in paths]) if paths else ""
    steps = {w if is_keyword(w) else Path(w).relative_to(common).as_posix(): w for w in found}
    if len(steps) < len(found) or not found:
        raise InputError("weights: the list names one checkpoint twice" if found else "weights: the list is empty")
    return steps


def _expand(given: str, model: str, folder: Path) -> list[str]:
    path = Path(weights := weights_from(given, folder))
    if is_keyword(weights):
        return [weights]
    if not path.exists() and glob.has_magic(given):
        pattern = os.path.expanduser(given)  # noqa: PTH111
        matches = [path_from(match, folder) for match in glob.glob(pattern, root_dir=folder, recursive=True)]  # noqa: PTH207
        if not matches:
            raise InputError(f"no checkpoint matches {given!r}")
        return sorted(map(str, matches), key=_naturally)
    # Another's adapter may take a folder as one checkpoint, so only a glob can make a series for it.
    if path.is_dir() and model in registry.BUILT_IN and not _is_checkpoint_folder(path):
        inside = [p for p in path.iterdir() if p.suffix in CHECKPOINT_SUFFIXES or _is_checkpoint_folder(p)]
        return sorted(map(str, inside), key=_naturally) or [weights]
    return [weights]


def _is_checkpoint_folder(path: Path) -> bool:
    return any((path / task / "config.json").is_file() for task in ("", "regression", "classification"))


def _naturally(text: str) -> list[str | int]:
    """So that step-900 comes before step-1000."""
    return [int(part) if index % 2 else part.lower() for index, part in enumerate(re.split(r"(\d+)", text))]


def table_fields(given: str, target: str | None, folder: Path, name: str | None = None) -> dict[str, Any]:
    path = path_from(given, folder)
    if is_named(given) or not (path.is_file() or path.suffix):
        table = known_name(given)
        return {"data": table, "target": target, "label": name or table}
    return {"data": str(path), "target": target, "label": name or path.name}
