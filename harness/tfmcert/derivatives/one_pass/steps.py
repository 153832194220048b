"""The recorded form of a label map."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tfmcert.derivatives.one_pass.operation import TangentRule
from tfmcert.derivatives.one_pass.sites import Site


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
