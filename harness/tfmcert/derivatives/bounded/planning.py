"""Where to cut a program, so that one block's graph and all that crosses the cuts fit a budget."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch.utils._pytree import tree_flatten

from tfmcert.derivatives.bounded.recording import Buffer, Instruction, Program, Variable, leading_to
from tfmcert.derivatives.footprint import Footprint, Order

Rows = tuple[int, ...]
"""A tensor's shape without its last axis."""

BLOCK_SHARES = (1 / 2, 1 / 3, 2 / 3, 1 / 5, 5 / 6, 1 / 8, 1 / 16, 1, 2, 4, 16, np.inf)
"""The parts of the budget that one block may take, in the order tried. Those above one only tell what is needed."""

Crossing = tuple[Variable, int]
"""A variable, with the block that made it or last changed it in place. That is -1 for the labels."""


@dataclass(frozen=True)
class Block:
    span: range
    """The positions of its instructions in the program."""
    inputs: dict[Crossing, bool]
    """What enters the block, and whether derivatives pass through each."""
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
    """The bytes that cross a cut before each instruction, and at the end; infinity where no cut may be made.

    A cut gives each variable a storage of its own, so it must not part two views that a later write would join.
    """
    count = len(program.instructions) + 1
    crossing, views = np.zeros(count), defaultdict(list)
    for variable in program.variables:
        crossing[variable.made + 1 : variable.last_read + 1] += variable.size
        views[variable.buffer].append(variable)
    for buffer, variables in views.items():
        if buffer.last_write >= 0 and len(variables) > 1:
            alive = np.zeros(count)
            for variable in variables:
                alive[variable.made + 1 : min(variable.last_read, buffer.last_write) + 1] += 1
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
        changed = [variable for variable, _ in inputs if variable.buffer in overwritten]
        changed += [variable for instruction in instructions for variable in instruction.results.values()]
        outputs = [(variable, index) for variable in changed if variable.last_read >= stop]
        source.update(outputs)
        blocks.append(Block(range(start, stop), inputs, outputs))
    return blocks, (program.output, source[program.output])


def tiled_by_rows(program: Program, tile_bytes: int) -> Program:
    """Run feed-forward layers a few rows at a time, with results of about `tile_bytes`. It uses `program` up."""
    instructions: list[Instruction] = []
    for rows, group in groupby(program.instructions, _rows_treated_alike):
        stretch = list(group)
        linear = [index for index, each in enumerate(stretch) if each.function is F.linear]
        if rows and len(linear) > 1:
            layer = slice(linear[0], linear[-1] + 1)
            stretch[layer] = _tiled(stretch[layer], rows, tile_bytes)
        instructions += stretch
    return replace(program, instructions=leading_to(program.output, instructions))


def _rows_treated_alike(instruction: Instruction) -> Rows | None:
    """None unless the call does the same to each row, and nothing across them."""
    name = getattr(instruction.function, "__name__", "")
    if instruction.function is F.linear:
        is_alike = not any(isinstance(each, Variable) for each in instruction.arguments[1:])
    else:
        constants = [each for each in instruction.arguments if isinstance(each, torch.Tensor)]
        is_alike = name == "chunk" or (_is_pointwise(name) and all(each.ndim <= 1 for each in constants))
    shapes = {variable.shape[:-1] for variable in (*instruction.reads, *instruction.results.values())}
    is_plain = instruction.with_grad and not instruction.overwrites and all(instruction.reads.values())
    return shapes.pop() if is_alike and is_plain and len(shapes) == 1 else None


@cache
def _is_pointwise(name: str) -> bool:
    operator: Any = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in overloads)


def _tiled(layer: list[Instruction], rows: Rows, tile_bytes: int) -> list[Instruction]:
    """Split the layer's inputs along their longest axis, repeat it on each tile, and join what later calls read."""
    made = [variable for each in layer for variable in each.results.values()]
    outputs = [variable for variable in made if variable.last_read > made[-1].made]
    axis, widest = int(np.argmax(rows)), max(variable.size for variable in made)
    # Joined tiles are contiguous and have a storage of their own, so what they stand for must have been so too.
    can_join = all(each.is_contiguous and sum(other.buffer is each.buffer for other in made) == 1 for each in outputs)
    if widest <= max(tile_bytes, *(variable.size for variable in outputs)) or not can_join:
        return layer
    step = max(1, rows[axis] * tile_bytes // widest)
    lengths = [min(step, rows[axis] - start) for start in range(0, rows[axis], step)]
    inputs = dict.fromkeys(variable for each in layer for variable in each.reads if variable not in made)
    tiles = {
        whole: [Variable(whole.size * length // rows[axis], Buffer()) for length in lengths]
        for whole in (*inputs, *made)
    }
    # The tiles are copies, since no cut may part views of an input that is later written in place.
    splits = [_call(torch.split_copy, (whole, step, axis), [whole], tiles[whole]) for whole in inputs]
    repeats = [
        _on_tile(instruction, {variable: parts[index] for variable, parts in tiles.items()}, length / rows[axis])
        for index, length in enumerate(lengths)
        for instruction in layer
    ]
    joins = [_call(torch.cat, (tiles[whole], axis), tiles[whole], [whole]) for whole in outputs]
    return [*splits, *repeats, *joins]


def _on_tile(instruction: Instruction, tile: dict[Variable, Variable], share: float) -> Instruction:
    whole = instruction.footprint
    return replace(
        instruction,
        arguments=[tile[each] if isinstance(each, Variable) else each for each in instruction.arguments],
        reads={tile[variable]: tracked for variable, tracked in instruction.reads.items()},
        results={position: tile[variable] for position, variable in instruction.results.items()},
        footprint=Footprint(saved=int(share * whole.saved), largest=int(share * whole.largest)),
    )


def _call(
    function: Callable[..., Any], args: tuple[Any, ...], reads: list[Variable], results: list[Variable]
) -> Instruction:
    leaves, structure = tree_flatten((args, {}))
    footprint = Footprint(largest=sum(variable.size for variable in results))
    tracked = dict.fromkeys(reads, all(variable.is_tracked for variable in results))
    return Instruction(function, leaves, structure, tracked, True, None, dict(enumerate(results)), None, footprint)
