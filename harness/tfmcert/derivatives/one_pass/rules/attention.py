"""Scaled dot-product attention: splits it into groups of heads, and picks the cheaper formula for each."""

from itertools import product
from math import prod

import torch
import torch.nn.functional as F

from tfmcert.derivatives.attention import attention_weights
from tfmcert.derivatives.one_pass.call import Call, Dual, value_of
from tfmcert.derivatives.one_pass.gram import Gram
from tfmcert.derivatives.one_pass.rules.heads import Heads, by_factors, by_scores, through_values


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """The map's own kernel: the tape needs first derivatives only."""
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def apply(call: Call) -> None:
    *inputs, mask, scale = call.args
    *batch, rows, _, directions = call.out.shape
    keys, width = value_of(inputs[1]).shape[-2:]

    def batched(tensor: torch.Tensor, trailing: int) -> torch.Tensor:
        return tensor.expand(*batch, *tensor.shape[-trailing:])[None]

    values = [batched(value_of(argument).to(call.out), 2) for argument in inputs]
    tangents = [batched(argument.tangent, 3) if isinstance(argument, Dual) else None for argument in inputs]
    masks = None if mask is None else mask.expand(*batch, rows, keys)[None]
    adjoints = None if call.adjoint is None else call.adjoint.movedim(0, -2)[None]

    def work(tile: tuple[tuple[int | slice, ...], slice, bool], gram: Gram) -> None:
        group, span, curved = tile
        q, k, v = (tensor[group].flatten(0, -3) for tensor in values)
        dq, dk, dv = (tensor if tensor is None else tensor[group].flatten(0, -4) for tensor in tangents)
        weights = attention_weights(q[:, span], k, None if masks is None else masks[group].flatten(0, -3)[:, span], scale)
        adjoint = adjoints[group].flatten(0, -4)[:, span] if curved and adjoints is not None else None
        # Softmax ignores what all keys share, and leaving it in would only cost digits.
        scaled_keys = (k - k.mean(1, keepdim=True)) * scale
        dq = dq if dq is None else dq[:, span]
        heads = Heads(q[:, span], scaled_keys, v, dq, dk, dv, scale, weights, adjoint, call.workers.tile)
        if dq is None and dk is None:
            result = through_values(heads)
        else:
            factored = adjoint is not None and span.stop - span.start > 2 * width * (1 + width / directions)
            result = by_factors(heads, gram) if factored else by_scores(heads, gram)
        destination = call.out[None][group][..., span, :, :]
        destination.copy_(result.view(destination.shape))

    per_head = (rows + keys) * width * directions
    groups = _groups([1, *batch], max(1, 2 * call.workers.tile // per_head))
    call.workers.each([(group, *span) for span in _spans(call.adjoint, rows) for group in groups], work)


def _groups(batch: list[int], size: int) -> list[tuple[int | slice, ...]]:
    """Indices that cut the batch axes into pieces of at most `size` heads."""
    axis = next(axis for axis in range(len(batch)) if prod(batch[axis + 1 :]) <= size)
    step = size // prod(batch[axis + 1 :])
    starts = range(0, batch[axis], step)
    return [(*outer, slice(s, s + step)) for *outer, s in product(*map(range, batch[:axis]), starts)]


def _spans(adjoint: torch.Tensor | None, rows: int) -> list[tuple[slice, bool]]:
    """The rows, split by whether any query depends on them. In a last layer, few do."""
    used = [] if adjoint is None else adjoint.movedim(-2, 0).flatten(1).any(1).nonzero()[:, 0].tolist()
    first, end = (used[0], used[-1] + 1) if used else (0, 0)
    if 2 * (end - first) > rows:
        return [(slice(0, rows), True)]
    spans = [(slice(0, first), False), (slice(first, end), True), (slice(end, rows), False)]
    return [(span, curved) for span, curved in spans if span.stop > span.start]
