"""What can be seen of a fitted estimator: that its methods agree, and that it has changed nothing of the caller's."""

import random
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import SkipTest

import numpy as np
import torch
from sklearn.utils import estimator_checks

from tfmcert.contracts.ambient import changed_since, settings
from tfmcert.contracts.case import Choice, Pair, declaring
from tfmcert.contracts.relations import ANY_TABLE, require_room, require_untouched
from tfmcert.contracts.specimen import Specimen
from tfmcert.contracts.tables import stacked, take, with_numbers
from tfmcert.contracts.trial import Trial, class_ranks, probability_of
from tfmcert.estimator import as_floats, named_parameters, scikit_learn_parameters

_DECLARED: list[Choice] = []
outputs = declaring(_DECLARED, "outputs", "inspect")
memory = declaring(_DECLARED, "memory", "inspect", cost=0.1)
process = declaring(_DECLARED, "memory", "own", takes=("option", "route"))
SCIKIT_LEARN = ("check_estimators_unfitted", "check_get_params_invariance", "check_n_features_in_after_fitting")


def inspection(name: str, function: Callable[..., Pair], unit: float | None = None, **fields: Any) -> Choice:
    """A relation among a fitted estimator's outputs, whose gap is counted in `unit` if they are not in the labels'.

    `function` takes those of `model`, `Q`, `y`, `call` and `quantiles` that it names, and returns what was found and
    what that must equal. Scripts quote it.
    """
    wanted = named_parameters(function)

    def act(trial: Trial) -> None:
        _, y, Q = trial.logical
        offered = dict(model=trial.model, Q=trial.shown(Q, "Q"), y=y, call=trial.call(trial.model))
        offered["quantiles"] = trial.specimen.quantiles
        given = {key: value for key, value in offered.items() if key in wanted}
        trial.agree(*trial.tape.call("pair", function, **given), unit=unit)

    statement = (getattr(function, "func", function).__doc__ or "").partition("\n")[0]
    about = {"statement": statement, "tags": ("package",), **fields}
    about["excludes"] = ("label-units", *about.get("excludes", ()))
    return Choice("outputs", name, "inspect", act, **about)


def likeliest(ranks: Any, probabilities: Any, scores: Any = None) -> Pair:
    if scores is not None:  # Platt's probabilities may disagree with the scores near a border.
        scores = np.reshape(scores, (len(ranks), -1))
        best = scores.argmax(axis=1) if scores.shape[1] > 1 else scores[:, 0] > 0
        if np.mean(best == ranks) > 0.9 and np.mean(probabilities.argmax(axis=1) == ranks) > 0.5:
            return probabilities.max(axis=1), probabilities.max(axis=1)
    return probability_of(ranks, probabilities), probabilities.max(axis=1)


@outputs(task="classification", general=True, tags=ANY_TABLE, excludes=("arbitrary", "small-batches", "large"))
def likeliest_class(trial: Trial) -> None:
    """`predict` names a class of the context: that of the highest probability, or else of the highest score."""
    (X, y, Q), model, tape = trial.logical, trial.model, trial.tape
    # With each column shuffled on its own, many rows lie near a border between classes.
    rows = take(X, np.arange(40) % len(X))
    Q = stacked(Q, with_numbers(rows, lambda cells: np.random.default_rng(0).permuted(cells, axis=0)))
    classes, queries = np.unique(y), trial.shown(Q, "Q")
    ranks = tape.call("ranks", class_ranks, trial.output(model, "predict", queries), classes)
    tape.call("", require_classes, model, classes)
    if hasattr(model, "predict_proba"):
        probabilities = trial.keeping(lambda choice: choice.name != "every-output").read(model, queries, y)
        has_scores = hasattr(model, "decision_function")
        scores = [tape.method("scores", model, "decision_function", queries)] if has_scores else []
        trial.agree(*tape.call("pair", likeliest, ranks, probabilities, *scores))


def require_classes(model: Any, classes: Any) -> None:
    listed = np.asarray(getattr(model, "classes_", classes)).tolist()
    assert sorted(listed) == classes.tolist(), f"classes_ is {listed}, and the labels are {classes}"


def log_probabilities(model: Any, Q: Any) -> Pair:
    """`predict_log_proba` is the logarithm of `predict_proba`."""
    if not hasattr(model, "predict_log_proba"):
        raise SkipTest("it has no probabilities under these options")
    return np.exp(as_floats(model.predict_log_proba(Q))), as_floats(model.predict_proba(Q))


def deviation(model: Any, Q: Any, call: dict[str, Any]) -> Pair:
    """Asking for the standard deviation changes no prediction, and gives no negative one."""
    mean, spread = map(as_floats, model.predict(Q, return_std=True, **call))
    return np.stack([mean, spread]), np.stack([as_floats(model.predict(Q, **call)), np.abs(spread)])


def quantile_levels(model: Any, Q: Any, quantiles: Any, call: dict[str, Any]) -> Pair:
    """Quantiles ascend, and one level's is the same whichever others are asked for, and in whatever order."""
    together = quantiles(model, Q, [0.001, 0.05, 0.25, 0.5, 0.75, 0.999], **call)
    assert together.shape == (len(Q), 6), f"6 levels got quantiles of shape {together.shape}"
    found = [together, quantiles(model, Q, [0.75, 0.05], **call), quantiles(model, Q, [0.5], **call)]
    return np.hstack(found), np.hstack([np.sort(together), together[:, [4, 1, 3]]])


def mean_among_quantiles(model: Any, Q: Any, quantiles: Any, call: dict[str, Any]) -> Pair:
    """The prediction lies between the quantiles at 0.1% and 99.9%."""
    found = as_floats(model.predict(Q, **call))
    return found, np.clip(found, *np.sort(quantiles(model, Q, [0.001, 0.999], **call)).T)


def embeddings(model: Any, Q: Any, method: str) -> Pair:
    """A query's embedding is finite, and the same alone as in a batch."""
    together, alone = (as_floats(getattr(model, method)(part)) for part in (Q, Q[1:2]))
    axis = together.shape.index(len(Q))
    return alone.ravel(), together.take([1], axis).ravel()


@memory(general=True, tags=ANY_TABLE, excludes=("refit",))
def untouched(trial: Trial) -> None:
    """The caller's features, labels and queries are left as they were."""
    X, y, _ = trial.logical
    given = [(trial.X, X, "X", "features"), (trial.y, y, "y", "labels")]
    for now, logical, role, name in [*given, *((shown, Q, "Q", "queries") for shown, Q in trial.asked)]:
        trial.tape.call("", require_untouched, now, trial.shown(logical, role), f"the caller's {name}")


def require_parameters(model: Any, unfitted: Any) -> None:
    plain = (bool, int, float, str, list, tuple, dict, type(None))
    now, then = (each.get_params() for each in (model, unfitted))
    changed = [name for name in then if isinstance(then[name], plain) and repr(now.get(name)) != repr(then[name])]
    # A list of steps is fitted in place, and an object's address says nothing.
    changed = [name for name in changed if " at 0x" not in repr(then[name])]
    assert not changed, f"it changes its parameter {', '.join(changed)}"


@memory(tags=ANY_TABLE, excludes=("kept", "switched-off"))
def leaves_parameters(trial: Trial) -> None:
    """A fit and a prediction leave the estimator's own parameters as they were given."""
    if not scikit_learn_parameters(trial.model):
        raise SkipTest("it has no get_params")
    trial.tape.call("", require_parameters, trial.model, trial.make())


def draws() -> dict[str, float]:
    return {"random": random.random(), "NumPy": np.random.random(), "torch": torch.rand(()).item()}


def require_other_draws(first: dict[str, float], second: dict[str, float]) -> None:
    reseeded = [name for name, value in first.items() if value == second[name]]
    assert not reseeded, f"it seeds the global generator of {' and '.join(reseeded)}"


def _fit_and_read(trial: Trial, model: Any) -> None:
    X, y, Q = trial.table()
    trial.fit(model, trial.shown(X, "X"), trial.shown(y, "y"))
    trial.read(model, trial.shown(Q, "Q"), y)


@process(cost=2, most_rows=3)
def does_not_reseed(trial: Trial) -> None:
    """The caller's random numbers are not reset by a fit or a prediction."""
    drawn = []
    for seed in (1, 2):
        model = trial.make()  # What the caller's own factory does is not the estimator's doing.
        trial.seed(seed)
        _fit_and_read(trial, model)
        drawn.append(trial.tape.call("drawn", draws))
    trial.tape.call("", require_other_draws, *drawn)


def require_settings(before: Any) -> None:
    changed = [f"{group} ({key})" for group, key in changed_since(before)]
    assert not changed, f"it changes {', '.join(changed)}"


@process(most_rows=4)
def leaves_settings(trial: Trial) -> None:
    """The process's settings are the same after a fit and a prediction."""
    model = trial.make()
    if len(trial.choices) == 1:
        trial.tape.call("", torch.set_num_threads, 2)
    trial.tape.call("", warnings.simplefilter, "default")
    before = trial.tape.call("before", settings)
    _fit_and_read(trial, model)
    trial.tape.call("", require_settings, before)


def scikit_learn(trial: Trial, check: str) -> None:
    """scikit-learn's own check passes."""
    if not hasattr(estimator_checks, check):
        raise SkipTest(f"this scikit-learn has no {check}")
    require_room(trial, 1)
    model = trial.make()
    trial.tape.call("", getattr(estimator_checks, check), type(model).__name__, model)


def inspections_of(specimen: Specimen) -> list[Choice]:
    declared = list(_DECLARED)
    if specimen.has("predict_log_proba"):
        declared.append(inspection("log-probabilities", log_probabilities))
    if specimen.task == "regression" and specimen.takes("return_std"):
        declared.append(inspection("deviation", deviation))
    if specimen.quantiles:
        declared.append(inspection("quantile-levels", quantile_levels, most_rows=3, cost=3))
        declared.append(inspection("mean-among-quantiles", mean_among_quantiles, implies=("negative",), plan="alone"))
    method = next(filter(specimen.has, ("get_embeddings", "embed", "transform")), None)
    if method and specimen.has("predict"):  # A transform may pass missing cells on.
        excludes = ("missing", "typed") * (method == "transform")
        declared.append(
            inspection("embeddings", partial(embeddings, method=method), 10.0, excludes=excludes, most_rows=4, cost=2)
        )
    for check in SCIKIT_LEARN:
        name = f"scikit-learn/{check.removeprefix('check_').replace('_', '-')}"
        own = declaring(declared, "outputs", "own")(name=name, promise="scikit-learn", plan="alone")
        own(partial(scikit_learn, check=check))
    return declared
