"""An easy task is learned: at all, from each kind of column as from floats, and under each option as without it.

No baseline is needed for these, so they find the numbers that are silently wrong by every route alike.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import SkipTest

import numpy as np
import pandas as pd
import scipy

from tfmcert.contracts.case import Choice, declaring
from tfmcert.contracts.specimen import Specimen
from tfmcert.contracts.tables import framed
from tfmcert.contracts.trial import Trial, Violation

_DECLARED: list[Choice] = []
own = declaring(_DECLARED, "outputs", "own")
learning = partial(own, slots=("signal",), cost=2, takes=("learns", "more-rows", "class-count", "class-names"))
ROWS, QUERIES = 72, 24
LOSS = 0.4
"""The loss of skill that counts. Options and encodings may differ a little, and a misplaced class loses far more."""
LEAST = {"regression": 0.05, "classification": 0.25}
"""The skill that chance does not reach on so few queries."""
Signal = Callable[[Any], tuple[Any, Any]]
"""From latent values near -1 or 1, of shape (n, d), to columns of some kind and their values as floats near 1."""


@dataclass(frozen=True)
class Task:
    """Each of d columns tells of one class, or the labels are the sum of two. The other columns are noise."""

    cells: Any
    y: Any
    truth: Any
    """The queries' labels, or the ranks of their classes."""
    signals: slice

    def __getitem__(self, rows: slice) -> Any:
        return self.cells[rows] if isinstance(self.cells, np.ndarray) else self.cells[rows].reset_index(drop=True)


def easy_task(trial: Trial, signal: Signal, scale: float, *, in_floats: bool = False, noise_first: int = 0) -> Task:
    draw = np.random.RandomState(0)
    rows = next((choice.variant.size["rows"] for choice in trial.choices if "more-rows" in choice.tags), ROWS)
    classes = 2 if trial.has("two-classes") else trial.specimen.memo.get("classes", 3)
    codes = np.concatenate([draw.permutation(rows), np.arange(QUERIES)]) % classes
    classifies = trial.specimen.task == "classification"
    noise = draw.normal(size=(len(codes), classes if classifies else 2)).clip(-2.5, 2.5)
    columns, numbers = signal(2 * np.eye(classes)[codes] - 1 + 0.25 * noise if classifies else noise)
    y = codes if classifies else scale * numbers.sum(axis=1)
    for trait in trial.at("trait"):
        y = trait.act(None, y, None)[1] if "class-names" in trait.slots else y
    idle = draw.uniform(size=(len(y), noise_first or 1))
    parts = [pd.DataFrame(numbers if in_floats else columns), pd.DataFrame(idle)][:: -1 if noise_first else 1]
    cells = pd.concat(parts, axis=1, ignore_index=True).add_prefix("x")
    is_plain = all(cells.dtypes == "float64") and not trial.specimen.memo.get("needs frames")
    truth = np.searchsorted(np.unique(y), y) if classifies else y
    signals = slice(noise_first, noise_first + numbers.shape[1])
    return Task(cells.to_numpy(copy=True) if is_plain else cells, y[:rows], truth[rows:], signals)


def skill(answers: Any, truth: Any) -> Any:
    """R², or the mean of the accuracy and of the true class's probability. It is 0 for chance and 1 at best."""
    if truth.dtype.kind == "f":
        return np.nan_to_num(1 - np.mean((answers - truth) ** 2) / truth.var()).clip(0)
    classes = truth.max() + 1
    probabilities = answers if answers.ndim == 2 else np.eye(classes)[answers.astype(int)]
    right = np.mean(probabilities.argmax(axis=1) == truth) + probabilities[np.arange(len(truth)), truth].mean()
    return np.nan_to_num((right / 2 - 1 / classes) / (1 - 1 / classes)).clip(0)


@dataclass(frozen=True)
class Fit:
    trial: Trial
    task: Task
    model: Any
    answers: Any
    skill: Any

    def effect(self, of_signals: bool) -> Any:
        """How far the answers move when the queries swap their values in the signals' columns, or in the others."""
        queries, tape = self.task[-QUERIES:], self.trial.tape
        moved = framed(queries).copy()
        for name in moved.columns[self.task.signals] if of_signals else moved.columns.delete(self.task.signals):
            moved[name] = moved[name].iloc[np.roll(np.arange(QUERIES), 1)].reset_index(drop=True)
        given = tape.given("Q", moved.to_numpy(copy=True) if isinstance(queries, np.ndarray) else moved)
        return tape.call("effect", largest_gap, self.trial.read(self.model, given, self.task.y), self.answers)


def largest_gap(a: Any, b: Any) -> Any:
    return np.abs(a - b).max()


def fit(trial: Trial, task: Task) -> Fit:
    model = trial.fitted(task[:-QUERIES], task.y)
    answers = trial.read(model, trial.shown(task[-QUERIES:], "Q"), task.y)
    return Fit(trial, task, model, answers, trial.tape.call("learned", skill, answers, task.truth))


def floats(latent: Any) -> tuple[Any, Any]:
    """Positive, and with labels that need no intercept, so that any kind of model can fit them."""
    return latent + 3, latent + 3


def usual_skill(trial: Trial) -> tuple[float, float]:
    """The best that its usual options, or its plainest, reach, and the scale of the labels at which they do."""
    specimen, classes = trial.specimen, [choice for choice in trial.choices if "class-count" in choice.tags]
    if (key := ("skill", bool(classes))) not in specimen.memo:
        usual = Trial(specimen, classes)
        # A penalty of a fixed size suits large labels, and a step of a fixed size small ones.
        best = float(fit(usual, easy_task(usual, floats, 1.0)).skill), 1.0
        if best[0] < 0.9 and specimen.task == "regression":
            best = max(best, (float(fit(usual, easy_task(usual, floats, 32.0)).skill), 32.0))
        if plainest := specimen.profile.plainest:
            one = replace(usual, choices=[*classes, Choice("options", "plainest", "option", variant=plainest)])
            best = max(best, (float(fit(one, easy_task(one, floats, best[1])).skill), best[1]))
        specimen.memo[key] = best
    return specimen.memo[key]


def _require_skill(trial: Trial, found: Any, least: float, allowed: float, instead: str) -> None:
    trial.tape.write("assert {0} >= {1}, {0}", found, round(least, 3))
    loss = max(0.0, least + allowed - float(found))
    trial.results.gap, trial.results.tolerance = loss, allowed
    if found < least:
        raise Violation("skill", f"its skill on an easy task is {found:.2f}, {instead}", loss, allowed)


@learning(general=True)
def learns(trial: Trial) -> None:
    """An easy task is learned better than by the labels' mean, and no option or size loses much of that."""
    if trial.specimen.is_untrained:
        raise SkipTest("these weights are random, and have no skill")
    usual, scale = usual_skill(trial)
    found = fit(trial, easy_task(trial, floats, scale)).skill
    if len(trial.choices) == 1:
        _require_skill(trial, found, LEAST[trial.specimen.task], 0.0, "where the labels' mean has 0")
    options = trial.at("option")
    if len(options) > 1 and usual / 4 <= found < usual - LOSS:  # Small losses add up, so each must show its own.
        for option in options:
            learns(replace(trial, choices=[each for each in trial.choices if each is option or each not in options]))
    else:
        _require_skill(trial, found, usual - LOSS, LOSS, f"and {usual:.2f} at its plainest")


def learns_from(trial: Trial, signal: Signal, only_heeded: bool = False, noise_first: int = 0) -> None:
    """A signal is learned in this kind of column as it is in floats."""
    is_untrained = trial.specimen.is_untrained
    scale = 1.0 if is_untrained else usual_skill(trial)[1]
    found = fit(trial, easy_task(trial, signal, scale, noise_first=noise_first))
    if found.skill >= 1 - LOSS and not trial.tape.records:
        return
    heeded = found.effect(of_signals=True)
    if heeded > 0.01 * scale and (is_untrained or only_heeded):
        return
    others = found.effect(of_signals=False)
    if trial.has("missing") and heeded == others == 0 and "missing" not in trial.specimen.profile.accepts:
        raise SkipTest("it does not take missing cells: all queries get one answer, as if NaN had spread")
    # A model that is sensitive to scale may learn a column badly, but then it heeds the column, or heeds none.
    is_ignored = heeded <= 1e-5 * others and others > 1e-5 * scale
    if not is_ignored and (is_untrained or only_heeded):
        return
    twin = fit(trial, easy_task(trial, signal, scale, in_floats=True))
    if is_ignored and twin.effect(of_signals=True) > 0.01 * twin.effect(of_signals=False):
        trial.tape.write("assert {0} > 1e-5 * {1}, ({0}, {1})", heeded, others)
        raise Violation(
            "ignored", "the answers do not depend on the columns that hold the signal, as they do in floats"
        )
    if not (is_untrained or only_heeded) and _learns_raw_numbers(trial, found, twin):
        _require_skill(trial, found.skill, twin.skill - LOSS, LOSS, f"and {twin.skill:.2f} with the signal in floats")


def _learns_raw_numbers(trial: Trial, found: Fit, twin: Fit) -> bool:
    """A date is a huge number, which a model that is sensitive to scale learns no better as a float."""
    cells = found.task.cells
    times = [name for name in framed(cells) if framed(cells)[name].dtype.kind in "mM"]
    if not times:
        return True
    raw = cells.assign(**{name: cells[name].dt.as_unit("ns").astype("int64").astype(float) for name in times})
    return bool(fit(trial, replace(found.task, cells=raw)).skill >= twin.skill - LOSS)


def _two_valued(latent: Any, low: Any, high: Any, dtype: str) -> tuple[Any, Any]:
    return pd.DataFrame(np.where(latent > 0, high, low)).astype(dtype), 1.0 * (latent > 0)


def _whole(latent: Any, start: Any = 0, step: Any = 1) -> tuple[Any, Any]:
    """Few values, each of which the context has, so that they may be learned as categories too."""
    levels = np.round(latent).clip(-2, 2).astype(int) + 2
    return start + step * levels, 1.0 * levels


def _far(latent: Any) -> tuple[Any, Any]:
    return 2000 + np.exp(latent / 1.25), np.exp(latent / 1.25)


def _scaled(latent: Any) -> tuple[Any, Any]:
    return (latent + 3) * np.resize([1e-3, 1e6], latent.shape[1]), latent + 3


def _with_gaps(latent: Any) -> tuple[Any, Any]:
    cells = latent + 3
    cells[:-QUERIES:11, 0] = cells[5:-QUERIES:11, 1] = np.nan
    return cells, latent + 3


def _kind(name: str, signal: Signal, *needs: str, how: Any = None, **fields: Any) -> None:
    learning(*needs, name=f"learns/{name}", **fields)(partial(learns_from, signal=signal, **how or {}))


_HEEDED = dict(only_heeded=True)
_DAYS = np.timedelta64(200 * 86_400, "s")
_kind("flags", partial(_two_valued, low=False, high=True, dtype="bool"), "frames", "flags")
_kind("strings", partial(_two_valued, low="low", high="high", dtype="str"), "frames", "text")
_kind("categories", partial(_two_valued, low="low", high="high", dtype="category"), "frames", "text", plan="alone")
_kind("integers", _whole, "frames")
_kind("dates", partial(_whole, start=np.datetime64("2019-01-15", "s"), step=_DAYS), "frames", "dates")
_kind("durations", partial(_whole, start=_DAYS, step=_DAYS), "frames", "durations", how=_HEEDED, plan="alone")
_kind("gaps", _with_gaps, "missing")
# In a row, an option that keeps the original columns would hide another that collapses them.
_kind("far-from-zero", _far, "unusual", how=_HEEDED, plan="each", takes=("learns",), general=True)
_kind("unlike-scales", _scaled, "unusual", promise="feature-scale", tags=("any-option",))
_kind("last-columns", floats, "unusual", how=dict(only_heeded=True, noise_first=9), plan="alone")


def shown_classes(X: Any, y: Any) -> Any:
    """Features whose digits in base three spell each row's class."""
    classes, codes = np.unique(y, return_inverse=True)
    places = 3 ** (np.arange(X.shape[1]) % int(np.ceil(np.log(len(classes)) / np.log(3))))
    return X / 20 + codes[:, None] // places % 3


def in_place_and_best(answers: Any, y: Any) -> tuple[Any, Any]:
    """Row k is the mean answer for class k. An estimator that learns nothing has the same trace in every order."""
    classes, codes = np.unique(y, return_inverse=True)
    assert answers.shape == (len(y), len(classes)), f"{len(classes)} classes got probabilities of shape {answers.shape}"
    confusion = np.nan_to_num([answers[codes == code].mean(axis=0) for code in range(len(classes))])
    return np.trace(confusion) / len(classes), confusion[scipy.optimize.linear_sum_assignment(confusion, True)].mean()


@own(task="classification", takes=("classes", "class-names"), excludes=("one-class",), plan="each", cost=3)
def columns(trial: Trial) -> None:
    """On a table that gives its classes away, no other order of the probabilities' columns fits them better."""
    if not trial.specimen.has("predict_proba"):
        raise SkipTest("it gives no probabilities")
    X, y, _ = trial.table()
    X = (framed if trial.specimen.memo.get("needs frames") else np.asarray)(shown_classes(np.asarray(X), y))
    found, best = trial.tape.call("pair", in_place_and_best, trial.answer(X, y, X + 0.01), y)
    _require_skill(trial, found, best - 0.25, 0.25, f"and {best:.2f} with its columns in another order")


@declaring(_DECLARED, "equivariance", "own")(
    promise="constant-labels", implies=("tables/constant-labels",), plan="alone"
)
def constant_labels(trial: Trial) -> None:
    """Labels that are all the same are predicted as that value."""
    trial.agree(trial.usual, np.full(len(trial.usual), trial.table()[1][0]))


def require_a_change(answers: Any, usual: Any, end: str) -> None:
    assert not np.array_equal(answers, usual), f"the two {end} labels make no difference"


@own(task="regression", promise="every-label", tags=("any-option",), plan="alone", general=True)
def labels_count(trial: Trial) -> None:
    """The lowest labels and the highest ones reach the model: when the two at either end are swapped, it notices."""
    (X, y, Q), usual = trial.table(), trial.usual
    order = np.argsort(y)

    def swapping(rows: Any) -> Any:
        swapped = y.copy()
        swapped[rows] = y[rows[::-1]]
        return trial.answer(X, swapped, Q)

    for end, rows in (("lowest", order[:2]), ("highest", order[-2:])):
        answers = swapping(rows)
        # An untrained network can heed labels so little that so small a swap is rounded away.
        if np.array_equal(answers, usual):
            expected = largest_gap(swapping(order[[0, -1]]), usual) * np.ptp(y[rows]) / np.ptp(y)
            if 0 < expected < 1e-6 * np.abs(usual).max():
                raise SkipTest("its answers depend too little on the labels to tell")
        trial.tape.call("", require_a_change, answers, usual, end)


def learning_of(specimen: Specimen) -> list[Choice]:
    if not specimen.has("predict"):
        return []
    return [
        replace(each, plan="alone")
        if specimen.is_untrained and "signal" in each.slots and each.plan == "pairs"
        else each
        for each in _DECLARED
    ]
