"""What a maintainer reads first: the verdict, five answers, and one finding for each cause.

The terminal, the job summary and the pages all show this one object.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import chain
from pathlib import Path

from tfmcert.gate import contracts
from tfmcert.gate.acceptance import as_toml, topic
from tfmcert.gate.diff import ROUNDING
from tfmcert.gate.first_layer import Location
from tfmcert.gate.outcome import Finding, GateOutcome, SettingOutcome
from tfmcert.gate.requirements import CRASHED, NO_VERDICT, UNFINISHED, results_of
from tfmcert.measure.checks import Check
from tfmcert.measure.options import Accepted
from tfmcert.quality.result import Quality
from tfmcert.report.answers import answers, causes
from tfmcert.report.text import clipped, code, count, literal, some
from tfmcert.store.files import write_text

VERDICTS = {0: "Passed", 1: "FAILED", 3: "COULD NOT TELL"}
SHOWN = 10
"""So many findings are listed in a terminal or a job summary. The page and the JSON have them all."""
EXPLAINED, WIDTH = 3, 150
"""With more findings than the first, each has one line of at most the second's length, and its next command."""
TIMED = ("cost.predict_seconds", "cost.peak_memory")
ONE_MACHINE = "measure both sides on one machine, as tfmcert compare does"


@dataclass(frozen=True)
class Context:
    """What the reader ran, which decides the advice that applies."""

    scripts: Path | None = None
    """The folder for the scripts that reproduce failures."""
    is_comparison: bool = False
    grid: Path | None = None
    bisect: Sequence[str] = ()
    """The command that searches between the two sides, if they are commits."""


@dataclass(frozen=True)
class Item:
    """One finding, in words."""

    check: Check
    summary: str
    """Its message as a job summary may have it."""
    details: list[str]
    command: str = ""
    advice: str = ""
    script: Path | None = None
    location: Location | None = None


@dataclass(frozen=True)
class Brief:
    exit_code: int
    verdict: str
    answers: dict[str, str] = field(default_factory=dict)
    items: list[Item] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    bisect: str = ""
    if_meant: str = ""
    accept: str = ""
    fixed: str = ""
    accepted: str = ""

    def write_scripts(self) -> None:
        for item in self.items:
            if item.script:
                write_text(item.script, item.check.script)

    def lines(self) -> Iterator[str]:
        width = max(map(len, self.answers), default=0)
        yield self.verdict
        yield from _paragraph([f"{question:<{width}}  {answer}" for question, answer in self.answers.items()])
        yield from [""] if self.items else []
        for number, item in enumerate(self._shown, 1):
            yield f"{number}. {item.check.message}"
            yield from (f"   {line}" for line in item.details)
            yield from [f"   Next: {item.command or item.advice}"] if item.command or item.advice else []
        bisect = [f"Find the commit: {self.bisect}"] if self.bisect else []
        yield from _paragraph([*self._unshown, *self.notes, *bisect, *filter(None, [self.if_meant])])
        yield from self.accept.splitlines()

    def markdown(self, command: str) -> str:
        lines = [f"### tfmcert {command}. {literal(self.verdict)}"]
        lines += _paragraph([f"- **{literal(asked)}** {literal(answer)}" for asked, answer in self.answers.items()])
        lines += [""] if self.items else []
        for number, item in enumerate(self._shown, 1):
            step = code(item.command) if item.command else literal(item.advice)
            parts = [f"**{literal(item.summary)}**", *map(literal, item.details), *([f"Next: {step}"] if step else [])]
            lines.append(f"{number}. " + "  \n    ".join(parts))
        closing = [*map(literal, [*self._unshown, *self.notes])]
        closing += [f"Find the commit: {code(self.bisect)}"] if self.bisect else []
        lines += _paragraph([f"- {line}" for line in closing])
        lines += ["", literal(self.if_meant)] if self.if_meant else []
        lines += ["", f"```toml{self.accept}```"] if self.accept else []
        return "\n".join(lines) + "\n\n"

    @property
    def _shown(self) -> list[Item]:
        if len(self.items) <= EXPLAINED:
            return self.items
        return [
            replace(
                item,
                check=replace(item.check, message=clipped(item.check.message, WIDTH)),
                summary=clipped(item.summary, WIDTH),
                details=[],
            )
            for item in self.items[:SHOWN]
        ]

    @property
    def _unshown(self) -> list[str]:
        rest = [item.check.name for item in self.items[SHOWN:]]
        return [f"The report has {count(len(rest), 'more finding')}: {some(rest)}."] if rest else []


def _paragraph(lines: list[str]) -> list[str]:
    return ["", *lines] if lines else []


def brief(outcome: GateOutcome, context: Context, scope: str = "", quality: Quality | None = None) -> Brief:
    """`scope` says what was judged, by default the settings."""
    if not outcome.settings:
        return Brief(outcome.exit_code, f"{VERDICTS[outcome.exit_code]}: the run is empty.")
    scope = scope or f"in {count(len(outcome.settings), 'setting')}"
    known = [record.inputs.weights for record in outcome.records if record.inputs]
    weights = some((each.description for each in known if each.kind != "none"), 2)
    failed = sum(not finding.check.undecided for finding in outcome.findings)
    open_questions = count(len(outcome.findings) - failed, "question")
    found = {0: "no finding", 1: count(failed, "finding"), 3: f"{open_questions} left open"}[outcome.exit_code]
    settings = {setting.name: setting for setting in outcome.settings}
    items = [_item(finding, settings, context) for finding in outcome.findings]
    accept = as_toml(outcome) if context.is_comparison else ""
    return Brief(
        outcome.exit_code,
        f"{VERDICTS[outcome.exit_code]}: {found} {scope}" + (f" (weights: {weights})." if weights else "."),
        answers(outcome, quality),
        items,
        list(_notes(outcome, quality)),
        shlex.join(context.bisect) if any(item.script for item in items) else "",
        _if_meant(outcome, context, accept),
        accept,
        some(causes(outcome, "fixed")),
        some(f.check.key.removeprefix(contracts.KEY) for f in outcome.changed("accepted")),
    )


def _item(finding: Finding, settings: dict[str, SettingOutcome], context: Context) -> Item:
    check, everywhere = finding.check, [finding, *finding.others]
    own = [settings[name] for name in dict.fromkeys(one.setting for one in everywhere)]
    moved = [one for setting in own for one in setting.checks if one.change == "moved" and one.passed]
    others = [one.check for one in finding.others] + (moved if check.change == "moved" else [])
    names = [other.key.removeprefix(contracts.KEY) for other in others if other.key != check.key]
    place = f"In {some((setting.name for setting in own), 1)}" + (f"; likewise {some(names, 2)}." if names else ".")
    located = (setting.location for setting in own if setting.location and setting.location.place)
    location = next(located, None) if check.change == "moved" or check.key == "complete" else None
    details = [] if check.key == "quality" else [" ".join([*check.notes[:1], place])]
    details += check.notes[len(details) :]
    details += dict.fromkeys(other.message for other in others[:1] if check.key.startswith("cost."))
    details += [location.on_tensors] if location and location.tensors else []
    summary = _withheld(check) if any(setting.is_private for setting in own) else check.message
    if check.script and context.scripts:
        name = re.sub(r"\W+", "_", check.name, flags=re.ASCII)[:60]
        script = context.scripts / f"{name}_{sha256(check.script.encode(errors='replace')).hexdigest()[:6]}.py"
        return Item(check, summary, details, shlex.join(["python", str(script)]), script=script)
    can_bisect = context.bisect and not check.undecided and check.key not in TIMED
    only = re.sub(r"[*?\[]", r"[\g<0>]", check.key)
    command = shlex.join([*context.bisect, "--only", only]) if can_bisect else ""
    return Item(check, summary, details, command, _advice(check, own[0], context), location=location)


def _withheld(check: Check) -> str:
    """An estimator's or a reader's error may quote a cell of the table."""
    found = re.match(r"(.*?context [\d, ]+ (?:failed|is undecided)):.*?(\b\w+Error\b|$)", check.message, re.DOTALL)
    if not found or check.key not in ("complete", "baseline"):
        return check.message
    return f"{found[1]}{f' with {found[2]}' if found[2] else ''}; the log has the message, which may quote the table"


def _advice(check: Check, setting: SettingOutcome, context: Context) -> str:
    differs = setting.differences.moved
    if check.cause == ROUNDING:
        return "let the quality decide, with --retrained" if context.is_comparison else ONE_MACHINE
    if check.key == "baseline":
        return "" if context.is_comparison else "make the baseline again, with this grid and --update-baseline"
    if check.kind in (UNFINISHED, CRASHED, NO_VERDICT) and check.key == "complete":
        return "" if context.is_comparison else "mend the cause and run the grid again; finished contexts are kept"
    if check.key == "quality":
        return "give it more tasks with --quality-budget, or a wider --margin" if check.undecided else ""
    if check.change != "moved":
        return ""
    if "weights" in differs:
        return "if the weights were retrained, let the quality decide with tfmcert compare --retrained"
    if "adjustments" in differs and not context.is_comparison:
        return "tfmcert now sets the model up otherwise; make the baseline again from the good release"
    if {"platform", "processor", "precision"} & differs and not context.is_comparison:
        return f"to rule out the machine, {ONE_MACHINE}"
    return ""


def _notes(outcome: GateOutcome, quality: Quality | None) -> Iterator[str]:
    """What passed and is still worth a line."""
    # Where the quality decides nothing, its answer above is enough.
    if quality and any(finding.check.key == "quality" and finding.check.passed for finding in outcome.checks):
        yield from (f"Quality: {line}" for line in quality.lines()[1:])
    about_tables = (result.details.get("contract_notes", ()) for result in results_of(outcome.records))
    yield from (f"Your table: {note}." for note in dict.fromkeys(chain(*about_tables)))
    if accepted := outcome.changed("accepted"):
        reasons = some(filter(None, (finding.check.notes[0] for finding in accepted))) or "no reason is given"
        yield f"Accepted by the grid: {some(f.check.key.removeprefix(contracts.KEY) for f in accepted)} ({reasons})."
    for change, heading in ("fixed", "Fixed"), ("shared", "Failing on both sides, and no worse"):
        if names := causes(outcome, change):
            yield f"{heading}: {some(names)}."
    if left := dict.fromkeys(finding.check.name for finding in outcome.changed("not compared")):
        yield (
            f"Not compared, since the two sides did not run the same case: {count(len(left), 'contract')} "
            f"({some(left, 1)})."
        )


def removable(entries: Sequence[Accepted]) -> list[str]:
    names = [f'"{entry.reason}"' if entry.reason else f"with {_signed(entry)}" for entry in entries]
    return [f"The [[accept]] entry {name} no longer applies, and is removable." for name in names]


def _signed(entry: Accepted) -> str:
    signatures = entry.model_dump(exclude={"reason"}, exclude_none=True)
    return next((f'{name} = "{signature[:16]}..."' for name, signature in signatures.items()), "no change")


def _if_meant(outcome: GateOutcome, context: Context, accept: str) -> str:
    if accept:
        where = f"append this to {context.grid}" if context.grid else "save this as a file, and give it as --grid"
        return f"If the change is meant, {where}:"
    # A run that fails on its own cannot become a baseline.
    is_drift = all(topic(finding.check) in ("moved", "missing", "refused", "cost") for finding in outcome.failures)
    if outcome.exit_code == 1 and is_drift and not context.is_comparison:
        return "If the change is meant, make this run the baseline with --update-baseline."
    return ""
