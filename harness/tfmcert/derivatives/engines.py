"""Exact Hessians, by the fastest engine that can vouch for them."""

import warnings
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tfmcert.derivatives.evaluation import LabelFunction, strict_arithmetic
from tfmcert.derivatives.memory import budget, estimate, is_exhausted, limited, refusal, release_freed
from tfmcert.derivatives.one_pass.rules import UnsupportedError
from tfmcert.derivatives.one_pass.sweep import OutpacedError, hessian_parts
from tfmcert.derivatives.one_pass.tape import Site, Tape
from tfmcert.derivatives.products import Derivatives, finite, to_numpy
from tfmcert.errors import TfmcertError, TfmcertWarning, UnavailableError, summary, unknown
from tfmcert.geometry.certificates import norm
from tfmcert.geometry.sketch import rademacher
from tfmcert.progress import Progress, silent

TOGETHER = 16
"""Columns that share a recomputation, where the memory budget calls for one."""

Engine = Literal["auto", "one-pass", "columns"]


@dataclass(frozen=True)
class Hessians:
    values: Tensor
    engine: str
    by_site: dict[Site, Tensor] | None = None


def check_engine(engine: str) -> None:
    if engine not in get_args(Engine):
        raise unknown("engine", engine, get_args(Engine))


def compute_hessians(
    g: LabelFunction,
    y: Tensor,
    engine: Engine,
    *,
    block_scores: bool = False,
    memory: int | None = None,
    by_site: bool = False,
    progress: Progress = silent,
) -> Hessians:
    with limited(memory):
        if engine != "columns":
            _require_room_for_tape(g, y)
            check = _Check(g, y, block_scores)  # First, so that the map's own fault is not blamed on the engine.
            try:
                return _one_pass(g, y, check, block_scores, engine == "auto" and not by_site, by_site, progress)
            except OutpacedError:
                pass
            except Exception as error:  # The plain product worked, so `columns` will, whatever failed here.
                if isinstance(error, TfmcertError) or is_exhausted(error):
                    raise
                cause = error if isinstance(error, UnsupportedError) else summary(error)
                if engine == "one-pass":
                    raise UnavailableError(f"the one-pass engine cannot do this map ({cause}); use columns") from error
                warnings.warn(f"falling back to the slower columns engine: {cause}", TfmcertWarning, stacklevel=3)
        release_freed()
        values = hessian_by_columns(g, y, block_scores=block_scores, progress=progress)
    finite(values, "curvature")
    return Hessians(values, "columns")


def hessian_by_columns(
    g: LabelFunction, y: Tensor, *, block_scores: bool = False, progress: Progress = silent
) -> Tensor:
    """The paper's method: one double backward pass per column and query. It is slow, and the reference."""
    derivatives = Derivatives(g, y, block_scores=block_scores)
    n, queries = len(y), derivatives.queries
    hessians = y.new_empty(queries, n, n)
    for query in range(queries):
        operator = derivatives.hessian_operator(derivatives.only(query))
        for columns in torch.arange(n).split(TOGETHER if derivatives.is_recomputing else 1):
            hessians[query, :, columns] = operator @ F.one_hot(columns, n).T
            progress((query * n + int(columns[-1]) + 1) / (queries * n))
        del operator  # so that two queries' graphs are never held at once
    return hessians


def _require_room_for_tape(g: LabelFunction, y: Tensor) -> None:
    """It holds every result, and while a query is differentiated, two copies of their adjoints."""
    if (needed := 3 * estimate(g, y).footprint.made) > (available := budget(None, y.device)):
        raise refusal(f"the exact Hessian of {len(y)} labels", needed, available, "--method sketch or fewer rows")


class _Check:
    """One plain product with a random mix of the queries' Hessians. A missed or wrong term would show in it."""

    def __init__(self, g: LabelFunction, y: Tensor, block_scores: bool) -> None:
        derivatives, generator = Derivatives(g, y, block_scores=block_scores), np.random.default_rng(1)
        self._weights = generator.uniform(1, 2, derivatives.queries) * (-1) ** np.arange(derivatives.queries)
        self._direction = rademacher(len(y), 1, generator)[:, 0] * generator.uniform(0.5, 1.5, len(y))
        operator = derivatives.hessian_operator(torch.tensor(self._weights))
        self._product = finite(operator @ self._direction, "curvature")

    def verify(self, hessians: Tensor, gradients: Tensor, roundoff: float) -> None:
        products = to_numpy(hessians) @ self._direction
        gap = norm(self._weights @ products - self._product)
        if not gap <= roundoff**0.5 * norm(products) + 16 * roundoff * norm(to_numpy(gradients)):
            size = max(norm(products), norm(self._product))
            raise UnsupportedError(f"its result misses a plain Hessian product by {gap / size:.2g} of its size")


def _one_pass(
    g: LabelFunction, y: Tensor, check: _Check, block_scores: bool, may_yield: bool, by_site: bool, progress: Progress
) -> Hessians:
    with strict_arithmetic():
        if y.dtype not in (torch.float32, torch.float64):
            raise UnsupportedError(f"the map computes in {y.dtype}")
        tape = Tape(g, y, block_scores=block_scores)
        parts = hessian_parts(tape, budget(None, y.device), by_site, progress, may_yield=may_yield)
    gradients, roundoff = tape.gradients, tape.roundoff
    del tape
    release_freed()
    values = sum(parts.values(), y.new_zeros(len(gradients), len(y), len(y)))
    check.verify(values, gradients, roundoff)
    return Hessians(values, "one-pass", parts if by_site else None)
