"""What differs between a baseline and a run, whether or not any result moved, and what cannot be told."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfmcert.measure.record import Inputs, Record
from tfmcert.provenance import UNKNOWN

ASPECTS = ("weights", "code", "dependencies", "data", "features", "options", "platform", "processor", "precision")
NOT_OPTIONS = ("measurements", "save_hessians", "rows", "queries", "held_out", "seed", "task")
"""These cannot move a result that is compared, or they stop the comparison."""
BETWEEN_SIDES = ("contract_saves", "contracts_of_earlier_side")


@dataclass(frozen=True)
class Differences:
    changes: list[str]
    same: list[str]
    """The aspects that are known on both sides, and equal."""
    unknown: list[str]
    moved: set[str]
    """The aspects of the changes."""
    in_short: list[str]
    """The changes without their digests, which tell a reader nothing."""


def differences(baseline: list[Record], current: list[Record]) -> Differences:
    changes: dict[str, str] = {}
    in_short: dict[str, str] = {}
    compared, unknown = set[str](), set[str]()
    stored, has_table = {record.context: record for record in baseline}, True
    for new in current:
        old = stored.get(new.context)
        if old is None or old.inputs is None or new.inputs is None:
            continue
        doubted = _doubted(old, old.inputs) | _doubted(new, new.inputs)
        first, second = dict(_facts(old, old.inputs)), dict(_facts(new, new.inputs))
        unknown |= doubted
        has_table = "rows" in new.inputs.options
        for aspect, name in first | second:
            compared.add(aspect)
            before, after = first.get((aspect, name)), second.get((aspect, name))
            # What a side did not record is no difference, unless it is known to have had none.
            if UNKNOWN in (before, after):
                continue
            if None in (before, after) and (aspect in doubted or aspect == "options"):
                continue
            if before != after:
                absent = "as the package has it" if aspect == "adjustments" else "none"
                changes[f"{name}: {before or absent} -> {after or absent}"] = aspect
                subject, phrase = _in_short(aspect, name, before or absent, after or absent)
                if subject not in in_short or "->" in phrase:  # A new version says that the code changed too.
                    in_short[subject] = phrase
    moved = set(changes.values())
    same = [aspect for aspect in ASPECTS if aspect in compared - unknown - moved and aspect != "features"]
    if not has_table:  # A test's own labels are known only by their order.
        same = ["order of the labels" if aspect == "data" else aspect for aspect in same]
    doubts = [aspect for aspect in ASPECTS if aspect in (unknown & compared) - moved]
    return Differences(list(changes), same, doubts, moved, list(in_short.values()))


def _in_short(aspect: str, name: str, before: str, after: str) -> tuple[str, str]:
    """What changed, and a phrase for it."""
    if aspect in ("code", "dependencies"):
        package, _, part = name.removeprefix("package ").partition(" ")
        return package, f"the code of {package}" if part else f"{package} {before} -> {after}"
    if aspect == "weights":
        before, after = (re.sub(r", (sha256|revision) \w+", "", side) for side in (before, after))
    is_digest = before == after or name in ("data", "features", "kernels") or re.fullmatch("[0-9a-f]{32,}", after)
    return name, f"the {name}" if is_digest else f"{name}: {before} -> {after}"


def same_arithmetic(baseline: list[Record], current: list[Record]) -> bool:
    """Whether the records establish that the same code would have rounded alike on both sides."""
    threads = {record.threads for record in (*baseline, *current)}
    machine = {"platform", "processor", "dependencies"}
    return machine <= set(differences(baseline, current).same) and len(threads) == 1 and None not in threads


def _doubted(record: Record, inputs: Inputs) -> set[str]:
    doubts = {"weights": inputs.weights.kind == "none", "features": _features(inputs) is None}
    doubts["options"] = doubts["weights"] and not inputs.options.get("parameters")
    doubts["processor"] = inputs.kernels is None
    doubts["precision"] = not (record.result and record.result.precision)
    return {*inputs.unknown, *(aspect for aspect, doubted in doubts.items() if doubted)}


def _features(inputs: Inputs) -> str | None:
    """A table's context is digested whole, in every format."""
    return "" if "rows" in inputs.options else inputs.features_digest


def _facts(record: Record, inputs: Inputs) -> Iterator[tuple[tuple[str, str], str | None]]:
    """Each by its aspect and its name."""
    weights, features = inputs.weights, _features(inputs)
    marks = [
        f"{kind} {mark[:10]}" for kind, mark in (("sha256", weights.sha256), ("revision", weights.revision)) if mark
    ]
    yield ("weights", "weights"), ", ".join([weights.description, *marks])
    for name, version in inputs.packages.items():
        yield ("code", f"package {name}"), version.replace(version[:40], version[:12]) if " commit" in name else version
    yield from ((("dependencies", f"package {name}"), version) for name, version in inputs.dependencies.items())
    yield ("dependencies", ""), ""
    yield ("data", "data"), inputs.context_digest[:10]
    yield ("features", "features"), features and features[:10]
    yield ("platform", "platform"), inputs.platform
    yield ("processor", "processor"), inputs.processor
    yield ("processor", "kernels"), inputs.kernels
    if record.result and record.result.precision:
        yield ("precision", "precision"), record.result.precision
    yield from ((("adjustments", name), how) for name, how in inputs.adjustments.items())
    options: dict[str, Any] = {"estimator": {}}
    options |= {name: value for name, value in inputs.options.items() if name not in NOT_OPTIONS + BETWEEN_SIDES}
    for name, value in options.pop("parameters", {}).items():
        yield ("options", f"parameter {name}"), value
    for name, value in options.items():
        yield ("options", name), value if isinstance(value, str) else json.dumps(value, sort_keys=True)
