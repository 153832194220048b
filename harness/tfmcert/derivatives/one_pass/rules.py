"""What each kind of operation does to tangents, and the curvature that it adds. Attention has a file of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations_with_replacement, pairwise
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tfmcert.derivatives.one_pass.workspace import Gram, TileThreads, Tokens, as_rows, copy_rows, multiply

# fmt: off
MOVES = {
    "cat", "stack", "index", "index_select", "gather", "constant_pad_nd", "roll", "flip", "repeat", "tril", "triu",
    "where", "masked_fill", "fill", "zero", "slice_scatter", "select_scatter", "index_put", "clone", "copy",
}
# fmt: on
LINEAR_POINTWISE = {"add", "sub", "rsub", "neg", "_to_copy", "nan_to_num"}
TILES_AT_ONCE = 2
"""Directions are batched until the operation's largest tensor has this size."""


class UnsupportedError(Exception):
    """The one-pass engine cannot vouch for this map."""


@dataclass(frozen=True)
class Dual:
    """A label-dependent argument."""

    value: Tensor
    tangent: Tensor
    """Shape (*value.shape, directions)."""


@dataclass(frozen=True)
class Operation:
    """A rule fills `out` with the output's tangent, and adds the operation's curvature through `threads`."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Tensor
    """Dense, though its axes may lie in any order."""
    adjoint: Tensor | None
    """Shape (queries, *output). None if there is no curvature to add."""
    threads: TileThreads

    @property
    def duals(self) -> list[Dual]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Dual)]

    def apply(self, values: list[Tensor], *, zero_constants: bool = False) -> Tensor:
        """Run the operation with `values` in place of its duals."""
        leaves, structure = tree_flatten((self.args, self.kwargs))
        supply = iter(values)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Dual):
                leaves[index] = next(supply)
            elif zero_constants and isinstance(leaf, Tensor) and leaf.is_floating_point():
                leaves[index] = torch.zeros_like(leaf, dtype=torch.float64)
        args, kwargs = tree_unflatten(leaves, structure)
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class TangentRule:
    apply: Callable[[Operation], None]
    kind: str | None = None
    """What to call the operation's curvature in the split by layer. None if the operation is linear."""


def choose(op: Any, dependent: list[bool], kwargs: dict[str, Any]) -> TangentRule:
    """`dependent` says which positional arguments depend on the labels."""
    name = op.overloadpacket.__name__
    if name in MOVES and not (name == "index_put" and len(dependent) > 3):  # a fourth argument accumulates
        return TangentRule(movement)
    if name in ("mm", "bmm", "addmm") and not kwargs and sum(dependent) == sum(dependent[-2:]) == 1:
        return TangentRule(constant_product)
    if name in ("sum", "mean") and len(dependent) > 1:
        return TangentRule(reduction)
    if name in LINEAR_POINTWISE or (name == "mul" and sum(dependent) == 1) or (name == "div" and not dependent[1]):
        return TangentRule(pointwise)
    if torch.Tag.nondeterministic_seeded in op.tags:
        return TangentRule(_refuse_randomness)
    if torch.Tag.pointwise in op.tags:
        return TangentRule(pointwise, "product" if sum(dependent) > 1 else "activation")
    return TangentRule(general, name.strip("_"))


def out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`."""
    name = op.overloadpacket.__name__.removesuffix("_")
    twin = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None)
    if twin is None or twin._schema.is_mutable:
        raise UnsupportedError(f"{op} writes in place and has no out-of-place form")
    return twin


def _refuse_randomness(operation: Operation) -> None:
    raise UnsupportedError(f"{operation.function} draws random numbers")


def movement(operation: Operation) -> None:
    """Copies, concatenation, indexing and padding. Run on element numbers, the operation shows where each one goes."""
    duals = operation.duals
    ranges = list(pairwise(accumulate((dual.value.numel() for dual in duals), initial=1)))
    numbers = [
        torch.arange(*bounds, dtype=torch.float64, device=operation.out.device).view(dual.value.shape)
        for dual, bounds in zip(duals, ranges, strict=True)
    ]
    moved, unmoved = (operation.apply([factor * each for each in numbers], zero_constants=True) for factor in (1, 0))
    out, out_rows = as_rows(operation.out)
    origins = torch.zeros(len(out), dtype=torch.long, device=out.device)  # by row of `out`; zero is a constant
    origins[out_rows] = torch.where(unmoved == 0, moved, 0).long().flatten()

    out.index_fill_(0, (origins == 0).nonzero()[:, 0], 0.0)
    for dual, (start, end) in zip(duals, ranges, strict=True):
        source, source_rows = as_rows(dual.tangent)
        to = ((start <= origins) & (origins < end)).nonzero()[:, 0]
        copy_rows(operation.threads, out, to, source, source_rows[origins[to] - start])


def constant_product(operation: Operation) -> None:
    """`mm`, `bmm` and `addmm` with one constant factor. The bias drops out."""
    left, right = operation.args[-2:]
    if isinstance(left, Dual):
        tangent, matrix, out = left.tangent, right.mT, operation.out
    else:
        tangent, matrix, out = right.tangent.transpose(-3, -2), left, operation.out.transpose(-3, -2)
    if matrix.ndim == 2:
        tangent, matrix, out = tangent[None], matrix[None], out[None]
    matrix = matrix.to(out)
    batches, tokens = out.shape[:2]
    tiles = operation.threads.slices(tokens, max(1, out[0, 0].numel() // 4))

    def multiply_tile(tile: tuple[int, slice], _: object) -> None:
        multiply(matrix[tile[0]], tangent[tile], out[tile])

    operation.threads.each([(batch, tile) for batch in range(batches) for tile in tiles], multiply_tile)


def reduction(operation: Operation) -> None:
    """`sum` and `mean` over listed axes."""
    source, axes = operation.args[:2]
    rank = source.value.ndim
    axes = [axis % rank for axis in axes or range(rank)] if rank else []
    total = source.tangent.sum(axes) if axes else source.tangent
    is_mean = operation.function is torch.ops.aten.mean.dim
    factor = operation.out.numel() / source.tangent.numel() if is_mean else 1
    torch.mul(total.reshape(operation.out.shape), factor, out=operation.out)


def pointwise(operation: Operation) -> None:
    """Sums, products, gates and activations. Autograd supplies their partial derivatives, at the size of the values."""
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
    def of(cls, out: Tensor) -> "_Layout":
        shape = tuple(out.shape[:-1])
        return cls(shape, tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -out.stride()[axis]))))

    @property
    def width(self) -> int:
        return self.shape[self.order[-1]] if self.shape else 1

    def values(self, values: Tensor) -> Tensor:
        """Leading axes beyond the output's are kept."""
        extra = values.ndim - len(self.shape)
        ordered = values.permute((*range(extra), *(extra + axis for axis in self.order)))
        return ordered.reshape(*values.shape[:extra], -1, self.width)

    def tangent(self, tangent: Tensor) -> Tokens:
        """Shape (tokens, width, directions), or (tokens, 1, directions) if it is broadcast along the width."""
        ordered = tangent.expand(*self.shape, tangent.shape[-1]).permute((*self.order, -1))
        if self.width > 1 and ordered.stride(-2) == 0:
            return Tokens(ordered[..., 0, :], 1)
        return Tokens(ordered, self.width)


def _partials(operation: Operation) -> tuple[list[Tensor], dict[tuple[int, int], Tensor]]:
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


def _gradients(output: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    if not output.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    return list(torch.autograd.grad(output.sum(), inputs, create_graph=True, materialize_grads=True))


def _combine(out: Tensor, tangents: list[Tensor], factors: list[Tensor | None]) -> None:
    """out = sum of factor * tangent, in as few passes as possible. None stands for a factor of one."""
    terms = sorted(zip(tangents, factors, strict=True), key=lambda term: term[1] is not None)
    (first, factor), *rest = terms
    total = first.expand_as(out) if factor is None else torch.mul(first, factor, out=out)
    for tangent, factor in rest:
        total = torch.add(total, tangent, out=out) if factor is None else torch.addcmul(total, tangent, factor, out=out)
    if total is not out:
        out.copy_(total)


def _add_square(gram: Gram, weights: Tensor, tangent: Tensor) -> None:
    if tangent.shape[1] == 1:
        gram.add_square(weights.sum(-1), tangent)
    elif (weights == weights[..., :1]).all():  # as in a sum of squares
        gram.add_token_squares(weights[..., 0], tangent)
    else:
        gram.add_square(weights, tangent)


def _add_cross(gram: Gram, weights: Tensor, first: Tensor, second: Tensor) -> None:
    narrow, wide = sorted((first, second), key=lambda tangent: tangent.shape[1])
    if narrow.shape[1] > 1:
        gram.add_weighted_cross(weights, wide, narrow)
    else:  # a gate or a scale: sum over the width first, and the Gram product is that much smaller
        by_token = weights.sum(-1, keepdim=True) if wide.shape[1] == 1 else weights
        gram.add_cross((by_token.transpose(0, 1) @ wide).transpose(0, 1), narrow)


def normalize(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, centre: bool
) -> Tensor:
    """Layer normalization, or without `centre` RMS normalization."""
    output = F.layer_norm(x, shape, weight, bias, eps) if centre else F.rms_norm(x, list(shape), weight, eps)
    return output.contiguous()


def normalization(operation: Operation) -> None:
    """With u the normalized token, c its centred tangent over its spread, s = mean(u c), l = gain * adjoint:

    the tangent is gain * (c - u s), and the curvature is (l.u) (3 s s' - c'c / width) - (l.c) s' - s (l.c)'.
    """
    source, shape, weight, _, eps, centre = operation.args
    width, directions = prod(shape), operation.out.shape[-1]
    x = source.value.reshape(-1, width).to(operation.out)
    x = x - x.mean(-1, keepdim=True) if centre else x
    inverse_spread = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit = x * inverse_spread
    gain = x.new_ones(width) if weight is None else weight.flatten().to(x)
    scale = (gain * inverse_spread)[..., None]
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
            precision = inverse_spread[tile].square()
            gram.add_token_squares(alignment[:, tile] * precision.T / -width, centred)
            sources = (1.5 * alignment[:, tile].T[..., None] * stretch - pulled) * precision[..., None]
            gram.add_cross(sources.transpose(0, 1), stretch)

    operation.threads.each(operation.threads.slices(len(x), width * directions), work)


def general(operation: Operation) -> None:
    """Any operation that autograd can differentiate twice. It is slower than a rule of its own, and as exact.

    It uses reverse mode only, since torch's forward mode is missing for some operations and wrong for others.
    """
    duals = operation.duals
    inputs = [dual.value.detach().requires_grad_() for dual in duals]
    output = operation.apply(inputs)
    if not output.requires_grad:
        operation.out.zero_()
        return
    largest = max(tensor.numel() for tensor in (output, *inputs))
    chunks = operation.threads.slices(operation.out.shape[-1], max(1, largest // TILES_AT_ONCE))

    def along_tangents(pullbacks: tuple[Tensor, ...], targets: list[Tensor]) -> list[Tensor]:
        """The gradient of sum(pullback * tangent) with respect to each target, for every direction."""
        results = [operation.out.new_zeros(*target.shape, operation.out.shape[-1]) for target in targets]
        live = [(p, dual.tangent) for p, dual in zip(pullbacks, duals, strict=True) if p.requires_grad]
        for chunk in chunks if live else ():
            directions = [tangent[..., chunk].movedim(-1, 0).to(pullback) for pullback, tangent in live]
            gradients = torch.autograd.grad(
                [p for p, _ in live], targets, directions, retain_graph=True, allow_unused=True, is_grads_batched=True
            )
            for result, gradient in zip(results, gradients, strict=True):
                if gradient is not None:
                    result[..., chunk] = gradient.movedim(0, -1)
        return results

    def pull_back(adjoint: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(output, inputs, adjoint, create_graph=True, materialize_grads=True)

    # A pullback is linear in the adjoint, so differentiating it there pushes the tangents forward.
    placeholder = torch.zeros_like(output, requires_grad=True)
    operation.out.copy_(along_tangents(pull_back(placeholder), [placeholder])[0])
    if operation.adjoint is None:
        return
    for query, adjoint in enumerate(operation.adjoint):
        sources = along_tangents(pull_back(adjoint.to(output) / 2), inputs)  # The Gram sum adds the transpose.
        terms = [(query, Z, dual.tangent) for Z, dual in zip(sources, duals, strict=True)]
        operation.threads.each(terms, lambda term, gram: gram.add_cross_for(*term))
        del sources, terms
