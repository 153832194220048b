"""An estimator's options, read from its signature, its docstring and the configuration objects that it takes."""

import builtins
import dataclasses
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import numpy as np
from pydantic import BaseModel

from tfmcert.contracts.case import Choice, Variant
from tfmcert.contracts.profile import variants
from tfmcert.contracts.specimen import BUILD, Specimen, is_coarse
from tfmcert.estimator import constructors, named_parameters


def _words(alternatives: str) -> Callable[[str], Any]:
    return re.compile(rf"(^|[^a-z])({alternatives})s?([^a-z]|$)", re.IGNORECASE).search


NEVER = {
    "it may download": _words(
        "download|fetch|pretrained|remote|online|offline|hub|url|repo|token|api|checkpoint|version"
    ),
    "it may write files": _words("path|dir|directory|folder|file|disk|save|write|persist|export|dump|logger|wandb"),
    "it picks a device": _words("device|gpu|cuda|mps|xpu|tpu|accelerator"),
    "it needs a compiler": _words("compile|jit"),
    "it makes the result depend on the clock": _words("time_limit|timeout|time_budget"),
    "it asks for what a contract forbids": _words("warm_start|copy|inplace|in_place|overwrite|deterministic|prefit"),
}
_DOCUMENTS_A_DOWNLOAD = re.compile(r"download|(writ|sav)\w+ .{0,30}(disk|file)", re.IGNORECASE)
_SAVING = "cached?|caching|memory|offload|precompute"
_IS_SAVING, _IS_NEUTRAL = _words(_SAVING), _words(f"{_SAVING}|verbose|verbosity|progress|n_jobs|workers|thread")
_IS_THREADS = _words("job|worker|thread")
_IS_BATCH = _words("batch|batched|chunk|chunked|block_size")
_IS_TRAINING = _words("epoch|max_iter|n_iter|learning_rate|lr|step")
_IS_APPROXIMATE = _words("amp|autocast|half|mixed_precision|fp16|bf16|quantized?")
_IS_PRECISION = _words("precision|dtype|bit")
_IS_FITTED_BY_SEARCH = re.compile(r"power|kdi|johnson|box.?cox").search
_IS_OUTPUT = re.compile(r"return|output|quantile|alpha|level|^pred|raw").search
IS_MEMBERS = _words("n_estimator|n_ensemble|member|ensemble_size")
_IS_ROWS, _IS_COLUMNS = _words("row|sample|subsample|context"), _words("feature|column|component")
SMALL_BATCH = 3
SLOW = 1.8
"""The cost of an option that is too slow for large tables, but that meets every other choice."""
MOST_CROSSED = 4
"""An argument's further values meet only the traits and the checks of learning, since each adds a set of rows."""


@dataclass(frozen=True)
class Argument:
    path: str
    """Its name, after those of the configuration objects that hold it."""
    value: Any
    hint: Any
    doc: str
    setting: Callable[[Any], Variant]
    """The variant that gives it a value."""
    is_scikit_learns: bool = False

    @property
    def name(self) -> str:
        return re.split(r"\.|__", self.path)[-1]


def leaves(variant: Variant) -> dict[str, Any]:
    """What a variant sets, by path."""

    def walk(options: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in options.items():
            if isinstance(value, Mapping) and value:
                yield from walk(value, f"{prefix}{name}.")
            elif name != BUILD:
                yield prefix + name, value

    return dict(walk({**variant.options, **variant.call, **variant.settings}, ""))


def option(family: str, name: str, variant: Variant, *tags: str) -> Choice:
    """Two options clash if they set the same argument, or one sets a configuration object of the other's."""
    paths = [f"={path}" for path in (*leaves(variant), *variant.as_given)]
    holders = [path[: found.start()] for path in paths for found in re.finditer(r"\.", path)]
    # Hashed features change with their dtype and units, and a relative takes none of this estimator's options.
    excludes = ("dtype", "label-dtype", "edit") * variant.hashes + ("option", "route", "package") * bool(variant.build)
    is_rough, is_slow = variant.coarse or variant.floor > 1e-2, "small-batches" in tags or variant.cost >= SLOW
    return Choice(
        family,
        name,
        "route" if family == "routes" else "option",
        variant=variant,
        statement="An option that should change nothing gives the usual answers." * (family == "routes"),
        slots=(*paths, *variant.size),
        tags=(*tags, *["learns"] * (variant.learns or family == "routes")),
        excludes=(*holders, *excludes, *("large", "many", "more-rows") * (is_slow or variant.coarse)),
        implies=variant.table,
        needs=("unusual",) * bool(variant.size),
        floor=variant.floor,
        plan="pairs" if variant.crossed else "alone",
        cost=variant.cost,
        most_rows=_most_rows(variant, is_rough),
        dominates=is_rough,
        general=family in ("routes", "presets"),
    )


def _most_rows(variant: Variant, is_rough: bool) -> int | None:
    if variant.as_given:  # The defaults are what users run.
        return 6 if variant.cost < 8 else 3
    return 2 if variant.build else 3 if is_rough or variant.cost >= 2 else None


def options_of(specimen: Specimen) -> tuple[list[Choice], dict[str, str]]:
    """The declared options and those that were found, and for each argument that none varies the reason why."""
    profile, declared = specimen.profile, []
    for family, listed in (("routes", profile.routes), ("options", profile.options), ("presets", profile.presets)):
        tags = ("declared", "saving") if family == "routes" else ("declared",)
        declared += [option(family, name, variant, *tags) for name, variant in variants(listed).items()]
    steady = (*specimen.steady.keys() - specimen.template.repeatable.keys(), *profile.steady.call.keys() - {"seed"})
    if steady and "default" not in profile.presets:
        declared.append(option("presets", "default", Variant(as_given=steady, learns=True, cost=4), "declared"))
    arguments = list(_arguments(specimen))
    trains = any(_IS_TRAINING(argument.name) for argument in arguments)
    found, reasons = [], {}
    for argument in arguments:
        reason = next((why for name, why in profile.left_out.items() if fnmatchcase(argument.path, name)), None)
        reason = reason or (None if argument.path in profile.values else _reason_never(argument))
        levels = [] if reason else list(_levels(argument, profile.values.get(argument.path), declared, trains))
        found += [*_other_types(argument), *_thinned(levels)]
        reason = reason or ("scikit-learn tests it" if argument.is_scikit_learns else None)
        reasons[argument.path] = reason or "its signature and docstring suggest no other value"
    varied = {slot[1:] for choice in declared + found for slot in choice.slots}
    holders = {path[: dot.start()] for path in reasons for dot in re.finditer(r"\.|__", path)}
    return declared + found, {path: why for path, why in reasons.items() if path not in varied | holders}


def _reason_never(argument: Argument) -> str | None:
    if any("deprecated" in repr(part) for part in getattr(argument.hint, "__metadata__", ())):
        return "it is deprecated"
    if isinstance(argument.value, bool) and _DOCUMENTS_A_DOWNLOAD.search(argument.doc):
        return "it may download or write files"
    return next((reason for reason, applies in NEVER.items() if applies(argument.name)), None)


def _levels(argument: Argument, given: Sequence[Any] | None, declared: list[Choice], trains: bool) -> Iterator[Choice]:
    name, path = argument.name, argument.path
    own = [choice for choice in declared if path in leaves(choice.variant) and len(choice.slots) <= 2]
    taken = {repr(value) for value in (argument.value, *(leaves(choice.variant)[path] for choice in own))}
    is_batch = _IS_BATCH(name) and not trains
    is_neutral = is_batch or _IS_NEUTRAL(name) or any(each.stage == "route" and len(each.slots) == 1 for each in own)
    for value, source in [(value, "stated") for value in given] if given else _values(argument):
        if repr(value) in taken or (isinstance(value, str) and any(applies(value) for applies in NEVER.values())):
            continue
        taken.add(repr(value))
        coarse = is_coarse(value) or bool(_IS_APPROXIMATE(name) and value is True)
        is_guess = source == "guessed" and not is_batch
        # A number may be a poor one, and scikit-learn's switches constrain a model, so neither need keep its skill.
        learns = not (is_guess or isinstance(value, float) or argument.is_scikit_learns)
        is_count = isinstance(value, int) and not isinstance(value, bool)
        is_route = is_neutral and not (_IS_APPROXIMATE(name) or _IS_PRECISION(name) or (is_guess and _IS_ROWS(name)))
        cost = 2 if IS_MEMBERS(name) and is_count and value > 2 else 1.0
        if isinstance(value, str) and (IS_MEMBERS(name) or _IS_FITTED_BY_SEARCH(value)):
            cost = SLOW
        # Several guessed limits in one configuration soon leave no column or row, which tells nothing.
        is_crossed = not (is_guess and "." in path)
        variant = replace(argument.setting(value), coarse=coarse, learns=learns, cost=cost, crossed=is_crossed)
        tags = [
            "stated" if is_batch and value == SMALL_BATCH else source,
            *["small-batches"] * bool(is_batch and is_count),
        ]
        tags += ["arbitrary"] * (is_guess and not IS_MEMBERS(name))
        tags += ["saving"] * bool(is_route and (is_batch or _IS_SAVING(name)))
        level = option("routes" if is_route else "options", f"{path}={_label(value)}", variant, *tags)
        level = replace(level, instead_of=f"{path}={_label(argument.value)}")
        if IS_MEMBERS(name) and value == 1:  # One member would hide what goes wrong among several.
            level = replace(level, dominates=True, most_rows=4, tags=(*level.tags, "one-member"))
        if _IS_THREADS(name):  # Its threads would compete with the other workers.
            level = replace(level, most_rows=1)
        if isinstance(value, np.random.RandomState | np.random.Generator):  # Each use may draw from it.
            level = replace(level, excludes=(*level.excludes, "before", "ask", "inspect", "own", "asks-first", "route"))
        yield level


def _label(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_label, value))
    plain = isinstance(value, bool | int | float | str | NoneType) or type(value).__module__ == "torch"
    label = value.name if isinstance(value, Enum) else str(value) if plain else type(value).__name__
    return re.sub(r"[^\w.+-]", "_", label)


def _thinned(levels: list[Choice]) -> list[Choice]:
    """Of many values that begin with the same word, only the first is crossed."""
    words = [re.split(r"[_-]", level.name.partition("=")[2])[0] for level in levels]
    firsts = [each for at, each in enumerate(levels) if len(levels) <= 2 * MOST_CROSSED or words[at] not in words[:at]]
    further = [replace(each, takes=("trait", "signal")) for each in firsts[MOST_CROSSED:]]
    return [*firsts[:MOST_CROSSED], *further, *(replace(each, plan="alone") for each in levels if each not in firsts)]


def _values(argument: Argument) -> Iterator[tuple[Any, str]]:
    """Each with its source: `stated` by the signature or a list in the docstring, `mentioned` there, or `guessed`."""
    value, kinds = argument.value, _alternatives(argument.hint) or [type(argument.value)]
    if isinstance(value, bool) or bool in kinds:
        yield from ((flag, "stated") for flag in (True, False))
    if argument.is_scikit_learns:  # It tests its own options, many of which bind it to other inputs.
        return
    for kind in kinds:
        if get_origin(kind) is Literal:
            yield from ((each, "stated") for each in get_args(kind))
        elif isinstance(kind, type) and issubclass(kind, Enum):
            yield from ((member, "stated") for member in kind)
        elif kind in (np.random.RandomState, np.random.Generator):
            yield np.random.default_rng(0) if kind is np.random.Generator else np.random.RandomState(0), "stated"
    if str in kinds or isinstance(value, str):
        lists = re.findall(r"^\s*[-*] [^:\n]*|\{[^}]*\}", argument.doc, re.MULTILINE)
        for source, text in (("stated", " ".join(lists)), ("mentioned", argument.doc)):
            yield from ((word, source) for word in re.findall(r"""['"]([A-Za-z][\w-]*)['"]""", text))
    if NoneType in kinds and argument.name not in ("random_state", "seed"):
        yield None, "stated"
    if int in kinds or float in kinds:
        yield from ((number, "guessed") for number in _numbers(argument, is_whole=int in kinds))


def _numbers(argument: Argument, is_whole: bool) -> list[Any]:
    """A limit is brought within reach of a table of 40 rows and 4 columns. Any other number is halved."""
    name, value = argument.name, argument.value
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and np.isfinite(value)
    if not is_whole or isinstance(value, float):
        return [value / 2 or 0.1] if is_number else [0.5] * (value is None)
    if _IS_BATCH(name):
        return [SMALL_BATCH]
    if IS_MEMBERS(name):
        return [1, 5]
    if name in ("random_state", "seed") or _IS_NEUTRAL(name):
        return [value + 1 if is_number and value >= 0 else 2]
    is_out_of_reach = not is_number or value <= 0
    if _IS_ROWS(name) and (is_out_of_reach or value > 40):
        return [24]
    if _IS_COLUMNS(name) and (is_out_of_reach or value > 4):
        return [3]
    return [value // 2 or value + 1] if is_number and value >= 0 else [3]


def _other_types(argument: Argument) -> Iterator[Choice]:
    """The same file, named by each type that the signature allows."""
    value, kinds = argument.value, _alternatives(argument.hint)
    if isinstance(value, str | Path) and str(value) and os.path.isfile(value):  # noqa: PTH113
        others = {"str": (str, str(value)), "Path": (Path, Path(value)), "list": (list[str], [str(value)])}
        for label, (kind, other) in others.items():
            if type(other) is not type(value) and (kind in kinds or (kind is Path and os.PathLike in kinds)):
                yield option("routes", f"{argument.path}={label}", argument.setting(other), "stated")


def _alternatives(hint: Any) -> list[Any]:
    hint = getattr(hint, "__value__", hint)
    if get_origin(hint) is typing.Annotated:
        return _alternatives(get_args(hint)[0])
    if get_origin(hint) in (typing.Union, type(int | str)):
        return [kind for part in get_args(hint) for kind in _alternatives(part)]
    return [] if hint in (inspect.Parameter.empty, Any) else [hint]


def _arguments(specimen: Specimen) -> Iterator[Argument]:
    """Those of its constructor, of the estimators that it holds, and of its `predict`."""
    values = specimen.parameters | specimen.steady
    for path, value in values.items():
        prefix, _, name = path.rpartition("__")
        holder = type(values.get(prefix, specimen.example))
        owners = [each for each in constructors(holder) if name in named_parameters(vars(each)["__init__"])]
        if hasattr(value, "fit") or not (owners or isinstance(value, bool)):
            continue
        owner = owners[0] if owners else holder
        doc = "\n".join(inspect.getdoc(each) or "" for each in (holder, owner, vars(owner).get("__init__")) if each)
        argument = _argument(vars(owner).get("__init__"), doc, name, value, lambda v, path=path: Variant({path: v}))
        yield from _with_fields(replace(argument, path=path, is_scikit_learns=owner.__module__.startswith("sklearn.")))
    predict = getattr(specimen.example, "predict", None)
    for name, parameter in list(named_parameters(predict).items())[1:]:
        value = specimen.call([], predict).get(name, parameter.default)
        # Most of a method's switches select another output.
        is_wanted = name in specimen.profile.values or _IS_BATCH(name) or IS_MEMBERS(name) or _IS_ROWS(name)
        if is_wanted and name not in values and not _IS_OUTPUT(name):
            doc = inspect.getdoc(predict) or ""
            yield _argument(predict, doc, name, value, lambda v, name=name: Variant(call={name: v}))


def _argument(function: Any, doc: str, name: str, value: Any, setting: Callable[..., Variant]) -> Argument:
    parameter = named_parameters(function).get(name)
    hint = _resolved(parameter.annotation, function) if parameter else Any
    # In both NumPy's and Google's style, an argument's lines are indented further than its first.
    section = re.search(rf"^( *){re.escape(name)} ?(\(.*\))?:(.*\n?(?:(?:\1 .*)?\n)*)", doc + "\n", re.MULTILINE)
    return Argument(name, value, hint, section[3] if section else "", setting)


def _resolved(hint: Any, owner: Any) -> Any:
    """A postponed annotation. A name that only type checkers import is looked for in the rest of the package."""
    if not isinstance(hint, str):
        return hint
    package = owner.__module__.partition(".")[0]
    homes = [sys.modules.get(owner.__module__), builtins, typing]
    homes += [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    names = {
        name: next((vars(home)[name] for home in homes if home and name in vars(home)), object)
        for name in re.findall(r"[A-Za-z_]\w*", hint)
    }
    with suppress(Exception):
        return eval(hint, names)
    return Any


def _with_fields(argument: Argument, depth: int = 3) -> Iterator[Argument]:
    """An argument and, if it takes a configuration object or a list of them, that object's fields."""
    yield argument
    value, kinds = argument.value, _alternatives(argument.hint)
    listed = [get_args(kind)[0] for kind in kinds if get_origin(kind) in (list, Sequence) and get_args(kind)]
    kind = next(filter(_is_configuration, [type(value), *kinds, *listed]), None)
    if kind is None or not depth or _reason_never(argument):
        return
    fields = {name: each for name, each in named_parameters(kind).items() if not name.startswith("_")}
    hints = {name: _resolved(each.annotation, kind) for name, each in fields.items()}
    current = {name: each.default for name, each in fields.items()}
    marker: dict[str, Any] = {}
    if isinstance(value, kind):
        current, marker = {name: getattr(value, name, None) for name in fields}, {BUILD: partial(_changed, value)}
    elif isinstance(value, Mapping) or any(dict in (each, get_origin(each)) for each in kinds):
        current |= value or {}
    else:
        required = {
            name: get_args(hints[name]) for name, default in current.items() if default is inspect.Parameter.empty
        }
        if not all(get_origin(hints[name]) is Literal for name in required):
            return
        first = {name: "none" if "none" in offered else offered[0] for name, offered in required.items()}
        marker = {BUILD: partial(_in_a_list if kind in listed else _made, kind, first)}

    def setting(name: str, value: Any) -> Variant:
        return argument.setting({**marker, name: value})

    for name in fields:
        field = Argument(f"{argument.path}.{name}", current[name], hints[name], "", partial(setting, name))
        yield from _with_fields(field, depth - 1)


def _is_configuration(kind: Any) -> bool:
    return (
        isinstance(kind, type)
        and not get_args(kind)
        and (dataclasses.is_dataclass(kind) or issubclass(kind, BaseModel))
    )


def _changed(original: Any, /, **fields: Any) -> Any:
    return original.model_copy(update=fields) if isinstance(original, BaseModel) else replace(original, **fields)


def _made(kind: type, required: Mapping[str, Any], /, **fields: Any) -> Any:
    return kind(**{**required, **fields})


def _in_a_list(kind: type, required: Mapping[str, Any], /, **fields: Any) -> list[Any]:
    return [_made(kind, required, **fields)]
