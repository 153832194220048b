"""Runs one case, inside a worker, and gives its status."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import SkipTest

import numpy as np

from tfmcert.contracts import baseline, refusals
from tfmcert.contracts.ambient import Fence, isolated
from tfmcert.contracts.case import FLOOR, Case, Choice, Outcome, Status
from tfmcert.contracts.inspections import require_settings
from tfmcert.contracts.recording import Recorder
from tfmcert.contracts.space import DATA, Space
from tfmcert.contracts.specimen import Specimen
from tfmcert.contracts.tables import framed
from tfmcert.contracts.trial import MARGIN, WELL_FORMED, TooNoisy, Trial, Violation
from tfmcert.derivatives.memory import is_exhausted
from tfmcert.errors import summary

ROW = 8
"""A case of so many choices was planned or drawn. Those that stand for themselves have fewer."""


@dataclass
class Judge:
    specimen: Specimen
    space: Space
    keeps_outputs: bool = False
    """Whether to measure, for a baseline, how far rounding moves the outputs."""

    def __call__(self, case: Case, is_a_step: bool = False) -> Outcome:
        """A step on the way to a failure's cause is reported only if it fails, so it needs no outputs if it holds."""
        outcome = self._once(case, is_a_step)
        # The first use of an option may import modules, which set things of their own.
        return self._once(case, is_a_step) if outcome.kind == require_settings.__name__ else outcome

    def _once(self, case: Case, is_a_step: bool) -> Outcome:
        choices = self.space.ordered(case)
        self._fence.stopped = ""
        trial = Trial(self.specimen, choices)
        with isolated() as self.specimen.memo["settings"], self.specimen.weights_kept():
            outcome = self._judged(trial)
            is_reported = outcome.status == "broken" or (outcome.status == "holds" and not is_a_step)
            if trial.results.outputs and self.keeps_outputs and is_reported:
                outcome = self._with_outputs(outcome, trial)
        if case == {DATA} and outcome.status in ("refused", "skipped"):
            outcome = replace(outcome, status="undecided", detail=f"it refuses the table: {outcome.detail}")
        memo, lead = self.specimen.memo, self.space.lead(case)
        statement = trial.results.statement or (lead and lead.statement) or WELL_FORMED
        detail = self._without_cells(outcome.detail) if trial.has("own-table") else outcome.detail
        table = self.space.table_digest if trial.has("own-table") else ""
        inputs = baseline.inputs(case, memo.get("classes"), memo.get("needs frames"), table)
        instead_of = choices[0].instead_of if len(choices) == 1 else ""
        return replace(outcome, case=case, statement=statement, detail=detail, inputs=inputs, instead_of=instead_of)

    def record(self, case: Case, journal: Path) -> None:
        _ = self._fence
        with suppress(BaseException), isolated(), self.specimen.weights_kept():
            Trial(self.specimen, self.space.ordered(case), Recorder(journal)).run()

    def repeat(self, case: Case) -> None:
        """One more fit and prediction on the table of a case that held."""
        with suppress(Exception), isolated(), self.specimen.weights_kept():
            trial = Trial(self.specimen, self.space.ordered(case))
            trial.answer(*trial.table())

    @cached_property
    def _fence(self) -> Fence:
        """First find out what the plain table must be like, and what the estimator does when it is left alone."""
        fence, memo = Fence(), self.specimen.memo
        with isolated(), self.specimen.weights_kept():
            for classes, needs_frames in ((3, False), (3, True), (2, False), (2, True), (3, False)):
                memo |= {"classes": classes, "needs frames": needs_frames}
                try:
                    _ = Trial(self.specimen, []).usual
                    break
                except BaseException as error:
                    if not (needs_frames or refusals.is_refusal(error) or isinstance(error, AttributeError)):
                        break
        return fence

    def _judged(self, trial: Trial) -> Outcome:
        fence = self._fence
        try:
            fence.is_up = any(not each.marks & {"declared"} for each in trial.at("option", "route"))
            try:
                trial.run()
            finally:
                fence.is_up = False
        except SkipTest as reason:
            return Outcome("", "skipped", detail=str(reason))
        except Violation as violation:
            outcome = self._violated(trial, violation)
        except BaseException as error:
            outcome = self._failed(trial, error)
        else:
            outcome = Outcome("", "holds", trial.results.gap, trial.results.tolerance)
        return Outcome("", "skipped", detail=f"it {fence.stopped}", kind="fenced") if fence.stopped else outcome

    def _violated(self, trial: Trial, violation: Violation) -> Outcome:
        kind, size, tolerance = violation.kind, violation.size, violation.tolerance
        gap = None if tolerance is None else size
        outcome = Outcome("", "broken", gap, tolerance, violation.detail, kind=kind, size=size)
        if isinstance(violation, TooNoisy):
            # A tree's ties make it jump on some tables. One that jumps on the plain table cannot be checked at all.
            is_plain = not trial.at("trait", "option", "route", "form", "edit")
            return replace(outcome, status="undecided" if is_plain else "skipped")
        if kind == "not finite" and (untaken := self._not_taken(trial)):
            return Outcome("", "skipped", detail=f"it does not take {refusals.INPUTS[untaken]}", kind=kind)
        return outcome

    def _failed(self, trial: Trial, error: BaseException) -> Outcome:
        kind, place = type(error).__name__, refusals.place(error)
        if refusals.is_ours(error):
            return Outcome("", "broken", detail=str(error), kind=refusals.innermost(error).tb_frame.f_code.co_name)
        if is_exhausted(error):
            return Outcome("", "undecided", detail=f"it ran out of memory ({summary(error)})", kind="memory")
        status, why = self._excuse(trial, error) if isinstance(error, Exception) else ("broken", "")
        if status == "broken":
            return Outcome("", status, detail=f"{summary(error)}, in {place}", crashed=True, kind=kind, place=place)
        detail = f"{why} ({summary(error)})" if why else summary(error)
        return Outcome("", status, detail=detail, kind=kind, place=place)

    def _excuse(self, trial: Trial, error: Exception) -> tuple[Status, str]:
        """Whether an error is a refusal, or comes of asking for what the estimator never offered."""
        profile, options = self.specimen.profile, trial.at("option", "route")
        given = [(each.variant.options, each.variant.call) for each in options]
        needs = {need for choice in trial.choices for need in choice.needs} - set(profile.accepts)
        refuses = refusals.is_refusal(error, needs, given)
        if options and isinstance(error, ImportError):
            return "skipped", "it needs a package that is not installed"
        if profile.spans_releases and refusals.lacks_option(error, given):
            return "skipped", "this release lacks the option"
        if len(trial.choices) == len(options) == 1:
            marks = options[0].marks
            if marks & {"guessed", "mentioned"}:
                return "refused", "it does not take this value"
            return "refused" if refuses and "stated" in marks and not refusals.denies_a_value(error) else "broken", ""
        if refuses and options and isinstance(error, NotImplementedError):  # One method may lack one option.
            return "refused", ""
        history, routes = trial.at("before", "after", "ask", "inspect", "own"), trial.at("route")
        # What a new estimator answers cannot be refused in a refit or for a lone query, nor by a library under a route.
        if history and not any(each.needs for each in history) and self._answers(trial.choices, without=history):
            return "broken", ""
        if routes and refusals.is_from_a_library(error) and self._answers(trial.choices, without=routes):
            return "broken", ""
        if refuses and (needs or options or trial.has("own-table")):
            return "refused", ""
        if untaken := self._not_taken(trial):
            status: Status = "refused" if isinstance(error, ValueError | TypeError) else "skipped"
            return status, f"it does not take {refusals.INPUTS[untaken]}"
        return "broken", ""

    def _answers(self, choices: Sequence[Choice], without: Sequence[Choice] = ()) -> bool:
        with suppress(Exception), isolated(self.specimen.memo["settings"]):
            Trial(self.specimen, [each for each in choices if each not in without]).run()
            return True
        return False

    def _not_taken(self, trial: Trial) -> str | None:
        """A kind of input in the case that the estimator neither declares nor has shown that it takes."""
        needs = {need for choice in trial.choices for need in choice.needs}
        for kind in sorted(needs - refusals.STRICT - set(self.specimen.profile.accepts)):
            if ("takes", kind) not in self.specimen.memo:
                probe = self.space.choices.get(refusals.PROBES.get(kind, ""))
                self.specimen.memo["takes", kind] = probe and self._answers([probe])
            if not self.specimen.memo["takes", kind]:
                return kind
        return None

    def _with_outputs(self, outcome: Outcome, trial: Trial) -> Outcome:
        variants = [choice.variant for choice in trial.choices]
        if len(variants) > 2 and any(variant.hashes for variant in variants):
            return outcome  # What other options compute hashes differently on another processor.
        if len(variants) >= ROW and any(choice.slowdown >= 4 for choice in trial.choices):
            return outcome  # A row's leeway takes one more of its slow fits, and the slow choice has outputs alone.
        is_touchy = any(variant.coarse or variant.hashes or "columns" in variant.size for variant in variants)
        is_mild = len(trial.at("trait", "option")) <= 2 and not is_touchy
        noise = (Trial(self.specimen, []) if self.specimen.profile.stable and is_mild else trial).noise(1)
        leeway = max(FLOOR, outcome.tolerance or 0, outcome.gap or 0, MARGIN * noise)
        return replace(outcome, outputs=baseline.digest(np.concatenate(trial.results.outputs)), leeway=leeway)

    @cached_property
    def _cell_words(self) -> set[str]:
        parts: Any = self.specimen.own_table
        cells = (cell for part in parts for cell in np.ravel(framed(part).astype(str).to_numpy()))
        return {word for cell in cells for word in re.findall(r"\w+", str(cell).lower())}

    def _without_cells(self, detail: str) -> str:
        """An error may quote the user's cells, and details end up in public logs."""
        if detail.startswith(("the gap is", "one rounding")):
            return detail
        message, place = re.split(r"(?=, in \S+ \(\S+, line \d+\)$)|$", detail, maxsplit=1)
        message = re.sub(r"""'[^']*('|$)|"[^"]*("|$)|\[.*|\{.*|\w*\d\w*""", "…", message)
        return re.sub(r"\w+", lambda word: "…" if word[0].lower() in self._cell_words else word[0], message) + place
