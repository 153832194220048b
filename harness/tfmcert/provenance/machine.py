"""The hardware that a result was computed on, and the precision and memory that were really used."""

import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_info

from tfmcert.provenance import UNKNOWN

KERNEL_SWITCHES = ("MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
"""The MKL and oneDNN inside torch do not report their kernels, which these variables choose."""


def platform_of(device: str) -> str:
    chip = torch.cuda.get_device_name(device) if device.startswith("cuda") else torch.backends.cpu.get_cpu_capability()
    return f"{platform.system()} {platform.machine()} {chip}, Python {'.'.join(platform.python_version_tuple()[:2])}"


@cache
def processor() -> str:
    """Its name, and whether it has bfloat16 instructions, by which some packages choose their precision."""
    with suppress(OSError):
        about = Path("/proc/cpuinfo").read_text()
        if name := re.search(r"^(?:model name|CPU part)\s*: (.+)", about, re.MULTILINE):
            return name[1] + (" with bfloat16" if "bf16" in about else "")
    return platform.processor() or UNKNOWN


@cache
def kernels() -> str:
    """Name the code that BLAS, NumPy and torch have chosen for this processor, since each choice rounds differently."""
    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    # A model's package may bring a BLAS of its own, which must not show in the records of the models that follow it.
    bundled = [each for each in libraries if Path(each["filepath"]).parent.name in ("numpy.libs", "scipy.libs")]
    blas = {f"{each['internal_api']} {each.get('architecture') or ''}".strip() for each in bundled or libraries}
    vectors = np.show_config("dicts")["SIMD Extensions"]
    widest = [*vectors.get("baseline", ()), *vectors.get("found", ())][-1:]
    limits = [f"{name}={os.environ[name]}" for name in KERNEL_SWITCHES if os.environ.get(name)]
    chosen = [*sorted(blas), " ".join(["numpy", *widest]), f"torch {torch.backends.cpu.get_cpu_capability()}"]
    return ", ".join([*chosen, *limits])


class Precision:
    """The coarsest floating type that a torch module has returned, or None if no module has run."""

    def __init__(self) -> None:
        self._seen: set[torch.dtype] = set()

    @property
    def name(self) -> str | None:
        coarsest = max(self._seen, key=lambda dtype: torch.finfo(dtype).eps, default=None)
        return None if coarsest is None else str(coarsest).removeprefix("torch.")

    def note(self, module: torch.nn.Module, arguments: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            self._seen.add(output.dtype)


@contextmanager
def watching_precision() -> Iterator[Precision]:
    precision = Precision()
    with torch.nn.modules.module.register_module_forward_hook(precision.note):
        yield precision


@dataclass
class Memory:
    peak: float = 0.0
    """The most that the process had resident, in MiB."""


@contextmanager
def watching_memory(interval: float = 0.01) -> Iterator[Memory]:
    """It is sampled, because the system's own high-water mark cannot be reset between settings everywhere."""
    memory, process, done = Memory(), psutil.Process(), threading.Event()

    def sample() -> None:
        memory.peak = max(memory.peak, process.memory_info().rss / 2**20)

    def watch() -> None:
        while not done.wait(interval):
            sample()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield memory
    finally:
        done.set()
        watcher.join()
        sample()
