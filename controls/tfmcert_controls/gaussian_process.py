"""The Gaussian-process task of the paper's appendix C.5. The paper gives the 15%; the other constants are ours."""

from typing import Literal

import torch

from tfmcert_controls.priors import Tasks

Noise = Literal["gaussian", "symmetric", "one_sided"]
NOISES: dict[str, Noise] = {"gp_gaussian": "gaussian", "gp_symmetric": "symmetric", "gp_one_sided": "one_sided"}
"""By the name of the table that stands for each."""

FEATURES, LENGTH_SCALE, NOISE = 2, 0.5, 0.1
CONTAMINATION, OUTLIER_SCALE = 0.15, 2.0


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
    return Tasks(X.float(), labels, signal[:, context:])


def contamination(normal: torch.Tensor, noise: Noise) -> torch.Tensor:
    """What is added to a contaminated label, from a standard normal draw."""
    return OUTLIER_SCALE * {"gaussian": 0 * normal, "symmetric": normal, "one_sided": normal.abs()}[noise]
