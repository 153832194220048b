"""The Muon optimizer in float32. torch's own orthogonalizes in bfloat16, which most CPUs only emulate."""

from collections import defaultdict
from collections.abc import Iterable

import torch

MOMENTUM = 0.9


class Muon:
    """Momentum whose update is replaced by the nearest orthogonal matrix, scaled like an Adam step."""

    def __init__(self, matrices: Iterable[torch.nn.Parameter]) -> None:
        self._by_shape: dict[torch.Size, list[torch.nn.Parameter]] = defaultdict(list)
        for matrix in matrices:
            self._by_shape[matrix.shape].append(matrix)
        self._momentum = {shape: torch.zeros(len(group), *shape) for shape, group in self._by_shape.items()}

    @torch.no_grad()
    def step(self, learning_rate: float, weight_decay: float) -> None:
        for shape, group in self._by_shape.items():
            gradients = torch.stack([torch.zeros(shape) if m.grad is None else m.grad for m in group])
            momentum = self._momentum[shape].lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonalize(gradients.lerp_(momentum, MOMENTUM))
            for matrix, update in zip(group, updates, strict=True):
                matrix.mul_(1 - learning_rate * weight_decay)
                matrix.sub_(update, alpha=learning_rate * 0.2 * max(shape) ** 0.5)


def _orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Five quintic Newton-Schulz steps, which bring every singular value near one."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    X = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = X @ X.mT
        X = torch.baddbmm(X, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), X, beta=3.4445)
    return X
