"""One run of a case: the expected answers from its traits and options alone, and then the same by its longer way."""

import pkgutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from unittest import SkipTest

import numpy as np

from tfmcert.contracts.ambient import isolated
from tfmcert.contracts.case import FLOOR, RELATIONS, Choice, Pair, Stage, Table
from tfmcert.contracts.recording import Tape
from tfmcert.contracts.specimen import Specimen
from tfmcert.contracts.tables import framed, plain, take, with_numbers
from tfmcert.estimator import as_floats, seed_everything

MARGIN = 10
"""The tolerance is this many times what one rounding of the inputs does to the outputs."""
ROUNDINGS = 3
WIDEST = 0.1
"""A gap that only a wider tolerance would excuse is not called agreement."""
WELL_FORMED = "Each query gets a finite prediction, or one probability for each class, which sum to one."


@dataclass
class Violation(Exception):
    kind: str
    detail: str
    size: float | None = None
    tolerance: float | None = None
    """Set if the size is a gap."""


class TooNoisy(Violation):
    pass


@dataclass
class Results:
    """What a trial and those derived from it have compared."""

    outputs: list[Any] = field(default_factory=list)
    gap: float | None = None
    tolerance: float | None = None
    statement: str = ""
    """That of the relation at work, if one of its own comparisons is being made."""
    tables: dict[Hashable, Table] = field(default_factory=dict)


@dataclass
class Trial:
    specimen: Specimen
    choices: Sequence[Choice]
    tape: Tape = field(default_factory=Tape)
    results: Results = field(default_factory=Results)
    rounding: int = 0
    """If not zero, the seed by which each input is moved by one rounding."""

    def __post_init__(self) -> None:
        # What a relation works on: the logical table, the estimator, and the very objects that it was given.
        self.logical: Table
        self.model: Any = None
        self.X: Any = None
        self.y: Any = None
        self.asked: list[tuple[Any, Any]] = []

    def at(self, *stages: Stage) -> list[Choice]:
        return [choice for choice in self.choices if choice.stage in stages]

    def has(self, mark: str) -> bool:
        return any(mark in choice.marks for choice in self.choices)

    def keeping(self, wanted: Callable[[Choice], bool]) -> "Trial":
        return replace(self, choices=[choice for choice in self.choices if wanted(choice)])

    @cached_property
    def plainly(self) -> "Trial":
        """With nothing but the choices that decide the answers."""
        return self.keeping(lambda choice: choice.stage in ("trait", "option"))

    def run(self) -> None:
        own, relations = self.at("own"), self.at("route", "form", *RELATIONS)
        if not (own and all(each in own or any(by.heeds(each) for by in own) for each in self.choices)):
            self._check_form(is_all=len(own) == len(relations))
            if len(own) < len(relations):
                with self.settings():
                    self._vary()
        for relation in own:
            heeded = replace(self, choices=[each for each in self.choices if each is relation or relation.heeds(each)])
            with self._within(relation), heeded.settings():
                relation.act(heeded)

    @contextmanager
    def _within(self, relation: Choice) -> Iterator[None]:
        """One relation among others may find that it does not apply."""
        self.results.statement = relation.statement
        with suppress(*[SkipTest] * (len(self.at(*RELATIONS)) > 1)):
            yield
        self.results.statement = ""

    def _check_form(self, is_all: bool) -> None:
        self.results.statement = WELL_FORMED
        _, y, Q = self.table()
        classes = len(np.unique(y)) if self.specimen.task == "classification" else 0
        has_more = self.has("every-output") or not self.specimen.has("predict")
        answers, proper = self.tape.call("checked", well_formed, self.usual, len(Q), classes, has_more)
        self.agree(answers, proper, is_kept=is_all)
        self.results.statement = ""

    def _vary(self) -> None:
        table = self.table()
        for edit in self.at("edit"):
            table = edit.act(*table)
        self.logical = table
        self.X, self.y = self.shown(table[0], "X"), self.shown(table[1], "y")
        self.seed()
        for relation in self.at("start"):
            relation.act(self)
        self.model = self.make()
        for relation in self.at("before"):
            relation.act(self)
            self.seed()
        self.fit(self.model, self.X, self.y)
        for relation in self.at("after"):
            relation.act(self)
        found, rows = next((each.act(self) for each in self.at("ask")), None) or (self.ask(table[2]), None)
        for choice in reversed(self.choices):
            found = self.tape.call("found", choice.undo, found) if choice.undo else found
        self.agree(found, self.usual if rows is None else self.tape.call("expected", np.take, self.usual, rows, 0))
        for relation in self.at("inspect"):
            with self._within(relation):
                relation.act(self)

    @cached_property
    def usual(self) -> Any:
        """The expected answers, which cases of the same traits and options share."""
        plainly, memo = self.plainly, {} if self.tape.records else self.specimen.memo
        if (key := (self.rounding, *(choice.key for choice in plainly.choices))) not in memo:
            with plainly.settings():
                memo[key] = plainly.answer(*plainly.table())
        return memo[key]

    def table(self, **size: int) -> Table:
        """The logical table: that of the plain size or of `size`, with the case's traits."""
        memo, is_own = self.specimen.memo, self.has("own-table")
        wanted = {name: value for choice in self.choices for name, value in choice.variant.size.items()}
        wanted = {"classes": memo.get("classes", 3), **wanted, **size}
        wanted["classes"] *= self.specimen.task == "classification"
        if (key := (self.rounding, *wanted.items(), *self.at("trait"))) not in self.results.tables:
            X, y, Q = (part.copy() for part in (is_own and self.specimen.own_table) or plain(**wanted))
            if self.rounding:
                X, y, Q = self._rounded(X, y, Q)
            for trait in self.at("trait"):
                X, y, Q = trait.act(X, y, Q) if trait.act and not trait.parts else (X, y, Q)
            self.results.tables[key] = (framed(X), y, framed(Q)) if memo.get("needs frames") else (X, y, Q)
        X, y, Q = self.results.tables[key]
        return X.copy(), y.copy(), Q.copy()

    def _rounded(self, X: Any, y: Any, Q: Any) -> Table:
        draw, variants = np.random.RandomState(self.rounding), [choice.variant for choice in self.choices]
        size = 2.0**-7 if self.specimen.is_coarse or any(variant.coarse for variant in variants) else 2.0**-23

        def move(values: Any) -> Any:
            return (values * (1 + size * draw.choice([-1, 1], values.shape))).astype(np.float32).astype(float)

        hashes = any(variant.hashes for variant in variants)
        if not hashes:
            X, Q = with_numbers(X, move), with_numbers(Q, move)
        # Rounding the labels breaks a tree's ties, so it is done only where the case itself may round them.
        rounds_labels = hashes or self.rounding > ROUNDINGS
        return X, move(y) if rounds_labels and self.specimen.task == "regression" else y, Q

    def shown(self, part: Any, role: str) -> Any:
        """A new copy of one part of a table, in the case's form."""
        part = self.tape.given(role, part.copy())
        for form in self.choices:
            part = self.tape.call(role, form.act, part) if role in form.parts else part
        return part

    @contextmanager
    def settings(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path, value in (item for choice in self.choices for item in choice.variant.settings.items()):
                owner, _, name = path.rpartition(".")
                holder = self.tape.call("settings", pkgutil.resolve_name, owner)
                if not hasattr(holder, name):
                    raise SkipTest(f"this release has no {name}")
                stack.callback(self.tape.call, "", setattr, holder, name, getattr(holder, name))
                self.tape.call("", setattr, holder, name, value)
            yield

    def seed(self, seed: int | None = None) -> None:
        """With the same seed for every fit, a dependence on the global generators breaks one contract and not all."""
        self.tape.call("", seed_everything, int(self.has("global-seed")) if seed is None else seed)

    def make(self) -> Any:
        return self.specimen.make((choice.variant for choice in self.choices), self.tape)

    def fit(self, model: Any, X: Any, y: Any) -> None:
        self.tape.method("", model, "fit", X, y)

    def fitted(self, X: Any, y: Any) -> Any:
        """A new estimator, fitted on a logical table."""
        X, y = self.shown(X, "X"), self.shown(y, "y")
        self.seed()
        model = self.make()
        self.fit(model, X, y)
        return model

    def answer(self, X: Any, y: Any, Q: Any) -> Any:
        return self.read(self.fitted(X, y), self.shown(Q, "Q"), y)

    def ask(self, Q: Any, rows: Any = None) -> Any:
        """The answers of the estimator at work to some logical queries."""
        Q = Q if rows is None else take(Q, rows)
        self.asked.append((self.shown(Q, "Q"), Q))
        return self.read(self.model, self.asked[-1][0], self.logical[1])

    def call(self, model: Any, method: str = "predict") -> dict[str, Any]:
        return self.specimen.call((choice.variant for choice in self.choices), getattr(model, method, None))

    def output(self, model: Any, method: str, Q: Any, **more: Any) -> Any:
        return self.tape.method("output", model, method, Q, **self.call(model, method) | more)

    def read(self, model: Any, Q: Any, y: Any) -> Any:
        """The main output as floats, and under `every-output` further columns in the same units."""
        specimen, tape = self.specimen, self.tape
        classes = np.unique(y) if specimen.task == "classification" else None
        if specimen.profile.reader:
            answers = tape.call("answers", specimen.profile.reader, model, Q, **self.call(model))
        elif classes is None:
            method = "predict" if specimen.has("predict") else "transform"
            answers = tape.call("answers", as_floats, self.output(model, method, Q))
        elif hasattr(model, "predict_proba"):
            answers = tape.call("answers", in_class_order, self.output(model, "predict_proba", Q), model)
        else:
            return tape.call("answers", class_ranks, self.output(model, "predict", Q), classes)
        if not self.has("every-output"):
            return answers
        more = []
        if classes is not None:
            ranks = tape.call("ranks", class_ranks, self.output(model, "predict", Q), classes)
            more.append(tape.call("of_class", probability_of, ranks, answers))
        elif specimen.quantiles:
            more.append(tape.call("quantiles", specimen.quantiles, model, Q, [0.1, 0.5, 0.9], **self.call(model)))
        if classes is None and specimen.takes("return_std"):
            more.append(tape.call("upper", np.sum, self.output(model, "predict", Q, return_std=True), 0))
        return tape.call("answers", np.column_stack, [answers, *more])

    @cached_property
    def unit(self) -> float:
        """What a gap is counted in: the labels' standard deviation, or 1 for classes and for constant labels."""
        is_regression = self.specimen.task == "regression"
        return float(np.nanstd(replace(self, rounding=0).table()[1].astype(float))) or 1.0 if is_regression else 1.0

    def scaled(self, outputs: Any, unit: float | None = None) -> Any:
        """An output of thousands of standard deviations, from an extrapolation, is compared by its leading digits."""
        return 1000 * np.arcsinh(np.asarray(outputs, dtype=float) / (unit or self.unit) / 1000)

    def noise(self, rounding: int) -> float:
        """Only the expected side counts: the noise of a faulty side would excuse its own fault."""
        rounds_labels = self.at("edit") or any(choice.floor > FLOOR or choice.variant.coarse for choice in self.choices)
        exact = Trial(self.specimen, self.choices)
        moved = replace(exact, rounding=rounding + ROUNDINGS * bool(rounds_labels))
        # A repeat that fails excuses nothing, nor does one under a global setting that the case has changed.
        with suppress(Exception), isolated(self.specimen.memo.get("settings")) if self.at("start") else nullcontext():
            return float(np.nan_to_num(np.abs(self.scaled(moved.usual) - self.scaled(exact.usual)).max(), posinf=0.0))
        return 0.0

    def _noise_in_form(self, rounding: int) -> float:
        """A solver that is given float32 may compute in it, and is then as erratic as its problem is ill-conditioned.

        The features grow by a few roundings, all alike, which keeps their ties and leaves any steady fault as it is.
        """
        if any(form.floor > FLOOR for form in self.at("form")):
            formed = Trial(self.specimen, self.at("trait", "option", "form"))
            X, y, Q = formed.table()
            grown = partial(with_numbers, change=lambda cells: cells * (1 + rounding * 2.0**-23))
            with suppress(Exception):
                moved = self.scaled(formed.answer(grown(X), y, grown(Q))) - self.scaled(formed.answer(X, y, Q))
                return float(np.nan_to_num(np.abs(moved).max(), posinf=0.0))
        return 0.0

    def agree(self, found: Any, expected: Any, *, is_kept: bool = True, unit: float | None = None) -> None:
        """Raise a `Violation` unless the two are the same but for rounding."""
        a, b, results = self.scaled(found, unit), self.scaled(expected, unit), self.results
        results.outputs += [a.ravel()] * is_kept
        comparable = a.shape == b.shape and np.isfinite(a).all() and np.isfinite(b).all()
        gap = float(np.abs(a - b).max(initial=0.0)) if comparable else 0.0
        tolerance = floor = max([FLOOR, *(choice.floor for choice in self.choices)])
        # Measuring costs fits, and a gap under the floor needs none. Two exact repeats can have no gap to excuse.
        is_exact = self.has("global-seed") and len(self.at("route", "form", *RELATIONS)) == 1
        for rounding in range(1, ROUNDINGS + 1):
            if gap > tolerance and not is_exact:
                tolerance = max(tolerance, MARGIN * self.noise(rounding), MARGIN * self._noise_in_form(rounding))
        limits = float(f"{tolerance / 1000:.2g}"), float(f"{tolerance * (unit or self.unit):.2g}")
        line = "{}({}, {}, rtol={}, atol={}, equal_nan=False, strict=True)"
        self.tape.write(line, np.testing.assert_allclose, found, expected, *limits)
        if a.shape != b.shape:
            raise Violation("shape", f"the output's shape is {a.shape}, not {b.shape}")
        if not comparable:
            count = int((~np.isfinite(a + b)).sum())
            raise Violation("not finite", f"{count} of {a.size} outputs are not finite", count)
        if results.gap is None or gap > results.gap:
            results.gap, results.tolerance = gap, tolerance
        if gap > tolerance:
            units = "in probability" if self.specimen.task == "classification" else "standard deviations"
            raise Violation(
                "gap", f"the gap is {gap:.2g} {units}, and rounding explains {tolerance:.2g}", gap, tolerance
            )
        if gap > max(floor, WIDEST):
            detail = f"one rounding of the inputs moves its outputs by {tolerance / MARGIN:.2g}, too far to judge"
            raise TooNoisy("noisy", detail, gap, tolerance)


def well_formed(answers: Any, queries: int, classes: int, has_more: bool) -> Pair:
    answers = np.asarray(answers, dtype=float)
    assert answers.shape[:1] == (queries,), f"{queries} queries got outputs of shape {answers.shape}"
    proper = np.nan_to_num(answers)
    if not classes:
        assert has_more or answers.ndim == 1, f"{queries} queries got predictions of shape {answers.shape}"
    elif answers.ndim > 1:
        count = answers.shape[1] - has_more
        assert classes in (1, count), f"{classes} classes got {count} probabilities"
        proper[:, :count] = proper[:, :count].clip(0) / proper[:, :count].clip(0).sum(axis=1, keepdims=True)
    return answers, proper


def in_class_order(output: Any, model: Any) -> Any:
    found, classes = as_floats(output), getattr(model, "classes_", ())
    return found[:, np.argsort(classes)] if found.shape[1:] == np.shape(classes) else found


def class_ranks(output: Any, classes: Any) -> Any:
    predicted = np.asarray(output)
    assert predicted.ndim == 1, f"the predicted classes have the shape {predicted.shape}"
    ranks = {name: float(rank) for rank, name in enumerate(classes.tolist())}
    assert set(predicted.tolist()) <= set(ranks), f"it predicts {set(predicted.tolist())} among the classes {classes}"
    return np.array([ranks[name] for name in predicted.tolist()])


def probability_of(ranks: Any, probabilities: Any) -> Any:
    """The predicted class stands for its probability, which a tie does not make jump."""
    assert len(ranks) == len(probabilities), f"{len(probabilities)} queries got {len(ranks)} classes"
    return probabilities[np.arange(len(ranks)), ranks.astype(int)]
