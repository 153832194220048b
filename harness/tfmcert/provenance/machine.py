"""The hardware that a result was computed on, and the precision and memory that were really used."""

import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from tfmcert.provenance import UNKNOWN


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
