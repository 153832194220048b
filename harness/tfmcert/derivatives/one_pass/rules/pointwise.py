"""Elementwise operations with broadcasting: sums, products, gates and activations."""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import torch

from tfmcert.derivatives.one_pass.steps import Operation
from tfmcert.derivatives.one_pass.workspace import Gram, Tokens


def apply(operation: Operation) -> None:
    """Autograd supplies the partial derivatives, once, at the size of the values."""
    layout = _Layout.of(operation.out)
    slopes, curvatures = _partials(operation)
    tangents = [layout.tangent(dual.tangent) for dual in operation.duals]
    factors = [None if (slope == 1).all() else layout.values(slope)[..., None] for slope in slopes]
    weights = {pair: layout.values(curvature) for pair, curvature in curvatures.items()}
    out = layout.tangent(operation.out)[:]

    def work(tile: slice, gram: Gram) -> None:
        pieces = [tangent[tile] for tangent in tangents]
        _combine(out[tile], pieces, [factor if factor is None else factor[tile] for factor in factors])
        for (i, j), weight in weights.items():
            if i == j:
                _add_square(gram, weight[:, tile], pieces[i])
            else:
                _add_cross(gram, weight[:, tile], pieces[i], pieces[j])

    operation.threads.each(operation.threads.slices(len(out), out[0].numel()), work)


@dataclass(frozen=True)
class _Layout:
    """Views everything as (tokens, width), with the axes in the order of the output's memory."""

    shape: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def of(cls, out: torch.Tensor) -> "_Layout":
        shape = tuple(out.shape[:-1])
        return cls(shape, tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -out.stride()[axis]))))

    @property
    def width(self) -> int:
        return self.shape[self.order[-1]] if self.shape else 1

    def values(self, values: torch.Tensor) -> torch.Tensor:
        """Leading axes beyond the output's are kept."""
        extra = values.ndim - len(self.shape)
        ordered = values.permute((*range(extra), *(extra + axis for axis in self.order)))
        return ordered.reshape(*values.shape[:extra], -1, self.width)

    def tangent(self, tangent: torch.Tensor) -> Tokens:
        """Shape (tokens, width, directions), or (tokens, 1, directions) if it is broadcast along the width."""
        ordered = tangent.expand(*self.shape, tangent.shape[-1]).permute((*self.order, -1))
        if self.width > 1 and ordered.stride(-2) == 0:
            return Tokens(ordered[..., 0, :], 1)
        return Tokens(ordered, self.width)


def _partials(operation: Operation) -> tuple[list[torch.Tensor], dict[tuple[int, int], torch.Tensor]]:
    """First derivatives by input, and by pair of inputs the adjoint times each nonzero second derivative."""
    inputs = [dual.value.expand(operation.out.shape[:-1]).detach().requires_grad_() for dual in operation.duals]
    output = operation.apply(inputs)
    slopes = _gradients(output, inputs)
    curvatures = {}
    if operation.adjoint is not None:
        seconds = [_gradients(slope, inputs) for slope in slopes]
        pairs = combinations_with_replacement(range(len(inputs)), 2)
        curvatures = {
            (i, j): operation.adjoint * seconds[i][j].detach().to(operation.out)
            for i, j in pairs
            if seconds[i][j].any()
        }
    return [slope.detach().to(operation.out) for slope in slopes], curvatures


def _gradients(output: torch.Tensor, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return list(torch.autograd.grad(output.sum(), inputs, create_graph=True, materialize_grads=True))


def _combine(out: torch.Tensor, tangents: list[torch.Tensor], factors: list[torch.Tensor | None]) -> None:
    """out = sum of factor * tangent, in as few passes as possible. None stands for a factor of one."""
    terms = sorted(zip(tangents, factors, strict=True), key=lambda term: term[1] is not None)
    (first, factor), *rest = terms
    total = first.expand_as(out) if factor is None else torch.mul(first, factor, out=out)
    for tangent, factor in rest:
        total = torch.add(total, tangent, out=out) if factor is None else torch.addcmul(total, tangent, factor, out=out)
    if total is not out:
        out.copy_(total)


def _add_square(gram: Gram, weights: torch.Tensor, tangent: torch.Tensor) -> None:
    if tangent.shape[1] == 1:
        gram.add_square(weights.sum(-1), tangent)
    elif (weights == weights[..., :1]).all():  # as in a sum of squares
        gram.add_token_squares(weights[..., 0], tangent)
    else:
        gram.add_square(weights, tangent)


def _add_cross(gram: Gram, weights: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> None:
    narrow, wide = sorted((first, second), key=lambda tangent: tangent.shape[1])
    if narrow.shape[1] > 1:
        gram.add_weighted_cross(weights, wide, narrow)
    else:  # a gate or a scale: sum over the width first, and the Gram product is that much smaller
        by_token = weights.sum(-1, keepdim=True) if wide.shape[1] == 1 else weights
        gram.add_cross((by_token.transpose(0, 1) @ wide).transpose(0, 1), narrow)
