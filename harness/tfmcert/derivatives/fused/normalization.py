"""o = gain * u + bias, where u = r (x - mean x) is a token of width w over its deviation 1 / r.

RMS normalization leaves out every mean. Tokens are (..., w), and r and the dot products are (..., 1). The Jacobian of
u is the symmetric J c = r (c - mean c - u (u . c) / w). With l = gain * a for the output's adjoint a:

    pullback     p = J l
    tangent      du = J dx,    do = gain * du
    curvature    -(r / w) ((p . dx) u + (u . dx) p + (l . u) du)
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

Affine = torch.Tensor | None
Tensors = tuple[torch.Tensor | None, ...]


def normalize(
    original: Callable[..., torch.Tensor], x: torch.Tensor, normalized_shape: Sequence[int], **options: Any
) -> torch.Tensor:
    """`original` is `F.layer_norm` or `F.rms_norm`, which hand a mode everything after the shape by keyword."""
    gain, bias, eps = options.get("weight"), options.get("bias"), options.get("eps")
    if len(normalized_shape) > 1 or any(each is not None and each.requires_grad for each in (gain, bias)):
        return original(x, normalized_shape, **options)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _Normalize.apply(x.contiguous(), gain, bias, eps, original is F.layer_norm)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gain: Affine, bias: Affine, eps: float, centre: bool) -> torch.Tensor:
        if centre:
            u, mean, r = torch.native_layer_norm(x, x.shape[-1:], None, None, eps)
        else:
            mean, r = None, (_dot(x, x) / x.shape[-1] + eps).rsqrt()
            u = x * r
        ctx.save_for_backward(x, u, mean, r, gain)
        output = u.clone() if gain is None else u * gain
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, a: torch.Tensor) -> Tensors:
        pull = _Pull.apply if torch.is_grad_enabled() else _jacobian_times
        return pull(a, *ctx.saved_tensors), None, None, None, None


class _Pull(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: torch.Tensor, x: torch.Tensor, u: torch.Tensor, mean: Affine, r: torch.Tensor, gain: Affine
    ) -> torch.Tensor:
        p = _jacobian_times(a, x, u, mean, r, gain)
        ctx.save_for_backward(x, u, mean, r, gain, p, _dot(a if gain is None else a * gain, u))
        return p

    @staticmethod
    def backward(ctx: Any, dx: torch.Tensor) -> Tensors:
        x, u, mean, r, gain, p, l_dot_u = ctx.saved_tensors
        du, factor = _jacobian_times(dx, x, u, mean, r, None), r / -x.shape[-1]
        curvature = u * (factor * _dot(p, dx))
        curvature.addcmul_(p, factor * _dot(u, dx))
        curvature.addcmul_(du, factor * l_dot_u)
        return du if gain is None else du * gain, curvature, None, None, None, None


def _jacobian_times(
    c: torch.Tensor, x: torch.Tensor, u: torch.Tensor, mean: Affine, r: torch.Tensor, gain: Affine
) -> torch.Tensor:
    """J (gain * c)."""
    if mean is not None:
        only_input = [True, False, False]
        return torch.ops.aten.native_layer_norm_backward(c, x, x.shape[-1:], mean, r, gain, None, only_input)[0]
    c = c if gain is None else c * gain
    return torch.addcmul(c, u, _dot(u, c), value=-1 / x.shape[-1]).mul_(r)


def _dot(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vecdot(first, second)[..., None]
