"""The part of `diff` that reads contracts: their statuses, failures and outputs, alone or from side to side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf, log
from typing import Any

import numpy as np

from tfmcert.contracts.known import matches
from tfmcert.measure.checks import Change, Check, undecided
from tfmcert.measure.record import Record, Result
from tfmcert.measure.setting import Setting

MEASUREMENT, KEY, PLAIN = "contracts", "contracts.", "tables/plain"
PLANNED = ("pairs/", "search")
"""These cases depend on what each side takes, so that one side's having them says nothing about the other."""
UPGRADE = "upgrade/"
"""These load what the side before has saved, so each is a comparison already."""
OWN_TABLE, REFUSED = "data/plain", "refused"
OUTPUT_UNIT, SIZE_UNIT = 1e-4, 0.05
"""The usual leeway of outputs, and the usual relative variation of a failure's size."""


@dataclass(frozen=True)
class Contract:
    """One contract as a record has it. A baseline keeps the reading and not the outcome."""

    name: str
    reading: Mapping[str, Any]
    outcome: Mapping[str, Any]

    @property
    def status(self) -> str:
        return self.reading["status"]

    @property
    def fails(self) -> bool:
        return self.status in ("broken", "known")

    @property
    def is_planned(self) -> bool:
        """The smallest case of a failure is listed only where that fails, unless it was asked for itself."""
        return self.name.startswith(PLANNED) or bool(self.reading.get("cause_only"))

    @property
    def has_outputs(self) -> bool:
        return "outputs" in self.reading

    @property
    def failure(self) -> tuple[str | None, float | None]:
        """Its kind and size. Format 2 kept neither, but its leeway is at least the gap."""
        if failure := self.reading.get("failure"):
            return failure["kind"], failure["size"]
        return None, self.reading.get("leeway")

    def check(self, passed: bool, what: str, change: Change | None = None, *, detailed: bool = True) -> Check:
        detail = self.outcome.get("detail") if detailed else None
        kind, size = self.failure if self.fails else (self.status, None)
        # Refusals with one message have one cause, as do contracts that are skipped for one reason.
        cause = self.outcome.get("finding") or (self.name if self.fails else f"{self.status}: {detail}")
        is_in_row = self.name.startswith(PLANNED) and self.outcome.get("finding") not in (None, "", self.name)
        subject = f"{cause} (in {self.name})" if is_in_row else self.name
        return Check(
            KEY + self.name,
            self.name,
            passed,
            f"{subject} {what}: {detail}" if detail else f"{subject} {what}",
            self.outcome.get("gap", size),
            self.outcome.get("tolerance"),
            () if passed else tuple(filter(None, [self.outcome.get("statement")])),
            MEASUREMENT,
            undecided=self.status == "undecided",
            change=change,
            kind=kind or "",
            cause=cause,
            script="" if passed else self.outcome.get("script", ""),
            evidence=(log(size) / SIZE_UNIT,) if size and size < inf and not passed else (),
        )

    def alone(self) -> Check:
        return self.check(self.status not in ("broken", "undecided"), _is(self.status))


def _is(status: str) -> str:
    return {"holds": "holds", "known": "is broken, as is known"}.get(status, f"is {status}")


def contracts_of(result: Result) -> dict[str, Contract]:
    outcomes = result.details.get("contract_outcomes", {})
    if isinstance(outcomes, list):  # Format 2 stored them so.
        outcomes = {outcome["name"]: outcome for outcome in outcomes}
    readings = result.readings.get(MEASUREMENT, {})
    return {name: Contract(name, reading, outcomes.get(name, {})) for name, reading in readings.items()}


def alone(result: Result) -> list[Check]:
    return [contract.alone() for contract in contracts_of(result).values()]


def crash(result: Result) -> Check | None:
    """Why a side's contracts leave nothing to compare with, if they do."""
    found = list(contracts_of(result).values())
    if not found or any(contract.status == "holds" or contract.has_outputs for contract in found):
        return None
    first = next((contract for contract in found if contract.fails), found[0])
    return first.check(False, _is(first.status))


def compare(setting: Setting, old: Record, new: Record, growth: float, *, inherits: bool) -> list[Check]:
    before, after = (contracts_of(record.result) if record.result else {} for record in (old, new))
    if not (before and after):
        return [contract.alone() for contract in after.values()]
    # A digest is a root mean square, and the limit on drift is for the worst query.
    least = inf if setting.drift.summary_only else setting.drift.predictions / 10
    before = {name: contract for name, contract in before.items() if _is_counterpart(contract, after.get(name))}
    checks = [_changed(before.get(name), contract, least, growth) for name, contract in after.items()]
    checks = [_shared_cause(check, before, checks) if check.name not in before else check for check in checks]
    if not inherits:
        checks = [after[c.name].alone() if c.passed and after[c.name].status == "broken" else c for c in checks]
    checks += _gone(before, after, _narrowed_to(old, new))
    answered = [name for name in after if name in before and before[name].has_outputs and after[name].has_outputs]
    if not before.keys() & after.keys() or (answered and not any(_same_case(before[n], after[n]) for n in answered)):
        checks.append(undecided("baseline", "no contract ran on the same table and options on both sides"))
    elif OWN_TABLE in answered and not _same_case(before[OWN_TABLE], after[OWN_TABLE]):
        checks.append(undecided("baseline", "the two sides were not given the same table"))
    return _folded(checks)


def _is_counterpart(old: Contract, new: Contract | None) -> bool:
    """A row loses the choices that its side has set aside, and is then another case under the same name."""
    is_other_row = new is not None and old.name.startswith(PLANNED) and not _same_case(old, new)
    return not (is_other_row or old.name.startswith(UPGRADE))


def _same_case(old: Contract, new: Contract) -> bool:
    if "inputs" not in old.reading and "inputs" in new.reading:
        return bool(new.reading.get("as_format_2"))
    if "inputs" in old.reading and "inputs" not in new.reading:
        return bool(old.reading.get("as_format_2"))
    return old.reading.get("inputs") == new.reading.get("inputs")


def _changed(old: Contract | None, new: Contract, least: float, growth: float) -> Check:
    if new.status == "undecided":
        return new.alone()
    if old is None or old.status == "skipped":
        if new.status == "broken":
            return new.check(False, "is broken", "new")
        is_uncompared = new.status == "skipped" if new.name.startswith(UPGRADE) else new.status != "skipped"
        return replace(new.alone(), change="not compared" if is_uncompared else None)
    if old.status == "undecided" and new.status != "broken":
        detail = f" ({old.outcome['detail']})" if old.outcome.get("detail") else ""
        check = new.check(False, f"was undecided before{detail}, so it cannot be compared", detailed=False)
        return replace(check, undecided=True, cause="undecided before")
    if new.status == "skipped":
        if old.status == "holds" and not new.name.startswith(PLANNED):
            return new.check(False, "held before, and is now skipped", "missing")
        return replace(new.alone(), change="not compared")
    if new.status == "refused" and (old.status == "holds" or old.has_outputs):
        return new.check(False, "was answered before, and is now refused", "new")
    if new.fails and not old.fails:
        # Format 2 took some internal errors for refusals.
        if old.status == "refused" and new.status == "known" and "inputs" not in old.reading:
            return replace(new.alone(), change="not compared")
        return new.check(False, "is broken", "new")
    if new.fails and (worse := _worse(old, new, growth)):
        return new.check(False, worse, "worse")
    if old.status != new.status and not new.fails:
        message = f"{new.name} was {old.status}, and now {_is(new.status)}"
        return replace(new.alone(), change="fixed", message=message, cause=old.alone().cause)
    return _outputs(old, new, least)


def _worse(old: Contract, new: Contract, growth: float) -> str | None:
    (old_kind, before), (kind, after) = old.failure, new.failure
    is_same_case = _same_case(old, new)
    if old_kind and kind and old_kind != kind:
        return f"failed before with {old_kind!r}, and is now broken in another way"
    if is_same_case and not (old_kind and kind) and old.has_outputs != new.has_outputs:
        return "is broken in another way than before"
    if not is_same_case or before is None or (after is not None and after <= before * growth + OUTPUT_UNIT):
        return None
    return f"has grown worse, from {before:.2g} to {'beyond measure' if after is None else f'{after:.2g}'}"


def _outputs(old: Contract, new: Contract, least: float) -> Check:
    """The status is as it was, so only the outputs can have changed."""
    check = replace(new.alone(), passed=True, change="shared" if new.fails else None)
    if not (old.has_outputs and new.has_outputs):
        return check
    if not _same_case(old, new):
        return replace(check, change=check.change or "not compared")
    outputs = np.array([old.reading["outputs"], new.reading["outputs"]], dtype=float)
    # The old side's leeway decides, so that a release does not excuse itself by becoming erratic.
    moved, leeway = float(np.sqrt(np.mean(np.square(outputs[1] - outputs[0])))), max(least, old.reading["leeway"])
    check = replace(check, value=moved, limit=leeway)
    if leeway < inf:
        check = replace(check, evidence=tuple(outputs.ravel() / OUTPUT_UNIT), slack=leeway / OUTPUT_UNIT / 2)
    if moved <= leeway:
        return check
    message = f"the outputs of {new.name} moved by {moved:.2g}, and rounding explains {leeway:.2g}"
    return replace(check, passed=False, message=message, change="moved", cause="")


def _shared_cause(check: Check, before: dict[str, Contract], checks: list[Check]) -> Check:
    """A case that only the new side drew is no news if its smallest form fails alike on both sides."""
    if check.passed or check.undecided or not check.name.startswith(PLANNED) or check.cause not in before:
        return check
    is_shared = any(other.name == check.cause and other.change == "shared" for other in checks)
    return replace(check, passed=True, change="shared") if is_shared else check


def _narrowed_to(old: Record, new: Record) -> list[str]:
    """The new side's choice of contracts, where it is not the old side's."""
    then, now = ((record.inputs and record.inputs.options.get("only_contracts")) or [] for record in (old, new))
    return now if now != then else []


def _gone(before: dict[str, Contract], after: dict[str, Contract], chosen: list[str]) -> Iterator[Check]:
    was_generated, is_generated = (any("inputs" in c.reading for c in side.values()) for side in (before, after))
    then, now = ({c.reading.get("instead_of", "") for c in side.values()} for side in (before, after))
    # The values that are tried for an argument depend on its default.
    retuned = {each.partition("=")[0] for each in now - then} & {each.partition("=")[0] for each in then - now}
    for name, old in before.items():
        if name in after or old.status in ("refused", "skipped"):
            continue
        is_retuned = any(word.partition("=")[0] in retuned for word in name.split("/") if "=" in word)
        is_asked = was_generated == is_generated and not old.is_planned and not is_retuned
        if is_asked and (not chosen or matches(name, chosen)):
            message = f"{name} was checked before, and is no longer offered"
            yield Check(KEY + name, name, False, message, measurement=MEASUREMENT, change="missing", cause="gone")
        else:
            message = f"{name} was checked only before"
            yield Check(KEY + name, name, True, message, measurement=MEASUREMENT, change="not compared")


def _folded(checks: list[Check]) -> list[Check]:
    """What breaks or moves the plain table takes nearly all else with it, and one failure says so best."""
    plain = next((check for check in checks if check.name == PLAIN and not (check.passed or check.undecided)), None)
    if plain is None:
        return checks
    if plain.change != "moved":
        return [replace(check, cause=plain.cause) if check.change == "missing" else check for check in checks]
    return [replace(c, passed=True) if c.change == "moved" and c is not plain else c for c in checks]
