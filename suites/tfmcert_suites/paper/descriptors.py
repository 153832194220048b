"""The label response of a network that takes raw labels, whose ambient derivatives need no correction (C.5)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tfmcert.certification.first_order import permutation_statistics
from tfmcert.derivatives.engines import compute_hessians
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import finite
from tfmcert.geometry.certificates import norm, ratio
from tfmcert.geometry.manifold import Array
from tfmcert_suites.paper.interventions import blocking_statistics

Point = tuple[LabelFunction, torch.Tensor]
"""A map and the labels to measure it at. Figures are means over the points and their queries."""


@dataclass(frozen=True)
class Descriptors:
    delta_perm: float
    off_diagonal_ratio: float
    """|H - diag H| / |H|."""


def describe(points: Sequence[Point]) -> Descriptors:
    hessians = _hessians(points)
    return Descriptors(
        float(np.mean([permutation_statistics(g, y).delta_perm for g, y in points])),
        _mean_ratio(_off_diagonal(hessians), hessians),
    )


@dataclass(frozen=True)
class Paths:
    """The first three are falls of the off-diagonal norm when derivatives are blocked."""

    drop_scores: float
    drop_statistics: float
    """At LayerNorm's means and variances."""
    drop_both: float
    through_scores: float
    """|H - blocked| / |H|, which can exceed one."""
    drop_curvature: float
    """1 - |blocked| / |H|, which fits the paper's "share of the curvature norm" through the scores."""


def paths(points: Sequence[Point]) -> Paths:
    fixed = [(blocking_statistics(g), y) for g, y in points]
    full, past_scores = _hessians(points), _hessians(points, block_scores=True)
    drops = [
        1 - _mean_ratio(_off_diagonal(blocked), _off_diagonal(full)) if _off_diagonal(full).any() else 0.0
        for blocked in (past_scores, _hessians(fixed), _hessians(fixed, block_scores=True))
    ]
    whole_drop = 1 - _mean_ratio(past_scores, full) if full.any() else 0.0
    return Paths(*drops, _mean_ratio(full - past_scores, full), whole_drop)  # type: ignore[call-arg]


def _hessians(points: Sequence[Point], *, block_scores: bool = False) -> Array:
    stacks = [compute_hessians(g, y, "auto", block_scores=block_scores).values for g, y in points]
    return finite(torch.cat(stacks), "curvature")


def _off_diagonal(hessians: Array) -> Array:
    return hessians * (1 - np.eye(hessians.shape[-1]))


def _mean_ratio(parts: Array, wholes: Array) -> float:
    return float(np.mean([ratio(norm(part), norm(whole)) for part, whole in zip(parts, wholes, strict=True)]))
