from collections.abc import Callable

import numpy as np
import pytest
import torch

import tfmcert
from tfmcert.geometry.manifold import TangentSpace
from tfmcert_suites.lemmas import properties
from tfmcert_suites.lemmas.properties import PROPERTIES, Implementation, Reference

Property = Callable[[Implementation], None]


@pytest.mark.parametrize("holds", PROPERTIES)
def test_certificates(holds: Property) -> None:
    holds(tfmcert.certificates)


def without_isotropic_correction(H: torch.Tensor, y: torch.Tensor) -> Reference:
    right = tfmcert.certificates(H, y)
    return Reference(right.tangent_norm, right.x_sep)


def without_projector(H: torch.Tensor, y: torch.Tensor) -> Reference:
    T = H - H.trace() / len(y) * torch.eye(len(y))
    return Reference(float(T.norm()), float((T - T.diag().diag()).norm()))


def off_diagonal_norm(H: torch.Tensor, y: torch.Tensor) -> Reference:
    space = TangentSpace(y)
    T = space.remove_trace(space.restrict(H.numpy()))
    return Reference(float(np.linalg.norm(T)), float(np.linalg.norm(T - np.diag(np.diag(T)))))


def by_pseudoinverse(H: torch.Tensor, y: torch.Tensor) -> Reference:
    """Appendix A.3 to the letter, which loses half the digits where labels are nearly degenerate."""
    space = TangentSpace(y)
    P, T = space.projector(), space.remove_trace(space.restrict(H.numpy()))
    gram = P**2 - np.outer(np.diag(P), np.diag(P)) / space.dimension
    fitted = space.remove_trace(space.restrict(np.diag(np.linalg.pinv(gram, hermitian=True) @ np.diag(T))))
    return Reference(float(np.linalg.norm(T)), float(np.linalg.norm(T - fitted)))


def always_zero(H: torch.Tensor, y: torch.Tensor) -> Reference:
    return Reference(0.0, 0.0)


@pytest.mark.parametrize(
    ("wrong", "holds"),
    [
        (without_isotropic_correction, properties.lemma_1),
        (without_isotropic_correction, properties.extension_invariance),
        (without_projector, properties.lemma_1),
        (without_projector, properties.lemma_2),
        (off_diagonal_norm, properties.lemma_2),
        (off_diagonal_norm, properties.agreement_with_reference),
        (off_diagonal_norm, properties.four_label_example),
        (by_pseudoinverse, properties.lemma_2),
        (always_zero, properties.coupling_is_detected),
    ],
)
def test_the_suite_rejects(wrong: Implementation, holds: Property) -> None:
    with pytest.raises(AssertionError):
        holds(wrong)
