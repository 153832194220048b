"""The conditions under which a model's package is called."""

from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO

import torch

from tfmcert.derivatives.evaluation import strict_arithmetic
from tfmcert.errors import InputError, UnavailableError, summary


@contextmanager
def package_call() -> Iterator[None]:
    """Seeded, in strict float32, and with nothing printed among our own output."""
    with torch.random.fork_rng(), strict_arithmetic(), redirect_stdout(StringIO()):
        torch.manual_seed(0)
        yield


def usable_device(device: str) -> str:
    try:
        parsed = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}; use cpu, cuda or cuda:N") from None
    if parsed.type == "mps":
        raise UnavailableError("device mps is not supported, because it has no float64; use --device cpu")
    try:
        torch.zeros(1, device=parsed).item()
    except Exception as error:  # each backend has its own way of being absent
        raise UnavailableError(f"device {device} is not available ({summary(error)}); use --device cpu") from error
    return str(parsed)
