"""The five questions that a maintainer asks before a release, each answered in a line from the gate's outcome."""

from collections import Counter
from statistics import fmean

from tfmcert.gate import contracts
from tfmcert.gate.first_layer import UNALIGNED
from tfmcert.gate.outcome import GateOutcome, by_cause
from tfmcert.gate.requirements import results_of
from tfmcert.quality.result import Quality
from tfmcert.report.summary import Summary
from tfmcert.report.text import count, some

COSTS = {
    "cost.flops_ratio": "operations",
    "cost.peak_ratio": "peak tensor bytes",
    "cost.predict_seconds": "time",
    "cost.peak_memory": "memory",
}
NO_BASELINE = "Not checked: there is nothing to compare with."


def answers(outcome: GateOutcome, quality: Quality | None = None) -> dict[str, str]:
    is_compared = any(setting.baseline for setting in outcome.settings)
    return {
        "Did anything break?": _breakage(outcome),
        "Is it better, or worse?": _quality(outcome, quality) if is_compared else NO_BASELINE,
        "Does it cost more?": _cost(outcome) if is_compared else NO_BASELINE,
        "Where did it change?": _origin(outcome) if is_compared else NO_BASELINE,
        "Is it still joint?" if is_compared else "Is it joint?": _verdicts(outcome),
    }


def cost_ratio(outcomes: list[GateOutcome], key: str) -> float | None:
    ratios = (finding.check.value for outcome in outcomes for finding in outcome.checks if finding.check.key == key)
    return max((ratio for ratio in ratios if ratio is not None), default=None)


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def _breakage(outcome: GateOutcome) -> str:
    results = results_of(outcome.records)
    statuses = Counter(contract.status for result in results for contract in contracts.contracts_of(result).values())
    held = f"{statuses['holds']} of {count(statuses.total() - statuses['skipped'], 'contract')} held"
    held += f", {statuses['refused']} refused" if statuses["refused"] else ""
    own = [f for f in outcome.findings if f.check.key.startswith((contracts.KEY, "complete"))]
    if broken := [f for f in own if not f.check.undecided and f.check.change != "moved"]:
        return f"Yes: {count(len(broken), 'finding')}." + (f" {held}." if statuses else "")
    if any(finding.check.undecided for finding in own):
        return "Could not tell." + (f" {held}." if statuses else "")
    if not statuses:
        return "Not checked: no contracts were run."
    return f"{'Nothing new' if statuses['known'] + statuses['broken'] else 'No'}: {held}."


def _quality(outcome: GateOutcome, quality: Quality | None) -> str:
    if quality:
        return _sentence(quality.reason)
    outputs = [finding.check for finding in outcome.checks if finding.check.evidence or finding.check.change == "moved"]
    if any(check.change in ("moved", "accepted") for check in outputs):
        return "Not measured, though outputs moved."
    if any(check.passed and check.key.startswith(("drift.predictions", contracts.KEY)) for check in outputs):
        return "Neither: no output that was compared has moved."
    return "Not checked: no predictions were compared."


def _cost(outcome: GateOutcome) -> str:
    checks = [finding.check for finding in outcome.checks if finding.check.key.startswith("cost.")]
    ratios = {noun: ratio for key, noun in COSTS.items() if (ratio := cost_ratio([outcome], key)) is not None}
    figures = ", ".join(f"{noun} x{ratio:.2f}" for noun, ratio in ratios.items())
    if not ratios:
        return _sentence(checks[0].message) if checks else "Not checked: it was not counted."
    if any(not check.passed or check.change == "accepted" for check in checks):
        return f"Yes: {figures}."
    return f"{'Within the limit' if max(ratios.values()) >= 1.005 else 'No'}: {figures}."


def _origin(outcome: GateOutcome) -> str:
    located = [setting.location for setting in outcome.settings if setting.location and setting.location.place]
    where = min(located, key=lambda location: location.place == UNALIGNED, default=None)
    layer = f"{_sentence(where.sentence)} " if where else ""
    compared = [setting.differences for setting in outcome.settings if setting.baseline]
    if changes := [change for found in compared for change in found.in_short]:
        return f"{layer}What differs: {some(changes, 4)}."
    unknown = some((aspect for found in compared for aspect in found.unknown), 9)
    return f"{layer}The records show no difference" + (f", and cannot tell of the {unknown}." if unknown else ".")


def _verdicts(outcome: GateOutcome) -> str:
    summaries = [(Summary(s.baseline), Summary(s.records)) for s in outcome.settings]
    pairs = [(old, new) for old, new in summaries if new.results and new.verdict]
    if not pairs:
        return "Not checked: no verdict was reached or asked for."
    verdicts = Counter(
        f"{new.verdict} (was {old.verdict})" if old.results and old.verdict not in (None, new.verdict) else new.verdict
        for old, new in pairs
    )
    if not any("joint" in (old.results and old.verdict, new.verdict) for old, new in pairs):
        before = ", nor was it before" if all(old.results for old, _ in pairs) else ""
        return f"It is not shown to be{before}: the verdict is {' or '.join(map(str, verdicts))}."
    found = ", ".join(f"{verdict} in {count(number, 'setting')}" for verdict, number in verdicts.most_common())
    shares = [(old.figures.get("x_sep_share"), now) for old, new in pairs if (now := new.figures.get("x_sep_share"))]
    share = ""
    if shares:
        after = f"{fmean(new for _, new in shares):.2f}"
        before = f"{fmean(old or new for old, new in shares):.2f}"
        share = f"; the {'mean ' * (len(shares) > 1)}X_sep share is {after}" + (
            f" (was {before})" if before != after else ""
        )
    return f"{'Yes:' if set(verdicts) == {'joint'} else 'The verdict is'} {found}{share}."


def causes(outcome: GateOutcome, change: str) -> list[str]:
    """The smallest case of each cause among the checks that changed so."""
    found = by_cause(finding for finding in outcome.checks if finding.check.change == change)
    checks = (finding.check for finding in found)
    return [c.cause if c.name.startswith(contracts.PLANNED) else c.key.removeprefix(contracts.KEY) for c in checks]
