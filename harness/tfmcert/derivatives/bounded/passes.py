"""Derivatives of a planned program, with one block's graph alive at a time.

Let block k map x to f(x), and let a be the adjoint of its output. A Hessian product with direction dx_0 is

    forwards:   dx_{k+1} = f' dx_k,   c_k = (a . f'') dx_k      one double backward pass gives both
    backwards:  da_k = c_k + (f')' da_{k+1}                     and H dx_0 = da_0.

Directions that pass together share the recomputation of each block, which is most of the extra time.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from tfmcert.derivatives.bounded.planning import Block, Crossing, Plan
from tfmcert.derivatives.bounded.recording import NotReplayableError, Program

Values = dict[Crossing, Tensor]
"""Values, tangents or adjoints at the cuts. One that is missing is zero."""


class Recomputation:
    """`layers` opens the mode in which the program runs, and `width` is how many columns may pass together."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        labels: Tensor,
        layers: Callable[[], AbstractContextManager[Any]],
        width: int,
    ) -> None:
        self._program, self._blocks, self._layers, self._width = program, plan.blocks, layers, width
        self._start, self._end = (program.labels, -1), plan.output
        self._values = {self._start: labels.detach().clone()}  # They may have been made in inference mode.
        with torch.no_grad():
            for block in self._blocks:
                self._values |= self._run(block)[1]
        self.predictions = self._values[self._end]
        own = program.predictions
        tolerance = torch.finfo(own.dtype).eps ** 0.25 * float(own.abs().max())
        if ((self.predictions - own).abs() > tolerance).any():
            raise NotReplayableError("its calls give other predictions when they are repeated")

    def gradients(self, weights: Tensor) -> Tensor:
        """Rows of weights (m, queries) to gradients (m, n)."""
        groups = ([{self._end: row} for row in rows] for rows in weights.split(self._width))
        return torch.cat([self._backwards(adjoints) for adjoints in groups])

    def linearize(self, weights: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The gradient of the weighted sum, and the function from directions (k, n) to its Hessian's products."""
        adjoints = {self._end: weights}
        gradient = self._backwards([adjoints], keep=True)[0]

        def multiply(directions: Tensor) -> Tensor:
            return torch.cat(
                [self._backwards(self._forwards(adjoints, rows)) for rows in directions.split(self._width)]
            )

        return gradient, multiply

    def _forwards(self, adjoints: Values, directions: Tensor) -> list[Values]:
        """Each direction's curvature terms c."""
        tangents = [{self._start: direction} for direction in directions]
        curvatures: list[Values] = [{} for _ in directions]
        for block in self._blocks:
            self._push(block, adjoints, tangents, curvatures)
        return curvatures

    def _push(self, block: Block, adjoints: Values, tangents: list[Values], curvatures: list[Values]) -> None:
        inputs, outputs = self._run(block)
        # A pullback is linear in the adjoint, so differentiating it there pushes the tangent forwards.
        seeds = {name: adjoints[name].detach().requires_grad_() for name in outputs if name in adjoints}
        pulled = _pull(outputs, seeds, inputs, create_graph=True)
        for tangent, curvature in zip(tangents, curvatures, strict=True):
            found = _pull(pulled, tangent, inputs | seeds)
            _accumulate(curvature, {name: found.pop(name) for name in inputs if name in found})
            for name in block.inputs:
                if name[0].last_read < block.span.stop:
                    tangent.pop(name, None)
            tangent |= found

    def _backwards(self, columns: list[Values], *, keep: bool = False) -> Tensor:
        """Pulls each column's terms back to the labels. With `keep`, it is left with the adjoint at every cut."""
        for block in reversed(self._blocks):
            if any(name in column for column in columns for name in block.outputs):
                self._pull_through(block, columns, keep)
        zero = torch.zeros_like(self._values[self._start])
        return torch.stack([column.get(self._start, zero) for column in columns])

    def _pull_through(self, block: Block, columns: list[Values], keep: bool) -> None:
        inputs, outputs = self._run(block)
        for column in columns:
            _accumulate(column, _pull(outputs, column, inputs))
            for name in () if keep else outputs:
                column.pop(name, None)

    def _run(self, block: Block) -> tuple[Values, Values]:
        """The block's differentiable inputs, as the leaves of a new graph, and its outputs."""
        inputs = {name: self._values[name].detach().requires_grad_(tracked) for name, tracked in block.inputs.items()}
        values = {
            variable: value.clone() if variable.buffer.last_write >= block.span.start else value
            for (variable, _), value in inputs.items()
        }
        with self._layers():
            for index in block.span:
                instruction = self._program.instructions[index]
                instruction.run(values)
                for variable in (*instruction.reads, *instruction.results.values()):
                    if variable.last_read <= index:
                        del values[variable]
        leaves = {name: value for name, value in inputs.items() if value.requires_grad}
        return leaves, {name: values[name[0]] for name in block.outputs}


def _pull(outputs: Values, adjoints: Values, inputs: Values, *, create_graph: bool = False) -> Values:
    names = [name for name, output in outputs.items() if output.requires_grad and name in adjoints]
    if not names or not inputs:
        return {}
    found: Sequence[Tensor | None] = torch.autograd.grad(
        [outputs[name] for name in names],
        list(inputs.values()),
        [adjoints[name] for name in names],
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    return {name: value for name, value in zip(inputs, found, strict=True) if value is not None}


def _accumulate(totals: Values, terms: Values) -> None:
    for name, term in terms.items():
        totals[name] = totals[name] + term if name in totals else term
