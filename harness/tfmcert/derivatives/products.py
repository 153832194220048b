"""Predictions, gradients and Hessian products by autograd, within the memory budget."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfmcert.derivatives import fused as fused_layers
from tfmcert.derivatives import memory
from tfmcert.derivatives.attention import EagerAttention
from tfmcert.derivatives.bounded.passes import Recomputation
from tfmcert.derivatives.evaluation import LabelFunction, detached, evaluate, evaluate_with_graph, strict_arithmetic
from tfmcert.derivatives.footprint import Order
from tfmcert.derivatives.threads import sharing_cores, thread_count
from tfmcert.errors import AssumptionError, summary
from tfmcert.geometry.manifold import Array, standardize

MAX_AT_ONCE = 2
"""Products in flight. Each holds its own temporaries, which the memory estimate has to cover."""

Multiply = Callable[[Tensor], Tensor]
"""Directions (k, n) to their products with a Hessian, in the same shape."""


def as_labels(y: Any, g: LabelFunction) -> Tensor:
    """Checked labels as a floating-point tensor with no history, in the precision that they came in.

    An array has no say in that if `g` is a module with parameters of its own.
    """
    standardize(y)
    with torch.inference_mode(False):
        labels = y.detach().clone() if isinstance(y, Tensor) else torch.from_numpy(np.array(y))
    if isinstance(g, torch.nn.Module) and not isinstance(y, Tensor):
        labels = labels.to(next(g.parameters(), labels))
    return labels if labels.is_floating_point() else labels.double()


def predictions_at(g: LabelFunction, labels: Tensor) -> Array:
    with strict_arithmetic(), torch.no_grad():
        return finite(evaluate(g, labels), "predictions")


def finite(values: Tensor, name: str) -> Array:
    if not values.isfinite().all():
        raise AssumptionError(f"the map is not finite: there is NaN or infinity in its {name}")
    return to_numpy(values)


def to_numpy(values: Tensor) -> Array:
    return values.detach().cpu().double().numpy()


class Derivatives:
    """One forward pass, to be differentiated any number of times.

    Its graph is kept if that fits the budget of `memory.limited`, and is otherwise rebuilt block by block. The
    budget covers one of these objects and one of its operators. With `native`, attention runs in the map's own
    kernels, which allow first derivatives only. With `fused`, products take a faster route than plain autograd's.
    """

    def __init__(
        self, g: LabelFunction, y: Tensor, *, block_scores: bool = False, native: bool = False, fused: bool = False
    ) -> None:
        order: Order = 1 if native else 2
        block_scores = block_scores and not native
        self._graph: _WholeGraph | Recomputation
        with memory.limited(None), strict_arithmetic():
            estimate, room = memory.estimate(g, y), memory.room_for_graphs(y)
            is_fused = fused and not native and not estimate.differentiates and fused_layers.are_sound(y.device)
            layers = None if native else fused_layers.FusedLayers if is_fused else EagerAttention
            self.is_recomputing = estimate.footprint.needed(order) > room
            if self.is_recomputing:
                program, plan = memory.plan_within_budget(g, y, order, block_scores=block_scores)
                mode: Callable[[], AbstractContextManager[Any]] = layers or nullcontext
                with memory.explaining_no_replay(g, y, order):
                    self._graph = Recomputation(program, plan, y, mode, plan.columns_within(room))
            else:
                self._graph = _WholeGraph(g, y, layers, block_scores)
        self.predictions = self._graph.predictions.detach()
        self.queries = len(self.predictions)

    @cached_property
    def gradients(self) -> Tensor:
        """Shape (queries, n)."""
        return self.gradients_of(torch.eye(self.queries))

    def only(self, query: int) -> Tensor:
        """The weights that select one query."""
        return (torch.arange(self.queries) == query).double()

    def gradient(self, weights: Tensor) -> Tensor:
        """The gradient of the predictions' weighted sum."""
        return self.gradients_of(weights[None])[0]

    def gradients_of(self, weights: Tensor) -> Tensor:
        """One gradient for each row of `weights` (m, queries). Under a tight budget they share the recomputation."""
        with _differentiating("once"):
            return self._graph.gradients(weights.to(self.predictions, copy=True))

    def products(self, columns: Any) -> Tensor:
        """Each query's Hessian times `columns` (n, k), of shape (queries, n, k)."""
        return torch.stack([self.hessian_operator(self.only(query)) @ columns for query in range(self.queries)])

    def hessian_operator(self, weights: Tensor) -> "HessianOperator":
        """The Hessian of the predictions' weighted sum. It holds a second graph for as long as it lives."""
        with _differentiating("twice"):
            gradient, multiply = self._graph.linearize(weights.to(self.predictions, copy=True))
        return HessianOperator(gradient, multiply, 1 if self.is_recomputing else MAX_AT_ONCE)


class HessianOperator:
    """Multiplies directions by one Hessian. Under a tight budget, columns given together share the recomputation."""

    def __init__(self, gradient: Tensor, multiply: Multiply, at_once: int) -> None:
        self.gradient, self._multiply, self._at_once = gradient, multiply, at_once

    def __matmul__(self, columns: Any) -> Tensor:
        with _differentiating("twice"):
            directions = torch.as_tensor(columns).to(self.gradient, copy=True)
            return self._multiply(directions[None])[0] if directions.ndim == 1 else self._multiply(directions.T).T

    def in_parallel(self, columns: Any) -> Tensor:
        """As `@`, with the columns dealt to threads that share the graph."""
        directions = torch.as_tensor(columns).to(self.gradient).T
        threads = min(len(directions), thread_count(directions), self._at_once)
        if threads == 1:
            return self @ columns
        # Torch's precision belongs to the process, so it is set once for all the threads.
        with strict_arithmetic(), sharing_cores(threads) as pool:
            return torch.stack(list(pool.map(self.__matmul__, directions)), dim=1)


class _WholeGraph:
    """The counterpart of `Recomputation`: one backward pass per gradient, and one double backward per product."""

    def __init__(self, g: LabelFunction, y: Tensor, layers: type[EagerAttention] | None, block_scores: bool) -> None:
        self._labels = y.detach().clone().requires_grad_()
        with layers(block_scores=block_scores, labels=self._labels) if layers else nullcontext() as attention:
            self.predictions = evaluate_with_graph(g, self._labels, may_be_flat=block_scores)
        if attention:
            attention.require_twice_differentiable(self.predictions)

    def gradients(self, weights: Tensor) -> Tensor:
        return torch.stack([self._gradient(row, differentiable=False) for row in weights])

    def linearize(self, weights: Tensor) -> tuple[Tensor, Multiply]:
        gradient = self._gradient(weights, differentiable=True)
        if not gradient.requires_grad:  # The map is linear.
            return gradient, torch.zeros_like
        grad = partial(torch.autograd.grad, inputs=self._labels, retain_graph=True, materialize_grads=True)
        return gradient.detach(), lambda rows: torch.stack([grad(_paired(gradient, row))[0].detach() for row in rows])

    def _gradient(self, weights: Tensor, *, differentiable: bool) -> Tensor:
        total = _paired(self.predictions, weights)
        (gradient,) = torch.autograd.grad(
            total, self._labels, retain_graph=True, create_graph=differentiable, allow_unused=True
        )
        if gradient is None:
            raise detached()
        return gradient


def _paired(values: Tensor, seed: Tensor) -> Tensor:
    """Return a scalar to differentiate. Given the seed itself, torch would first import SymPy."""
    return (values * seed).sum()


@contextmanager
def _differentiating(times: str) -> Iterator[None]:
    """The forward pass has worked by now, so what fails here is an operation's derivative.

    Copy the caller's tensors inside this block, since one that was made in inference mode cannot enter a graph.
    """
    try:
        with strict_arithmetic():
            yield
    except RuntimeError as error:
        if memory.is_exhausted(error):
            raise
        is_overwritten = "modified by an inplace operation" in str(error)
        remedy = "make that write out of place" if is_overwritten else "replace that operation"
        raise AssumptionError(
            f"the map cannot be differentiated {times} ({summary(error)}); {remedy}, or use the black-box method"
        ) from error
