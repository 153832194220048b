"""Longer ways to the same answers: other units and orders, earlier calls, copies, and other company for a query."""

import copy
import pickle
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

import numpy as np
import pandas as pd
import sklearn
import torch

from tfmcert.contracts import tables
from tfmcert.contracts.case import RELATIONS, Choice, Table, declaring
from tfmcert.contracts.profile import Saving
from tfmcert.contracts.specimen import Specimen
from tfmcert.contracts.tables import QUERIES, stacked, take, with_numbers
from tfmcert.contracts.trial import Trial
from tfmcert.derivatives.memory import free_bytes
from tfmcert.estimator import with_options

_DECLARED: list[Choice] = []
ANY_TABLE = ("any-table",)
"""Marks a relation that runs on the user's own table too."""
edit = declaring(_DECLARED, "equivariance", "edit", cost=0.0)
start = declaring(_DECLARED, "memory", "start", cost=0.0)
before = declaring(_DECLARED, "memory", "before", slots=("history",))
after = declaring(_DECLARED, "memory", "after")
ask = declaring(_DECLARED, "queries", "ask", slots=("queries",), cost=0.0)
ask_of_values = declaring(_DECLARED, "values", "ask", slots=("queries",), cost=0.0)
Answers = tuple[Any, Any]
"""Answers, and the rows of the plain queries that they are for."""
LARGEST_COPY = 4 * 2**30


def label_units(X: Any, y: Any, Q: Any, scale: float = 1.0, shift: float = 0.0) -> Table:
    """Labels in other units give the same answers in those units."""
    return X, scale * y + shift, Q


def in_old_units(answers: Any, scale: float = 1.0, shift: float = 0.0) -> Any:
    return (answers - shift) / scale


def feature_units(X: Any, y: Any, Q: Any, scale: Any = 1.0, shift: Any = 0.0) -> Table:
    """Features in other units, each column in its own, give the same answers."""

    def change(cells: Any) -> Any:
        return np.resize(scale, cells.shape[1]) * cells + np.resize(shift, cells.shape[1])

    return with_numbers(X, change), y, with_numbers(Q, change)


# Powers of two, so that the changed table holds the same digits and any gap is the estimator's own.
UNITS: dict[str, dict[str, Any]] = {
    "label-shift/moderate": dict(shift=-128.0),
    "label-shift/large": dict(shift=2.0**21 + 0.1),
    "label-scale/moderate": dict(scale=2.0**10),
    "label-scale/large": dict(scale=2.0**32),
    "label-scale/small": dict(scale=2.0**-32),
    "feature-shift/moderate": dict(shift=(-16.0, 0.0, 32.0, 4.0)),
    "feature-shift/large": dict(shift=2.0**28),
    "feature-scale/moderate": dict(scale=(1.0, 2.0**8, 2.0**4, 2.0**12)),
    "feature-scale/large": dict(scale=2.0**32),
    "feature-scale/small": dict(scale=2.0**-32),
}
for _name, _units in UNITS.items():
    _about: dict[str, Any] = dict(
        name=_name, promise=_name.partition("/")[0], plan="pairs" if "moderate" in _name else "alone"
    )
    if _name.startswith("label"):
        _undo = partial(in_old_units, **_units)
        _fields: dict[str, Any] = dict(
            task="regression", slots=("label-units",), excludes=("label-dtype", "constant-labels")
        )
        edit(**_about, **_fields, undo=_undo)(partial(label_units, **_units))
    else:
        edit(**_about, excludes=("dtype", "one-column"))(partial(feature_units, **_units))


@edit(promise="context-order", general=True)
def context_order(X: Any, y: Any, Q: Any) -> Table:
    """The order of the context's rows changes nothing."""
    order = np.random.RandomState(0).permutation(len(X))
    return take(X, order), y[order], Q


@edit(promise="column-order", plan="alone")
def column_order(X: Any, y: Any, Q: Any) -> Table:
    """The order of the columns changes nothing."""
    X, Q = (with_numbers(part, partial(np.roll, shift=1, axis=1)) for part in (X, Q))
    return X, y, Q


idle = partial(edit, promise="idle-columns", slots=("idle",), statement="An idle column changes nothing.")
idle("unusual", name="idle-columns/constant")(partial(tables.idle_column, value=7.0))
idle("missing", "unusual", name="idle-columns/empty")(partial(tables.idle_column, value=np.nan))


def classes_rotated_back(answers: Any) -> Any:
    return np.roll(answers, -1, axis=1) if answers.ndim == 2 else (answers - 1) % 3


@edit(promise="class-order", task="classification", undo=classes_rotated_back, plan="alone")
def class_order(X: Any, y: Any, Q: Any) -> Table:
    """When each class takes the next one's name, the probabilities move along with them."""
    return X, (y + 1) % (y.max() + 1), Q


renamed = partial(edit, task="classification", slots=("class-names",), statement="Classes may have any names.")
renamed("names", name="class-names/named-classes", excludes=("label-dtype",))(tables.named_classes)
renamed("unusual", name="class-names/gapped-classes", excludes=("label-dtype",))(tables.gapped_classes)


@start(general=True, tags=ANY_TABLE)
def global_seed(trial: Trial) -> None:
    """Two fits agree, whatever the state of the global generators."""


@start("settings", excludes=("package",))
def pandas_output(trial: Trial) -> None:
    """The answers are the same when scikit-learn's transformers are set to return data frames."""
    trial.tape.call("", sklearn.set_config, transform_output="pandas")


def torch_setting(trial: Trial, setter: Any, value: Any) -> None:
    """The answers are the same under another global setting of torch."""
    if "settings" not in trial.specimen.profile.accepts:
        raise SkipTest("it does not declare that it takes other settings of torch")
    trial.tape.call("", setter, value)


start(name="float64-default", plan="alone")(partial(torch_setting, setter=torch.set_default_dtype, value=torch.float64))
start(name="threads", plan="alone")(partial(torch_setting, setter=torch.set_num_threads, value=2))


def other_table(trial: Trial) -> Table:
    """One of the same shape and kinds, with other numbers, strings and labels."""
    X, y, Q = trial.logical
    X, Q = (with_numbers(part, lambda cells: 2 * cells[::-1] + 1) for part in (X, Q))
    if trial.has("mixed"):
        X, Q = (
            part.assign(word=part["word"].replace({"red": "amber", "blue": "new", "new": "odd"})) for part in (X, Q)
        )
    if trial.specimen.task == "regression":
        return X, 3 * y + 9, Q
    return X, np.sort(np.char.upper(y) if y.dtype.kind == "U" else y), Q


def _use(trial: Trial, model: Any, X: Any, y: Any, Q: Any) -> tuple[Any, Any]:
    """A fit and a prediction that may fail. What they leave behind matters, whether they do or not."""
    given = trial.shown(X, "X"), trial.shown(y, "y"), trial.shown(Q, "Q")
    with trial.tape.attempt():
        trial.fit(model, *given[:2])
        trial.read(model, given[2], y)
    return given[:2]


def overwritten(old: Any, new: Any) -> Any:
    """The old array with the new values, where it can hold them."""
    if not (isinstance(old, np.ndarray) and old.flags.writeable and old.dtype == new.dtype):
        return new
    old[...] = new
    return old


@before(tags=ANY_TABLE)
def refit(trial: Trial) -> None:
    """A fit forgets an earlier one on other values, even if they lay in the very same arrays."""
    X, y = _use(trial, trial.model, *other_table(trial))
    trial.X, trial.y = trial.tape.call("X", overwritten, X, trial.X), trial.tape.call("y", overwritten, y, trial.y)


@before(tags=ANY_TABLE)
def refit_labels(trial: Trial) -> None:
    """A fit forgets an earlier one on the very same features with other labels."""
    _, y, Q = trial.logical
    labels, queries = trial.shown(np.roll(y, 1), "y"), trial.shown(Q, "Q")
    with trial.tape.attempt():
        trial.fit(trial.model, trial.X, labels)
        trial.read(trial.model, queries, y)


@before()
def refit_shape(trial: Trial) -> None:
    """A fit forgets an earlier one with other numbers of rows, columns and classes."""
    _use(trial, trial.model, *trial.table(rows=30, columns=5, classes=2))


def refit_after(trial: Trial, trait: Choice) -> None:
    """A fit forgets an earlier one on an awkward table, whether that was refused or not."""
    earlier = replace(trial, choices=[*trial.at("option", "route"), trait])
    _use(earlier, trial.model, *earlier.table())


@before(takes=("saving",), plan="each")
def switched_off(trial: Trial) -> None:
    """A fit uses nothing that an earlier one kept under an option which has since been switched off."""
    if not isinstance(trial.model, sklearn.base.BaseEstimator) or trial.specimen.profile.arguments:
        raise SkipTest("its options are not set by set_params")
    _use(trial, trial.model, *other_table(trial))
    usual = trial.specimen.parameters | trial.specimen.options(choice.variant for choice in trial.at("option"))
    changed = {name: usual[name] for route in trial.at("route") for name in route.variant.options}
    trial.tape.write("{}.set_params(**{})", trial.model, changed)
    with_options(trial.model, changed)


def require_room(trial: Trial, copies: int) -> None:
    """A deep copy takes the weights once more, and a round trip through a file or a pickle three times."""
    needed = copies * trial.specimen.weight_bytes
    if needed > min(LARGEST_COPY, free_bytes(torch.device("cpu")) // trial.specimen.workers):
        raise SkipTest(f"it would take {needed / 2**30:.1f} GiB more memory, for copies of the weights")


def unfitted_copy(original: Any) -> Any:
    made = copy.deepcopy(original)
    gained = set(getattr(made, "__dict__", ())) - set(getattr(original, "__dict__", ()))
    assert not (fitted := sorted(name for name in gained if name.endswith("_"))), f"the copy has {', '.join(fitted)}"
    return made


@before(cost=0.1)
def copied_unfitted(trial: Trial) -> None:
    """A copy of an unfitted estimator does not look fitted, and fits as the original would."""
    require_room(trial, 1)
    trial.model = trial.tape.call("model", unfitted_copy, trial.model)


@after(slots=("meanwhile",), tags=(*ANY_TABLE, "asks-first"), cost=1.5)
def earlier_calls(trial: Trial) -> None:
    """An answer does not depend on earlier queries, and is not overwritten by later ones."""
    tape, (_, y, Q) = trial.tape, trial.logical
    other = other_table(trial)[2]
    queries = trial.shown(other, "Q")
    with tape.attempt():
        trial.read(trial.model, queries, y)
    queries = tape.call("Q", overwritten, queries, trial.shown(Q, "Q"))
    method = next(name for name in ("predict_proba", "predict", "transform") if hasattr(trial.model, name))
    kept = tape.call("kept", with_a_copy, trial.output(trial.model, method, queries))
    with tape.attempt():
        trial.read(trial.model, trial.shown(other, "Q"), y)
    tape.call("", require_as_returned, kept)
    if not trial.at("edit", "form") and not trial.has("every-output"):
        trial.agree(trial.read(trial.model, tape.call("Q", overwritten, queries, trial.shown(Q, "Q")), y), trial.usual)


def with_a_copy(output: Any) -> list[Any]:
    return [output, copy.deepcopy(output)]


def require_as_returned(kept: list[Any]) -> None:
    require_untouched(kept[0], kept[1], "an array that it had returned")


def require_untouched(now: Any, then: Any, what: str) -> None:
    if hasattr(now, "toarray") or hasattr(now, "detach"):
        now, then = (
            part.toarray() if hasattr(part, "toarray") else part.detach().cpu().numpy() for part in (now, then)
        )
    is_same = np.shape(now) == np.shape(then) and pd.DataFrame(now).equals(pd.DataFrame(then))
    assert is_same, f"it changed {what}"


@after(slots=("meanwhile",), tags=("asks-first",))
def after_an_error(trial: Trial) -> None:
    """Queries that are missing or malformed leave no trace, whether they are refused or not."""
    _, y, Q = trial.logical
    for odd in (
        with_numbers(Q, lambda cells: cells * np.nan),
        Q[:, 1:] if isinstance(Q, np.ndarray) else Q.iloc[:, 1:],
    ):
        queries = trial.tape.given("odd", odd)
        with trial.tape.attempt():
            trial.read(trial.model, queries, y)


@after(slots=("meanwhile",), tags=ANY_TABLE)
def other_estimator(trial: Trial) -> None:
    """Two estimators share nothing."""
    X, y, Q = other_table(trial)
    _use(trial, trial.make(), X, y, Q)
    if len(trial.choices) == 1 and trial.specimen.has("predict"):
        X, _, Q = trial.logical
        answers = trial.answer(X, y, Q), trial.answer(stacked(X, take(X, [0])), np.append(y, y[-1]), Q)
        trial.tape.call("", require_own_labels, trial.usual, *answers)


def require_own_labels(usual: Any, with_other_labels: Any, with_one_more: Any) -> None:
    is_stale = np.array_equal(usual, with_other_labels) and not np.array_equal(usual, with_one_more)
    assert not is_stale, "a new estimator gave an earlier one's answers on other labels"


def scramble(*parts: Any) -> None:
    for part in parts:
        if isinstance(part, np.ndarray) and part.flags.writeable:
            part[...] = np.roll(part, 1, axis=0)[::-1]


@after(promise="own-copy", excludes=("untouched", "context-itself"), tags=("any-option",), cost=0.0)
def own_copy(trial: Trial) -> None:
    """What the caller does to the arrays after the fit does not reach the estimator."""
    trial.tape.call("", scramble, trial.X, trial.y)


def _go_on_with(trial: Trial, duplicate: Any) -> None:
    """Making it must leave the original as it was."""
    if len(trial.at("edit", "form", *RELATIONS)) == 1:
        _, y, Q = trial.logical
        trial.agree(trial.read(trial.model, trial.shown(Q, "Q"), y), trial.usual, is_kept=False)
    trial.model = duplicate


@after(slots=("kept",), tags=ANY_TABLE, cost=0.4)
def copied(trial: Trial) -> None:
    """A deep copy of a fitted estimator gives its answers."""
    require_room(trial, 1)
    _go_on_with(trial, trial.tape.call("duplicate", copy.deepcopy, trial.model))


def require_picklable(specimen: Specimen) -> None:
    """A caller may pass a lambda or a local class, but what the estimator makes of them must survive."""
    given = [] if specimen.profile.arguments else [v for v in specimen.parameters.values() if not hasattr(v, "fit")]
    classes = [type(value) for value in (specimen.example, *specimen.parameters.values()) if hasattr(value, "fit")]
    try:
        pickle.dumps([classes, given])
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SkipTest(f"its class or an argument cannot be pickled ({error})") from error


@after(slots=("kept",), tags=ANY_TABLE, general=True, cost=0.4)
def pickled(trial: Trial) -> None:
    """A fitted estimator gives the same answers after a round trip through pickle."""
    require_room(trial, 3)
    require_picklable(trial.specimen)
    _go_on_with(trial, trial.tape.call("loaded", pickle.loads, trial.tape.call("saved", pickle.dumps, trial.model)))


def through_a_file(model: Any, save: Any, load: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pkl")
        return load(type(model), save(model, path) or path)


def saved(trial: Trial, saving: Saving) -> None:
    """An estimator that is saved and loaded gives the same answers."""
    require_room(trial, 3)
    require_picklable(trial.specimen)
    _go_on_with(trial, trial.tape.call("loaded", through_a_file, trial.model, *saving))


def save_by_method(model: Any, path: Path) -> None:
    model.save(str(path))


def load_by_method(kind: Any, path: Path) -> Any:
    return kind.load(str(path))


def ways_of_saving(specimen: Specimen) -> dict[str, Saving]:
    loader = next((vars(kind)["load"] for kind in type(specimen.example).__mro__ if "load" in vars(kind)), None)
    is_usual = specimen.has("save") and isinstance(loader, classmethod | staticmethod)
    return dict(specimen.profile.saving) or ({"plain": (save_by_method, load_by_method)} if is_usual else {})


@ask(general=True, tags=ANY_TABLE, cost=1)
def alone(trial: Trial) -> Answers:
    """A query gets the same answer alone as in a batch."""
    rows = [0] if trial.has("large") else [0, 1, len(trial.logical[2]) - 1]
    return trial.tape.call("found", one_each, [trial.ask(trial.logical[2], [row]) for row in rows]), rows


def one_each(answers: list[Any]) -> Any:
    assert all(each.shape[:1] == (1,) for each in answers), f"one query got an output of shape {answers[0].shape}"
    return np.concatenate(answers)


@ask(general=True, tags=ANY_TABLE)
def reordered(trial: Trial) -> Answers:
    """The answers follow their queries, in any order and however often one is asked."""
    rows = [5, 2, 2, 6, 0, 3, 1]
    return trial.ask(trial.logical[2], rows), rows


def beside(trial: Trial, value: float) -> Answers:
    """An odd query leaves the answers to the others alone."""
    Q = trial.logical[2]
    found = trial.ask(stacked(with_numbers(take(Q, [2]), partial(np.full_like, fill_value=value)), Q))
    return trial.tape.call("found", np.delete, found, 0, 0), None


ask("unusual", name="beside/far", excludes=("float16",))(partial(beside, value=1e6))
ask("missing", name="beside/missing")(partial(beside, value=np.nan))
ask("invalid", name="beside/infinite", plan="alone")(partial(beside, value=np.inf))


def among(trial: Trial, counts: list[int]) -> Answers:
    """A query gets the same answer among any number of others, where they fill their chunks and where they do not."""
    rows = np.random.RandomState(0).randint(QUERIES, size=max(counts))
    found = [trial.ask(trial.logical[2], rows[:count]) for count in counts]
    return trial.tape.call("found", np.concatenate, found), np.concatenate([rows[:count] for count in counts])


@ask(plan="alone")
def as_many_as_columns(trial: Trial) -> Answers:
    """A square table of queries is not taken for its transpose."""
    return among(trial, [trial.logical[2].shape[1]])


@ask(plan="alone")
def as_many_as_rows(trial: Trial) -> Answers:
    """Queries of the context's shape are not taken for the context."""
    return among(trial, [len(trial.logical[0])])


@ask(name="context-itself", plan="alone", cost=1)
def context_as_queries(trial: Trial) -> None:
    """The context, as the very object that was fitted, is answered like any other queries."""
    X, y, _ = trial.logical
    trial.agree(trial.read(trial.model, trial.X, y), trial.read(trial.model, trial.shown(X, "Q"), y))


many = partial(ask, "unusual", tags=("many",), excludes=("large",))
many(name="few-hundred", cost=4, most_rows=2)(partial(among, counts=[257]))


@many(cost=25, plan="alone", general=True)
def chunk_edges(trial: Trial) -> Answers:
    """A query gets the same answer where the queries fill their chunks exactly, and where one is left over."""
    return among(trial, [1000, 1001, 1024] if len(trial.choices) == 1 else [1025])


@ask(implies=("missing-words",), plan="alone")
def retyped(trial: Trial) -> Answers:
    """A query gets the same answer in a data frame of its own, where a missing string makes a column of floats."""
    if "text" not in trial.specimen.profile.accepts:
        raise SkipTest("it does not declare that it takes strings")
    return trial.ask(pd.DataFrame(trial.logical[2].to_dict("records")[1:2])), [1]


def reversed_columns(frame: Any) -> Any:
    return frame.iloc[:, ::-1]


@ask_of_values("reordered", implies=("frame",), tags=ANY_TABLE, excludes=("numbered-columns",))
def reordered_columns(trial: Trial) -> Answers:
    """An estimator that knows the columns' names matches the queries' columns to them, or refuses another order."""
    if not ("frames" in trial.specimen.profile.accepts or hasattr(trial.model, "feature_names_in_")):
        raise SkipTest("it keeps no names of columns")
    _, y, Q = trial.logical
    return trial.read(trial.model, trial.tape.call("Q", reversed_columns, trial.shown(Q, "Q")), y), None


def relations_of(specimen: Specimen) -> list[Choice]:
    declared = list(_DECLARED)
    add_before, add_after = declaring(declared, "memory", "before"), declaring(declared, "memory", "after")
    for trait in tables.TRAITS:
        # On these an estimator takes another path, and may remember that it did.
        if trait.dominates or {"idle", "gaps", "class-names"} & trait.marks or trait.name in ("mixed", "dates"):
            declare = add_before(name=f"refit-after/{trait.name}", slots=("history",), task=trait.task, plan="alone")
            declare(partial(refit_after, trait=trait))
    for name, saving in ways_of_saving(specimen).items():
        add_after(name=f"saved/{name}", slots=("kept",), tags=(*ANY_TABLE, "package"))(partial(saved, saving=saving))
    count = specimen.profile.many_queries
    add_ask = declaring(declared, "queries", "ask", slots=("queries",), tags=("many",), plan="alone")
    add_ask("unusual", name="many", cost=count / 47)(partial(among, counts=[count]))
    return declared
