"""The lemmas, as properties of any implementation of the certificates.

They take the implementation as an argument, so that the suite can be shown to reject wrong ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from scipy.linalg import null_space, orth

from tfmcert_controls import Control
from tfmcert_controls.strategies import controls, labels

SEEDED = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # a control is drawn from a seed, so shrinking would only cost time
    suppress_health_check=[HealthCheck.too_slow],
    report_multiple_bugs=False,
)
WELL_CONDITIONED = ("gaussian", "heavy-tailed", "tied", "two-valued", "one-outlier")


class Norms(Protocol):
    @property
    def a_t(self) -> Any: ...
    @property
    def x_sep(self) -> Any: ...


Implementation = Callable[[torch.Tensor, torch.Tensor], Norms]


def tolerance(control: Control) -> float:
    """A few hundred float64 roundings of the raw Hessian. Float32 labels also miss the manifold by a rounding."""
    off_manifold = 0.0
    if control.extension:
        strength = control.scale * control.extension.strength
        off_manifold = 8 * len(control.labels) * torch.finfo(control.labels.dtype).eps * strength
    return float(2e-13 * control.hessian().norm()) + off_manifold


def lemma_1(implementation: Implementation) -> None:
    """A map that is affine on the manifold has A_T = 0, whatever it does off it."""

    @SEEDED
    @given(controls("affine"))
    def check(control: Control) -> None:
        assert implementation(control.hessian(), control.labels).a_t <= tolerance(control)

    check()


def lemma_2(implementation: Implementation) -> None:
    """A map that is separable on the manifold has X_sep = 0, whatever it does off it."""

    @settings(SEEDED, max_examples=300)
    @given(controls("separable"))
    def check(control: Control) -> None:
        assert implementation(control.hessian(), control.labels).x_sep <= tolerance(control)

    check()


def coupling_is_detected(implementation: Implementation) -> None:
    """Neither certificate is zero where labels interact, so the lemmas do not hold vacuously."""

    @SEEDED
    @given(controls("coupled", at=labels(min_size=8, shapes=["gaussian", "tied"], dtypes=[torch.float64])))
    def check(control: Control) -> None:
        found = implementation(control.hessian(), control.labels)
        assert found.a_t >= found.x_sep > 1e-3 * control.scale

    check()


def extension_invariance(implementation: Implementation) -> None:
    """Two maps that agree on the manifold have the same certificates."""

    @SEEDED
    @given(controls("coupled"), st.integers(0, 1000))
    def check(control: Control, seed: int) -> None:
        other = control.extended(10.0, seed)
        first, second = (implementation(c.hessian(), c.labels) for c in (control, other))
        assert abs(first.a_t - second.a_t) <= tolerance(control) + tolerance(other)
        assert abs(first.x_sep - second.x_sep) <= tolerance(control) + tolerance(other)

    check()


def row_order_equivariance(implementation: Implementation) -> None:
    """Reordering the context's rows changes nothing."""

    @SEEDED
    @given(controls(at=labels(shapes=WELL_CONDITIONED)), st.integers(0, 1000))
    def check(control: Control, seed: int) -> None:
        order = np.random.default_rng(seed).permutation(len(control.labels))
        first = implementation(control.hessian(), control.labels)
        second = implementation(control.hessian()[order][:, order], control.labels[order])
        assert abs(first.a_t - second.a_t) <= tolerance(control)
        assert abs(first.x_sep - second.x_sep) <= 100 * tolerance(control)

    check()


@dataclass(frozen=True)
class Reference:
    a_t: float
    x_sep: float


def orthonormal_reference(H: torch.Tensor, y: torch.Tensor) -> Reference:
    """The definitions taken literally, in an orthonormal basis of the tangent space and then of S."""
    basis = null_space(np.stack([np.ones(len(y)), y.double().numpy()]))
    identity = np.eye(basis.shape[1])

    def traceless(matrix: Any) -> Any:
        return (matrix - np.trace(matrix) / len(identity) * identity).ravel()

    T = traceless(basis.T @ H.numpy() @ basis)
    S = orth(np.array([traceless(np.outer(row, row)) for row in basis]).T, rcond=1e-12)
    return Reference(float(np.linalg.norm(T)), float(np.linalg.norm(T - S @ (S.T @ T))))


def agreement_with_reference(implementation: Implementation) -> None:
    """An independent projection gives the same numbers, also where the Gram matrix loses rank."""

    @SEEDED
    @given(controls(at=labels(max_size=24, shapes=WELL_CONDITIONED)))
    def check(control: Control) -> None:
        found, expected = (f(control.hessian(), control.labels) for f in (implementation, orthonormal_reference))
        assert abs(found.a_t - expected.a_t) <= tolerance(control)
        assert abs(found.x_sep - expected.x_sep) <= 100 * tolerance(control)

    check()


def four_label_example(implementation: Implementation) -> None:
    """At y = (1, 1, -1, -1), S has one dimension of the two that T has. At most other y it has both."""
    u, v = torch.tensor([[1.0, -1.0, 0.0, 0.0], [0.0, 0.0, 1.0, -1.0]], dtype=torch.float64) / 2**0.5
    inside, outside = u.outer(u) - v.outer(v), u.outer(v) + v.outer(u)
    found = implementation(3 * inside + 4 * outside, torch.tensor([1.0, 1.0, -1.0, -1.0]))
    np.testing.assert_allclose([found.a_t, found.x_sep], [5 * 2**0.5, 4 * 2**0.5], rtol=1e-13)
    assert implementation(3 * inside + 4 * outside, torch.tensor([-3.0, -1.5, 0.5, 4.0])).x_sep < 1e-13


PROPERTIES = [
    lemma_1,
    lemma_2,
    coupling_is_detected,
    extension_invariance,
    row_order_equivariance,
    agreement_with_reference,
    four_label_example,
]
