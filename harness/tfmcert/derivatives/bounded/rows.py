"""Feed-forward layers a few rows at a time, for a budget in which the graph of their wide middle does not fit."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_flatten

from tfmcert.derivatives.bounded.program import Instruction, Memory, Program, Variable, leading_to
from tfmcert.derivatives.footprint import Footprint

Rows = tuple[int, ...]
"""A tensor's shape without its last axis."""


def tiled_by_rows(program: Program, tile_bytes: int) -> Program:
    """The same map, with results of about `tile_bytes` inside its feed-forward layers. It uses `program` up."""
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
    can_join = all(each.is_contiguous and sum(other.memory is each.memory for other in made) == 1 for each in outputs)
    if widest <= max(tile_bytes, *(variable.size for variable in outputs)) or not can_join:
        return layer
    step = max(1, rows[axis] * tile_bytes // widest)
    lengths = [min(step, rows[axis] - start) for start in range(0, rows[axis], step)]
    inputs = dict.fromkeys(variable for each in layer for variable in each.reads if variable not in made)
    tiles = {
        whole: [Variable(whole.size * length // rows[axis], Memory()) for length in lengths]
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
