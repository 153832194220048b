"""Attention, layer normalization and linear layers with hand-written derivatives, for callers that need many products.

Autograd's own double backward spends most of its time in passes over the attention scores that these avoid.
A double backward pass hands each `_Pull` the tangents of the layer's inputs. It returns their curvature terms,
and the tangent of the layer's output in the place of the adjoint's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tfmcert.derivatives import onednn
from tfmcert.derivatives.attention import EagerAttention, attention_weights

Tensors = tuple[torch.Tensor | None, ...]

SCORES_IN_CACHE = 2**17
"""Elements. A product makes a dozen passes over five arrays of this size, which should not leave a core's cache."""


class FusedLayers(EagerAttention):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.layer_norm:
            return _layer_norm(*args, **(kwargs or {}))
        if func is F.linear:
            return _linear(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        broadcasts = not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
        if broadcasts or _is_lowered(query) or (mask is not None and mask.requires_grad):
            return super().attend(query, key, value, mask, scale)
        output: torch.Tensor = _Mix.apply((query * scale).contiguous(), key.contiguous(), value.contiguous(), mask)
        return output


def _is_lowered(tensor: torch.Tensor) -> bool:
    """Autocast picks each operation's precision, which a hand-written backward pass would have to mimic."""
    return torch.is_autocast_enabled(tensor.device.type)


def _through_softmax(change: torch.Tensor, P: torch.Tensor) -> torch.Tensor:
    """P (change - its mean under P), in one pass."""
    result: torch.Tensor = torch.ops.aten._softmax_backward_data(change, P, -1, P.dtype)
    return result


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        P = attention_weights(q, k, mask, 1.0)
        ctx.save_for_backward(q, k, v, P)
        return P @ v

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> Tensors:
        if not torch.is_grad_enabled():  # the second half of a product, which nothing differentiates
            return *_by_heads(_first_order, *ctx.saved_tensors, adjoint), None
        return *_MixPull.apply(*ctx.saved_tensors, adjoint.contiguous()), None


class _MixPull(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, P: torch.Tensor, adjoint: torch.Tensor
    ) -> Tensors:
        W = _through_softmax(adjoint @ v.mT, P)
        ctx.save_for_backward(q, k, v, P, adjoint, W)
        return W @ k, W.mT @ q, P.mT @ adjoint

    @staticmethod
    def backward(ctx: Any, dq: torch.Tensor, dk: torch.Tensor, dv: torch.Tensor) -> Tensors:
        *curvature, do = _by_heads(_second_order, *ctx.saved_tensors, dq, dk, dv)
        return *curvature, None, do


def _by_heads(work: Callable[..., tuple[torch.Tensor, ...]], *tensors: torch.Tensor) -> list[torch.Tensor]:
    """`work` on a few heads at a time. The tensors begin with q, k, v and P."""
    P = tensors[3]
    heads = max(1, SCORES_IN_CACHE // (P.shape[-2] * P.shape[-1])) if P.is_cpu else P.numel()
    groups = zip(*(tensor.reshape(-1, *tensor.shape[-2:]).split(heads) for tensor in tensors), strict=True)
    pieces = zip(*(work(*group) for group in groups), strict=True)
    return [torch.cat(piece).view(*P.shape[:-2], *piece[0].shape[-2:]) for piece in pieces]


def _first_order(*group: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The adjoints of q, k and v."""
    q, k, v, P, adjoint = group
    W = _through_softmax(torch.bmm(adjoint, v.mT), P)
    return torch.bmm(W, k), torch.bmm(q.mT, W).mT, torch.bmm(adjoint.mT, P).mT


def _second_order(*group: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The curvature terms of q, k and v, and the tangent of the output."""
    q, k, v, P, adjoint, W, dq, dk, dv = group
    S = torch.bmm(dq, k.mT).baddbmm_(q, dk.mT)
    dP = P * S
    mean = dP.sum(-1, keepdim=True)
    dP.addcmul_(P, mean, value=-1)
    do = torch.bmm(dP, v).baddbmm_(P, dv)
    dW = torch.bmm(adjoint, dv.mT).sub_((adjoint * do).sum(-1, keepdim=True)).mul_(P).addcmul_(W, S.sub_(mean))
    # Transposed, so that the scores are read along their rows.
    for_keys, for_values = torch.bmm(q.mT, dW).baddbmm_(dq.mT, W).mT, torch.bmm(adjoint.mT, dP).mT
    return torch.bmm(dW, k).baddbmm_(W, dk), for_keys, for_values, do


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if weight.ndim == 2 and input.numel() and not weight.requires_grad and not _is_lowered(input):
        rows = input.reshape(-1, input.shape[-1])
        if onednn.suits(rows, weight.T):
            output = _Multiply.apply(rows, weight.T).view(*input.shape[:-1], -1)
            return output if bias is None else output + bias
    return F.linear(input, weight, bias)


class _Multiply(torch.autograd.Function):
    """By a constant matrix."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(matrix)
        return onednn.product(rows.detach(), matrix)

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> Tensors:
        return _Multiply.apply(adjoint, ctx.saved_tensors[0].T), None


def _layer_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    learned = any(parameter is not None and parameter.requires_grad for parameter in (weight, bias))
    if learned or len(normalized_shape) > 1 or _is_lowered(input) or input.element_size() < 4:
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    output: torch.Tensor = _Normalize.apply(input.contiguous(), weight, bias, eps)
    return output


def _project(
    change: torch.Tensor, x: torch.Tensor, mean: torch.Tensor, inverse: torch.Tensor, gain: Any
) -> torch.Tensor:
    """The Jacobian of plain normalization, which is symmetric, times gain * change."""
    only_input = [True, False, False]
    result: torch.Tensor = torch.ops.aten.native_layer_norm_backward(
        change, x, x.shape[-1:], mean, inverse, gain, None, only_input
    )[0]
    return result


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gain: Any, bias: Any, eps: float) -> torch.Tensor:
        output, mean, inverse = torch.native_layer_norm(x, x.shape[-1:], gain, bias, eps)
        ctx.save_for_backward(x, mean, inverse, gain)
        return output

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> Tensors:
        return _NormalizePull.apply(adjoint, *ctx.saved_tensors), None, None, None


class _NormalizePull(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, adjoint: torch.Tensor, x: torch.Tensor, mean: torch.Tensor, inverse: torch.Tensor, gain: Any
    ) -> torch.Tensor:
        pulled = _project(adjoint, x, mean, inverse, gain)
        ctx.save_for_backward(adjoint, x, mean, inverse, gain, pulled)
        return pulled

    @staticmethod
    def backward(ctx: Any, dx: torch.Tensor) -> Tensors:
        adjoint, x, mean, inverse, gain, pulled = ctx.saved_tensors
        unit, du = (x - mean).mul_(inverse), _project(dx, x, mean, inverse, None)
        do = du if gain is None else du * gain
        pull = adjoint if gain is None else adjoint * gain
        stretch, alignment, along = (
            torch.linalg.vecdot(a, b)[..., None] * inverse / -x.shape[-1]
            for a, b in ((unit, dx), (pull, unit), (pull, du))
        )
        return do, unit.mul_(along).addcmul_(pulled, stretch).addcmul_(du, alignment), None, None, None
