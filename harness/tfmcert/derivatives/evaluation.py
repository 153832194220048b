"""Calling a label map as its Python reads, in strict arithmetic, and checking what it returns."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import checkpoint

from tfmcert.derivatives.tf32 import full_float32
from tfmcert.errors import AssumptionError, InputError

LabelFunction = Callable[[Tensor], Tensor]
"""Standardized labels (n,) to predictions (queries,), or to one scalar."""

_SWITCHES = threading.RLock()
"""Torch's switches belong to the process, so two threads must not restore each other's."""


@contextmanager
def strict_arithmetic() -> Iterator[None]:
    """No autocast, no TF32 or bfloat16 inside float32 products, and autograd on. All restored on exit."""
    with full_float32(), ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def plain_torch() -> Iterator[None]:
    """Inside, `torch.compile` and activation checkpointing do nothing. Neither changes what a network computes.

    A compiled graph has no second derivative. A checkpoint runs its function again during the backward pass,
    where attention is no longer intercepted, and the reentrant kind refuses `torch.autograd.grad` altogether.
    """
    with _SWITCHES, ExitStack() as stack:
        # `checkpoint` looks these two up at every call, however it was itself imported.
        stack.enter_context(mock.patch.object(checkpoint.CheckpointFunction, "apply", _call))
        stack.enter_context(mock.patch.object(checkpoint, "_checkpoint_without_reentrant_generator", _nothing_around))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:  # Nothing is compiled yet, and the switch would take seconds to import the compiler.
            stack.enter_context(mock.patch.object(torch, "compile", partial(_compile_later, torch.compile, stack)))
        yield


def _compile_later(real: Callable[..., Any], stack: ExitStack, /, *args: Any, **kwargs: Any) -> Any:
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    return real(*args, **kwargs)


def _call(function: Callable[..., Any], _preserve_random_state: bool, *args: Any) -> Any:
    return function(*args)


def _nothing_around(*_: Any, **__: Any) -> Iterator[None]:
    yield


def evaluate(g: LabelFunction, labels: Tensor) -> Tensor:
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
    if not isinstance(predictions, Tensor):
        raise InputError(f"a label map must return a torch tensor, not {type(predictions).__name__}")
    if predictions.squeeze().ndim > 1 or not predictions.numel():
        raise InputError(f"a label map must return shape (queries,) or a scalar, not {tuple(predictions.shape)}")
    return predictions.reshape(-1)


def evaluate_with_graph(g: LabelFunction, labels: Tensor, *, may_be_flat: bool = False) -> Tensor:
    """Blocking the attention scores may cut every path from the labels; nothing else may."""
    predictions = evaluate(g, labels)
    if may_be_flat:
        return predictions + 0 * labels[0]
    if not predictions.requires_grad:
        raise detached()
    return predictions


def detached() -> AssumptionError:
    return AssumptionError(
        "the predictions are not connected to the labels in autograd; look for detach, no_grad or NumPy in the map"
    )
