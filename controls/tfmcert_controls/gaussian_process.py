"""The Gaussian-process task of the paper's appendix C.5. The paper gives the 15%; the other constants are ours."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

from tfmcert_controls.priors import Tasks

FEATURES, LENGTH_SCALE, NOISE = 2, 0.5, 0.1
CONTAMINATION = 0.15
Outliers = Literal["gaussian", "symmetric", "one_sided"]


@dataclass(frozen=True)
class Noise:
    outliers: Outliers
    outlier_scale: float
    noisy_targets: bool


NOISES = {
    **{f"gp_{outliers}": Noise(outliers, 2.0, noisy_targets=False) for outliers in get_args(Outliers)},
    **{f"gp_paper_{outliers}": Noise(outliers, 1.1, noisy_targets=True) for outliers in get_args(Outliers)},
}
"""By the name of the table that stands for each. Only the `gp_paper` ones can be set beside the paper. They are
inferred from its errors: the clean 0.0145 suggests noisy targets, and the label-linear 0.0388 then gives the scale."""


def draw_gp_tasks(tasks: int, context: int, queries: int, noise: Noise, generator: torch.Generator) -> Tasks:
    """Functions of unit variance on the unit square, from a radial-basis kernel. The labels are left raw."""
    rows = context + queries
    X = torch.rand(tasks, rows, FEATURES, generator=generator, dtype=torch.float64)
    kernel = torch.exp(-(torch.cdist(X, X) ** 2) / (2 * LENGTH_SCALE**2)) + 1e-8 * torch.eye(rows)
    draws = torch.randn(tasks, rows, 1, generator=generator, dtype=torch.float64)
    signal = (torch.linalg.cholesky(kernel) @ draws)[..., 0].float()
    errors, outliers = torch.randn(2, tasks, context, generator=generator)
    contaminated = torch.rand(tasks, context, generator=generator) < CONTAMINATION
    labels = signal[:, :context] + NOISE * errors + contamination(outliers, noise) * contaminated
    target_errors = NOISE * torch.randn(tasks, queries, generator=generator) if noise.noisy_targets else 0.0
    return Tasks(X.float(), labels, signal[:, context:] + target_errors)


def contamination(normal: torch.Tensor, noise: Noise) -> torch.Tensor:
    """What is added to a contaminated label, from a standard normal draw."""
    shapes = {"gaussian": 0 * normal, "symmetric": normal, "one_sided": normal.abs()}
    return noise.outlier_scale * shapes[noise.outliers]
