"""A contract's outputs in a few numbers, and their comparison with an earlier run's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfmcert.contracts.contract import Outcome

NUMBERS = 4
Reading = Mapping[str, Any]


def digest(outputs: Any) -> tuple[float, ...]:
    """W o / sqrt(m) for the m outputs o and a fixed standard normal W of shape (4, m).

    When the outputs change by d, each number changes by a normal variate whose deviation is the root mean square of d.
    """
    flat = np.ravel(outputs)
    weights = np.random.RandomState(0).standard_normal((NUMBERS, flat.size))
    return tuple(round(float(value), 6) for value in weights @ flat / np.sqrt(max(flat.size, 1)))


def reading(outcome: Outcome) -> dict[str, Any]:
    """What a baseline keeps of an outcome."""
    if outcome.leeway is None:
        return {"status": outcome.status}
    return {"status": outcome.status, "outputs": list(outcome.outputs), "leeway": float(f"{outcome.leeway:.2g}")}


def movement(now: Reading, before: Reading, least: float = 0.0) -> tuple[float, float] | None:
    """How far the outputs moved and how far they may, where both runs have outputs."""
    if "outputs" not in now or "outputs" not in before:
        return None
    moved = np.sqrt(np.mean(np.square(np.subtract(now["outputs"], before["outputs"]))))
    # The baseline's leeway decides, so that a release does not excuse itself by becoming erratic.
    return float(moved), max(least, before["leeway"])


def regression(now: Reading, before: Reading, least: float = 0.0) -> str | None:
    """What became worse or different since the baseline, if anything. A repair is no regression."""
    if before["status"] == "holds" and now["status"] != "holds":
        return f"it held in the baseline, and is now {now['status']}"
    if before["status"] != "holds" and now["status"] == "holds":
        return None
    if "outputs" in before and "outputs" not in now:
        return "it gave outputs in the baseline, and now gives none"
    moved, leeway = movement(now, before, least) or (0.0, 0.0)
    return f"its outputs moved by {moved:.2g}, and rounding explains {leeway:.2g}" if moved > leeway else None
