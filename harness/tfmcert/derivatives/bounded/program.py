"""A label map as a list of torch calls, any stretch of which can be run again."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_leaves, tree_unflatten

from tfmcert.derivatives.footprint import Footprint


class NotReplayableError(Exception):
    """The map does something that a list of torch calls cannot repeat."""


@dataclass(eq=False)
class Memory:
    """A storage, which views share."""

    last_write: int = -1
    """The last instruction that changes it in place."""


@dataclass(eq=False)
class Variable:
    """A tensor that was computed from the labels."""

    size: int
    memory: Memory
    shape: tuple[int, ...] = ()
    is_contiguous: bool = True
    is_tracked: bool = True
    """Whether autograd tracked it when it was made. A mask is not."""
    made: int = -1
    """The instruction that makes it, or -1 for the labels."""
    last_read: int = -1


@dataclass
class Instruction:
    function: Callable[..., Any]
    arguments: list[Any]
    """Flattened. A tensor among them is a constant."""
    structure: TreeSpec
    reads: dict[Variable, bool]
    """With whether autograd was tracking each."""
    with_grad: bool
    autocast: tuple[str, torch.dtype] | None
    results: dict[int, Variable] = field(default_factory=dict)
    """By position in the flattened result."""
    overwrites: Memory | None = None
    footprint: Footprint = field(default_factory=Footprint)

    def run(self, values: dict[Variable, torch.Tensor]) -> None:
        """Reads its variables from `values`, and adds its results."""
        leaves = [values[leaf] if isinstance(leaf, Variable) else leaf for leaf in self.arguments]
        args, kwargs = tree_unflatten(leaves, self.structure)
        with (
            nullcontext() if self.with_grad else torch.no_grad(),
            torch.autocast(*self.autocast) if self.autocast else nullcontext(),
        ):
            results = tree_leaves(self.function(*args, **kwargs))
        values.update({variable: results[position] for position, variable in self.results.items()})


@dataclass(frozen=True)
class Program:
    instructions: list[Instruction]
    labels: Variable
    output: Variable
    predictions: torch.Tensor
    """What the map itself returned."""
    constant_bytes: int
    """Of the constants that the map computed on the way, which the program keeps alive."""

    @property
    def variables(self) -> list[Variable]:
        return [self.labels, *(variable for each in self.instructions for variable in each.results.values())]


def leading_to(output: Variable, instructions: list[Instruction]) -> list[Instruction]:
    """The instructions that `output` may depend on. Their variables learn when they are made, read and overwritten."""
    needed, kept = {output}, []
    for instruction in reversed(instructions):
        if instruction.overwrites or not needed.isdisjoint(instruction.results.values()):
            kept.append(instruction)
            needed.update(instruction.reads)
    kept.reverse()
    for index, instruction in enumerate(kept):
        for variable in instruction.results.values():
            variable.made = index
        for variable in instruction.reads:
            variable.last_read = index
        if instruction.overwrites:
            instruction.overwrites.last_write = index
    output.last_read = len(kept)
    return kept
