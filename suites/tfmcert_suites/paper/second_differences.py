"""The differentiated curvature against second differences of the predictions along the manifold (Eq. 8)."""

from dataclasses import dataclass

import numpy as np
import torch

from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import Derivatives, finite, predictions_at, to_numpy
from tfmcert.geometry.certificates import norm, ratio
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, prefixed

STEPS, DIRECTIONS = (0.05, 0.1, 0.2), 4


@dataclass(frozen=True)
class SecondDifferences:
    """Relative errors at the first query, each over all the directions together."""

    error: float
    """The median of the three."""
    error_short: float
    error_middle: float
    error_long: float


def second_differences(g: LabelFunction, y: torch.Tensor, seed: int = 0) -> SecondDifferences:
    labels = to_numpy(y)
    centred = labels - labels.mean()
    directions = TangentSpace(y).project(Stream(seed).normal(len(y), DIRECTIONS))
    directions /= np.linalg.norm(directions, axis=0)

    derivatives = Derivatives(g, y)
    operator = derivatives.hessian_operator(derivatives.only(0))
    bending = centred @ finite(operator.gradient, "gradient") / (centred @ centred)
    curvature = (directions * finite(operator @ directions, "curvature")).sum(0) - bending

    def along_the_manifold(move: Array) -> float:
        point = labels.mean() + (centred + move) * norm(centred) / norm(centred + move)
        return float(predictions_at(g, torch.as_tensor(point).to(y))[0])

    centre, errors = predictions_at(g, y)[0], []
    for step in STEPS:
        sums = np.array([along_the_manifold(step * v) + along_the_manifold(-step * v) for v in directions.T])
        errors.append(ratio(norm((sums - 2 * centre) / step**2 - curvature), norm(curvature)))
    return SecondDifferences(float(np.median(errors)), *errors)


MEASUREMENT = Measurement(
    name="forward-differences",
    meaning="The curvature against second differences of the predictions, at three steps.",
    methods=DERIVATIVES,
    figures=(
        Figure("forward_error", "error against second differences, median"),
        *(
            Figure(f"forward_error_{name}", f"error against second differences at step {step}", shown=False)
            for name, step in zip(("short", "middle", "long"), STEPS, strict=True)
        ),
    ),
    run=lambda case: prefixed("forward", second_differences(case.g, case.y, case.setting.seed)),
)
