"""Scaled dot-product attention: splits it into groups of heads, and picks the cheaper formula for each."""

from itertools import product
from math import prod

import torch
import torch.nn.functional as F

from tfmcert.derivatives.attention import attention_weights
from tfmcert.derivatives.one_pass.rules.heads import Heads, by_factors, by_scores, through_values
from tfmcert.derivatives.one_pass.steps import Dual, Operation, value_of
from tfmcert.derivatives.one_pass.workspace import Gram

ROWS_PER_FEATURE = 5
"""Where the two formulas were measured to cost the same."""

Group = tuple[int | slice, ...]


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """The map's own kernel: the tape needs first derivatives only."""
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def apply(operation: Operation) -> None:
    """Rows whose adjoint is exactly zero for every query are taken to be unused, and get a zero tangent.

    They are a last layer's context rows, or padding. If one did matter, the engine's check would fail.
    """
    if operation.adjoint is None:
        operation.out.zero_()
        return
    *inputs, mask, scale = operation.args
    *batch, rows, _, directions = operation.out.shape
    keys, width = value_of(inputs[1]).shape[-2:]

    def batched(tensor: torch.Tensor, trailing: int) -> torch.Tensor:
        return tensor.expand(*batch, *tensor.shape[-trailing:])[None]

    values = [batched(value_of(argument).to(operation.out), 2) for argument in inputs]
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
        heads = Heads(q[:, span], centred, v, dq, dk, dv, scale, P, adjoint[:, span], operation.threads)
        if dq is None and dk is None:
            result = through_values(heads)
        elif has_many_rows(span.stop - span.start, width):
            result = by_factors(heads, gram)
        else:
            result = by_scores(heads, gram)
        out[..., span, :, :] = result.view(out[..., span, :, :].shape)

    together = heads_together(operation.threads.tile, rows, keys, width, directions)
    operation.threads.each(_groups([1, *batch], together), work)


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
