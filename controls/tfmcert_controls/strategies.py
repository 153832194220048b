"""Hypothesis strategies that draw label vectors and control maps.

>>> from hypothesis import given
>>> @given(controls("separable"))
... def test_my_statistic_ignores_separable_maps(control): ...
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from hypothesis import strategies as st

from tfmcert_controls.hazards import HAZARDS, IllConditioned
from tfmcert_controls.maps import Control, Extension, Kind, affine, coupled, separable, standardized

__all__ = ["LABEL_SHAPES", "controls", "extensions", "ill_conditioned", "labels"]

LABEL_SHAPES = (
    "gaussian",
    "heavy-tailed",
    "tied",
    "two-valued",
    "one-outlier",
    "near-outlier",
    "near-tied-pair",
)
"""The last four make the Gram matrix of the separable space singular, or nearly so."""
FLOAT_WIDTHS = (torch.float64, torch.float32)

_seeds = st.integers(0, 2**32 - 1)


@st.composite
def labels(
    draw: st.DrawFn,
    min_size: int = 5,
    max_size: int = 40,
    shapes: Sequence[str] = LABEL_SHAPES,
    dtypes: Sequence[torch.dtype] = FLOAT_WIDTHS,
) -> torch.Tensor:
    """Draw standardized labels, with ddof = 0 or 1."""
    n = draw(st.integers(min_size, max_size))
    generator = torch.Generator().manual_seed(draw(_seeds))
    values = torch.randn(n, generator=generator, dtype=torch.float64)
    rank = values.argsort().argsort()
    match draw(st.sampled_from(shapes)):
        case "gaussian":
            pass
        case "heavy-tailed":
            values = values**3
        case "tied":
            values = rank % 3
        case "two-valued":
            values = rank < draw(st.integers(1, n - 1))
        case "one-outlier":
            values = rank == 0
        case "near-outlier":
            values = (rank == 0) + values * 10.0 ** -draw(st.integers(1, 12))
        case "near-tied-pair":
            values = (rank < 2) + values * 10.0 ** -draw(st.integers(1, 12))
        case other:
            raise ValueError(f"unknown label shape {other!r}; choose from {LABEL_SHAPES}")
    return standardized(values, ddof=draw(st.sampled_from([0, 1]))).to(draw(st.sampled_from(dtypes)))


def extensions(y: torch.Tensor, max_strength: float = 100.0) -> st.SearchStrategy[Extension]:
    """Draw terms that vanish on the manifold through `y`, up to `max_strength` times the map's own size."""
    strengths = st.floats(-4, 0).map(lambda exponent: max_strength * 10.0**exponent)
    return st.builds(Extension.draw, st.just(y), strengths, _seeds)


@st.composite
def controls(
    draw: st.DrawFn,
    kind: Kind | None = None,
    at: st.SearchStrategy[torch.Tensor] | None = None,
    max_strength: float = 100.0,
) -> Control:
    """Draw maps of one kind, or of any, with outputs from 1e-6 to 1e6, at labels drawn from `at`."""
    builders: dict[Kind, Callable[..., Control]] = {"affine": affine, "separable": separable, "coupled": coupled}
    y = draw(labels() if at is None else at)
    build = builders[kind] if kind else draw(st.sampled_from(list(builders.values())))
    control = build(y, draw(_seeds))
    extension = draw(st.one_of(extensions(y, max_strength), st.none()))
    return replace(control, extension=extension, scale=10.0 ** draw(st.integers(-6, 6)))


def ill_conditioned(of: st.SearchStrategy[Control]) -> st.SearchStrategy[IllConditioned]:
    """Draw the same maps, computed by routes that lose anything from no digits to all of them."""
    return st.builds(IllConditioned, of, st.sampled_from(list(HAZARDS)), st.floats(0, 1), _seeds)
