"""Reading a grid file, with changes from the command line. It imports and runs nothing that the file names."""

import json
import tomllib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tfmcert.errors import InputError, TfmcertWarning, unknown
from tfmcert.estimator import merged
from tfmcert.grid.names import checkpoints, model_name, path_from, table_fields, weights_from
from tfmcert.grid.schema import MAX_UNITS, NESTED, Dataset, Grid, Layer, Override, Variant, nested_part
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.options import explain, spelling
from tfmcert.measure.setting import Setting, warn_of_ignored
from tfmcert.models.weights import RANDOM_RECIPES

MAX_BYTES = 2**20
Place = tuple[str, str]
"""A model's name and a table's."""


def expand(grid: Grid, folder: Path) -> list[Setting]:
    """Settings that share their weights come together, so that those are loaded once."""
    variants = grid.variants or [Variant(name="")]
    _distinct("variant", [variant.name for variant in variants])
    if sum(len(v.models or grid.models) * len(v.datasets or grid.datasets) for v in variants) > MAX_UNITS:
        raise InputError(f"it has over {MAX_UNITS} settings; split it")
    models = {v.name: _distinct("model", [model_name(name) for name in v.models or grid.models]) for v in variants}
    tables = {v.name: _tables(v.datasets or grid.datasets, folder) for v in variants}
    places = [(model, table["label"]) for v in variants for model in models[v.name] for table in tables[v.name]]
    scopes = [(reach(override, places), override) for override in grid.overrides]

    settings, written, units = [], [], 0
    for model in dict.fromkeys(model for model, _ in places):
        for variant in (variant for variant in variants if model in models[variant.name]):
            group = []
            for table in tables[variant.name]:
                layers = [grid, variant, *(override for scope, override in scopes if (model, table["label"]) in scope)]
                keys: dict[str, Any] = reduce(merged, map(Layer.given, layers))  # Later layers win, key by key.
                for position, fields in enumerate(_series(keys, model, folder)):
                    setting = Setting(model=model, variant=variant.name, **table, **fields)
                    group.append((position, setting))
                    written.append((setting, keys))
                    if (units := units + setting.contexts) > MAX_UNITS:
                        raise InputError(f"it asks for too many contexts in all: the limit is {MAX_UNITS}; split it")
            settings += [setting for _, setting in sorted(group, key=lambda entry: entry[0])]
    _distinct("setting", [setting.name for setting in settings])
    warn_of_ignored(written)
    return settings


def reach(override: Override, places: list[Place]) -> set[Place]:
    """An override that reaches nothing is a mistake, and would silently drop its thresholds."""
    model = _among("model", override.model, [model for model, _ in places])
    label = _among("dataset", override.dataset, [label for _, label in places])
    if reached := {place for place in places if model in (None, place[0]) and label in (None, place[1])}:
        return reached
    raise InputError(f"the override for {model} on {label!r} reaches no setting: no variant pairs the two")


def _among(kind: str, given: str | None, names: list[str]) -> str | None:
    if given is None or given in names:
        return given
    alike = list(dict.fromkeys(name for name in names if name.lower() == given.lower()))
    if len(alike) > 1:
        raise InputError(f"the {kind} {given!r} in an override could mean any of {alike}; spell it exactly")
    if not alike:
        raise unknown(f"{kind} in an override", given, dict.fromkeys(names))
    return alike[0]


def _tables(datasets: list[Dataset], folder: Path) -> list[dict[str, Any]]:
    tables = [table_fields(dataset.data, dataset.target, folder, dataset.name) for dataset in datasets]
    _distinct("table", [table["label"] for table in tables])
    return tables


def _distinct(kind: str, names: list[str]) -> list[str]:
    for name, count in Counter(names).items():
        if count > 1:
            advice = "; tables can be told apart with `name`" if kind == "table" else ""
            raise InputError(f"the {kind} {name!r} is listed twice{advice}")
    return names


def _series(keys: dict[str, Any], model: str, folder: Path) -> Iterator[dict[str, Any]]:
    """A setting's fields for each checkpoint, random copy and combination of swept options."""
    fields = {key: value for key, value in keys.items() if key not in ("copies", "sweep", "weights")}
    beside = []
    for name, option in catalogue().options.items():
        if option.path == "file" and fields.get(name):
            fields[name] = str(path_from(fields[name], folder))
        elif option.path == "weights" and fields.get(name):
            fields[name] = weights_from(fields[name], folder)
            beside.append(fields[name])
    for step, weights in checkpoints(keys.get("weights", Layer().weights), model, folder).items():
        if weights == "random" and "miniature" in beside:  # It is a copy of what it is set beside.
            weights = "random-miniature"
        for seed in range(keys["copies"]) if keys.get("copies") and weights in RANDOM_RECIPES else [None]:
            own = {"weights": weights if seed is None else f"{weights}:{seed}", "copy_seed": seed, "step": step}
            yield from (merged(fields | own, swept) for swept in _sweep(keys.get("sweep", {})))


def _sweep(options: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    for values in product(*options.values()):
        chosen = dict(zip(options, values, strict=True))
        marks = (f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in chosen.items())
        yield {"estimator": chosen, "swept": ", ".join(marks)}


def read_grid(path: Path, *, quick: bool = False, changes: Mapping[str, Any] | None = None) -> list[Setting]:
    """Paths in the file are relative to its own folder. `changes` set keys for the whole grid, its variants too."""
    return settings_from(read_keys(path), path, quick=quick, changes=changes)


def read_keys(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: it is over {MAX_BYTES >> 20} MiB")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the grid file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a grid") from error
    except tomllib.TOMLDecodeError as error:
        advice = "put text in straight quotes and a Windows path in single ones, and write decimals as in 0.3"
        raise InputError(f"{path} is not valid TOML: {error}; {advice}") from error


def settings_from(
    keys: dict[str, Any], path: Path | None, *, quick: bool = False, changes: Mapping[str, Any] | None = None
) -> list[Setting]:
    """`path` is the file that the keys came from, if they did."""
    changes = {spelling(key): value for key, value in (changes or {}).items()}
    folder, source = (path.parent, f"{path}: ") if path else (Path(), "")
    try:
        grid = Grid.model_validate(keys)
        if quick and grid.quick is None:
            raise InputError("it has no [quick] table")
        settings = expand(_changed(grid.replacing(grid.quick or {}) if quick else grid, changes, folder), folder)
        if weights := changes.get("weights"):
            _require_use(weights, settings, folder)
        _warn_of_swept(changes.get("estimator", {}), settings)
        return settings
    except ValidationError as error:
        raise InputError(source + explain(error)) from error
    except OSError as error:
        raise InputError(f"{source}cannot read {error.filename}: {error.strerror}") from error
    except RecursionError as error:
        raise InputError(f"{source}it is nested too deeply to be a grid") from error
    except ValueError as error:
        raise InputError(f"{source}{error}") from error


def _require_use(weights: str | list[str], settings: list[Setting], folder: Path) -> None:
    asked = tuple(w for model in {s.model for s in settings} for w in checkpoints(weights, model, folder).values())
    if not any(used.startswith(asked) for setting in settings for used in setting.all_weights):
        raise InputError(f"every variant or override names its own weights, so nothing would run on {asked[0]}")


def _warn_of_swept(options: Mapping[str, Any], settings: list[Setting]) -> None:
    for name, value in options.items():
        if any(setting.swept and setting.estimator.get(name, value) != value for setting in settings):
            message = f"estimator.{name} is ignored where the grid sweeps it; set sweep.{name} instead"
            warnings.warn(message, TfmcertWarning, stacklevel=3)


def _changed(grid: Grid, changes: dict[str, Any], folder: Path) -> Grid:
    """New weights replace the grid's own wherever they are named, so a variant's random copies stay.

    Among new models, a variant still leaves out those that it did, unless it would then have none.
    """
    updated = grid.replacing(changes)
    naming_weights = ["weights", *(name for name, option in catalogue().options.items() if option.path == "weights")]

    def swapped(layer: Layer) -> dict[str, Any]:
        fields = layer.model_dump(exclude_unset=True, exclude=changes.keys() - {"weights", *NESTED})
        same = (key for key in naming_weights if str(fields.get(key)).lower() == str(grid.weights).lower())
        return merged(fields, nested_part(changes)) | dict.fromkeys(same, updated.weights)

    variants = [swapped(variant) for variant in updated.variants]
    for variant, fields in zip(updated.variants, variants, strict=True):
        if "models" in changes and variant.models:
            left_out = set(map(str.lower, grid.models)) - set(map(str.lower, variant.models))
            fields["models"] = [model for model in updated.models if model.lower() not in left_out] or None
    updated = updated.replacing({"variants": variants})
    overrides = updated.overrides
    if overrides and changes.keys() & {"models", "datasets", "variants"} and "overrides" not in changes:
        # An override may go with what the changes removed, but one that never reached anything is still an error.
        before, after = _places(grid, folder), _places(updated, folder)
        overrides = [override for override in overrides if _reaches(override, after) or not _reaches(override, before)]
    return updated.replacing({"overrides": [swapped(override) for override in overrides]})


def _places(grid: Grid, folder: Path) -> list[Place]:
    def label(data: str, name: str | None) -> str:
        try:
            return str(table_fields(data, None, folder, name)["label"])
        except InputError:  # The changes may be there to replace it.
            return name or data

    return [
        (model, label(dataset.data, dataset.name))
        for variant in grid.variants or [Variant(name="")]
        for model in variant.models or grid.models
        for dataset in variant.datasets or grid.datasets
    ]


def _reaches(override: Override, places: list[Place]) -> bool:
    try:
        return bool(reach(override, places))
    except InputError:
        return False
