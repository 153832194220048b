"""Accepting a change: lines of a grid file that make one change pass, and no other.

A line holds a signature of what both sides did, and not of their code, so that it survives a rebase and another
machine's rounding. Once the change is merged the old side does something else, and the line applies to nothing.
"""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from math import isfinite, log

import numpy as np

from tfmcert.gate.contracts import KEY, REFUSED
from tfmcert.gate.outcome import Finding, GateOutcome, SettingOutcome, by_cause
from tfmcert.measure.checks import Check
from tfmcert.measure.options import Accepted

SUMS = 12
RELATIVE_SLACK = 0.01


def topic(check: Check) -> str | None:
    """The key of `Accepted` that covers a check. A crash, a loss of quality and what was not judged have none."""
    if check.undecided or (check.key in ("complete", "quality") and check.change != "missing"):
        return None
    if check.passed:  # Outputs that held still are part of what was accepted: they may not move either.
        return "moved" if check.evidence else None
    if check.change in ("moved", "missing"):
        return check.change
    if check.key.startswith(KEY) and check.kind == REFUSED:
        return "refused"
    return "cost" if check.key.startswith("cost.") else "failing"


@dataclass(frozen=True)
class Signature:
    """What is exact about a change as a hash, and its numbers x as a count sketch.

    Each x_i is added to one of a few sums with a weight w_i, both drawn from the hash of its name. Rounding moves it by
    less than its slack s_i, and so moves a sum by less than about sqrt(sum (w_i s_i)^2).
    """

    exact: str
    sums: np.ndarray
    slack: np.ndarray

    @classmethod
    def of(cls, findings: Sequence[Finding]) -> "Signature":
        # Whether a slight move passes can depend on rounding, so a move is told by its numbers alone.
        exact = sorted((*f.place, f.check.kind) for f in findings if not f.check.evidence or topic(f.check) != "moved")
        terms = [(f, index, x) for f in findings for index, x in enumerate(_evidence(f.check)) if isfinite(x)]
        sums, variance = np.zeros((2, min(SUMS, 3 * len(terms))))
        for finding, index, number in terms:
            place, sign, size = sha256(repr((finding.place, index)).encode()).digest()[:3]
            weight = (-1) ** sign * (1 + size / 256)
            sums[place % len(sums)] += weight * number
            variance[place % len(sums)] += (weight * finding.check.slack) ** 2
        stored_rounding = np.abs(sums) * float(np.finfo(np.float32).eps)
        return cls(sha256(repr(exact).encode()).hexdigest()[:8], sums, np.sqrt(variance) + stored_rounding)

    def __str__(self) -> str:
        return self.exact + base64.b64encode(self.sums.astype("<f4").tobytes()).decode()

    def matches(self, text: str | None) -> bool:
        if text is None or len(text) != len(str(self)) or not text.startswith(self.exact):
            return False
        sums = np.frombuffer(base64.b64decode(text.removeprefix(self.exact)), "<f4")
        return bool((np.abs(sums - self.sums) <= self.slack).all())


def _evidence(check: Check) -> tuple[float, ...]:
    if check.evidence or not check.value or check.key.startswith(KEY):
        return check.evidence
    return (log(abs(check.value)) / RELATIVE_SLACK,)


def _by_topic(outcome: GateOutcome) -> dict[str, list[Finding]]:
    """The checks of each topic in which something fails."""
    topics: dict[str, list[Finding]] = {}
    for finding in outcome.checks:
        if name := topic(finding.check):
            topics.setdefault(name, []).append(finding)
    return {name: found for name, found in topics.items() if not all(finding.check.passed for finding in found)}


def as_toml(outcome: GateOutcome) -> str:
    """A table that accepts what fails here, or nothing if none of it can be. It can follow any line of a grid."""
    lines = []
    for name, found in _by_topic(outcome).items():
        first, *others = by_cause(finding for finding in found if not finding.check.passed)
        more = len(first.others) + sum(1 + len(other.others) for other in others)
        about = re.sub(r"[^\w ./=+-]", "?", first.check.key.removeprefix(KEY), flags=re.ASCII)[:60]
        lines.append(f'{name} = "{Signature.of(found)}"  # {about}' + (f" and {more} more" if more else ""))
    return "\n".join(["", "[[accept]]", 'reason = ""', *lines, ""]) if lines else ""


def accepting(settings: list[SettingOutcome], entries: list[Accepted]) -> GateOutcome:
    """The outcome, with the failures that the entries describe passed."""
    topics = _by_topic(GateOutcome(settings)) if entries else {}
    found = {name: Signature.of(findings) for name, findings in topics.items()}
    applying = {name: [e for e in entries if signature.matches(getattr(e, name))] for name, signature in found.items()}

    def accepted(check: Check) -> Check:
        if check.passed or not (own := applying.get(topic(check) or "")):
            return check
        return replace(check, passed=True, change="accepted", notes=(own[-1].reason,))

    unused = [entry for entry in entries if not any(entry in own for own in applying.values())]
    return GateOutcome([replace(s, checks=list(map(accepted, s.checks))) for s in settings], unused)
