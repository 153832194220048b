"""Reading a grid file, with changes from the command line. It imports and runs nothing that the file names."""

import tomllib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tfmcert.errors import InputError, TfmcertWarning
from tfmcert.grid.expansion import Place, expand, reach
from tfmcert.grid.names import checkpoints, table_fields
from tfmcert.grid.schema import NESTED, Grid, Layer, Override, Variant, deep_union, nested_part
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.options import explain, spelling
from tfmcert.measure.setting import Setting

MAX_BYTES = 2**20


def read_grid(path: Path, *, quick: bool = False, changes: Mapping[str, Any] | None = None) -> list[Setting]:
    """Paths in the file are relative to its own folder. `changes` set keys for the whole grid, its variants too."""
    changes = {spelling(key): value for key, value in (changes or {}).items()}
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over {MAX_BYTES >> 20} MiB")
        grid = Grid.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        if quick and grid.quick is None:
            raise InputError("it has no [quick] table")
        settings = expand(
            _changed(grid.replacing(grid.quick or {}) if quick else grid, changes, path.parent), path.parent
        )
        if weights := changes.get("weights"):
            _require_use(weights, settings, path.parent)
        _warn_of_swept(changes.get("estimator", {}), settings)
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
        return deep_union(fields, nested_part(changes)) | dict.fromkeys(same, updated.weights)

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
