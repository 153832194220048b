"""The synthetic tasks that the miniatures are trained on. No real table enters here."""

from dataclasses import dataclass

import torch

WAVES = 16


@dataclass(frozen=True)
class Tasks:
    """A batch of tasks, standardized by their context rows as the packages do it."""

    features: torch.Tensor
    """Shape (tasks, context + queries, features)."""
    labels: torch.Tensor
    """Noisy values or class indices, shape (tasks, context)."""
    targets: torch.Tensor
    """Free of noise, shape (tasks, queries); for classes their probabilities, shape (tasks, queries, classes)."""
    noise: torch.Tensor | float = 0.0
    """The standard deviation of the noise in the labels, outliers aside, shape (tasks, 1)."""


def draw_tasks(
    tasks: int, context: int, queries: int, width: int, generator: torch.Generator, *, gaussian: bool = False
) -> Tasks:
    """Smooth random functions of a few relevant features.

    Unless `gaussian`, some tasks are skewed, saturating or contaminated by outliers.
    """
    draw = _Draws(tasks, generator)
    X = _standardize(_features(draw, context + queries, width), context).clamp(-5, 5)
    signal = _standardize(_smooth_function(draw, X), context)
    if not gaussian:
        signal = _standardize(_output_warp(draw, signal), context)
    noise = draw.normal(context) * 0.6 * (level := draw.uniform(1) ** 1.5)
    outliers = (draw.uniform(context) < 0.05) & (draw.uniform(1) < (0.0 if gaussian else 0.2))
    noisy = signal[:, :context] + noise * (1 + 5 * outliers)
    mean, spread = noisy.mean(1, keepdim=True), noisy.std(1, keepdim=True, correction=0)
    targets = ((signal[:, context:] - mean) / spread).clamp(-4, 4)
    return Tasks(X, (noisy - mean) / spread, targets, 0.6 * level / spread)


def draw_class_tasks(
    tasks: int, context: int, queries: int, width: int, classes: int, generator: torch.Generator
) -> Tasks:
    """Each row's class is drawn from a softmax over smooth random functions of the same few features."""
    draw = _Draws(tasks, generator)
    X = _standardize(_features(draw, context + queries, width), context).clamp(-5, 5)
    scores = _standardize(_waves(draw, X) @ (draw.normal(WAVES, classes) * draw.uniform(WAVES, 1) ** 2), context)
    sharpness, imbalance = torch.exp(0.5 + 2.5 * draw.uniform(1, 1)), 0.6 * draw.uniform(1, 1)
    probabilities = (sharpness * (scores + imbalance * draw.normal(1, classes))).softmax(-1)
    labels = torch.multinomial(probabilities[:, :context].flatten(0, 1), 1, generator=generator)
    return Tasks(X, labels.view(tasks, context).float(), probabilities[:, context:])


@dataclass(frozen=True)
class _Draws:
    """Random tensors whose first axis runs over the tasks."""

    tasks: int
    generator: torch.Generator

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(self.tasks, *shape, generator=self.generator)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(self.tasks, *shape, generator=self.generator)


def _standardize(values: torch.Tensor, context: int) -> torch.Tensor:
    seen = values[:, :context]
    return (values - seen.mean(1, keepdim=True)) / (seen.std(1, keepdim=True, correction=0) + 1e-3)


def _features(draw: _Draws, rows: int, width: int) -> torch.Tensor:
    """Gaussian, uniform, or skewed and sparse; the wider the table, the likelier that they are correlated."""
    factors = draw.normal(rows, 3) @ draw.normal(3, width) * 2 * draw.uniform(1, 1) ** 2
    gaussian = _standardize(draw.normal(rows, width) + factors * (draw.uniform(1, 1) < 0.4 + width / 100), rows)
    skewed = torch.relu(gaussian - (2.5 * draw.uniform(1, width) - 1.2)) ** (1 + draw.uniform(1, width))
    family = draw.uniform(1, 1) + 0.1 * draw.normal(1, width)
    return torch.where(family < 0.35, torch.erf(gaussian / 2**0.5), torch.where(family < 0.65, gaussian, skewed))


def _smooth_function(draw: _Draws, X: torch.Tensor) -> torch.Tensor:
    return (_waves(draw, X) * draw.normal(1, WAVES) * draw.uniform(1, WAVES) ** 2).sum(-1)


def _waves(draw: _Draws, X: torch.Tensor) -> torch.Tensor:
    """Plane waves, shape (tasks, rows, WAVES), with a length scale per task and a relevance per feature."""
    width = X.shape[-1]
    relevance = draw.uniform(width, 1) ** ((2 + width / 2) * draw.uniform(1, 1)) + 1e-6
    frequency = torch.exp(1.9 * draw.uniform(1, 1) - 1.1)
    directions = draw.normal(width, WAVES) * relevance / relevance.norm(dim=1, keepdim=True) * frequency
    return torch.cos(X @ directions + 2 * torch.pi * draw.uniform(1, WAVES))


def _output_warp(draw: _Draws, signal: torch.Tensor) -> torch.Tensor:
    saturating = torch.tanh((1 + 3 * draw.uniform(1)) * (signal - (draw.uniform(1) - 0.5)))
    skewed = torch.nn.functional.softplus(2 * signal) * draw.normal(1).sign()
    family = draw.uniform(1)
    return torch.where(family < 0.2, saturating, torch.where(family < 0.35, skewed, signal))
