"""Grid files: models times tables, with overrides. Reading one imports and runs nothing that it names."""

import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from tfmcert.data.sources import is_named, known_name
from tfmcert.errors import InputError, unknown
from tfmcert.models import registry
from tfmcert.models.weights import is_keyword
from tfmcert.runs.settings import Drift, Options, Setting, Strict, Thresholds, explain

MAX_BYTES, MAX_UNITS = 2**20, 10_000


class Dataset(Strict):
    data: str
    target: str | None = None
    name: str | None = None


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


def _as_datasets(given: Any) -> Any:
    return [{"data": str(entry)} if isinstance(entry, str | int) else entry for entry in _as_list(given)]


class Shared(Options):
    """The keys that a grid sets for all its settings, and an override for some."""

    contexts: int = 3
    thresholds: Thresholds = Thresholds()
    drift: Drift = Drift()


class Override(Shared):
    model: str | None = None
    dataset: str | None = None


class Grid(Shared):
    models: Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]
    datasets: Annotated[list[Dataset], BeforeValidator(_as_datasets), Field(min_length=1)]
    overrides: list[Override] = Field(default_factory=list)


def read_grid(path: Path) -> list[Setting]:
    """Paths in the file are relative to its own folder."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over {MAX_BYTES >> 20} MiB")
        return expand(Grid.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig"))), path.parent)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
    except OSError as error:
        raise InputError(f"cannot read the grid file {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def expand(grid: Grid, folder: Path) -> list[Setting]:
    if len(grid.models) * len(grid.datasets) > MAX_UNITS:
        raise InputError(f"it has over {MAX_UNITS} settings; split it")
    models = [model_name(name) for name in grid.models]
    tables = [table_fields(dataset.data, dataset.target, folder, dataset.name) for dataset in grid.datasets]
    labels = [table["label"] for table in tables]
    for kind, names in (("model", models), ("table", labels)):
        for name, count in Counter(names).items():
            if count > 1:
                raise InputError(f"the {kind} {name!r} is listed twice; tables can be told apart with `name`")
    scopes = [(_among("model", o.model, models), _among("dataset", o.dataset, labels), o) for o in grid.overrides]

    settings = []
    for model in models:
        for table in tables:
            layers = [grid, *(o for m, d, o in scopes if m in (None, model) and d in (None, table["label"]))]
            fields = _merged(layers)
            fields["weights"] = weights_from(fields.get("weights", grid.weights), folder)
            settings.append(Setting(model=model, **table, **fields))
    if (units := sum(setting.contexts for setting in settings)) > MAX_UNITS:
        raise InputError(f"it asks for {units} contexts in all, and the limit is {MAX_UNITS}; split it")
    return settings


def model_name(given: str) -> str:
    return given if ":" in given else registry.canonical(given)


def weights_from(given: str, folder: Path) -> str:
    return given.lower() if is_keyword(given) else str((folder / Path(given).expanduser()).absolute())


def table_fields(given: str, target: str | None, folder: Path, name: str | None = None) -> dict[str, Any]:
    path = folder / Path(given).expanduser()
    if is_named(given) or not (path.is_file() or path.suffix):
        table = known_name(given)
        return {"data": table, "target": target, "label": name or table}
    return {"data": str(path.absolute()), "target": target, "label": name or path.name}


def _among(kind: str, given: str | None, names: list[str]) -> str | None:
    """An override that matches nothing is a typo, and would silently drop its thresholds."""
    if given is None:
        return None
    for name in names:
        if name.lower() == given.lower():
            return name
    raise unknown(f"{kind} in an override", given, names)


def _merged(layers: list[Shared]) -> dict[str, Any]:
    """Later layers win, key by key, inside `thresholds` and `drift` too."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.model_dump(exclude_unset=True, include=set(Shared.model_fields)).items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return merged
