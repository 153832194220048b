"""o = P v with P = softmax(q k'), where q holds the scale.

For each head, q is (rows, e), k is (keys, e), v is (keys, f), the output o and its adjoint a are (rows, f), and P, W,
S, dP and dW are (rows, keys). With * for the elementwise product, and <X> = rowsum(P * X) for each row's mean under P:

    pullback     W = P * (a v' - <a v'>);     to q: W k,    to k: W' q,    to v: P' a
    tangent      S = dq k' + q dk' - <dq k' + q dk'>,    dP = P * S,    do = dP v + P dv
    curvature    dW = W * S + P * (a dv' - rowsum(a * do));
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
        if not torch.is_grad_enabled():  # This is the second half of a product, which nothing differentiates.
            return *_by_heads(_pullback, *ctx.saved_tensors, a), None
        return *_Pull.apply(*ctx.saved_tensors, a.contiguous()), None


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, P: torch.Tensor, a: torch.Tensor
    ) -> Tensors:
        W = _through_softmax(a @ v.mT, P)
        ctx.save_for_backward(q, k, v, P, a, W)
        return W @ k, W.mT @ q, P.mT @ a

    @staticmethod
    def backward(ctx: Any, dq: torch.Tensor, dk: torch.Tensor, dv: torch.Tensor) -> Tensors:
        *curvature, do = _by_heads(_curvature_and_tangent, *ctx.saved_tensors, dq, dk, dv)
        return *curvature, None, do


def _through_softmax(X: torch.Tensor, P: torch.Tensor) -> torch.Tensor:
    """P * (X - <X>), in one pass."""
    return torch.ops.aten._softmax_backward_data(X, P, -1, P.dtype)


def _by_heads(work: Callable[..., tuple[torch.Tensor, ...]], *tensors: torch.Tensor) -> list[torch.Tensor]:
    """`work` on a few heads at a time. The tensors begin with q, k, v and P."""
    P = tensors[3]
    heads = max(1, SCORES_IN_CACHE // (P.shape[-2] * P.shape[-1])) if P.is_cpu else P.numel()
    groups = zip(*(tensor.reshape(-1, *tensor.shape[-2:]).split(heads) for tensor in tensors), strict=True)
    pieces = zip(*(work(*group) for group in groups), strict=True)
    return [torch.cat(piece).view(*P.shape[:-2], *piece[0].shape[-2:]) for piece in pieces]


def _pullback(*group: torch.Tensor) -> tuple[torch.Tensor, ...]:
    q, k, v, P, a = group
    W = _through_softmax(torch.bmm(a, v.mT), P)
    # W' q is taken as (q' W)', so that the scores are read along their rows.
    return torch.bmm(W, k), torch.bmm(q.mT, W).mT, torch.bmm(a.mT, P).mT


def _curvature_and_tangent(*group: torch.Tensor) -> tuple[torch.Tensor, ...]:
    q, k, v, P, a, W, dq, dk, dv = group
    S = torch.bmm(dq, k.mT).baddbmm_(q, dk.mT)
    S -= torch.linalg.vecdot(P, S)[..., None]
    dP = P * S
    do = torch.bmm(dP, v).baddbmm_(P, dv)
    through_values = torch.baddbmm(torch.linalg.vecdot(a, do)[..., None], a, dv.mT, beta=-1)
    dW = (W * S).addcmul_(P, through_values)
    for_queries = torch.bmm(dW, k).baddbmm_(W, dk)
    for_keys = torch.bmm(q.mT, dW).baddbmm_(dq.mT, W).mT
    return for_queries, for_keys, torch.bmm(a.mT, dP).mT, do
