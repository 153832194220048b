"""o = P v with P = softmax(q k'), where q holds the scale.

For each head, q is (rows, e), k is (keys, e), v is (keys, f), the output o and its adjoint a are (rows, f), and P, G,
W, S, dP and dW are (rows, keys). With * for the elementwise product, and <X> = rowsum(P * X) for a row's mean:

    pullback     G = a v' - <a v'>,    W = P * G;     to q: W k,    to k: W' q,    to v: P' a
    tangent      S = dq k' + q dk',    dP = P * (S - <S>),    do = dP v + P dv
    curvature    dW = dP * G + P * (a dv' - rowsum(a * do));
                 for q: dW k + W dk,    for k: dW' q + W' dq,    for v: dP' a
"""

from collections.abc import Callable
from typing import Any

import torch

from tfmcert.derivatives.attention import attention_weights

Tensors = tuple[torch.Tensor | None, ...]

SCORES_IN_CACHE = 2**17
"""Elements. A product makes a dozen passes over a few arrays of this size, which should not leave a core's cache."""


class Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        P = attention_weights(q, k, mask, 1.0)
        ctx.save_for_backward(q, k, v, P)
        return P @ v

    @staticmethod
    def backward(ctx: Any, a: torch.Tensor) -> Tensors:
        q, k, v, P = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_Pull.apply(q, k, v, P, a.contiguous()), None
        # This is the second half of a product, which nothing differentiates.
        pulled = _like(q, k, v)
        _by_heads(_pull_back, P, q, k, v, a, *pulled)
        return *pulled, None


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, P: torch.Tensor, a: torch.Tensor
    ) -> Tensors:
        G = a @ v.mT
        G -= torch.linalg.vecdot(P, G)[..., None]
        ctx.save_for_backward(P, G, q, k, v, a)
        W = P * G
        return W @ k, W.mT @ q, P.mT @ a

    @staticmethod
    def backward(ctx: Any, dq: torch.Tensor, dk: torch.Tensor, dv: torch.Tensor) -> Tensors:
        P, G, q, k, v, a = ctx.saved_tensors
        curvature, do = _like(q, k, v), torch.empty_like(a)
        _by_heads(_push_forward, P, G, q, k, v, a, dq, dk, dv, *curvature, do)
        return *curvature, None, do


def _like(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Room for results. Those for k and v lie transposed, since (q' W)' reads the scores along their rows."""
    return q.new_empty(q.shape), k.new_empty(k.mT.shape).mT, v.new_empty(v.mT.shape).mT


def _through_softmax(X: torch.Tensor, P: torch.Tensor) -> torch.Tensor:
    """P * (X - <X>), in one pass."""
    return torch.ops.aten._softmax_backward_data.default(X, P, -1, P.dtype)


def _by_heads(work: Callable[..., None], P: torch.Tensor, *others: torch.Tensor) -> None:
    """`work` on a few heads at a time. It writes into its last arguments, which must flatten without a copy."""
    heads = max(1, SCORES_IN_CACHE // (P.shape[-2] * P.shape[-1])) if P.is_cpu else P.numel()
    for group in zip(*(each.reshape(-1, *each.shape[-2:]).split(heads) for each in (P, *others)), strict=True):
        work(*group)


def _pull_back(*group: torch.Tensor) -> None:
    P, q, k, v, a, to_q, to_k, to_v = group
    W = _through_softmax(torch.bmm(a, v.mT), P)
    torch.bmm(W, k, out=to_q)
    torch.bmm(q.mT, W, out=to_k.mT)
    torch.bmm(a.mT, P, out=to_v.mT)


def _push_forward(*group: torch.Tensor) -> None:
    P, G, q, k, v, a, dq, dk, dv, for_q, for_k, for_v, do = group
    dP = _through_softmax(S := torch.bmm(dq, k.mT).baddbmm_(q, dk.mT), P)
    torch.bmm(dP, v, out=do).baddbmm_(P, dv)
    torch.bmm(a.mT, dP, out=for_v.mT)
    # Each array of scores takes the place of one that is spent, so that fewer of them pass through the cache.
    dW = torch.bmm(a, dv.mT, out=S).sub_(torch.linalg.vecdot(a, do)[..., None]).mul_(P).addcmul_(dP, G)
    W = torch.mul(P, G, out=dP)
    torch.bmm(dW, k, out=for_q).baddbmm_(W, dk)
    torch.bmm(q.mT, dW, out=for_k.mT).baddbmm_(dq.mT, W)
