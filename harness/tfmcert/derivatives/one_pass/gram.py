"""The running sum of Gram products that becomes the Hessians."""

from itertools import pairwise

import torch

ROWS = 512
"""Of a tangent, per matrix product, so that its weighted copies stay in cache."""
STRIP = 64
"""The height of the strips in which only the lower triangle of a symmetric product is computed."""


class Gram:
    """Tangents have shape (..., directions), and each is summed over its leading axes."""

    def __init__(self, queries: int, directions: int, like: torch.Tensor) -> None:
        self.queries = queries
        self._half = like.new_zeros(queries, directions, directions)
        self._rows = ROWS if like.is_cpu else 64 * ROWS
        edges = [*range(0, directions, max(STRIP, directions // 8)), directions]
        self._strips = [(low, high, like.new_zeros(queries * (high - low), high)) for low, high in pairwise(edges)]

    def add_cross(self, sources: torch.Tensor, tangent: torch.Tensor) -> None:
        """H[q] += Z' J + J' Z, for Z = sources[q] and J = tangent of the same shape."""
        queries, n, _ = self._half.shape
        Z, J = sources.reshape(queries, -1, n), tangent.reshape(-1, n)
        if Z.transpose(0, 1).is_contiguous():  # then one tall product serves all queries
            self._half.view(-1, n).addmm_(Z.transpose(0, 1).view(len(J), -1).T, J)
        else:
            for query, source in enumerate(Z):
                self.add_cross_for(query, source, J)

    def add_cross_for(self, query: int, source: torch.Tensor, tangent: torch.Tensor) -> None:
        n = tangent.shape[-1]
        self._half[query].addmm_(source.reshape(-1, n).T, tangent.reshape(-1, n))

    def add_weighted_cross(self, weights: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> None:
        """H[q] += A' diag(weights[q]) B and its transpose."""
        for w, A, B in self._in_rows(weights, first, second):
            self.add_cross((w * A[:, None]).transpose(0, 1), B)

    def add_square(self, weights: torch.Tensor, tangent: torch.Tensor) -> None:
        """H[q] += J' diag(weights[q]) J."""
        for w, J in self._in_rows(weights, tangent):
            for low, high, strip in self._strips:
                strip.addmm_((w * J[:, None, low:high]).flatten(1).T, J[:, :high])

    def add_token_squares(self, weights: torch.Tensor, tangent: torch.Tensor) -> None:
        """H[q] += sum over tokens t of weights[q, t] J[t]' J[t]. The queries share each token's product."""
        queries, n, _ = self._half.shape
        if queries < 2 or tangent.shape[1] < 12:
            self.add_square(weights[..., None].expand(-1, -1, tangent.shape[1]), tangent)
        elif weights.any():
            tokens = max(1, self._rows * 512 // n**2)
            for w, J in zip(weights.split(tokens, 1), tangent.split(tokens), strict=True):
                self._half.view(queries, -1).addmm_(w, (J.mT @ J).flatten(1), alpha=0.5)

    def _in_rows(self, weights: torch.Tensor, *tangents: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
        """Weights (rows, queries, 1) beside tangents (rows, n). Rows that no query depends on are skipped."""
        by_row = weights.flatten(1).T.contiguous()[..., None]
        pieces = (tensor.split(self._rows) for tensor in (by_row, *(t.flatten(0, -2) for t in tangents)))
        return [group for group in zip(*pieces, strict=True) if group[0].any()]

    def take(self) -> torch.Tensor:
        """The sum so far, shape (queries, directions, directions). The next one starts from zero."""
        for low, high, strip in self._strips:
            blocks = strip.view(len(self._half), high - low, high)
            blocks[..., low:] *= 0.5
            self._half[:, low:high, :high] += blocks
            strip.zero_()
        total = self._half + self._half.mT
        self._half.zero_()
        return total
