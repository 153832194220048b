"""Runs one contract, measures its tolerance, and gives its status."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unittest import SkipTest

import numpy as np

from tfmcert.contracts import forms, frames, tables
from tfmcert.contracts.ambient import isolated
from tfmcert.contracts.baseline import digest
from tfmcert.contracts.contract import Contract, Data, Outcome, Pair, Status, Step, Variant
from tfmcert.contracts.families.tables import well_formed
from tfmcert.contracts.refusals import INPUTS, STRICT, innermost, is_deliberate, is_ours, lacks_option, place
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.use import Use
from tfmcert.errors import summary

MARGIN = 10
"""The tolerance is this many times what one rounding of the inputs does to the outputs."""
ROUNDINGS = 3
WIDEST = 0.1
"""A gap that only a wider tolerance would excuse is not called agreement."""
PROBES = {
    "frames": forms.frame,
    "series": forms.series,
    "missing": tables.missing_in_every_row,
    "text": frames.familiar_words,
    "dates": frames.dates,
    "names": tables.named_classes,
}
"""An estimator that manages the plainest input of one of these kinds has shown that it takes the kind."""


@dataclass(frozen=True)
class Judge:
    subject: Subject
    keeps_outputs: bool = False
    """Whether to measure, for a baseline, how far rounding moves the outputs of contracts that hold as well."""

    def __call__(self, contract: Contract, roundings: int = ROUNDINGS) -> Outcome:
        if contract.promise and contract.promise not in self.subject.profile.promises:
            return Outcome(contract.name, "skipped", detail=f"it does not promise {contract.promise}")
        try:
            found, expected = self._run(contract)
        except SkipTest as reason:
            return Outcome(contract.name, "skipped", detail=str(reason))
        except Exception as error:
            return self._failed(contract, error)
        if found.shape != expected.shape:
            return Outcome(contract.name, "broken", detail=f"the shape is {found.shape}, not {expected.shape}")
        finite = np.isfinite(found) & np.isfinite(expected)
        gap = float(np.abs(found[finite] - expected[finite]).max(initial=0.0))
        if not finite.all():
            alike = np.array_equal(np.isfinite(found), np.isfinite(expected)) and gap <= contract.floor
            if (alike or contract.relation is well_formed) and (kind := self._not_taken(contract)):
                return Outcome(contract.name, "skipped", detail=f"it does not take {INPUTS[kind]}")
            return Outcome(contract.name, "broken", detail=f"{(~finite).sum()} of {finite.size} outputs are not finite")
        return self._compared(contract, found, expected, gap, roundings)

    def size(self, contract: Contract) -> dict[str, int]:
        """The arguments of the contract's plain table."""
        size = {"classes": self._classes, **contract.variant.size}
        return {name: value for name, value in size.items() if name != "classes" or self._classes}

    def unit(self, contract: Contract) -> float:
        """What a gap is counted in."""
        return 1.0 if contract.is_skill else self._deviation(contract)

    def _deviation(self, contract: Contract) -> float:
        """That of the contract's labels, or 1 for classes and for labels that do not vary."""
        if self._classes:
            return 1.0
        return float(np.nanstd(np.asarray(self._table(contract)[1], dtype=float))) or 1.0

    def _compared(self, contract: Contract, found: Any, expected: Any, gap: float, roundings: int) -> Outcome:
        tolerance = floor = max(contract.floor, contract.variant.floor)
        # Measuring costs fits, and a gap under the floor needs none.
        for rounding in range(1, roundings + 1):
            if gap > tolerance and contract.rounding != "none":
                tolerance = max(tolerance, MARGIN * self._noise(contract, expected, rounding))
        if gap > floor and gap <= tolerance and gap > WIDEST:
            detail = f"one rounding of the inputs moves its outputs by {tolerance / MARGIN:.2g}, too far to judge"
            return Outcome(contract.name, "skipped", gap, tolerance, detail)
        status: Status = "holds" if gap <= tolerance else "broken"
        unit = "in probability" if self._classes else "in R²" if contract.is_skill else "label deviations"
        allowed = f"{tolerance:.2g} is allowed" if contract.is_skill else f"rounding explains {tolerance:.2g}"
        detail = f"the gap is {gap:.2g} {unit}, and {allowed}"
        outcome = Outcome(contract.name, status, gap, tolerance, "" if status == "holds" else detail)
        if not self.keeps_outputs:
            return outcome
        leeway = max(tolerance, gap, MARGIN * self._noise_of_table(contract))
        # Stored baselines hold every output over the labels' deviation, even a skill.
        kept = found / self._deviation(contract) if contract.is_skill else found
        return replace(outcome, outputs=digest(kept), leeway=leeway)

    def _noise(self, contract: Contract, expected: Any, rounding: int) -> float:
        """Only the expected side counts: the noise of a faulty side would excuse its own fault."""
        with suppress(Exception):  # A repeat that fails excuses nothing.
            return float(np.nan_to_num(np.abs(self._run(contract, rounding)[1] - expected).max(), posinf=0.0))
        return 0.0

    def _noise_of_table(self, contract: Contract) -> float:
        """The noise of the usual answer on the contract's table, which many contracts share."""
        usual = replace(contract, relation=_usual, arguments={}, rounding="features", reloads=False)
        if self.subject.profile.stable and (contract.is_large or "columns" not in contract.variant.size):
            usual = Contract(contract.name, _usual, reader=contract.reader)
        with suppress(Exception):  # Some contracts are about tables that are refused.
            return self._noise(usual, self._run(usual)[1], 1)
        return 0.0

    def _run(self, contract: Contract, rounding: int = 0) -> Pair:
        """Both sides, in the contract's unit."""
        reader = contract.reader or self.subject.reader
        use = Use(self.subject, contract.variant, contract.usual or contract.variant, reader, self._answers)
        arguments = {name: v.change if isinstance(v, Step) else v for name, v in contract.arguments.items()}
        keep_weights = nullcontext if contract.reloads else self.subject.profile.keep_weights
        with isolated(), keep_weights(self.subject.estimator):
            sides = contract.relation(use, *self._table(contract, rounding), **arguments)
            found, expected = (np.asarray(side, dtype=float) / self.unit(contract) for side in sides)
            # An output of thousands of deviations, from an extrapolation, is compared by its leading digits.
            return 1000 * np.arcsinh(found / 1000), 1000 * np.arcsinh(expected / 1000)

    def _table(self, contract: Contract, rounding: int = 0) -> Data:
        X, y, Q = tables.plain(**self.size(contract))
        if rounding:
            move = _one_rounding(rounding, self.subject.rounding)
            if not contract.variant.hashes:
                X, Q = move(X), move(Q)
            if not self._classes and (contract.variant.hashes or contract.rounding == "all"):
                y = move(y)
        for step in contract.table:
            X, y, Q = step.change(X, y, Q)
        return X, y, Q

    def _failed(self, contract: Contract, error: Exception) -> Outcome:
        subject, needs, relation = self.subject, contract.all_needs, contract.relation.__code__
        if is_ours(error) or (isinstance(error, AssertionError) and innermost(error).tb_frame.f_code is relation):
            return Outcome(contract.name, "broken", detail=str(error))
        sides = [side for side in (contract.variant, contract.usual) if side and side != Variant()]
        options = [(subject.options(side), subject.call(side)) for side in sides]
        if subject.profile.spans_releases and lacks_option(error, options):
            return Outcome(contract.name, "skipped", detail=f"this release lacks the option ({summary(error)})")
        refused, kind = needs - set(subject.profile.accepts) and is_deliberate(error, needs), self._not_taken(contract)
        if not (refused or kind) or self._input_is_not_the_cause(contract):
            return Outcome(contract.name, "broken", detail=f"{summary(error)}, in {place(error)}", crashed=True)
        if refused or not kind:
            return Outcome(contract.name, "refused", detail=summary(error))
        status: Status = "refused" if isinstance(error, ValueError | TypeError) else "skipped"
        return Outcome(contract.name, status, detail=f"it does not take {INPUTS[kind]} ({summary(error)})")

    def _input_is_not_the_cause(self, contract: Contract) -> bool:
        """A new estimator answers each of the contract's tables, or its option fails on the plain one too."""
        variant = contract.variant
        fresh = Contract(contract.name, _usual, variant=variant, reader=contract.reader)
        if variant.options and not (variant.table or variant.size) and not self._answers_to(fresh):
            return True
        changed = [(*contract.table, step) for step in contract.steps[len(contract.table) :]]
        given = (replace(fresh, table=table) for table in (contract.table, *changed))
        # But for an unusual size, its own needs are of inputs that its relation makes, which cannot be tried apart.
        made = contract.needs - {"unusual"} if variant.size else contract.needs
        return not made and all(map(self._answers_to, given))

    def _answers_to(self, contract: Contract) -> bool:
        with suppress(Exception):
            return bool(np.isfinite(self._run(contract)[0]).all())
        return False

    def _not_taken(self, contract: Contract) -> str | None:
        """A kind of input in the contract that the estimator neither declares nor has shown that it takes."""
        for kind in sorted(contract.all_needs - STRICT - set(self.subject.profile.accepts)):
            if kind not in self._shown:
                return kind
        return None

    @cached_property
    def _shown(self) -> set[str]:
        undeclared = PROBES.keys() - set(self.subject.profile.accepts)
        return {kind for kind in undeclared if self._answers_to(Contract(kind, _usual, (PROBES[kind],)))}

    @cached_property
    def _answers(self) -> dict[bytes, Any]:
        return {}

    @cached_property
    def _classes(self) -> int:
        """Three, or two for a classifier that refuses more. Zero for a regressor."""
        if self.subject.task == "regression":
            return 0
        use = Use(self.subject, Variant(), Variant(), self.subject.reader, self._answers)
        try:
            with isolated():
                use.usual(*tables.plain(classes=3))
        except Exception as error:
            return 2 if is_deliberate(error, frozenset()) else 3
        return 3


def _usual(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    answer = use.usual(X, y, Q)
    return answer, answer


def _one_rounding(seed: int, size: float) -> Callable[[Any], Any]:
    """Moves each value up or down by this share of itself, to another that float32 holds."""
    draw = np.random.RandomState(seed)
    return lambda values: (values * (1 + size * draw.choice([-1, 1], values.shape))).astype(np.float32).astype(float)
