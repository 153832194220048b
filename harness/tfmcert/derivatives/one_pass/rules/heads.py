"""The tangent and the curvature of a group of attention heads, by two formulas with the same value.

For row i and key j, with weights P and output o, the score's tangent is S = dq_i.k_j + q_i.dk_j, less its mean
m_i under P. For a query with adjoint l, let W = P (l_i.v_j - l_i.o_i). Then

    do_i = sum_j P (S v_j + dv_j),    H += M + M',    M = sum_ij W S S'/2 + W dq_i dk_j' + P S (l_i.dv_j)'.

Axes are named g (head), i (row), j (key), e (feature), q (query) and n (direction).
"""

from dataclasses import dataclass
from functools import cached_property

import torch

from tfmcert.derivatives.one_pass.gram import Gram


@dataclass
class Heads:
    q: torch.Tensor
    """g i e"""
    scaled_k: torch.Tensor
    """g j e"""
    v: torch.Tensor
    dq: torch.Tensor | None
    """g i e n"""
    dk: torch.Tensor | None
    """g j e n"""
    dv: torch.Tensor | None
    scale: float
    P: torch.Tensor
    """g i j"""
    adjoint: torch.Tensor | None
    """g i q e"""
    tile: int

    @cached_property
    def n(self) -> int:
        return next(tangent for tangent in (self.dq, self.dk, self.dv) if tangent is not None).shape[-1]

    @cached_property
    def scaled_q(self) -> torch.Tensor:
        return self.q * self.scale

    @cached_property
    def keys(self) -> torch.Tensor:
        """dk, with zeros for constant keys."""
        return self.v.new_zeros(*self.scaled_k.shape, self.n) if self.dk is None else self.dk

    @cached_property
    def values(self) -> torch.Tensor:
        return self.v.new_zeros(*self.v.shape, self.n) if self.dv is None else self.dv

    @cached_property
    def keys_by_feature(self) -> torch.Tensor:
        """g e (j n)"""
        return self.keys.transpose(1, 2).flatten(2)

    @cached_property
    def W(self) -> torch.Tensor:
        """g i q j"""
        assert self.adjoint is not None
        pull = (self.adjoint.flatten(1, 2) @ self.v.mT).unflatten(1, self.adjoint.shape[1:3])
        P = self.P[:, :, None]
        return P * (pull - (pull * P).sum(-1, keepdim=True))

    def spans(self, count: int, elements_each: int) -> list[slice]:
        """Pieces large enough for a matrix product to run at speed."""
        step = max(16, 2 * self.tile // (len(self.P) * elements_each))
        pieces = -(-count // step)
        return [slice(count * index // pieces, count * (index + 1) // pieces) for index in range(pieces)]


def through_values(h: Heads) -> torch.Tensor:
    """sum_j P dv_j, which is the whole tangent when the scores are constant."""
    return (h.P @ h.values.flatten(2)).unflatten(2, (-1, h.n))


def by_scores(h: Heads, gram: Gram) -> torch.Tensor:
    """Form S and follow the formula. The Gram product runs over all pairs, so this suits few rows."""
    out = through_values(h)
    groups, rows, keys = h.P.shape
    values_by_feature = h.values.transpose(1, 2).flatten(2) if h.adjoint is not None else None
    for i in h.spans(rows, keys * h.n):
        P = h.P[:, i]
        S = (h.scaled_q[:, i] @ h.keys_by_feature).view(groups, -1, keys, h.n)
        if h.dq is not None:
            _add_product(S, h.scaled_k[:, None], h.dq[:, i])
        S -= P[:, :, None] @ S
        out[:, i] += (P[:, :, None] * h.v.mT[:, None]) @ S
        if h.adjoint is None or values_by_feature is None:
            continue
        adjoint, W = h.adjoint[:, i].transpose(1, 2), h.W[:, i].transpose(1, 2)
        sources = (adjoint.flatten(1, 2) @ values_by_feature).view(*W.shape, h.n).mul_(P[:, None, :, :, None])
        gram.add_cross(sources.addcmul_(W[..., None], S[:, None], value=0.5).transpose(0, 1), S)
    if h.adjoint is not None and h.dq is not None:
        gram.add_cross(_weighted_keys(h).transpose(0, 1), h.dq)
    return out


def by_factors(h: Heads, gram: Gram) -> torch.Tensor:
    """Split S into A = dq.k and C = q.dk, so that the Gram products run over features, not over pairs."""
    assert h.adjoint is not None
    groups, rows, keys = h.P.shape
    queries, width, value_width = h.adjoint.shape[2], h.q.shape[-1], h.v.shape[-1]
    out = through_values(h)
    mean_sources = h.adjoint @ out
    means = out.new_empty(groups, rows, 1, h.n)
    row_sources = None if h.dq is None else _weighted_keys(h)

    for i in h.spans(rows, keys * h.n):
        # Everything that sums S over the keys is one product with these weights.
        P, W = h.P[:, i, None], h.W[:, i]
        readers = [P, W, P * h.v.mT[:, None]]
        if h.dq is not None:
            readers.append((W[:, :, :, None] * h.scaled_k.mT[:, None, None]).flatten(2, 3))
        reader = torch.cat(readers, dim=2)
        sums = reader @ (h.scaled_q[:, i] @ h.keys_by_feature).view(groups, -1, keys, h.n)
        shared = 1 + queries + value_width
        if h.dq is not None and row_sources is not None:
            through_keys = (reader.flatten(1, 2) @ h.scaled_k).unflatten(1, reader.shape[1:3])
            through_keys[:, :, shared:] *= 0.5  # A A' is its own transpose
            _add_product(sums, through_keys, h.dq[:, i])
            row_sources[:, :, i] += sums[:, :, shared:].unflatten(2, (queries, width)).transpose(1, 2)
        means[:, i] = sums[:, :, :1]
        mean_sources[:, i] += sums[:, :, 1 : 1 + queries]
        out[:, i] += sums[:, :, 1 + queries : shared]
    out.addcmul_((h.P @ h.v)[..., None], means, value=-1)

    gram.add_cross(-mean_sources.movedim(2, 0), means)
    _add_key_terms(h, gram)
    if h.dq is not None and row_sources is not None:
        gram.add_cross(row_sources.transpose(0, 1), h.dq)
        _add_query_value_term(h, gram)
    return out


def _weighted_keys(h: Heads) -> torch.Tensor:
    """sum_j W dk_j, the partner of dq_i, as g q i e n."""
    W = h.W.transpose(1, 2) * h.scale
    return (W.flatten(1, 2) @ h.keys.flatten(2)).view(*W.shape[:3], -1, h.n)


def _add_key_terms(h: Heads, gram: Gram) -> None:
    """C with itself and with dv. The sum over rows leaves one small matrix per key and query."""
    assert h.adjoint is not None
    q, (groups, _, keys) = h.scaled_q, h.P.shape
    width, queries = q.shape[-1], h.adjoint.shape[2]
    with_keys = (h.W.flatten(2).mT @ (q[..., None] * q[:, :, None] / 2).flatten(2)).view(groups, queries, keys, width, -1)
    with_values = h.P.mT @ (q[..., None, None] * h.adjoint[:, :, None]).flatten(2)
    with_values = with_values.view(groups, keys, width * queries, -1)
    for j in h.spans(keys, queries * width * h.n):
        sources = with_values[:, j] @ h.values[:, j]
        _add_product(sources, with_keys[:, :, j].permute(0, 2, 3, 1, 4).flatten(2, 3), h.keys[:, j])
        gram.add_cross(sources.unflatten(2, (width, queries)).movedim(3, 0), h.keys[:, j])


def _add_query_value_term(h: Heads, gram: Gram) -> None:
    """A with dv."""
    assert h.adjoint is not None
    assert h.dq is not None
    (groups, rows, keys), queries = h.P.shape, h.adjoint.shape[2]
    queries_by_feature = h.dq.transpose(1, 2).flatten(2)
    adjoint, P = h.adjoint.permute(0, 3, 2, 1).flatten(1, 2).contiguous(), h.P.mT.contiguous()
    for j in h.spans(keys, rows * h.n):
        A = (h.scaled_k[:, j] @ queries_by_feature).view(groups, -1, rows, h.n)
        sources = (P[:, j, None] * adjoint[:, None]) @ A
        gram.add_cross(sources.unflatten(2, (-1, queries)).movedim(3, 0), h.values[:, j])


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """total += left @ right over two batch axes, with no temporary. `total` is contiguous."""
    total.flatten(0, 1).baddbmm_(left.expand(*total.shape[:2], -1, -1).flatten(0, 1), right.flatten(0, 1))
