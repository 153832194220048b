"""Has cases judged in worker processes, each case once, and follows a failure to its cause and to a script."""

import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import torch

from tfmcert.contracts import baseline, upgrade
from tfmcert.contracts.case import Case, Choice, Outcome
from tfmcert.contracts.judge import Judge
from tfmcert.contracts.plan import shrunk
from tfmcert.contracts.recording import program
from tfmcert.contracts.space import DATA, Space
from tfmcert.contracts.specimen import Specimen
from tfmcert.derivatives.memory import free_bytes
from tfmcert.errors import InputError
from tfmcert.progress import Progress, silent
from tfmcert.workers import Lost, Worker

MOST_WORKERS = 8
FIRST_TIMEOUT, LEAST_TIMEOUT = 600.0, 60.0
"""Seconds. The first contract may load weights. A later one gets 50 times what it should take, or a minute."""
WORTH_SHARING = 20
"""The cost, in plain fits, below which a second worker would take longer to start than it saves."""


class Bench:
    """`close` ends the workers; they start again when they are needed."""

    def __init__(self, specimen: Specimen, space: Space, timeout: float | None, keeps_outputs: bool) -> None:
        if timeout is not None and not 0 < timeout < 10**6:
            raise InputError(f"a contract's timeout is a positive number of seconds below a million, not {timeout}")
        self.space, self.timeout, self._judge = space, timeout, Judge(specimen, space, keeps_outputs)
        # Each worker may hold the weights twice, and a GPU is not shared.
        cores, room = joblib.cpu_count(), free_bytes(torch.device("cpu")) // (2 * specimen.weight_bytes + 2**30)
        specimen.workers = max(1, min(cores, room, MOST_WORKERS)) if specimen.device == "cpu" else 1
        threads = cores // specimen.workers if specimen.weight_bytes > 2**25 else 1
        self.workers = [Worker(self._judge, threads) for _ in range(specimen.workers)]
        weakref.finalize(self, _stop, self.workers)
        self.judged: dict[Case, Outcome] = {}
        self._hands: dict[frozenset[Choice], int] = {}
        self.seconds: float | None = None
        """What one plain fit and prediction take."""

    def close(self) -> None:
        _stop(self.workers)

    def run(self, cases: Iterable[Case], progress: Progress = silent) -> None:
        self._deal(self.outcome, {case: self.space.cost(case) for case in cases if case not in self.judged}, progress)

    def outcome(self, case: Case, worker: Worker | None = None, is_a_step: bool = False) -> Outcome:
        if case not in self.judged:
            self.judged[case] = self._judged_anew(case, worker or self.workers[0], is_a_step)
        return self.judged[case]

    def _judged_anew(self, case: Case, worker: Worker, is_a_step: bool) -> Outcome:
        base = case & {DATA}
        blank = Outcome("", "skipped", case=case, inputs=baseline.inputs(case))
        if unpromised := sorted(case & self.space.unpromised):
            return replace(blank, detail=f"it does not promise {self.space.choices[unpromised[0]].promise}")
        if case != base and self.is_blocked(base):
            return replace(blank, detail=f"it fails on {self.space.name(base)}", finding=self.space.name(base))
        try:
            return worker.call(Judge.__call__, case, is_a_step, timeout=self._limit(case))
        except Lost as loss:
            # The system ends a process that takes too much memory by SIGKILL.
            if loss.code in (None, -9):
                advice = "; --timeout allows more" if loss.code is None else ", perhaps for want of memory"
                return replace(blank, status="undecided", detail=f"{loss}{advice}", kind="lost")
            blank = replace(blank, statement=lead.statement if (lead := self.space.lead(case)) else "")
            return replace(blank, status="broken", detail=str(loss), crashed=True, kind="exit", place=str(loss))

    def is_blocked(self, base: Case) -> bool:
        """Whether the plain table, or the user's, gets no answers at all, so that nothing else can be tried on it."""
        outcome = self.outcome(base)
        is_blocked = outcome.status != "holds" and outcome.kind != "gap"
        if not is_blocked and self.seconds is None:
            with suppress(Lost):
                self.seconds = self.workers[0].call(_seconds_of, base, timeout=self._limit(base))
        return is_blocked

    def _limit(self, case: Case) -> float:
        expected = FIRST_TIMEOUT if self.seconds is None else 50 * self.seconds * self.space.cost(case)
        return self.timeout or max(LEAST_TIMEOUT, expected)

    def _deal(
        self, work: Callable[[Case, Worker], Any], costs: Mapping[Case, float], progress: Progress = silent
    ) -> None:
        """Each case goes to the worker with the least to do, by the estimates, so that every run deals them alike."""
        total = sum(costs.values())
        loads = [0.0] * (len(self.workers) if total > WORTH_SHARING else 1)
        with ExitStack() as stack:
            lanes, tasks = [ThreadPoolExecutor(1) for _ in loads], {}
            for lane in lanes:
                stack.callback(lane.shutdown, wait=False, cancel_futures=True)
            for case in sorted(costs, key=costs.__getitem__, reverse=True) if len(lanes) > 1 else costs:
                # Cases of one slow table share its expected answers, and those of a relative share its imports.
                slow = frozenset(each for each in self.space.ordered(case) if each.slowdown >= 8 or each.variant.build)
                hand = self._hands.get(slow, loads.index(min(loads))) % len(loads)
                if slow:
                    self._hands[slow] = hand
                loads[hand] += costs[case]
                tasks[lanes[hand].submit(work, case, self.workers[hand])] = costs[case]
            done = 0.0
            for task in as_completed(tasks):
                task.result()
                progress((done := done + tasks[task]) / (total or 1))

    def causes(self, cases: Iterable[Case], earlier: Iterable[Case] = ()) -> dict[Case, Case]:
        """For each case that fails or is refused, the smallest within it that does so in the same way."""
        causes: dict[Case, Case] = {}
        left = sorted((case for case in dict.fromkeys(cases) if self.judged[case].kind), key=len)

        def how(case: Case, worker: Worker | None = None) -> tuple[str, str]:
            return self.outcome(case, worker, is_a_step=True).kind, self.judged[case].place

        def shrink(case: Case, worker: Worker) -> None:
            def fails_alike(less: Case) -> bool:
                return case & {DATA} <= less and how(less, worker) == how(case)

            # Every step would wait for a timeout, noise has no cause to find, and a pinned case is meant as a whole.
            is_kept = how(case)[0] in ("lost", "noisy") or case in self.space.pinned.values()
            causes[case] = case if is_kept else shrunk(self.space, case, fails_alike)

        while left:
            for case in left:
                if alike := [each for each in (*earlier, *causes.values()) if each <= case and how(each) == how(case)]:
                    causes[case] = alike[0]
            left = [case for case in left if case not in causes]
            # One row of each kind of failure is shrunk first, since its cause often explains the others.
            firsts = {how(case): case for case in reversed(left)}.values()
            batch = [case for case in left if len(case) <= 3 or case in firsts]
            self._deal(shrink, {case: len(case) * self.space.cost(case) / 4 for case in batch})
        return causes

    def with_script(self, outcome: Outcome) -> Outcome:
        """Record the case, and run the recording in a process that has done nothing else."""
        limit, fresh = self._limit(outcome.case), Worker(self._judge)
        with tempfile.TemporaryDirectory() as folder:
            (journal := Path(folder, "journal")).touch()
            with suppress(Lost):
                self.workers[0].call(Judge.record, outcome.case, journal, timeout=limit)
            script = program(journal, f"{outcome.name}: {outcome.statement}".removesuffix(": "))
        try:
            failure = fresh.call(_failure_of, script, timeout=limit)
        except Lost as loss:
            failure = "" if loss.code is None else "exit"
        finally:
            fresh.stop()
        if failure == (outcome.kind if outcome.crashed else "AssertionError"):
            return replace(outcome, script=script)
        instead = f"raise {failure}" if failure else "pass"
        note = f" (no script: in a new process its calls alone {instead})" * (outcome.status != "known")
        return replace(outcome, detail=outcome.detail + note)

    def saved(self) -> upgrade.Saved:
        """Save the estimator, fitted on the most awkward of a few tables that it takes, for a later side to load."""
        for traits in (["tables/missing", "tables/mixed"], ["tables/missing"], []):
            if self.outcome(case := self.space.case(traits)).status == "holds":
                with suppress(Lost):
                    return self.workers[0].call(_save, case, upgrade.folder(), timeout=self._limit(case))
        return {}


def _stop(workers: Iterable[Worker]) -> None:
    for worker in workers:
        worker.stop()


def _seconds_of(judge: Judge, case: Case) -> float:
    started = time.perf_counter()
    judge.repeat(case)
    return time.perf_counter() - started


def _save(judge: Judge, case: Case, folder: Path) -> upgrade.Saved:
    return upgrade.save(judge.specimen, judge.space.ordered(case), folder)


def _failure_of(judge: Judge, script: str) -> str:
    try:
        exec(script, {"__name__": "__main__"})
    except BaseException as error:
        return type(error).__name__
    return ""
