"""The recorded form of a label map."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tfmcert.derivatives.one_pass.workspace import TileThreads

# MERGED
# Where in a network an operation ran, for the split of the Hessian by layer.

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


# MERGED
# What a rule is given.


class UnsupportedError(Exception):
    """The one-pass engine cannot vouch for this map."""


@dataclass(frozen=True)
class Dual:
    """A label-dependent argument."""

    value: torch.Tensor
    tangent: torch.Tensor
    """Shape (*value.shape, directions)."""


@dataclass(frozen=True)
class Operation:
    """A rule fills `out` with the output's tangent, and adds the operation's curvature through `threads`."""

    function: Callable[..., torch.Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: torch.Tensor
    """Dense, though its axes may lie in any order."""
    adjoint: torch.Tensor | None
    """Shape (queries, *output). None if there is no curvature to add."""
    threads: TileThreads

    @property
    def duals(self) -> list[Dual]:
        return [leaf for leaf in tree_flatten((self.args, self.kwargs))[0] if isinstance(leaf, Dual)]

    def apply(
        self,
        values: list[torch.Tensor],
        constant: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor,
    ) -> torch.Tensor:
        """The operation with `values` in place of its duals, and `constant` applied to other float tensors."""
        leaves, structure = tree_flatten((self.args, self.kwargs))
        supply = iter(values)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Dual):
                leaves[index] = next(supply)
            elif isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
                leaves[index] = constant(leaf)
        args, kwargs = tree_unflatten(leaves, structure)
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class TangentRule:
    apply: Callable[[Operation], None]
    kind: str | None = None
    """What to call the operation's curvature in the split by layer. None if the operation is linear."""


def value_of(argument: Any) -> Any:
    return argument.value if isinstance(argument, Dual) else argument


@dataclass(frozen=True)
class Place:
    """Where a tensor's elements lie in its storage.

    Tangents mirror storages, not tensors. So a view needs no rule, and an in-place write through any view
    reaches every other.
    """

    storage: int
    capacity: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Place":
        storage = tensor.untyped_storage()
        capacity = storage.nbytes() // tensor.element_size()
        return cls(storage.data_ptr(), capacity, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def within(self, mirror: torch.Tensor) -> torch.Tensor:
        """This tensor's part of a contiguous (capacity, width) mirror of its storage."""
        width = mirror.shape[1]
        return mirror.as_strided((*self.shape, width), (*(s * width for s in self.strides), 1), self.offset * width)


@dataclass
class Operand:
    value: torch.Tensor
    place: Place | None
    """None unless the operand depends on the labels."""


@dataclass
class Step:
    """One operation with one output. Tensors among its arguments are `Operand`s."""

    function: Callable[..., torch.Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rule: TangentRule
    output: Place
    in_place: bool
    site: Site
    is_curved: bool = False
    """Whether it has curvature that some prediction may depend on."""
    adjoint: torch.Tensor | None = None
    """Shape (queries, *output), for a curved step and the queries that were last differentiated."""

    @property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Operand)]

    @property
    def inputs(self) -> list[Place]:
        return [operand.place for operand in self.operands if operand.place]


@dataclass(frozen=True)
class Tape:
    labels: Place
    steps: list[Step]
    gradients: torch.Tensor
    """Shape (queries, n). A row is filled when its query is differentiated."""
    differentiate: Callable[[list[int]], None]
    """Gives the curved steps their adjoints for these queries, in the place of any that they had."""
    roundoff: float
    """Of the coarsest format that a label-dependent tensor had."""
