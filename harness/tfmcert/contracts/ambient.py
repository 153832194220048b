"""The process's global state: seeded for each contract, and put back afterwards."""

import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from io import StringIO

import numpy as np
import sklearn


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


@contextmanager
def isolated() -> Iterator[None]:
    """Whatever the estimator prints, warns of or sets inside the block stays there."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(logging.getLogger().setLevel, logging.getLogger().level)
        stack.enter_context(np.errstate(all="warn", under="ignore"))
        stack.enter_context(np.printoptions())
        stack.enter_context(sklearn.config_context())
        stack.enter_context(redirect_stdout(StringIO()))
        stack.enter_context(warnings.catch_warnings(record=True, action="default"))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            if not torch.are_deterministic_algorithms_enabled():
                stack.callback(_allow_any_algorithm)
        seed_everything(0)
        yield


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


def _allow_any_algorithm() -> None:
    # Setting the flag imports torch's compiler, which takes seconds, so it is only set back if it was changed.
    torch = sys.modules["torch"]
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
