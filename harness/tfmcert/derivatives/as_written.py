"""Runs a network as its Python reads, without the two devices that hide it from second derivatives."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.utils import checkpoint

_SWITCHES = threading.RLock()
"""They belong to the process, so two threads must not restore each other's."""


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
