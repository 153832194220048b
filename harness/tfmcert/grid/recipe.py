"""The recommended grid, which `init` writes and `compare` and `bisect` run."""

import json
from pathlib import Path

import jinja2

from tfmcert.errors import InputError
from tfmcert.grid.names import model_name, path_from
from tfmcert.measure.declarations import Task
from tfmcert.measure.subjects import Bare
from tfmcert.models import registry
from tfmcert.models.adapter import Adapter, Config
from tfmcert.models.weights import KEYWORDS, RELEASED_PRESETS, has_miniature, is_keyword

TEMPLATE = Path(__file__).with_name("recipe.toml.jinja")


def table_for(task: Task) -> str:
    """Both are built in, so the recipe needs no network."""
    return "synthetic_mi" if task == "regression" else "synthetic_classes"


def recipe_grid(
    model: str,
    weights: str = "pretrained",
    folder: Path | None = None,
    task: Task | None = None,
    options: Config | None = None,
) -> str:
    """The grid's text. A path is written as it was given if the grid is for `folder`, and else in full.

    A path names the checkpoint of one task: a regressor's, unless `task` says otherwise.
    """
    model = model_name(model)
    source = registry.imported(model) if registry.is_import(model) else registry.adapter_for(model)
    adapter = source if isinstance(source, Adapter) else None
    if adapter is None:
        if weights != "pretrained":
            raise InputError(f"{model} is an estimator, which brings its own weights; leave --weights out")
        parts = {"estimator": True, "table": table_for(Bare(source, dict(options or {})).task)}
    else:
        weights = weights.lower() if is_keyword(weights) else _path(weights, folder)
        if weights in ("miniature", RELEASED_PRESETS) and not has_miniature(model):
            raise InputError(f"{model} has no miniature; use --weights untrained, or the path of a checkpoint")
        parts = {
            "table": table_for("regression"),
            "deployed": adapter.has_default,
            "classifier": _classifier_weights(model, adapter, weights, task),
            "trained": model in registry.BUILT_IN and weights in KEYWORDS,
            "presets": adapter.has_presets and weights == "miniature",
            "large": adapter.has_presets and weights in ("miniature", RELEASED_PRESETS),
            "distribution": adapter.has_distribution,
            "members": adapter.gated_members,
            "pinned": adapter.pinned_options,
        }
    # A string or a list of them in JSON is one in TOML too.
    template = jinja2.Template(TEMPLATE.read_text(encoding="utf-8"), trim_blocks=True, keep_trailing_newline=True)
    return template.render(parts, model=model, weights=weights, classes=table_for("classification"), toml=_toml)


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _path(given: str, folder: Path | None) -> str:
    path = path_from(given, folder or Path())
    if not given or not path.exists():
        raise InputError(f"no checkpoint at {given!r}; give an existing path, or one of {', '.join(KEYWORDS)}, random")
    return given if folder else str(path)


def _classifier_weights(model: str, adapter: Adapter, weights: str, task: Task | None) -> str | None:
    """None where there is no classifier, or where a path names the regressor's checkpoint alone."""
    try:
        adapter.configured("classification", {})
    except InputError:
        return None
    if weights in ("miniature", RELEASED_PRESETS) and not has_miniature(model, "classification"):
        return "untrained"
    return weights if is_keyword(weights) or task == "classification" else None
