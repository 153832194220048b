"""Where in a network an operation ran, for the split of the Hessian by layer."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

OUTSIDE = "(outside any layer)"


@dataclass(frozen=True)
class Site:
    layer: str
    kind: str


class Locator:
    """Follows which modules are running, without being told of any in advance."""

    def __init__(self) -> None:
        self._paths: dict[torch.nn.Module, str] = {}
        self._running: list[torch.nn.Module] = []
        self._thread = threading.get_ident()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave):
            yield

    def site(self, kind: str) -> Site:
        """The layer is the path up to the first block index, or else the path's first part."""
        if not self._running:
            return Site(OUTSIDE, kind)
        module = self._running[-1]
        path = self._paths[module]
        block = re.match(r"(.*?\.)?\d+(?=\.|$)", path)
        layer = block[0] if block else path.partition(".")[0] or type(module).__name__
        # Some packages spell a normalization out in elementwise operations.
        return Site(layer, "normalization" if "Norm" in type(module).__name__ else kind)

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if module not in self._paths:
            prefix = type(module).__name__ if self._paths else ""
            self._paths = {child: path for path, child in module.named_modules(prefix=prefix)} | self._paths
        self._running.append(module)

    def _leave(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._running.pop()
