"""Whether one side is better or worse than another. Both answer the same tasks at once, each in its environment."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import repeat
from queue import Empty, SimpleQueue
from statistics import fmean
from threading import Thread
from typing import IO, Any

from scipy import stats

from tfmcert.compare.measuring import Measured
from tfmcert.compare.programs import Say
from tfmcert.errors import InputError, UnavailableError
from tfmcert.grid.recipe import table_for
from tfmcert.measure.declarations import DERIVATIVES
from tfmcert.measure.measurements.contracts import CONTRACTS
from tfmcert.measure.options import Thresholds
from tfmcert.measure.setting import Setting, SettingRun
from tfmcert.progress import Progress, silent
from tfmcert.quality.result import Quality, Score, Share
from tfmcert.quality.tasks import Problems
from tfmcert.quality.trial import Answer, Group, Terms, judge_quality

GLANCE_TASKS, GLANCE_SECONDS = 300, 20
TASK_SECONDS = 600
SHARE_CONTEXTS = 8
KILLED = -9


@dataclass(frozen=True)
class Referee:
    """It remembers every answer, so a side that is compared again is asked only what is new."""

    terms: Terms = field(default_factory=Terms)
    say: Say = lambda _: None
    bar: Callable[[str], AbstractContextManager[Progress]] = lambda _: nullcontext(silent)
    timeout: float | None = None
    """Seconds for one task."""
    known: dict[Any, dict[str, dict[int, Any]]] = field(default_factory=dict, repr=False)
    """By side, question and number."""

    def __call__(self, old: Measured, new: Measured, *, with_share: bool = True) -> Quality:
        if not (pairs := _paired(old, new)):
            return Quality([Score.undecided("", "no estimator loads on both sides")], self.terms.margin, 0)
        with ExitStack() as stack:
            progress = stack.enter_context(self.bar(f"paired tasks for {old.label} and {new.label}"))
            sides = [_Contestant(side, self) for side in (old, new)]
            for side in sides:
                stack.callback(side.stop)
            quality = judge_quality(list(self._groups(pairs, sides)), self.terms, progress)
            try:
                return replace(quality, x_sep_share=_share(pairs, sides) if with_share else None)
            except UnavailableError as error:
                return replace(quality, notes=[*quality.notes, f"the X_sep share is not compared: {error}"])

    def glance(self, old: Measured, new: Measured) -> Quality:
        """On a small budget, which shows a large change and leaves a slight one undecided."""
        terms = replace(self.terms, budget=min(self.terms.budget, GLANCE_TASKS), seconds=GLANCE_SECONDS)
        return replace(self, terms=terms)(old, new, with_share=False)

    def _groups(self, pairs: list[tuple[SettingRun, SettingRun]], sides: list["_Contestant"]) -> Iterator[Group]:
        """For each estimator that the contracts check, or that is measured at all if they check none of its task."""
        for task in dict.fromkeys(_task(new) for _, new in pairs):
            settings = [(old.setting, new.setting) for old, new in pairs if _task(new) == task]
            checked = [pair for pair in settings if CONTRACTS.name in pair[1].wanted] or settings
            distinct = {pair[1].model_dump_json(include={"weights", "estimator"}): pair for pair in checked}
            own = {(new.data, new.target): new.label for _, new in settings if new.data != table_for(task)}
            for pair in distinct.values():
                variant = pair[1].dataset if len(distinct) > 1 else ""
                for tables in [{}, own] if own else [{}]:
                    about = {"kind": "losses", "tables": list(tables), "seed": self.terms.seed}
                    questions = [about | {"setting": _bare(setting, "none")} for setting in pair]
                    names = list(tables.values()) or Problems(task, self.terms.seed).names
                    yield Group(task, names, partial(_losses, sides, questions), bool(tables), variant)


def _paired(old: Measured, new: Measured) -> list[tuple[SettingRun, SettingRun]]:
    """The settings that both sides could load."""
    before, after = ({part.setting.name: part for part in side.run if _task(part)} for side in (old, new))
    pairs = [(before[name], after[name]) for name in after if name in before]
    tasks = [{_task(part) for part in parts.values()} for parts in (before, after)]
    if all(tasks) and not tasks[0] & tasks[1]:
        raise InputError(
            f"{old.label} is for {tasks[0].pop()} and {new.label} for {tasks[1].pop()}; give sides of one task"
        )
    return pairs


def _task(part: SettingRun) -> Any:
    return next((record.inputs.options.get("task") for record in part.records if record and record.inputs), None)


def _bare(setting: Setting, method: str) -> dict[str, Any]:
    """The setting's subject and table, with nothing else to measure."""
    changes = {
        "method": method,
        "measurements": (),
        "thresholds": Thresholds(),
        "stop_above": None,
        "save_hessians": False,
    }
    return setting.model_copy(update=changes).model_dump(mode="json")


def _losses(sides: Sequence["_Contestant"], questions: list[dict[str, Any]], numbers: list[int]) -> list[list[Answer]]:
    return [[Answer(**fields) for fields in found] for found in _ask(sides, questions, numbers)]


def _ask(sides: Sequence["_Contestant"], questions: list[dict[str, Any]], numbers: list[int]) -> list[list[Any]]:
    """Both sides are set to work before either is waited for."""
    waits = [side.ask(question, numbers) for side, question in zip(sides, questions, strict=True)]
    try:
        return [wait() for wait in waits]
    except UnavailableError:
        for side in sides:  # What they are still working on would be taken for the next answers.
            side.stop()
        raise


def _share(pairs: list[tuple[SettingRun, SettingRun]], sides: Sequence["_Contestant"]) -> Share | None:
    """On the first setting that takes derivatives. Both sides sketch the same contexts with the same probes."""
    pair = next(([part.setting for part in pair] for pair in pairs if pair[1].setting.method in DERIVATIVES), None)
    if pair is None:
        return None
    questions = [{"kind": "shares", "setting": _bare(setting, "sketch")} for setting in pair]
    found = zip(*_ask(sides, questions, list(range(SHARE_CONTEXTS))), strict=True)
    shares = [both for both in found if all(isinstance(share, float) for share in both)]
    if len(shares) < SHARE_CONTEXTS:
        raise UnavailableError(f"a side has none in {SHARE_CONTEXTS - len(shares)} of {SHARE_CONTEXTS} contexts")
    changes, (old, new) = [new - old for old, new in shares], map(fmean, zip(*shares, strict=True))
    reach = float(stats.t.ppf(0.975, len(changes) - 1) * stats.sem(changes))
    return Share(pair[1].label, len(shares), old, new, (new - old - reach, new - old + reach))


class _Contestant:
    """One side's process. It is started when something new is asked of it, and again after it has died."""

    def __init__(self, side: Measured, referee: Referee) -> None:
        self._side, self._referee = side, referee
        self._known = referee.known.setdefault((side.label, side.interpreter), {})
        self._running = ExitStack()
        self._process: Any = None
        self._lines = SimpleQueue[bytes]()

    def ask(self, question: dict[str, Any], numbers: list[int]) -> Callable[[], list[Any]]:
        """Returns at once, with a function that waits for the answers."""
        known = self._known.setdefault(json.dumps(question), {})
        if unknown := [number for number in numbers if number not in known]:
            self._start()
            with suppress(BrokenPipeError):  # Its death is found when it is waited for.
                os.write(self._process.stdin.fileno(), json.dumps([question, unknown]).encode() + b"\n")

        def wait() -> list[Any]:
            known.update(zip(unknown, self._answers(), strict=False))
            return [known[number] for number in numbers]

        return wait

    def stop(self) -> None:
        self._running.close()
        self._process = None

    def _start(self) -> None:
        if self._process is None:
            assert self._side.interpreter
            started = self._side.interpreter.started(f"{__package__}.answering", say=self._referee.say)
            self._process, self._lines = self._running.enter_context(started), SimpleQueue()
            Thread(target=_read_lines, args=(self._process.stdout, self._lines), daemon=True).start()

    def _answers(self) -> Iterator[Any]:
        """A process that has ended fails at all the tasks that it was still to answer."""
        label, seconds = self._side.label, self._referee.timeout or TASK_SECONDS
        try:
            while line := self._lines.get(timeout=seconds):
                if "error" in (reply := json.loads(line)):
                    raise UnavailableError(f"{label} cannot answer: {reply['error']}")
                yield reply["answer"]
        except Empty:
            raise UnavailableError(f"{label} took over {seconds:g} s for one task; raise --timeout") from None
        code = int(self._process.wait())
        self.stop()
        if code == KILLED:
            raise UnavailableError(f"the process of {label} was killed, most likely for lack of memory")
        yield from repeat(asdict(Answer(failure=f"its process ended with code {code}")))


def _read_lines(stream: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")
