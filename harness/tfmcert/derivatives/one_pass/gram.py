"""The running sum of Gram products that becomes the Hessians."""

import torch

from tfmcert.derivatives.one_pass import kernels

ELEMENTS = 2**17
"""Of a tangent, per matrix product, so that its weighted copies stay in cache."""


class Gram:
    """Tangents have shape (..., directions), and each is summed over its leading axes."""

    def __init__(self, queries: int, directions: int, like: torch.Tensor) -> None:
        self.queries = queries
        self._half = like.new_zeros(queries, directions, directions)
        self._elements = ELEMENTS if like.is_cpu else 64 * ELEMENTS

    def add_cross(self, sources: torch.Tensor, tangent: torch.Tensor) -> None:
        """H[q] += Z' J + J' Z, for Z = sources[q] and J = tangent of the same shape."""
        queries, n, _ = self._half.shape
        Z, J = sources.reshape(queries, -1, n), tangent.reshape(-1, n)
        if Z.transpose(0, 1).is_contiguous():  # then one tall product serves all queries
            kernels.add_product(self._half.view(-1, n), Z.transpose(0, 1).view(len(J), -1).T, J)
        else:
            for query, source in enumerate(Z):
                self.add_cross_for(query, source, J)

    def add_cross_for(self, query: int, source: torch.Tensor, tangent: torch.Tensor) -> None:
        n = tangent.shape[-1]
        kernels.add_product(self._half[query], source.reshape(-1, n).T, tangent.reshape(-1, n))

    def add_weighted_cross(self, weights: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> None:
        """H[q] += A' diag(weights[q]) B and its transpose."""
        rows = max(1, self._elements // first.shape[-1])
        pieces = (tensor.split(rows) for tensor in (weights.flatten(1).T, first.flatten(0, -2), second.flatten(0, -2)))
        for w, A, B in zip(*pieces, strict=True):
            if w.any():
                self.add_cross((w.contiguous()[..., None] * A[:, None]).transpose(0, 1), B)

    def add_square(self, weights: torch.Tensor, tangent: torch.Tensor) -> None:
        """H[q] += J' diag(weights[q]) J."""
        n = tangent.shape[-1]
        rows = max(2 * self._elements // n, 2 * n)  # each product writes n x n, which fewer rows would not repay
        for halves, J in zip((weights.flatten(1) / 2).split(rows, 1), tangent.flatten(0, -2).split(rows), strict=True):
            kernels.add_weighted_squares(self._half, halves, J)

    def add_token_squares(self, weights: torch.Tensor, tangent: torch.Tensor) -> None:
        """H[q] += sum over tokens t of weights[q, t] J[t]' J[t]. The queries share each token's product."""
        queries, n, _ = self._half.shape
        if queries < 2 or tangent.shape[1] < 12:
            self.add_square(weights[..., None].expand(-1, -1, tangent.shape[1]), tangent)
        elif weights.any():
            tokens = max(1, 2 * self._elements // n**2)
            for w, J in zip(weights.split(tokens, 1), tangent.split(tokens), strict=True):
                self._half.view(queries, -1).addmm_(w, kernels.squares(J).flatten(1), alpha=0.5)

    def take(self) -> torch.Tensor:
        """The sum so far, shape (queries, directions, directions). The next one starts from zero."""
        total = self._half + self._half.mT
        self._half.zero_()
        return total
