"""From a grid to its settings."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import product
from pathlib import Path
from typing import Any

from tfmcert.errors import InputError, unknown
from tfmcert.grid.names import checkpoints, model_name, path_from, table_fields, weights_from
from tfmcert.grid.schema import MAX_UNITS, Dataset, Grid, Layer, Override, Variant, deep_union
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.setting import Setting, warn_of_ignored
from tfmcert.models.weights import RANDOM_RECIPES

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
                merged: dict[str, Any] = reduce(deep_union, map(Layer.given, layers))  # Later layers win, key by key.
                for position, fields in enumerate(_series(merged, model, folder)):
                    setting = Setting(model=model, variant=variant.name, **table, **fields)
                    group.append((position, setting))
                    written.append((setting, merged))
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


def _series(merged: dict[str, Any], model: str, folder: Path) -> Iterator[dict[str, Any]]:
    """A setting's fields for each checkpoint, random copy and combination of swept options."""
    fields = {key: value for key, value in merged.items() if key not in ("copies", "sweep", "weights")}
    beside = []
    for name, option in catalogue().options.items():
        if option.path == "file" and fields.get(name):
            fields[name] = str(path_from(fields[name], folder))
        elif option.path == "weights" and fields.get(name):
            fields[name] = weights_from(fields[name], folder)
            beside.append(fields[name])
    for step, weights in checkpoints(merged.get("weights", Layer().weights), model, folder).items():
        if weights == "random" and "miniature" in beside:  # It is a copy of what it is set beside.
            weights = "random-miniature"
        for seed in range(merged["copies"]) if merged.get("copies") and weights in RANDOM_RECIPES else [None]:
            own = {"weights": weights if seed is None else f"{weights}:{seed}", "copy_seed": seed, "step": step}
            yield from (deep_union(fields | own, swept) for swept in _sweep(merged.get("sweep", {})))


def _sweep(options: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    for values in product(*options.values()):
        chosen = dict(zip(options, values, strict=True))
        marks = (f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in chosen.items())
        yield {"estimator": chosen, "swept": ", ".join(marks)}
