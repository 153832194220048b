"""Calling a label map, and checking what goes in and what comes out."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tfmcert.derivatives.as_written import plain_torch
from tfmcert.derivatives.precision import strict_arithmetic
from tfmcert.errors import AssumptionError, InputError
from tfmcert.geometry.manifold import Array, standardize

LabelFunction = Callable[[torch.Tensor], torch.Tensor]
"""Standardized labels (n,) to predictions (queries,), or to one scalar."""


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
        with plain_torch():
            predictions = g(labels.clone())
    except RuntimeError as error:
        if "Tensor that requires grad" in str(error):
            raise detached() from error
        if "Inference tensors cannot be saved" in str(error):
            raise AssumptionError("the map uses a tensor made in inference mode; clone it outside that mode") from error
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
