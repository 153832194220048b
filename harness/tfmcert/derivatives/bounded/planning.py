"""Where to cut a program, so that one block's graph and all that crosses the cuts fit a budget."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tfmcert.derivatives.bounded.program import Program, Variable
from tfmcert.derivatives.footprint import Order

BLOCK_SHARES = (1 / 2, 1 / 3, 2 / 3, 1 / 5, 5 / 6, 1 / 8, 1 / 16, 1, 2, 4, 16, np.inf)
"""The parts of the budget that one block may take, in the order tried. Those above one only tell what is needed."""

Crossing = tuple[Variable, int]
"""A variable, with the block that made it or last changed it in place. That is -1 for the labels."""


@dataclass(frozen=True)
class Block:
    span: range
    """Of the program's instructions."""
    inputs: dict[Crossing, bool]
    """With whether derivatives pass through each."""
    outputs: list[Crossing]


@dataclass(frozen=True)
class Plan:
    blocks: list[Block]
    output: Crossing
    fixed_bytes: int
    bytes_per_column: int

    @property
    def needed(self) -> int:
        return self.fixed_bytes + self.bytes_per_column

    def columns_within(self, budget: int) -> int:
        """How many directions, or rows of weights, can share one pass."""
        return max(1, (budget - self.fixed_bytes) // self.bytes_per_column)


def plan(program: Program, order: Order, budget: int) -> Plan:
    """The first plan that fits, or else the smallest, for the caller to refuse."""
    crossing = _crossing_bytes(program)
    held = np.cumsum([0, *(each.footprint.held(order) for each in program.instructions)])
    passing = np.array([each.footprint.passing(order) for each in program.instructions])
    plans = []
    for share in BLOCK_SHARES:
        if cuts := _cheapest_cuts(crossing, held, share * budget):
            blocks, output = _blocks(program, cuts)
            largest = max(held[stop] - held[start] + passing[start:stop].max() for start, stop in pairwise(cuts))
            kept = sum(variable.size for block in blocks for variable, _ in block.outputs)
            moving = 2 * max(program.labels.size, int(crossing[cuts].max()))
            # Products keep an adjoint beside each value, and for each direction a curvature term.
            fixed = int(largest) + program.constant_bytes + order * kept
            plans.append(Plan(blocks, output, fixed, moving + (order - 1) * kept))
            if plans[-1].needed <= budget:
                return plans[-1]
    return min(plans, key=lambda each: each.needed)


def _crossing_bytes(program: Program) -> NDArray[np.float64]:
    """For a cut before each instruction, and one at the end. It is infinite where no cut may be made.

    A cut gives each variable a storage of its own, so it must not part two views that a later write would join.
    """
    count = len(program.instructions) + 1
    crossing, views = np.zeros(count), defaultdict(list)
    for variable in program.variables:
        crossing[variable.made + 1 : variable.last_read + 1] += variable.size
        views[variable.memory].append(variable)
    for memory, variables in views.items():
        if memory.last_write >= 0 and len(variables) > 1:
            alive = np.zeros(count)
            for variable in variables:
                alive[variable.made + 1 : min(variable.last_read, memory.last_write) + 1] += 1
            crossing[alive > 1] = np.inf
    return crossing


def _cheapest_cuts(crossing: NDArray[np.float64], held: NDArray[np.int64], limit: float) -> list[int] | None:
    """The cuts with the fewest crossing bytes among those whose blocks hold at most `limit`, as a shortest path."""
    earliest = np.searchsorted(held, held - limit)
    totals, previous = np.full(len(held), np.inf), np.zeros(len(held), dtype=int)
    totals[0] = 0
    for stop in range(1, len(held)):
        if (start := earliest[stop]) < stop:
            previous[stop] = start + totals[start:stop].argmin()
            totals[stop] = totals[previous[stop]] + crossing[stop]
    if np.isinf(totals[-1]):
        return None
    cuts = [len(held) - 1]
    while cuts[-1]:
        cuts.append(int(previous[cuts[-1]]))
    return cuts[::-1]


def _blocks(program: Program, cuts: list[int]) -> tuple[list[Block], Crossing]:
    source, blocks = {program.labels: -1}, []
    for index, (start, stop) in enumerate(pairwise(cuts)):
        instructions = program.instructions[start:stop]
        inputs: dict[Crossing, bool] = {}
        for instruction in instructions:
            for variable, is_tracked in instruction.reads.items():
                if variable.made < start:
                    inputs.setdefault((variable, source[variable]), is_tracked)
        overwritten = {instruction.overwrites for instruction in instructions}
        changed = [variable for variable, _ in inputs if variable.memory in overwritten]
        changed += [variable for instruction in instructions for variable in instruction.results.values()]
        outputs = [(variable, index) for variable in changed if variable.last_read >= stop]
        source.update(outputs)
        blocks.append(Block(range(start, stop), inputs, outputs))
    return blocks, (program.output, source[program.output])
