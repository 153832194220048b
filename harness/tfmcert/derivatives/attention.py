"""Attention that can be differentiated twice, and whose scores can be hidden from derivatives."""

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from tfmcert.errors import AssumptionError

REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Expand", "Clone", "ToCopy", "Alias", "Repeat", "Flip"),
    *("TBackward", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Slice", "Select", "Index", "Split", "Unbind"),
)
"""How the names of autograd's nodes begin, for operations that only move values."""


def attention_weights(
    query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, scale: float | torch.Tensor
) -> torch.Tensor:
    """softmax(scale Q K' + mask). A row that may attend to nothing gets zeros, as in torch's kernels."""
    scores = (query * scale) @ key.mT
    if mask is None:
        return scores.softmax(-1)
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=scores.dtype).masked_fill(~mask, -torch.inf)
    blind = mask.isneginf().all(-1, keepdim=True)
    weights = (scores + mask.masked_fill(blind, 0.0)).softmax(-1)
    return weights * ~blind if blind.any() else weights


class EagerAttention(TorchFunctionMode):
    """Runs every `scaled_dot_product_attention` as two products and a softmax.

    Fused kernels have no second derivative, and asking torch for its math kernel does nothing inside a
    package that opens its own kernel context.
    """

    def __init__(self, *, block_scores: bool = False) -> None:
        super().__init__()
        self.block_scores = block_scores
        self.calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            func = self._intercept
        elif func is F.multi_head_attention_forward:
            func = _calling(func, scaled_dot_product_attention=self._intercept)
        return func(*args, **(kwargs or {}))

    def _intercept(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | torch.Tensor | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        if dropout_p:
            raise AssumptionError("attention runs with dropout; put the model in eval mode")
        self.calls += 1
        if is_causal:
            attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=key.device).tril()
        if enable_gqa:
            key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
        if self.block_scores:
            query, key = query.detach(), key.detach()
            attn_mask = None if attn_mask is None else attn_mask.detach()
        return self.attend(query, key, value, attn_mask, query.shape[-1] ** -0.5 if scale is None else float(scale))

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        return attention_weights(query, key, mask, scale) @ value

    def check_nothing_escaped(self, predictions: torch.Tensor) -> None:
        """Raise if the graph behind `predictions` holds attention that this mode did not control."""
        for node in _graph(predictions):
            if "attention" in node.name().lower() or "flashattn" in node.name().lower():
                raise AssumptionError(
                    f"attention escaped interception ({node.name()}); "
                    "it must go through torch.nn.functional.scaled_dot_product_attention"
                )
            if self.block_scores and _is_softmax_times_values(node):
                raise AssumptionError(
                    "attention escaped interception (a softmax written out by hand), so its scores cannot be "
                    "blocked; it must go through torch.nn.functional.scaled_dot_product_attention"
                )


def _calling(function: Any, **replacements: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` that sees other globals. A mode is off inside a function that it has caught."""
    namespace = function.__globals__ | replacements
    return types.FunctionType(function.__code__, namespace, argdefs=function.__defaults__)


def _inputs(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _graph(output: torch.Tensor) -> Iterator[Node]:
    pending = [output.grad_fn] if output.grad_fn else []
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        fresh = set(_inputs(node)) - seen
        seen |= fresh
        pending += fresh


def _is_softmax_times_values(node: Node) -> bool:
    """A matrix product of two label-dependent factors, one of them a softmax. A readout has one factor."""
    if not node.name().startswith(("Bmm", "Mm", "Mv", "Dot")) or len(_inputs(node)) < 2:
        return False
    for factor in _inputs(node):
        while factor.name().startswith(REARRANGING):
            factor = _inputs(factor)[0]
        if "Softmax" in factor.name():
            return True
    return False
