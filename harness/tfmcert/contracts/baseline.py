"""What a baseline keeps of a contract."""

import hashlib
from typing import Any

import numpy as np

from tfmcert.contracts.case import PLAIN, Case, Outcome

NUMBERS = 4
EDITION = 2
"""Raise it when a declared choice comes to mean other data, so that older outputs are not compared with the new."""


def digest(outputs: Any) -> tuple[float, ...]:
    """W o / sqrt(m) for the m outputs o and a fixed standard normal W of shape (4, m).

    When the outputs change by d, each number changes by a normal variate whose standard deviation is d's root mean
    square.
    """
    flat = np.nan_to_num(np.ravel(outputs), posinf=0, neginf=0)
    weights = np.random.RandomState(0).standard_normal((NUMBERS, flat.size))
    return tuple(round(float(value), 6) for value in weights @ flat / np.sqrt(max(flat.size, 1)))


def inputs(case: Case, *more: object) -> str:
    return hashlib.sha256(repr((EDITION, sorted(case), more)).encode()).hexdigest()[:8]


def reading(outcome: Outcome) -> dict[str, Any]:
    kept: dict[str, Any] = {"status": outcome.status, "inputs": outcome.inputs}
    if outcome.leeway is not None:
        kept |= {"outputs": list(outcome.outputs), "leeway": float(f"{outcome.leeway:.2g}")}
    if outcome.status in ("broken", "known"):
        kept["failure"] = {"kind": outcome.kind, "size": outcome.size}
    marks = dict(as_format_2=outcome.as_format_2, cause_only=outcome.is_a_cause_only, instead_of=outcome.instead_of)
    return kept | {name: mark for name, mark in marks.items() if mark}


def is_evidence(name: str, status: str) -> bool:
    """A known failure on the plain table keeps all else from being tried, so it is no ground for a pass."""
    return status in ("holds", "broken") or (status == "known" and name != PLAIN)


_SAME_TABLES = """missing missing-in-every-row empty-column nearly-empty constant-column constant-in-context plain
    all-constant duplicates discrete outliers beyond-float32 infinite mixed one-row two-rows few-rows one-column"""
_SAME_FORMS = "object fortran-order strided read-only lists frame series float32 shuffled-index repeated-index"
_WITH_QUANTILES = """tables/negative tables/sorted-by-label tables/constant-labels tables/outlying-labels
    tables/mostly-zero-labels tables/two-classes tables/one-class tables/rare-class queries/alone/plain
    queries/reordered/plain memory/global-seed/plain memory/pickled/plain"""


def is_as_in_format_2(name: str, has_quantiles: bool) -> bool:
    """Format 2 kept no digest of the inputs. It read quantiles beside the predictions in some contracts."""
    family, _, rest = name.partition("/")
    same = {"tables": _SAME_TABLES, "values": _SAME_FORMS}.get(family, "")
    return rest in same.split() or (name in _WITH_QUANTILES.split() and not has_quantiles)
