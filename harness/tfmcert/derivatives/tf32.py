"""Torch's switches for TF32 and bfloat16 inside float32 arithmetic, saved and restored through both its interfaces.

The older interface is `set_float32_matmul_precision` and `allow_tf32`. The newer is `fp32_precision`, which each
operation inherits from its backend unless it has its own. An older setter also writes the newer switches, and an older
getter raises once the two disagree.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

Switches = dict[str, Any]
"""Each switch's own value, by its name under `torch`."""

MATMUL, CUDNN = "float32_matmul_precision", "backends.cudnn.allow_tf32"
PARENTS = ("backends", "backends.cudnn")
PRODUCTS = ("backends.cuda.matmul", "backends.mkldnn.matmul")
CPU_LAYERS = ("backends.mkldnn.conv", "backends.mkldnn.rnn")
CUDA_LAYERS = ("backends.cudnn.conv", "backends.cudnn.rnn")
OPERATIONS = (*PRODUCTS, *CPU_LAYERS, *CUDA_LAYERS)


def tf32_switches() -> Switches:
    """Read every switch, in a form that can be compared and given to `set_tf32_switches`."""
    found = {name: _get(name) for name in PARENTS[:1]}
    with _set_to("none", PARENTS[:1]):
        found |= {name: _get(name) for name in PARENTS[1:]}
        with _set_to("none", PARENTS[1:]):
            found |= {name: _get(name) for name in OPERATIONS} | {CUDNN: None}
            with suppress(RuntimeError):  # The newer interface has overruled it.
                found[CUDNN] = torch.backends.cudnn.allow_tf32
            with _set_to("ieee", PRODUCTS):  # The older getter accepts this value whatever its own is.
                found[MATMUL] = torch.get_float32_matmul_precision()
    return found


def set_tf32_switches(switches: Switches) -> None:
    """Write the switches that differ. The older ones come first, since their setters overwrite the newer."""
    now = tf32_switches()
    if now == switches:
        return
    if switches[MATMUL] != now[MATMUL]:
        torch.set_float32_matmul_precision(switches[MATMUL])
    if switches[CUDNN] not in (None, now[CUDNN]):
        torch.backends.cudnn.allow_tf32 = switches[CUDNN]
    for name in PARENTS:
        _set(name, "none")
    for name in (*OPERATIONS, *reversed(PARENTS)):
        if switches[name] != (_get(name) if name in OPERATIONS else "none"):
            _set(name, switches[name])


@contextmanager
def full_float32() -> Iterator[None]:
    """Compute float32 in float32 inside the block, and afterwards undo whatever the block has switched."""
    before = tf32_switches()
    strict = before | dict.fromkeys(PARENTS, "none") | {MATMUL: "highest"}
    strict |= {name: "ieee" for name in (*PRODUCTS, *CPU_LAYERS) if _get(name) != "none"}
    if torch.cuda.is_initialized():  # cuDNN takes TF32 by default.
        strict |= dict.fromkeys(CUDA_LAYERS, "none") | {CUDNN: False}
    try:
        set_tf32_switches(strict)
        yield
    finally:
        set_tf32_switches(before)


def _get(name: str) -> Any:
    return attrgetter(name)(torch).fp32_precision


def _set(name: str, value: str) -> None:
    attrgetter(name)(torch).fp32_precision = value


@contextmanager
def _set_to(value: str, names: tuple[str, ...]) -> Iterator[None]:
    """Only switches that are set are touched, so nothing is written while torch has its defaults."""
    before = {name: own for name in names if (own := _get(name)) not in ("none", value)}
    try:
        for name in before:
            _set(name, value)
        yield
    finally:
        for name, own in before.items():
            _set(name, own)
