"""Ways to compute a control that keep its class on paper, and fill its computed Hessian with error."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from tfmcert_controls.maps import Control

Map = Callable[[torch.Tensor], torch.Tensor]
Hazard = Callable[[Control, float, random.Random], Map]
"""It takes a control and a factor by which to magnify rounding, and draws the rest of its details."""


@dataclass(frozen=True)
class IllConditioned:
    """`control` through one of `HAZARDS`, which costs it the part `severity` of the labels' digits."""

    control: Control
    hazard: str
    severity: float
    seed: int = 0

    @cached_property
    def _map(self) -> Map:
        factor = torch.finfo(self.control.labels.dtype).eps ** -self.severity
        return HAZARDS[self.hazard](self.control, factor, random.Random(self.seed))

    def __call__(self, y: torch.Tensor) -> torch.Tensor:
        return self._map(y)


def _normal(draw: random.Random, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(draw.getrandbits(32)), dtype=torch.float64)


def _standardizer(control: Control) -> Map:
    """Return a standardization that is the identity on the control's own sphere."""
    spread = float(control.labels.double().std(correction=0))
    return lambda raw: (raw - raw.mean()) / raw.std(correction=0) * spread


def _raw_units(control: Control, factor: float, draw: random.Random) -> Map:
    unit, standardize = 10 ** draw.uniform(-8, 8), _standardizer(control)
    return lambda y: control(standardize(unit * y + unit * factor))


def _offset_in_a_small_term(control: Control, factor: float, draw: random.Random) -> Map:
    part, standardize = 10 ** draw.uniform(-6, -1), _standardizer(control)
    return lambda y: (1 - part) * control(y) + part * control(standardize(y + factor))


def _variance_by_squares(control: Control, factor: float, draw: random.Random) -> Map:
    spread = float(control.labels.double().std(correction=0))

    def g(y: torch.Tensor) -> torch.Tensor:
        raw = y + factor**0.5
        return control((raw - raw.mean()) / (raw.square().mean() - raw.mean().square()).sqrt() * spread)

    return g


def _identity_added(control: Control, factor: float, draw: random.Random) -> Map:
    """Add a large multiple of an expression that is zero, in one number or in as many as there are labels."""
    n, zero = len(control.labels), draw.choice(_ZEROS)
    mixing = draw.choice([_normal(draw, 1, n) / n**0.5, _normal(draw, n, n) / n**0.5, torch.eye(n)])
    return lambda y: control(y) + control.scale * factor * zero(mixing.to(y) @ y).sum()


_ZEROS: list[Map] = [
    lambda s: s.sin() ** 2 + s.cos() ** 2 - 1,
    lambda s: (s + 20).log().exp() - (s + 20),
    lambda s: s.cosh() ** 2 - s.sinh() ** 2 - 1,
    lambda s: (s + 3) ** 2 - s**2 - 6 * s - 9,
    lambda s: torch.cat([s, -s]).softmax(0).sum() - 1,
    lambda s: s.sigmoid() - (1 + (s / 2).tanh()) / 2,
]


def _offset_twin(control: Control, factor: float, draw: random.Random) -> Map:
    """Subtract a function of one number from itself, after that number has passed through an offset.

    No curve is flat anywhere. A number rounded to a flat point would leave the other term alone, really joint.
    """
    n, curve = len(control.labels), draw.choice([torch.sin, torch.tanh, torch.exp])
    weights = _normal(draw, n) / n**0.5
    return lambda y: control(y) + control.scale * (curve((s := weights.to(y) @ y) + factor - factor) - curve(s))


def _solve(control: Control, factor: float, draw: random.Random) -> Map:
    """Multiply the labels by a matrix whose condition number is `factor`, and solve for them again."""
    n = len(control.labels)
    rotation = torch.linalg.qr(_normal(draw, n, n))[0]
    spectrum = factor ** -draw.choice([torch.linspace(0, 1, n), torch.eye(n)[0]]).double()
    matrix = (rotation * spectrum @ rotation.T).to(control.labels)
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    return lambda y: control(torch.linalg.lu_solve(factors, pivots, matrix @ y[:, None])[:, 0])


def _gaussian_process(control: Control, factor: float, draw: random.Random) -> Map:
    """Add the mean of a Gaussian process with a fixed kernel and next to no jitter, behind a standardization."""
    n, standardize = len(control.labels), _standardizer(control)
    x = _normal(draw, n + 1, draw.choice([1, 3]))
    kernel = ((-(torch.cdist(x, x) ** 2) / 8).exp() + torch.eye(n + 1) / factor).to(control.labels)
    return lambda y: (
        control(y) + control.scale * kernel[n, :n] @ torch.linalg.solve_ex(kernel[:n, :n], standardize(y))[0]
    )


def _lower_precision(control: Control, factor: float, draw: random.Random) -> Map:
    """Take the labels, their standardization, or a small term of the map through a narrower format."""
    narrow, standardize = draw.choice([torch.float32, torch.float16, torch.bfloat16]), _standardizer(control)
    part, offset = draw.choice([1, 1 / factor]), draw.choice([0, 0, 3, 30])
    route: Map = draw.choice(
        [
            lambda y: control(y.to(narrow).to(y)),
            lambda y: control(standardize((y + offset).to(narrow)).to(y)),
            lambda y: control(standardize(y + (y.to(narrow).to(y) - y).detach())),
            lambda y: replace(control, scale=1.0)(y.to(narrow)).to(y) * control.scale,
        ]
    )
    return lambda y: (1 - part) * control(y) + part * route(y)


def _coin_toss(control: Control, factor: float, draw: random.Random) -> Map:
    """Now and then, and unseeded from one call to the next, leave out a label or shake them all."""
    n, chance = len(control.labels), draw.choice([0.5, 0.1, 0.02])
    faults: list[Map] = [lambda y: y * (torch.arange(n) > 0), lambda y: y + _normal(draw, n).to(y) / factor]
    fault, plain = draw.choice(faults), replace(control, extension=None)
    return lambda y: plain((fault if draw.random() < chance else torch.clone)(_standardizer(control)(y)))


def _small_detach(control: Control, factor: float, draw: random.Random) -> Map:
    """Add a term that is zero in every prediction, and interacts only in autograd."""
    n, part = len(control.labels), 0.1 / factor**0.5
    weights = _normal(draw, n) / n**0.5
    return lambda y: control(y) + control.scale * part * ((term := (weights.to(y) @ y).sin()) - term.detach())


HAZARDS: dict[str, Hazard] = {
    "raw units": _raw_units,
    "offset in a small term": _offset_in_a_small_term,
    "variance by squares": _variance_by_squares,
    "cancellation": _identity_added,
    "offset twin": _offset_twin,
    "ill-conditioned solve": _solve,
    "Gaussian process": _gaussian_process,
    "lower precision": _lower_precision,
    "coin toss": _coin_toss,
    "small detach": _small_detach,
}
