"""A contract's outputs in a few numbers."""

from typing import Any

import numpy as np

from tfmcert.contracts.contract import Outcome

NUMBERS = 4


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
