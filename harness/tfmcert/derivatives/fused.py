"""Attention and layer normalization with hand-derived second derivatives, for callers that need many products.

Autograd's own double backward spends most of its time in passes over the attention scores that these avoid.
A double backward pass hands each `_Pull` the tangents of the layer's inputs. It returns their curvature terms,
and the tangent of the layer's output in the place of the adjoint's gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tfmcert.derivatives.attention import EagerAttention, attention_weights

Tensors = tuple[torch.Tensor | None, ...]


class FusedLayers(EagerAttention):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.layer_norm:
            return _layer_norm(*args, **(kwargs or {}))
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
        q, k, v, P, adjoint, W = ctx.saved_tensors
        S = torch.cat([dq, q], -1) @ torch.cat([k, dk], -1).mT
        dP = _through_softmax(S, P)
        weighted = P @ torch.cat([dv, k, dk], -1)
        from_values, mean_key, mean_dk = weighted.split([v.shape[-1], k.shape[-1], k.shape[-1]], -1)
        mean = (dq * mean_key + q * mean_dk).sum(-1, keepdim=True)
        do = dP @ v + from_values
        # dW = W (S - mean) + P (adjoint . dv - adjoint . do); the last term rides along as one more feature.
        left = torch.cat([adjoint, -(adjoint * do).sum(-1, keepdim=True)], -1)
        dW = (left @ F.pad(dv, (0, 1), value=1.0).mT).mul_(P).addcmul_(W, S.sub_(mean))
        return dW @ k + W @ dk, dW.mT @ q + W.mT @ dq, dP.mT @ adjoint, None, do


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
