"""What autograd's graph says about a map: which parts follow the labels, and which of them are softmaxes."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from tfmcert.errors import AssumptionError

REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Expand", "Clone", "ToCopy", "Alias", "Repeat", "Flip"),
    *("TBackward", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Slice", "Select", "Index", "Split", "Unbind"),
)
"""How the names of autograd's nodes begin, for operations that only move values."""
MASKING = ("MaskedFill", "Where", "NanToNum", "Tril", "Triu", "Mul")
"""And for those that may zero some of them."""


def inputs(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def nodes_behind(*outputs: torch.Tensor) -> Iterator[Node]:
    pending = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        fresh = set(inputs(node)) - seen
        seen |= fresh
        pending += fresh


class Lineage:
    """Tells the labels' descendants from those of weights that were left trainable. Without labels, all count."""

    def __init__(self, labels: torch.Tensor | None) -> None:
        self._follows: dict[Node, bool] = {} if labels is None else {get_gradient_edge(labels).node: True}
        self._all_count = labels is None

    def follows(self, node: Node | None) -> bool:
        if node is None or self._all_count:
            return node is not None
        pending = [node]
        while pending:  # not by recursion, since a network is thousands of nodes deep
            if (last := pending[-1]) in self._follows:
                pending.pop()
            elif unknown := [source for source in inputs(last) if source not in self._follows]:
                pending += unknown
            else:
                self._follows[last] = any(self._follows[source] for source in inputs(last))
        return self._follows[node]

    def factors(self, node: Node) -> list[Node]:
        """The node's inputs that follow the labels."""
        return list(filter(self.follows, inputs(node)))

    def is_softmax(self, node: Node | None) -> bool:
        """Whether the node yields a softmax of label-dependent scores, by torch's function or as exp over its sum."""
        node = self._before(node, REARRANGING + MASKING)
        if node is None:
            return False
        sources = self.factors(node)
        if node.name().startswith("Exp") and sources:
            return sources[0].name().startswith("LogSoftmax")
        if node.name().startswith("Div") and len(sources) == 2:
            top, total = (
                self._before(sources[0], MASKING),
                self._before(sources[1], (*REARRANGING, "AddBackward", "Clamp")),
            )
            summed = self._before(total, ("Sum", *MASKING)) if total and total.name().startswith("Sum") else None
            return top is not None and top is summed and top.name().startswith("ExpBackward")
        return node.name().startswith(("Softmax", "SafeSoftmax"))

    def is_pairing(self, node: Node | None) -> bool:
        """Whether the node is a softmax of the products of two label-dependent factors, as in self-attention."""
        softmax = self._before(node, REARRANGING + MASKING)
        if softmax is None or "Softmax" not in softmax.name():
            return False
        scores = self._before(inputs(softmax)[0], (*REARRANGING, *MASKING, "Div", "AddBackward", "SubBackward"))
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


def require_twice_differentiable(predictions: torch.Tensor, labels: torch.Tensor) -> None:
    """Autograd would leave out the curvature of a `once_differentiable` function, and say nothing."""
    lineage = Lineage(labels)
    for node in nodes_behind(predictions):
        function = getattr(node, "_forward_cls", None)
        if function and _is_marked(inspect.unwrap(function.backward, stop=_is_marked)) and lineage.follows(node):
            raise AssumptionError(
                f"the map cannot be differentiated twice ({function.__name__} is once_differentiable); "
                "write that step in torch's own operations, or use the black-box method"
            )


def _is_marked(backward: Any) -> bool:
    return inspect.isfunction(backward) and backward.__code__.co_qualname.startswith("once_differentiable.")
