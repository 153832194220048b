"""What a rule is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tfmcert.derivatives.one_pass.tile_threads import TileThreads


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
