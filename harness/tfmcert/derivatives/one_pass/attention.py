"""The one-pass rule for scaled dot-product attention. Each group of heads takes the cheaper of two formulas.

For row i and key j, with weights P and output o, the score's tangent is S = dq_i.k_j + q_i.dk_j, less its mean
m_i under P. For a query with adjoint l, let W = P (l_i.v_j - l_i.o_i). Then

    do_i = sum_j P (S v_j + dv_j),    H += M + M',    M = sum_ij W S S'/2 + W dq_i dk_j' + P S (l_i.dv_j)'.

Axes are named g (head), i (row), j (key), e (feature), q (query) and n (direction).
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from tfmcert.derivatives.attention import attention_weights
from tfmcert.derivatives.one_pass.rules import Dual, Operation, TangentRule
from tfmcert.derivatives.one_pass.workspace import Gram, TileThreads, multiply

Tangent = Tensor | None
Group = tuple[int | slice, ...]

ROWS_PER_FEATURE = 5
"""Where the two formulas were measured to cost the same."""


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The map's own kernel: the tape needs first derivatives only."""
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def attention(operation: Operation) -> None:
    """Rows whose adjoint is exactly zero for every query are taken to be unused, and get a zero tangent.

    They are a last layer's context rows, or padding. If one did matter, the engine's check would fail.
    """
    if operation.adjoint is None:
        operation.out.zero_()
        return
    *inputs, mask, scale = operation.args
    *batch, rows, _, directions = operation.out.shape

    def batched(tensor: Tensor, trailing: int) -> Tensor:
        return tensor.expand(*batch, *tensor.shape[-trailing:])[None]

    values = [batched((each.value if isinstance(each, Dual) else each).to(operation.out), 2) for each in inputs]
    keys, width = values[1].shape[-2:]
    tangents = [batched(argument.tangent, 3) if isinstance(argument, Dual) else None for argument in inputs]
    masks = None if mask is None else mask.expand(*batch, rows, keys)[None]
    adjoints = operation.adjoint.movedim(0, -2)[None]

    def work(group: Group, gram: Gram) -> None:
        out, adjoint = operation.out[None][group], adjoints[group].flatten(0, -4)
        used = adjoint.transpose(0, 1).flatten(1).any(1).nonzero()[:, 0].tolist()
        span = slice(used[0], used[-1] + 1) if used else slice(0, 0)
        out[..., : span.start, :, :] = out[..., span.stop :, :, :] = 0.0
        if not used:
            return
        q, k, v = (tensor[group].flatten(0, -3) for tensor in values)
        dq, dk, dv = (tensor if tensor is None else tensor[group] for tensor in tangents)
        dq = dq if dq is None else dq[..., span, :, :]
        dq, dk, dv = (t if t is None else operation.threads.buffers.packed(t).flatten(0, -4) for t in (dq, dk, dv))
        P = attention_weights(q[:, span], k, None if masks is None else masks[group].flatten(0, -3)[:, span], scale)
        centred = k - k.mean(1, keepdim=True)  # softmax ignores what all keys share, which would only cost digits
        heads = Heads((q[:, span], centred, v), (dq, dk, dv), scale, P, adjoint[:, span], operation.threads)
        if dq is None and dk is None:
            result = through_values(heads)
        elif has_many_rows(span.stop - span.start, width):
            result = by_factors(heads, gram)
        else:
            result = by_scores(heads, gram)
        out[..., span, :, :] = result.view(out[..., span, :, :].shape)

    together = heads_together(operation.threads.tile, rows, keys, width, directions)
    operation.threads.each(_groups([1, *batch], together), work)


ATTENTION = TangentRule(attention, "attention")


def has_many_rows(rows: int, features: int) -> bool:
    return rows > ROWS_PER_FEATURE * features


def heads_together(tile: int, rows: int, keys: int, features: int, directions: int) -> int:
    return max(1, 2 * tile // ((rows + keys) * features * directions))


def _groups(batch: list[int], size: int) -> list[Group]:
    """Indices that cut the batch axes into pieces of at most `size` heads."""
    axis = next(axis for axis in range(len(batch)) if prod(batch[axis + 1 :]) <= size)
    step = size // prod(batch[axis + 1 :])
    starts = range(0, batch[axis], step)
    return [(*outer, slice(s, s + step)) for *outer, s in product(*map(range, batch[:axis]), starts)]


class Heads:
    """Values are g i e or g j e, and tangents add n. `P` is g i j, `adjoint` is g i q e, and `W` is g i q j."""

    def __init__(
        self,
        values: Sequence[Tensor],
        tangents: Sequence[Tangent],
        scale: float,
        P: Tensor,
        adjoint: Tensor,
        threads: TileThreads,
    ) -> None:
        (q, k, v), (dq, dk, dv) = values, tangents
        self.n = next(tangent for tangent in tangents if tangent is not None).shape[-1]
        self.scaled_q, self.scaled_k, self.v, self.scale = q * scale, k * scale, v, scale
        self.dq, self._dk = dq, dk
        self.dv = v.new_zeros(*v.shape, self.n) if dv is None else dv
        self.P, self.adjoint = P, adjoint
        pull = (adjoint.flatten(1, 2) @ v.mT).unflatten(1, adjoint.shape[1:3])
        self.W = P[:, :, None] * (pull - (pull * P[:, :, None]).sum(-1, keepdim=True))
        self.empty, self.product, self.packed = threads.buffers.empty, threads.buffers.product, threads.buffers.packed
        self._tile = threads.tile

    @property
    def dk(self) -> Tensor:
        if self._dk is None:
            self._dk = self.v.new_zeros(*self.scaled_k.shape, self.n)
        return self._dk

    def spans(self, count: int, elements_each: int, at_least: int = 1) -> list[slice]:
        step = max(at_least, self._tile // (len(self.P) * elements_each))
        pieces = -(-count // step)
        return [slice(count * index // pieces, count * (index + 1) // pieces) for index in range(pieces)]

    def dots(self, vectors: Tensor, tangents: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each of `vectors` (g a e) with each of `tangents` (g b e n), as g a b n, for a few a at a time."""
        groups, count, width, _ = tangents.shape
        by_feature = self.packed(tangents.transpose(1, 2)).flatten(2)
        # The product reads all the tangents, so it needs about as many vectors as features to repay that.
        for span in self.spans(vectors.shape[1], count * self.n, at_least=width):
            yield span, self.product(vectors[:, span], by_feature).view(groups, -1, count, self.n)


def through_values(h: Heads) -> Tensor:
    """sum_j P dv_j, which is the whole tangent when the scores are constant."""
    return h.product(h.P, h.dv.flatten(2)).unflatten(2, (-1, h.n))


def by_scores(h: Heads, gram: Gram) -> Tensor:
    """Form S and follow the formula. The Gram product runs over all pairs, so this suits few rows."""
    out = through_values(h)
    groups, rows, queries, keys = h.W.shape
    S = h.empty(groups, rows, keys, h.n)
    multiply(h.scaled_q[:, None], h.dk, S.transpose(1, 2))
    for i in h.spans(rows, keys * h.n):
        P, tile = h.P[:, i, None], S[:, i]
        if h.dq is not None:
            tile += h.product(h.scaled_k[:, None], h.dq[:, i])
        tile -= P @ tile
        out[:, i] += h.product(P * h.v.mT[:, None], tile)
    # A few keys at a time, so that the sources W S / 2 + P (l.dv) of all the queries stay in cache.
    halves, P = (h.W / 2).permute(0, 3, 1, 2).contiguous(), h.P.mT.contiguous()
    for j in h.spans(keys, rows * queries * h.n):
        tile = h.packed(S[:, :, j].transpose(1, 2))
        sources = h.empty(*tile.shape[:3], queries, h.n)
        torch.mul(halves[:, j, :, :, None], tile[:, :, :, None], out=sources)
        _add_product(sources.flatten(2, 3), (P[:, j, :, None, None] * h.adjoint[:, None]).flatten(2, 3), h.dv[:, j])
        gram.add_cross(sources.movedim(3, 0), tile)
    if h.dq is not None:
        for query, W in enumerate(h.W.unbind(2)):
            gram.add_cross_for(query, h.product(W * h.scale, h.dk.flatten(2)), h.dq)
    return out


def by_factors(h: Heads, gram: Gram) -> Tensor:
    """Split S into A = dq.k and C = q.dk, so that the Gram products run over features, not over pairs."""
    groups, rows, queries, value_width = h.adjoint.shape
    out = through_values(h)
    mean_sources = h.adjoint @ out
    means = out.new_empty(groups, rows, 1, h.n)
    shared = 1 + queries + value_width
    if h.dq is not None:
        row_sources = h.product(h.W.flatten(1, 2) * h.scale, h.dk.flatten(2)).view(groups, rows, -1, h.n)
    values, keys = h.v.mT[:, None].contiguous(), h.scaled_k.mT[:, None, None].contiguous()

    for i, C in h.dots(h.scaled_q, h.dk):
        # Everything that sums S over the keys is one product with these weights.
        P, W = h.P[:, i, None], h.W[:, i]
        reader = torch.cat(
            [P, W, P * values, *([] if h.dq is None else [(W[:, :, :, None] * keys).flatten(2, 3)])], dim=2
        )
        sums = h.product(reader, C)
        if h.dq is not None:
            through_keys = (reader.flatten(1, 2) @ h.scaled_k).unflatten(1, reader.shape[1:3])
            through_keys[:, :, shared:] *= 0.5  # A A' is its own transpose
            _add_product(sums, through_keys, h.dq[:, i])
            row_sources[:, i] += sums[:, :, shared:]
        means[:, i] = sums[:, :, :1]
        mean_sources[:, i] += sums[:, :, 1 : 1 + queries]
        out[:, i] += sums[:, :, 1 + queries : shared]
    out.addcmul_((h.P @ h.v)[..., None], means, value=-1)

    gram.add_cross(mean_sources.neg_().movedim(2, 0), means)
    _add_key_terms(h, gram)
    if h.dq is not None:
        for i in h.spans(rows, row_sources.shape[2] * h.n):
            by_feature = row_sources[:, i].unflatten(2, (queries, -1)).transpose(2, 3)
            gram.add_cross(h.packed(by_feature).movedim(3, 0), h.dq[:, i])
        _add_query_value_term(h, h.dq, gram)
    return out


def _add_key_terms(h: Heads, gram: Gram) -> None:
    """C with itself and with dv. The sum over rows leaves one small matrix per key and query."""
    q, (groups, _, queries, keys) = h.scaled_q, h.W.shape
    width = q.shape[-1]
    with_keys = h.product(h.W.flatten(2).mT, (q[..., None] * (q[:, :, None] / 2)).flatten(2))
    with_keys = with_keys.view(groups, queries, keys, width, width).permute(0, 2, 3, 1, 4)
    with_values = h.product(h.P.mT, (q[..., None, None] * h.adjoint[:, :, None]).flatten(2))
    with_values = with_values.view(groups, keys, width * queries, -1)
    for j in h.spans(keys, queries * width * h.n // 2):
        sources = h.product(with_values[:, j], h.dv[:, j])
        _add_product(sources, with_keys[:, j].flatten(2, 3), h.dk[:, j])
        gram.add_cross(sources.unflatten(2, (width, queries)).movedim(3, 0), h.dk[:, j])


def _add_query_value_term(h: Heads, dq: Tensor, gram: Gram) -> None:
    """A with dv."""
    adjoint, P = h.adjoint.permute(0, 3, 2, 1).flatten(1, 2).contiguous(), h.P.mT.contiguous()
    for j, A in h.dots(h.scaled_k, dq):
        sources = h.product(P[:, j, None] * adjoint[:, None], A)
        gram.add_cross(sources.unflatten(2, (-1, gram.queries)).movedim(3, 0), h.dv[:, j])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right over two batch axes, with no temporary. `total` is contiguous."""
    total.flatten(0, 1).baddbmm_(left.expand(*total.shape[:2], -1, -1).flatten(0, 1), right.flatten(0, 1))
