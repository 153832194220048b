"""Layer normalization, and RMS normalization, which is the same without centring."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from tfmcert.derivatives.one_pass.steps import Operation
from tfmcert.derivatives.one_pass.workspace import Gram, Tokens

Affine = torch.Tensor | None


def arguments(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: Affine = None,
    bias: Affine = None,
    eps: float | None = None,
    *,
    centre: bool,
) -> tuple[Any, ...]:
    """The arguments of `normalize`. torch hands a mode everything after the shape by keyword."""
    return input, normalized_shape, weight, bias, torch.finfo(input.dtype).eps if eps is None else eps, centre


def normalize(
    x: torch.Tensor, shape: Sequence[int], weight: Affine, bias: Affine, eps: float, centre: bool
) -> torch.Tensor:
    return (
        F.layer_norm(x, shape, weight, bias, eps) if centre else F.rms_norm(x, list(shape), weight, eps)
    ).contiguous()


def apply(operation: Operation) -> None:
    """With u the normalized token, c its centred tangent over the deviation, s = mean(u c), l = gain * adjoint:

    the tangent is gain * (c - u s), and the curvature is (l.u) (3 s s' - c'c / width) - (l.c) s' - s (l.c)'.
    """
    source, shape, weight, _, eps, centre = operation.args
    width, directions = prod(shape), operation.out.shape[-1]
    x = source.value.reshape(-1, width).to(operation.out)
    x = x - x.mean(-1, keepdim=True) if centre else x
    inverse_deviation = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = x * inverse_deviation
    gain = x.new_ones(width) if weight is None else weight.flatten().to(x)
    scale = (gain * inverse_deviation)[..., None]
    pulls = x.new_zeros(0, *x.shape) if operation.adjoint is None else operation.adjoint.reshape(-1, *x.shape) * gain
    alignment = (pulls * unit).sum(-1)
    readers = torch.cat([unit[None] / width, pulls]).transpose(0, 1).contiguous()
    averager = x.new_full((1, 1, width), 1 / width)
    tangent, out = Tokens(source.tangent, width), operation.out.view(-1, width, directions)

    def work(tile: slice, gram: Gram) -> None:
        centred = tangent[tile]
        if centre:
            centred = centred - averager.expand(len(centred), -1, -1) @ centred
        readings = readers[tile] @ centred
        stretch, pulled = readings[:, :1], readings[:, 1:]
        torch.addcmul(centred, unit[tile, :, None], stretch, value=-1, out=out[tile]).mul_(scale[tile])
        if operation.adjoint is not None:
            precision = inverse_deviation[tile].square()
            gram.add_token_squares(alignment[:, tile] * precision.T / -width, centred)
            sources = (1.5 * alignment[:, tile].T[..., None] * stretch - pulled) * precision[..., None]
            gram.add_cross(sources.transpose(0, 1), stretch)

    operation.threads.each(operation.threads.slices(len(x), width * directions), work)
