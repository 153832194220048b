"""Layers with hand-written derivatives, for callers that need many Hessian products.

For a layer o = f(x) whose output has the adjoint a, the first backward pass computes the pullback f'(x)' a, and here
each does so in an autograd function of its own. A double backward pass hands that function the tangent dx, and gets

    for x:  the curvature term (a . f''(x)) dx,        for a:  the output's tangent do = f'(x) dx.

Autograd would find the same two by differentiating the pullback's formula step by step, at several times the passes
over memory. Whatever does not depend on dx is computed once, in the pullback, and serves every product.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from tfmcert.derivatives import onednn
from tfmcert.derivatives.attention import EagerAttention, attention_weights, score_bytes
from tfmcert.errors import TfmcertWarning, summary

Elementwise = Callable[[Tensor], Tensor]
Tensors = tuple[Tensor | None, ...]

SCORES_IN_CACHE = 2**17
"""Elements. A product makes a dozen passes over a few arrays of this size, which should not leave a core's cache."""


class FusedLayers(EagerAttention):
    smallest = 2**16
    """Bytes. On less, the Python in a hand-written derivative costs more than the passes that it saves."""

    def run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func in (F.layer_norm, F.rms_norm) and self._suits(args[0]):
            return _normalize(func, *args, **kwargs)
        if func in (F.gelu, F.silu) and args and not kwargs.get("inplace") and self._suits(args[0]):
            return _Activate.apply(args[0], partial(func, **kwargs))
        if func is F.linear and args and self._suits(args[0]):
            return _linear(*args, **kwargs)
        if func is Tensor.__getitem__ and self._suits(args[0]):
            piece = func(*args)
            return piece if piece.numel() else piece.detach()  # Autograd would pad an empty piece's derivative.
        if func is torch.cat and args and "axis" not in kwargs and any(map(self._suits, args[0])):
            return _join(*args, **kwargs)
        return func(*args, **kwargs)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        is_plain = query.shape[:-2] == key.shape[:-2] == value.shape[:-2] and (mask is None or not mask.requires_grad)
        # With constant scores attention is linear, and autograd's two products cannot be bettered.
        moving = query if query.requires_grad else key
        if not is_plain or not self._suits(moving, score_bytes(query, key) // 4):
            return super().attend(query, key, value, mask, scale)
        return _Attend.apply((query * scale).contiguous(), key.contiguous(), value.contiguous(), mask)

    def _suits(self, tensor: Tensor, size: int | None = None) -> bool:
        """Autocast picks each operation's precision, which a hand-written backward pass would have to mimic."""
        if not tensor.requires_grad or not torch.is_grad_enabled() or tensor.layout != torch.strided:
            return False
        is_lowered = torch.is_autocast_enabled(tensor.device.type) or tensor.element_size() < 4
        return (tensor.nbytes if size is None else size) >= self.smallest and not is_lowered


@cache
def are_sound(device: torch.device) -> bool:
    """The layers call private operators of torch, so they must first match plain autograd on a small block."""
    fused = FusedLayers()
    fused.smallest = 0
    expected = _trial_product(EagerAttention(), device)
    try:
        if not torch.allclose(_trial_product(fused, device), expected, rtol=1e-7, atol=1e-7):
            raise ArithmeticError("a trial product is wrong")
    except Exception as error:  # An operator may be gone, take other arguments, or compute something else.
        message = f"using slower Hessian products, since the fused ones fail on this torch ({summary(error)})"
        warnings.warn(message, TfmcertWarning, stacklevel=2)
        return False
    return True


def _trial_product(layers: EagerAttention, device: torch.device) -> Tensor:
    x = torch.arange(24, dtype=torch.float64, device=device).square().sin().view(2, 3, 4).requires_grad_()
    with layers:
        h = F.layer_norm(x, [4], x[0, 0].detach())
        total = F.gelu(F.scaled_dot_product_attention(h, F.rms_norm(x, [4]), x)).sum()
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    return torch.autograd.grad((gradient * x.detach().flip(1)).sum(), x)[0]


class _Activate(Function):
    """o = f(x) elementwise. The tangent is f'(x) * dx, and the curvature term is a * f''(x) * dx.

    Both factors have x's shape. Autograd supplies them once, where it would evaluate them again for every product.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Elementwise) -> Tensor:
        with torch.enable_grad():
            output = function(leaf := x.detach().requires_grad_())
            ctx.save_for_backward(x, *torch.autograd.grad(output.sum(), leaf))
        ctx.function = function
        return output.detach()

    @staticmethod
    def backward(ctx: Any, a: Tensor) -> Tensors:
        x, slope = ctx.saved_tensors
        return _ActivatePullback.apply(a, x, slope, ctx.function) if torch.is_grad_enabled() else a * slope, None


class _ActivatePullback(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, x: Tensor, slope: Tensor, function: Elementwise) -> Tensor:
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            (pulled,) = torch.autograd.grad((function(leaf) * a.detach()).sum(), leaf, create_graph=True)
            ctx.save_for_backward(slope, *torch.autograd.grad(pulled.sum(), leaf))
        return pulled.detach()

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> Tensors:
        slope, curvature = ctx.saved_tensors
        return slope * dx, curvature * dx, None, None


class _Attend(Function):
    """o = P v with P = softmax(q k'), where q holds the scale.

    For each head, q is (rows, e), k is (keys, e), v is (keys, f), o and its adjoint a are (rows, f), and P, G, W, S,
    dP and dW are (rows, keys). With * for the elementwise product, and <X> = rowsum(P * X) for a row's mean:

        pullback     G = a v' - <a v'>,    W = P * G;     to q: W k,    to k: W' q,    to v: P' a
        tangent      S = dq k' + q dk',    dP = P * (S - <S>),    do = dP v + P dv
        curvature    dW = dP * G + P * (a dv' - rowsum(a * do));
                     for q: dW k + W dk,    for k: dW' q + W' dq,    for v: dP' a
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        P = attention_weights(q, k, mask, 1.0)
        ctx.save_for_backward(q, k, v, P)
        return P @ v

    @staticmethod
    def backward(ctx: Any, a: Tensor) -> Tensors:
        q, k, v, P = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_AttendPullback.apply(q, k, v, P, a.contiguous()), None
        # This is the second half of a product, which nothing differentiates.
        pulled = _results_like(q, k, v)
        _by_heads(_pull_back, P, q, k, v, a, *pulled)
        return *pulled, None


class _AttendPullback(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, P: Tensor, a: Tensor) -> Tensors:
        G = a @ v.mT
        G -= torch.linalg.vecdot(P, G)[..., None]
        ctx.save_for_backward(P, G, q, k, v, a)
        W = P * G
        return W @ k, W.mT @ q, P.mT @ a

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> Tensors:
        P, G, q, k, v, a = ctx.saved_tensors
        curvature, do = _results_like(q, k, v), torch.empty_like(a)
        _by_heads(_push_forward, P, G, q, k, v, a, dq, dk, dv, *curvature, do)
        return *curvature, None, do


def _results_like(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """The results for k and v lie transposed, since (q' W)' reads the scores along their rows."""
    return q.new_empty(q.shape), k.new_empty(k.mT.shape).mT, v.new_empty(v.mT.shape).mT


def _through_softmax(X: Tensor, P: Tensor) -> Tensor:
    """P * (X - <X>), in one pass."""
    return torch.ops.aten._softmax_backward_data.default(X, P, -1, P.dtype)


def _by_heads(work: Callable[..., None], P: Tensor, *others: Tensor) -> None:
    """Run `work` on a few heads at a time. It writes into its last arguments, which must flatten without a copy."""
    heads = max(1, SCORES_IN_CACHE // (P.shape[-2] * P.shape[-1])) if P.is_cpu else P.numel()
    for group in zip(*(each.reshape(-1, *each.shape[-2:]).split(heads) for each in (P, *others)), strict=True):
        work(*group)


def _pull_back(*group: Tensor) -> None:
    P, q, k, v, a, to_q, to_k, to_v = group
    W = _through_softmax(torch.bmm(a, v.mT), P)
    torch.bmm(W, k, out=to_q)
    torch.bmm(q.mT, W, out=to_k.mT)
    torch.bmm(a.mT, P, out=to_v.mT)


def _push_forward(*group: Tensor) -> None:
    P, G, q, k, v, a, dq, dk, dv, for_q, for_k, for_v, do = group
    dP = _through_softmax(S := torch.bmm(dq, k.mT).baddbmm_(q, dk.mT), P)
    torch.bmm(dP, v, out=do).baddbmm_(P, dv)
    torch.bmm(a.mT, dP, out=for_v.mT)
    # Each array of scores takes the place of one that is spent, so that fewer of them pass through the cache.
    dW = torch.bmm(a, dv.mT, out=S).sub_(torch.linalg.vecdot(a, do)[..., None]).mul_(P).addcmul_(dP, G)
    W = torch.mul(P, G, out=dP)
    torch.bmm(dW, k, out=for_q).baddbmm_(W, dk)
    torch.bmm(q.mT, dW, out=for_k.mT).baddbmm_(dq.mT, W)


def _normalize(original: Callable[..., Tensor], x: Tensor, normalized_shape: Sequence[int], **options: Any) -> Tensor:
    """`original` is `F.layer_norm` or `F.rms_norm`, which hand a mode everything after the shape by keyword."""
    gain, bias, eps = options.get("weight"), options.get("bias"), options.get("eps")
    if len(normalized_shape) > 1 or any(each is not None and each.requires_grad for each in (gain, bias)):
        return original(x, normalized_shape, **options)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _Normalize.apply(x.contiguous(), gain, bias, eps, original is F.layer_norm)


class _Normalize(Function):
    """o = gain * u + bias, where u = r (x - mean x) is a token of width w over its standard deviation 1 / r.

    RMS normalization leaves out every mean. Tokens are (..., w), and r and the dot products are (..., 1). The Jacobian
    of u is the symmetric J c = r (c - mean c - u (u . c) / w). With l = gain * a:

        pullback     p = J l
        tangent      du = J dx,    do = gain * du
        curvature    -(r / w) ((p . dx) u + (u . dx) p + (l . u) du)
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
        if centre:
            u, mean, r = torch.native_layer_norm(x, x.shape[-1:], None, None, eps)
        else:
            mean, r = None, (_dot(x, x) / x.shape[-1] + eps).rsqrt()
            u = x * r
        ctx.save_for_backward(x, u, mean, r, gain)
        output = u.clone() if gain is None else u * gain
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, a: Tensor) -> Tensors:
        pull = _NormalizePullback.apply if torch.is_grad_enabled() else _jacobian_times
        return pull(a, *ctx.saved_tensors), None, None, None, None


class _NormalizePullback(Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, x: Tensor, u: Tensor, mean: Tensor | None, r: Tensor, gain: Tensor | None
    ) -> Tensor:
        p = _jacobian_times(a, x, u, mean, r, gain)
        ctx.save_for_backward(x, u, mean, r, gain, p, _dot(a if gain is None else a * gain, u))
        return p

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> Tensors:
        x, u, mean, r, gain, p, l_dot_u = ctx.saved_tensors
        du, factor = _jacobian_times(dx, x, u, mean, r, None), r / -x.shape[-1]
        curvature = u * (factor * _dot(p, dx))
        curvature.addcmul_(p, factor * _dot(u, dx))
        curvature.addcmul_(du, factor * l_dot_u)
        return du if gain is None else du * gain, curvature, None, None, None, None


def _jacobian_times(c: Tensor, x: Tensor, u: Tensor, mean: Tensor | None, r: Tensor, gain: Tensor | None) -> Tensor:
    """J (gain * c)."""
    if mean is not None:
        only_input = [True, False, False]
        return torch.ops.aten.native_layer_norm_backward(c, x, x.shape[-1:], mean, r, gain, None, only_input)[0]
    c = c if gain is None else c * gain
    return torch.addcmul(c, u, _dot(u, c), value=-1 / x.shape[-1]).mul_(r)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first, second)[..., None]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if onednn.is_faster() and weight.ndim == 2 and not weight.requires_grad:
        rows = x.reshape(-1, x.shape[-1])
        if onednn.suits(rows, weight.T):
            output = _Multiply.apply(rows, weight.T).view(*x.shape[:-1], -1)
            return output if bias is None else output + bias
    return F.linear(x, weight, bias)


class _Multiply(Function):
    """o = x M through oneDNN, for a constant matrix M. It has no curvature."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return onednn.product(rows.detach(), matrix)

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> Tensors:
        return _Multiply.apply(adjoint, ctx.saved_tensors[0].T), None


def _join(tensors: Sequence[Tensor], dim: int = 0, **options: Any) -> Tensor:
    if options or len({(piece.ndim, piece.dtype, piece.layout) for piece in tensors}) > 1:
        return torch.cat(tuple(tensors), dim, **options)
    return _Join.apply(dim, *tensors)


class _Join(Function):
    """A concatenation whose pullback is one split. Autograd would pad each piece's derivative to the whole's size."""

    @staticmethod
    def forward(ctx: Any, dim: int, *pieces: Tensor) -> Tensor:
        ctx.dim, ctx.sizes = dim, [piece.shape[dim] for piece in pieces]
        return torch.cat(pieces, dim)

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> Tensors:
        return None, *adjoint.split(ctx.sizes, ctx.dim)
