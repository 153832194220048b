"""Attention that can be differentiated twice, and whose scores can be hidden from derivatives."""

import inspect
import types
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tfmcert.errors import AssumptionError

MATRIX_PRODUCTS = {"matmul", "linalg_matmul", "bmm", "mm", "mv", "dot", "inner", "linalg_vecdot", "einsum", "tensordot"}
MULTI_HEAD_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Expand", "Clone", "ToCopy", "Alias", "Repeat", "Flip"),
    *("TBackward", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Slice", "Select", "Index", "Split", "Unbind"),
)
"""How the names of autograd's nodes begin, for operations that only move values."""
MASKING = ("MaskedFill", "Where", "NanToNum", "Tril", "Triu", "Mul")
"""How their names begin for operations that may set some values to zero."""


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | Tensor) -> Tensor:
    """softmax(scale Q K' + mask). A row that may attend to nothing gets zeros, as in torch's kernels."""
    scores = (query if scale == 1 else query * scale) @ key.mT
    if mask is None:
        return scores.softmax(-1)
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=scores.dtype).masked_fill(~mask, -torch.inf)
    blind = mask.isneginf().all(-1, keepdim=True)
    weights = (scores + mask.masked_fill(blind, 0.0)).softmax(-1)
    return weights * ~blind if blind.any() else weights


def score_bytes(query: Tensor, key: Tensor) -> int:
    return max(prod(query.shape[:-2]), prod(key.shape[:-2])) * query.shape[-2] * key.shape[-2] * query.element_size()


class Lineage:
    """Tells which of autograd's nodes follow the labels, and which are softmaxes. Without labels, every node counts."""

    def __init__(self, labels: Tensor | None) -> None:
        self._follows: dict[Node, bool] = {} if labels is None else {get_gradient_edge(labels).node: True}
        self._all_count = labels is None

    def follows(self, node: Node | None) -> bool:
        if node is None or self._all_count:
            return node is not None
        pending = [node]
        while pending:  # not by recursion, since a network is thousands of nodes deep
            if (last := pending[-1]) in self._follows:
                pending.pop()
            elif unknown := [source for source in _inputs(last) if source not in self._follows]:
                pending += unknown
            else:
                self._follows[last] = any(self._follows[source] for source in _inputs(last))
        return self._follows[node]

    def factors(self, node: Node) -> list[Node]:
        """The node's inputs that follow the labels."""
        return list(filter(self.follows, _inputs(node)))

    def is_softmax(self, node: Node | None) -> bool:
        """Whether the node yields a softmax of label-dependent scores, by torch's function or as exp over its sum."""
        node = self._before(node, REARRANGING + MASKING)
        if node is None:
            return False
        sources = self.factors(node)
        if node.name().startswith("Exp") and sources:
            return sources[0].name().startswith("LogSoftmax")
        if node.name().startswith("Div") and len(sources) == 2:
            top = self._before(sources[0], MASKING)
            total = self._before(sources[1], (*REARRANGING, "AddBackward", "Clamp"))
            summed = self._before(total, ("Sum", *MASKING)) if total and total.name().startswith("Sum") else None
            return top is not None and top is summed and top.name().startswith("ExpBackward")
        return node.name().startswith(("Softmax", "SafeSoftmax"))

    def is_pairing(self, node: Node | None) -> bool:
        """Whether the node is a softmax of the products of two label-dependent factors, as in self-attention."""
        softmax = self._before(node, REARRANGING + MASKING)
        if softmax is None or "Softmax" not in softmax.name():
            return False
        scores = self._before(_inputs(softmax)[0], (*REARRANGING, *MASKING, "Div", "AddBackward", "SubBackward"))
        return (
            scores is not None and scores.name().startswith(("Bmm", "Baddbmm", "Mm")) and len(self.factors(scores)) > 1
        )

    def _before(self, node: Node | None, skipped: tuple[str, ...]) -> Node | None:
        """The nearest ancestor that is not among `skipped`, or that has two label-dependent inputs."""
        if not self.follows(node):
            return None
        while node is not None and node.name().startswith(skipped) and len(sources := self.factors(node)) == 1:
            node = sources[0]
        return node


class EagerAttention(TorchFunctionMode):
    """Runs every `scaled_dot_product_attention` as two products and a softmax.

    Fused kernels have no second derivative, and asking torch for its math kernel does nothing inside a
    package that opens its own kernel context. Given the `labels`, `block_scores` also reaches attention that is
    written out by hand. Subclasses change `attend`, and `run` for every other function.
    """

    def __init__(self, *, block_scores: bool = False, labels: Tensor | None = None) -> None:
        super().__init__()
        self.block_scores = block_scores
        self.calls = 0
        self.lineage = Lineage(labels)
        self._blocks_by_hand = block_scores and labels is not None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._intercept(*args, **(kwargs or {}))
        if func is F.multi_head_attention_forward:
            return self._multi_head(MULTI_HEAD_SIGNATURE.bind(*args, **(kwargs or {})).arguments)
        if self._blocks_by_hand:
            args = self._with_weights_detached(getattr(func, "__name__", "").strip("_"), args)
        return self.run(func, *args, **(kwargs or {}))

    def run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _multi_head(self, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Asked for its weights, as it is by default, torch's layer writes attention out by hand.

        So the output comes from a call that does not ask. The call that does adds nothing to a graph unless the
        network reads the weights, and few do.
        """
        with self:
            if not arguments.get("need_weights", True):
                return _open_multi_head(**arguments)
            is_causal = arguments.get("is_causal", False) and arguments.get("attn_mask") is None
            output, _ = _open_multi_head(**arguments | {"need_weights": False, "is_causal": is_causal})
            _, weights = _open_multi_head(**arguments)
            return output, weights.detach() if self.block_scores else weights

    def _with_weights_detached(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """By hand, attention is a softmax times label-dependent values, or one of pairwise scores times any values.

        A readout, whose softmax weighs constant bins, is neither.
        """
        if name not in MATRIX_PRODUCTS and name != "mul":
            return args
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        dependent = [tensor for tensor in tensors if self.lineage.follows(tensor.grad_fn)]
        weights = [tensor for tensor in dependent if self.lineage.is_softmax(tensor.grad_fn)]
        if len(weights) == len(dependent):
            weights = [tensor for tensor in weights if name != "mul" and self.lineage.is_pairing(tensor.grad_fn)]
        blocked = {id(tensor): self.run(torch.detach, tensor) for tensor in weights}
        return tree_map_only(Tensor, lambda tensor: blocked.get(id(tensor), tensor), args)

    def _intercept(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | Tensor | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if dropout_p:
            raise AssumptionError("attention runs with dropout; put the model in eval mode")
        self.calls += 1
        if is_causal:
            attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=key.device).tril()
        if enable_gqa:
            key, value = (
                self.run(torch.repeat_interleave, t, query.shape[-3] // t.shape[-3], -3) for t in (key, value)
            )
        if self.block_scores:
            query, key = self.run(torch.detach, query), self.run(torch.detach, key)
            attn_mask = None if attn_mask is None else self.run(torch.detach, attn_mask)
        return self.attend(query, key, value, attn_mask, query.shape[-1] ** -0.5 if scale is None else float(scale))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        return attention_weights(query, key, mask, scale) @ value

    def require_twice_differentiable(self, predictions: Tensor) -> None:
        """Raise if the graph holds attention that escaped this mode, or a function whose curvature autograd omits."""
        for node in _nodes_behind(predictions):
            name, function = node.name(), getattr(node, "_forward_cls", None)
            if (
                function
                and _is_marked(inspect.unwrap(function.backward, stop=_is_marked))
                and self.lineage.follows(node)
            ):
                raise AssumptionError(
                    f"the map cannot be differentiated twice ({function.__name__} is once_differentiable); "
                    "write that step in torch's own operations, or use the black-box method"
                )
            if ("attention" in name.lower() or "flashattn" in name.lower()) and self.lineage.follows(node):
                raise AssumptionError(
                    f"attention escaped interception ({name}); "
                    "it must go through torch.nn.functional.scaled_dot_product_attention, outside TorchScript"
                )
            if self.block_scores and name.startswith(("Bmm", "Mm", "Mv", "Dot")):
                factors = self.lineage.factors(node)
                if len(factors) > 1 and sum(map(self.lineage.is_softmax, factors)) == 1:
                    raise AssumptionError(
                        "attention escaped interception (a softmax written out by hand), so its scores cannot be "
                        "reached; it must go through torch.nn.functional.scaled_dot_product_attention"
                    )


def _is_marked(backward: Any) -> bool:
    return inspect.isfunction(backward) and backward.__code__.co_qualname.startswith("once_differentiable.")


def _inputs(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _nodes_behind(output: Tensor) -> Iterator[Node]:
    pending = [output.grad_fn] if output.grad_fn else []
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        fresh = set(_inputs(node)) - seen
        seen |= fresh
        pending += fresh


_open_multi_head = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    F.multi_head_attention_forward.__globals__ | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
"""torch's function without its hand-over to the mode, which therefore sees the operations inside."""
