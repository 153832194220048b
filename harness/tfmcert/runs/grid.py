"""Grid files: models times tables times variants, with overrides. Reading one imports and runs nothing it names."""

import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from tfmcert.errors import InputError, unknown
from tfmcert.models.weights import RANDOM_RECIPES
from tfmcert.runs.names import model_name, table_fields, weights_from
from tfmcert.runs.settings import Drift, Options, Setting, Strict, Thresholds, as_list, explain, spelling

MAX_BYTES, MAX_UNITS = 2**20, 10_000
NESTED = ("thresholds", "drift")
"""A change to one of these keeps its other keys."""


class Dataset(Strict):
    data: str
    target: str | None = None
    name: str | None = None


def _as_datasets(given: Any) -> Any:
    return [{"data": str(entry)} if isinstance(entry, str | int) else entry for entry in as_list(given)]


Models = Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
Datasets = Annotated[list[Dataset], BeforeValidator(_as_datasets), Field(min_length=1)]


class Shared(Options):
    """The keys that a grid sets for all its settings, and a variant or an override for some."""

    contexts: int = 3
    copies: int | None = Field(default=None, ge=1, le=MAX_UNITS)
    """Where the weights are a random copy with no seed, one setting for each of the first so many seeds."""
    thresholds: Thresholds = Thresholds()
    drift: Drift = Drift()


class Override(Shared):
    model: str | None = None
    dataset: str | None = None


class Variant(Shared):
    """One way to measure the grid's models on its tables, or others of its own. Only the variants are measured."""

    name: str
    models: Models | None = None
    datasets: Datasets | None = None


class Grid(Shared):
    models: Models
    datasets: Datasets
    variants: Annotated[list[Variant], BeforeValidator(as_list)] = Field(default_factory=list)
    overrides: Annotated[list[Override], BeforeValidator(as_list)] = Field(default_factory=list)
    quick: dict[str, Any] | None = None
    """Keys that replace the grid's own in its quick form."""

    def replacing(self, changes: Mapping[str, Any]) -> Self:
        given = self.model_dump(exclude_unset=True, exclude={"quick"})
        plain = {spelling(key): value for key, value in changes.items() if spelling(key) not in NESTED}
        return self.model_validate(deep_union(given | plain, _nested(changes)))

    @model_validator(mode="after")
    def _quick_form_is_a_grid(self) -> Self:
        try:
            if self.quick is not None:
                self.replacing(self.quick)
        except ValidationError as error:
            raise ValueError(f"quick: {explain(error)}") from error
        return self


def _nested(changes: Mapping[str, Any]) -> dict[str, Any]:
    tables = {key: value for key, value in changes.items() if spelling(key) in NESTED}
    return Shared.model_validate(tables).model_dump(exclude_unset=True)


def read_grid(path: Path, *, quick: bool = False, changes: Mapping[str, Any] | None = None) -> list[Setting]:
    """Paths in the file are relative to its own folder. `changes` are as for `changed`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over {MAX_BYTES >> 20} MiB")
        grid = Grid.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        if quick and grid.quick is None:
            raise InputError("it has no [quick] table")
        settings = expand(changed(grid.replacing(grid.quick or {}) if quick else grid, changes or {}), path.parent)
        if given := (changes or {}).get("weights"):
            _require_use(weights_from(given, path.parent), settings)
        return settings
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
    except OSError as error:
        raise InputError(f"cannot read the grid file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be; save it as UTF-8") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to be a grid") from error
    except tomllib.TOMLDecodeError as error:
        advice = "put text in straight quotes and a Windows path in single ones, and write decimals as in 0.3"
        raise InputError(f"{path} is not valid TOML: {error}; {advice}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _require_use(weights: str, settings: list[Setting]) -> None:
    if not any(used.startswith(weights) for setting in settings for used in setting.all_weights):
        raise InputError(f"every variant or override names its own weights, so nothing would run on {weights}")


def changed(grid: Grid, changes: Mapping[str, Any]) -> Grid:
    """Set keys for the whole grid, in its variants too. Overrides for what is no longer there are dropped.

    New weights replace the grid's own wherever they are named, so a variant's random copies stay. Among new models,
    a variant still leaves out those that it did, unless it would then have none.
    """
    changes = {spelling(key): value for key, value in changes.items()}
    updated = grid.replacing(changes)
    swap = {grid.weights.lower(): updated.weights}

    def swapped(layer: Shared) -> dict[str, Any]:
        fields = layer.model_dump(exclude_unset=True, exclude=changes.keys() - {"weights", *NESTED})
        fields = deep_union(fields, _nested(changes))
        named = {key: fields[key] for key in ("weights", "match_entropy") if fields.get(key)}
        return fields | {key: swap.get(weights.lower(), weights) for key, weights in named.items()}

    def remains(kind: str, name: str | None, names: list[str]) -> bool:
        return name is None or kind not in changes or name.lower() in map(str.lower, names)

    labels = [table["label"] for table in _tables(updated.datasets, Path())] if "datasets" in changes else []
    overrides = [
        swapped(override)
        for override in updated.overrides
        if remains("models", override.model, updated.models) and remains("datasets", override.dataset, labels)
    ]
    variants = [swapped(variant) for variant in updated.variants]
    for variant, fields in zip(updated.variants, variants, strict=True):
        if "models" in changes and variant.models:
            left_out = set(map(str.lower, grid.models)) - set(map(str.lower, variant.models))
            fields["models"] = [model for model in updated.models if model.lower() not in left_out] or None
    return updated.replacing({"variants": variants, "overrides": overrides})


def expand(grid: Grid, folder: Path) -> list[Setting]:
    """Settings that share their weights come together, so that those are loaded once."""
    variants = grid.variants or [Variant(name="")]
    _distinct("variant", [variant.name for variant in variants])
    if sum(len(v.models or grid.models) * len(v.datasets or grid.datasets) for v in variants) > MAX_UNITS:
        raise InputError(f"it has over {MAX_UNITS} settings; split it")
    models = {v.name: _distinct("model", [model_name(name) for name in v.models or grid.models]) for v in variants}
    tables = {v.name: _tables(v.datasets or grid.datasets, folder) for v in variants}
    all_models = list(dict.fromkeys(model for listed in models.values() for model in listed))
    labels = list(dict.fromkeys(table["label"] for listed in tables.values() for table in listed))
    scopes = [(_among("model", o.model, all_models), _among("dataset", o.dataset, labels), o) for o in grid.overrides]

    settings, units = [], 0
    for model in all_models:
        for variant in (variant for variant in variants if model in models[variant.name]):
            group = []
            for table in tables[variant.name]:
                layers = [
                    grid,
                    variant,
                    *(o for m, d, o in scopes if m in (None, model) and d in (None, table["label"])),
                ]
                for fields in _with_weights(_merged(layers), folder):
                    group.append(Setting(model=model, variant=variant.name, **table, **fields))
                    if (units := units + group[-1].contexts) > MAX_UNITS:
                        raise InputError(f"it asks for too many contexts in all: the limit is {MAX_UNITS}; split it")
            settings += sorted(group, key=lambda setting: setting.copy_seed or 0)
    return settings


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


def _with_weights(fields: dict[str, Any], folder: Path) -> Iterator[dict[str, Any]]:
    copies, weights = fields.pop("copies", None), weights_from(fields.pop("weights", Options().weights), folder)
    if fields.get("match_entropy"):
        fields["match_entropy"] = weights_from(fields["match_entropy"], folder)
        if (fields["match_entropy"], weights) == ("miniature", "random"):  # a copy of what it is matched to
            weights = "random-miniature"
    if copies and weights in RANDOM_RECIPES:
        yield from (fields | {"weights": f"{weights}:{seed}", "copy_seed": seed} for seed in range(copies))
    else:
        yield fields | {"weights": weights}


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
        merged = deep_union(merged, layer.model_dump(exclude_unset=True, include=set(Shared.model_fields)))
    return merged


def deep_union(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = [key for key, value in over.items() if isinstance(value, dict) and isinstance(base.get(key), dict)]
    return base | over | {key: deep_union(base[key], over[key]) for key in both}
