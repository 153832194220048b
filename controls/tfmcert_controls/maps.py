"""Affine, separable and coupled maps, with closed-form derivatives and any behaviour off the manifold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch

Kind = Literal["affine", "separable", "coupled"]


def standardized(values: torch.Tensor, ddof: int = 0) -> torch.Tensor:
    centred = values.double() - values.double().median()
    centred = centred - centred.mean()
    return centred / centred.std(correction=ddof)


@dataclass(frozen=True)
class Ripple:
    """It computes offset + sin(direction . y + phase), a smooth multiplier that depends on every label."""

    offset: torch.Tensor
    direction: torch.Tensor
    phase: torch.Tensor

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        return self.offset.to(y) + torch.sin(self.direction.to(y) @ y + self.phase.to(y))

    def gradient(self, y: torch.Tensor) -> torch.Tensor:
        return torch.cos(self.direction @ y + self.phase) * self.direction

    def hessian(self, y: torch.Tensor) -> torch.Tensor:
        return -torch.sin(self.direction @ y + self.phase) * self.direction.outer(self.direction)


@dataclass(frozen=True)
class Extension:
    """It computes strength * (p(y) sum(y) + q(y) (|y|^2 - r^2)), which is zero on the manifold.

    By Hadamard's lemma, every smooth function that vanishes there has this form for some p and q.
    """

    strength: float
    p: Ripple
    q: Ripple
    squared_radius: float

    @classmethod
    def draw(cls, labels: torch.Tensor, strength: float, seed: int) -> "Extension":
        draw = _normal(seed)
        p, q = (Ripple(draw(), draw(len(labels)) / len(labels) ** 0.5, 3 * draw()) for _ in range(2))
        return cls(strength, p, q, float(labels.double() @ labels.double()))

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        return self.strength * (self.p(y) * y.sum() + self.q(y) * (y @ y - self.squared_radius))

    def gradient(self, y: torch.Tensor) -> torch.Tensor:
        off_manifold = y.sum() * self.p.gradient(y) + (y @ y - self.squared_radius) * self.q.gradient(y)
        return self.strength * (self.p(y) + 2 * self.q(y) * y + off_manifold)

    def hessian(self, y: torch.Tensor) -> torch.Tensor:
        normal = torch.ones_like(y).outer(self.p.gradient(y)) + 2 * y.outer(self.q.gradient(y))
        off_manifold = y.sum() * self.p.hessian(y) + (y @ y - self.squared_radius) * self.q.hessian(y)
        return self.strength * (2 * self.q(y) * torch.eye(len(y), dtype=y.dtype) + normal + normal.T + off_manifold)


@dataclass(frozen=True)
class Control:
    """It is the scalar scale * (a . y + sum_k h_k sin(f_k y_k + c_k) + tanh(y)' C tanh(y) / 2 + extension).

    It computes in the precision of the labels it is called with. `gradient` and `hessian` are closed forms
    in float64 that use no autograd.
    """

    kind: Kind
    labels: torch.Tensor
    weights: torch.Tensor
    heights: torch.Tensor
    frequencies: torch.Tensor
    phases: torch.Tensor
    coupling: torch.Tensor
    extension: Extension | None = None
    scale: float = 1.0

    def __repr__(self) -> str:
        strength = self.extension.strength if self.extension else 0
        return f"<{self.kind} control, scale {self.scale:g}, extension {strength:g}, at {self.labels}>"

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        value = self.weights.to(y) @ y
        if self.kind != "affine":
            value = value + self.heights.to(y) @ torch.sin(self.frequencies.to(y) * y + self.phases.to(y))
        if self.kind == "coupled":
            value = value + y.tanh() @ self.coupling.to(y) @ y.tanh() / 2
        if self.extension:
            value = value + self.extension(y)
        return self.scale * value

    def extended(self, strength: float, seed: int = 0) -> "Control":
        """Return the same map on the manifold, and another one off it."""
        return replace(self, extension=Extension.draw(self.labels, strength, seed))

    def gradient(self) -> torch.Tensor:
        y = self.labels.double()
        total = self.weights + self.heights * self.frequencies * torch.cos(self.frequencies * y + self.phases)
        total = total + (1 - y.tanh() ** 2) * (self.coupling @ y.tanh())
        return self.scale * (total + self.extension.gradient(y) if self.extension else total)

    def hessian(self) -> torch.Tensor:
        y = self.labels.double()
        squashed, slope = y.tanh(), 1 - y.tanh() ** 2
        diagonal = -self.heights * self.frequencies**2 * torch.sin(self.frequencies * y + self.phases)
        diagonal = diagonal - 2 * squashed * slope * (self.coupling @ squashed)
        total = torch.diag(diagonal) + slope.outer(slope) * self.coupling
        return self.scale * (total + self.extension.hessian(y) if self.extension else total)


def affine(labels: torch.Tensor, seed: int = 0) -> Control:
    """The weights are fixed, so A_T and X_sep are both zero."""
    return _control("affine", labels, seed)


def separable(labels: torch.Tensor, seed: int = 0) -> Control:
    """It takes one label at a time, so only X_sep is zero."""
    return _control("separable", labels, seed)


def coupled(labels: torch.Tensor, seed: int = 0) -> Control:
    """Every pair of labels interacts, so neither certificate is zero."""
    return _control("coupled", labels, seed)


def faint(labels: torch.Tensor, strength: float, seed: int = 0) -> Control:
    """Labels interact for real, but `strength` times as much as in `coupled`. A floor set too high misses it."""
    control = coupled(labels, seed)
    return replace(control, coupling=strength * control.coupling)


def behind_min_max(control: Control) -> Callable[[torch.Tensor], torch.Tensor]:
    """Run `control` on labels scaled from 0 to 1, and scale back. It keeps its class while the extremes stay still."""

    def scaled(y: torch.Tensor) -> torch.Tensor:
        lowest, span = y.min(), y.max() - y.min()
        return lowest + span * replace(control, extension=None)(3 * (y - lowest) / span)

    return scaled


def _control(kind: Kind, labels: torch.Tensor, seed: int) -> Control:
    n, draw = len(labels), _normal(seed)
    weights, heights, pairs = draw(n) / n**0.5, draw(n) / n**0.5, draw(n, n).triu(1) / n
    return Control(
        kind,
        labels,
        weights,
        heights=heights * (kind != "affine"),
        frequencies=1 + draw(n).abs() / 2,
        phases=3 * draw(n),
        coupling=(pairs + pairs.T) * 2 * (kind == "coupled"),
    )


def _normal(seed: int) -> Callable[..., torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float64)
