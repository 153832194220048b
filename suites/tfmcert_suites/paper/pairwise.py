"""Perturb pairs of labels directly, with no Hessian (appendix A.5). It describes, and certifies nothing."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import predictions_at, to_numpy
from tfmcert.geometry.certificates import norm, ratio
from tfmcert.geometry.manifold import Array
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, prefixed
from tfmcert_controls import affine, coupled, separable

STEP, PAIRS = 0.5, 16
"""The paper states neither. A bump adds `STEP` standard deviations to one label."""


@dataclass(frozen=True)
class Pairwise:
    response: float
    affine: float
    """With the next two, the response of a control at the same labels."""
    separable: float
    """It is not zero, because restoring the mean and the norm moves every other label too."""
    coupled: float


def pairwise(g: LabelFunction, y: torch.Tensor, seed: int = 0) -> Pairwise:
    controls = (make(y.cpu().double(), seed) for make in (affine, separable, coupled))
    return Pairwise(response(g, y, seed), *(response(control, control.labels, seed) for control in controls))


def response(g: LabelFunction, y: torch.Tensor, seed: int) -> float:
    """|g(i and j) - g(i) - g(j) + g(neither)| over |g(i) - g(neither)|, each norm over the pairs and the queries."""
    labels, stream = to_numpy(y), Stream(seed)

    def bumped(rows: NDArray[np.intp]) -> Array:
        moved = labels + STEP * labels.std() * np.isin(np.arange(len(labels)), rows)
        restored = labels.mean() + (moved - moved.mean()) * labels.std() / moved.std()
        return predictions_at(g, torch.as_tensor(restored).to(y))

    pairs, neither = [stream.permutation(len(y))[:2] for _ in range(PAIRS)], predictions_at(g, y)
    first, second, both = (np.array([bumped(pair[rows]) - neither for pair in pairs]) for rows in ([0], [1], [0, 1]))
    return ratio(norm(both - first - second), norm(first))


MEASUREMENT = Measurement(
    name="pairwise",
    meaning="The mixed difference of bumps to two labels over the effect of one, beside that of the three controls.",
    methods=DERIVATIVES,
    figures=(
        Figure("pairwise_response", "pairwise response"),
        *(
            Figure(f"pairwise_{kind}", f"pairwise response of the {kind} control")
            for kind in ("affine", "separable", "coupled")
        ),
    ),
    run=lambda case: prefixed("pairwise", pairwise(case.g, case.y, case.setting.seed)),
)
