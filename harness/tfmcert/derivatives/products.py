"""Predictions, gradients and Hessian products by plain autograd."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tfmcert.derivatives.attention import EagerAttention
from tfmcert.derivatives.fused import FusedLayers
from tfmcert.derivatives.precision import strict_arithmetic
from tfmcert.derivatives.threads import sharing_cores, thread_count
from tfmcert.errors import AssumptionError, InputError, summary
from tfmcert.geometry.manifold import Array, standardize

LabelFunction = Callable[[torch.Tensor], torch.Tensor]
"""Standardized labels (n,) to predictions (queries,), or to one scalar."""

MAX_AT_ONCE = 2
"""Products in flight. Each holds its own temporaries, which the memory estimate has to cover."""


def as_labels(y: Any, g: LabelFunction) -> torch.Tensor:
    """Checked labels as a floating-point tensor with no history, in the precision that they came in.

    An array has no say in that if `g` is a module with parameters of its own.
    """
    standardize(y)
    with torch.inference_mode(False):
        labels = y.detach().clone() if isinstance(y, torch.Tensor) else torch.from_numpy(np.array(y))
    if isinstance(g, torch.nn.Module) and not isinstance(y, torch.Tensor):
        labels = labels.to(next(g.parameters(), labels))
    return labels if labels.is_floating_point() else labels.double()


def evaluate(g: LabelFunction, labels: torch.Tensor) -> torch.Tensor:
    """Predictions of shape (queries,). The map gets a copy, so that it may work in place."""
    try:
        predictions = g(labels.clone())
    except RuntimeError as error:
        if "same dtype" in str(error) or "expected scalar type" in str(error):
            raise InputError(f"the labels are {labels.dtype}; give them in the map's own dtype ({error})") from error
        raise
    if not isinstance(predictions, torch.Tensor):
        raise InputError(f"a label map must return a torch tensor, not {type(predictions).__name__}")
    if predictions.squeeze().ndim > 1 or not predictions.numel():
        raise InputError(f"a label map must return shape (queries,) or a scalar, not {tuple(predictions.shape)}")
    return predictions.reshape(-1)


def predictions_at(g: LabelFunction, labels: torch.Tensor) -> Array:
    with strict_arithmetic(), torch.no_grad():
        return finite(evaluate(g, labels), "predictions")


def evaluate_with_graph(g: LabelFunction, labels: torch.Tensor, *, may_be_flat: bool = False) -> torch.Tensor:
    """Blocking the attention scores may cut every path from the labels; nothing else may."""
    predictions = evaluate(g, labels)
    if may_be_flat:
        return predictions + 0 * labels[0]
    if not predictions.requires_grad:
        raise detached()
    return predictions


def finite(values: torch.Tensor, name: str) -> Array:
    if not values.isfinite().all():
        raise AssumptionError(f"the map is not finite: there is NaN or infinity in its {name}")
    return to_numpy(values)


def to_numpy(values: torch.Tensor) -> Array:
    return values.detach().cpu().double().numpy()


def detached() -> AssumptionError:
    return AssumptionError(
        "the predictions are not connected to the labels in autograd; look for detach, no_grad or NumPy in the map"
    )


class Derivatives:
    """One forward pass with its graph kept, to be differentiated any number of times.

    With `native`, attention runs in the map's own kernels, which allow first derivatives only. With `fused`,
    Hessian products take a faster route than plain autograd's.
    """

    def __init__(
        self,
        g: LabelFunction,
        y: torch.Tensor,
        *,
        block_scores: bool = False,
        native: bool = False,
        fused: bool = False,
    ) -> None:
        with strict_arithmetic():
            self._labels = y.detach().clone().requires_grad_()
            if native:
                self._predictions = evaluate_with_graph(g, self._labels)
            else:
                with (FusedLayers if fused else EagerAttention)(block_scores=block_scores) as attention:
                    self._predictions = evaluate_with_graph(g, self._labels, may_be_flat=block_scores)
                attention.check_nothing_escaped(self._predictions)
        self.predictions = self._predictions.detach()
        self.queries = len(self.predictions)

    @cached_property
    def gradients(self) -> torch.Tensor:
        """Shape (queries, n)."""
        return torch.stack([self.gradient(self.only(query)) for query in range(self.queries)])

    def only(self, query: int) -> torch.Tensor:
        """The weights that select one query."""
        return torch.eye(self.queries, dtype=torch.float64)[query]

    def gradient(self, weights: torch.Tensor, *, differentiable: bool = False) -> torch.Tensor:
        """The gradient of the predictions' weighted sum."""
        with strict_arithmetic():
            (gradient,) = torch.autograd.grad(
                self._predictions,
                self._labels,
                weights.to(self._predictions),
                retain_graph=True,
                create_graph=differentiable,
                allow_unused=True,
            )
        if gradient is None:
            raise detached()
        return gradient

    def hessian_operator(self, weights: torch.Tensor) -> "HessianOperator":
        """The Hessian of the predictions' weighted sum. It holds a second graph for as long as it lives."""
        return HessianOperator(self.gradient(weights, differentiable=True), self._labels)


class HessianOperator:
    """Multiplies directions by one Hessian, with one double backward pass each."""

    def __init__(self, gradient: torch.Tensor, labels: torch.Tensor) -> None:
        self._gradient, self._labels = gradient, labels
        self.gradient = gradient.detach()

    def __matmul__(self, columns: Any) -> torch.Tensor:
        directions = torch.as_tensor(columns).to(self._labels)
        if directions.ndim == 1:
            return self._product(directions)
        return torch.stack([self._product(direction) for direction in directions.T], dim=1)

    def in_parallel(self, columns: Any) -> torch.Tensor:
        """As `@`, with the columns dealt to threads that share the graph."""
        directions = torch.as_tensor(columns).to(self._labels).T
        threads = min(len(directions), thread_count(directions), MAX_AT_ONCE)
        if threads == 1:
            return self @ columns
        with sharing_cores(threads) as pool:
            return torch.stack(list(pool.map(self._product, directions)), dim=1)

    def _product(self, direction: torch.Tensor) -> torch.Tensor:
        if not self._gradient.requires_grad:  # a linear map
            return torch.zeros_like(direction)
        try:
            with strict_arithmetic():
                return torch.autograd.grad(
                    self._gradient, self._labels, direction, retain_graph=True, materialize_grads=True
                )[0].detach()
        except RuntimeError as error:
            if "not implemented" in str(error) or "differentiate twice" in str(error):
                raise AssumptionError(f"the map cannot be differentiated twice ({summary(error)})") from error
            raise
