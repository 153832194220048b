"""The running sum of Gram products that becomes the Hessians."""

import torch

from tfmcert.derivatives.one_pass import kernels

ELEMENTS = 2**17
"""Of a tangent, per matrix product, so that four queries' weighted copies of it stay in cache."""
STRIP = 64
"""A square is symmetric, so it is formed only from the diagonal rightwards, in strips of this many rows."""


class Gram:
    """Tangents have shape (..., directions), and each is summed over its leading axes."""

    def __init__(self, queries: int, directions: int, like: torch.Tensor) -> None:
        self.queries = queries
        self._half = like.new_zeros(queries, directions, directions)
        self._strips = {
            start: like.new_zeros(queries, min(STRIP, directions - start), directions - start)
            for start in range(0, directions, STRIP)
        }
        self._elements = (ELEMENTS if like.is_cpu else 64 * ELEMENTS) * 4 // max(4, queries)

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
        rows = max(1, 2 * self._elements // (4 * STRIP))
        for w, J in zip(weights.flatten(1).T.split(rows), tangent.flatten(0, -2).split(rows), strict=True):
            if w.any():
                w = w.contiguous()[..., None]
                for start, strip in self._strips.items():
                    weighted = w * J[:, None, start : start + STRIP]
                    kernels.add_product(strip.flatten(0, 1), weighted.flatten(1).T, J[:, start:])

    def add_token_squares(self, weights: torch.Tensor, tangent: torch.Tensor) -> None:
        """H[q] += sum over tokens t of weights[q, t] J[t]' J[t]. The queries share each token's product."""
        if self.queries < 2 or tangent.shape[1] < 12:
            self.add_square(weights[..., None].expand(-1, -1, tangent.shape[1]), tangent)
        elif weights.any():
            tokens = max(1, self._elements // (STRIP * tangent.shape[-1]))
            for w, J in zip(weights.split(tokens, 1), tangent.split(tokens), strict=True):
                for start, strip in self._strips.items():
                    squares = J.new_empty(len(J), *strip.shape[1:])
                    kernels.multiply(J[..., start : start + STRIP].mT, J[..., start:], squares)
                    strip.flatten(1).addmm_(w, squares.flatten(1))

    def take(self) -> torch.Tensor:
        """The sum so far, shape (queries, directions, directions). The next one starts from zero."""
        for start, strip in self._strips.items():
            strip[..., :STRIP] /= 2  # Adding the transpose counts a block on the diagonal twice.
            self._half[:, start : start + STRIP, start:] += strip
            strip.zero_()
        total = self._half + self._half.mT
        self._half.zero_()
        return total
