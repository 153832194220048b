"""Carry the tangents through a tape and collect the curvature, in as many sweeps as the memory budget calls for.

There are two ways to save memory. Queries taken in groups need fewer adjoints, and each group repeats the tangents.
Labels taken in blocks need narrower tangents, and each pair of blocks takes a sweep.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from math import ceil, comb, inf, prod

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tfmcert.derivatives import memory
from tfmcert.derivatives.one_pass import attention, rules
from tfmcert.derivatives.one_pass.tape import Entry, Operand, Site, Tape
from tfmcert.derivatives.one_pass.workspace import SLACK, TileThreads, as_rows, copy_rows, start_threads, tile_elements
from tfmcert.derivatives.threads import thread_count
from tfmcert.errors import TfmcertWarning
from tfmcert.progress import Progress, part

EVERYWHERE = Site("all", "all")
TILES_IN_A_RULE = 8
"""About how many tiles of temporaries a rule holds on each thread."""
MAX_BLOCKS = 16
"""A budget that calls for more is refused."""
SET_UP, TANGENTS, COLUMN = 16, 3, 12
"""Effort is counted in the curvature of one direction for one query. A direction's tangents cost about `TANGENTS`,
setting a sweep up adds `SET_UP` directions, and one plain Hessian product costs about `COLUMN`."""
NOTABLE_SLOWDOWN = 3


@dataclass(frozen=True)
class Split:
    group: int
    """Queries in one sweep."""
    blocks: int
    """The labels are cut into this many blocks. Two blocks need only one sweep."""

    def width(self, n: int) -> int:
        return min(n, 2 * ceil(n / self.blocks))

    def effort(self, queries: int, n: int) -> int:
        sweeps = ceil(queries / self.group) * comb(self.blocks, 2)
        return sweeps * (self.width(n) + SET_UP) * (self.group + TANGENTS)


class OutpacedError(Exception):
    """Within this budget, `columns` is the faster engine."""


def hessian_parts(
    tape: Tape, budget: int, by_site: bool, progress: Progress, *, may_yield: bool = False
) -> dict[Site, Tensor]:
    """Hessians (queries, n, n) that sum to the whole. With `may_yield`, it may raise `OutpacedError` instead."""
    queries, n = tape.gradients.shape
    split = _fewest_blocks(tape, budget, by_site)
    effort, least = split.effort(queries, n), Split(queries, 2).effort(queries, n)
    by_columns = max(least, COLUMN * queries * n) if may_yield else inf
    if (slowdown := min(effort, by_columns) / least) >= NOTABLE_SLOWDOWN:
        warnings.warn(
            f"a budget of {budget / 2**30:.3g} GiB makes the exact Hessian about {slowdown:.0f} times slower; "
            f"use --method sketch, or about {Needs(tape, by_site).of(queries, n) / 2**30:.3g} GiB for full speed",
            TfmcertWarning,
            stacklevel=2,
        )
    if by_columns < effort:
        raise OutpacedError
    while True:
        try:
            return _assemble(tape, split, by_site, progress)
        except (RuntimeError, MemoryError) as error:
            if not memory.is_exhausted(error) or split.blocks >= n:
                raise
        split = Split(ceil(split.group / 2), min(n, 2 * split.blocks))


def _assemble(tape: Tape, split: Split, by_site: bool, progress: Progress) -> dict[Site, Tensor]:
    """An entry needs both of its labels' tangents in one sweep, so every pair of blocks gets one."""
    queries, n = tape.gradients.shape
    groups = torch.arange(queries).split(split.group)
    pairs = [torch.cat(pair) for pair in combinations(torch.arange(n).tensor_split(split.blocks), 2)]
    parts: dict[Site, Tensor] = {}
    for index, (group, columns) in enumerate(product(groups, pairs)):
        if columns is pairs[0]:
            tape.differentiate(group.tolist())
            memory.release_freed()
        stage = part(progress, index, len(groups) * len(pairs))
        for site, block in sweep(tape, columns, len(group), by_site, stage).items():
            if site not in parts:
                parts[site] = block.new_zeros(queries, n, n)
            parts[site][group[:, None, None], columns[:, None], columns] = block
    return parts


def _fewest_blocks(tape: Tape, budget: int, by_site: bool) -> Split:
    """The split with the least effort among those that fit."""
    queries, n = tape.gradients.shape
    needs = Needs(tape, by_site)
    groups = {ceil(queries / count) for count in range(1, queries + 1)}
    splits = [Split(group, blocks) for group in groups for blocks in range(2, min(n, MAX_BLOCKS) + 1)]
    for split in sorted(splits, key=lambda each: each.effort(queries, n)):
        if needs.of(split.group, split.width(n)) <= budget:
            return split
    least = needs.of(1, Split(1, MAX_BLOCKS).width(n))
    raise memory.refusal(f"the exact Hessian of {n} labels", least, budget, "--method sketch or fewer rows")


def sweep(tape: Tape, columns: Tensor, queries: int, by_site: bool, progress: Progress) -> dict[Site, Tensor]:
    """The Hessians' block for the labels in `columns`, shape (queries, columns, columns), as a sum of parts.

    The tape holds the adjoints of that many queries.
    """
    like, width = tape.gradients, len(columns)
    seed = like.new_zeros(tape.labels.capacity, width)
    seed[columns, torch.arange(width)] = 1.0
    mirrors = {tape.labels.storage: seed}
    parts: dict[Site, Tensor] = {}
    efforts = np.cumsum([_effort(entry) for entry in tape.entries])
    with start_threads(queries, width, like) as threads:
        for (entry, finished), effort in zip(_with_last_uses(tape), efforts, strict=True):
            _run(entry, mirrors, threads, width)
            for storage in finished:
                del mirrors[storage]
            if by_site and entry.adjoint is not None:
                parts[entry.site] = threads.take().add_(parts.get(entry.site, 0.0))
            progress(effort / efforts[-1])
        return parts if by_site else {EVERYWHERE: threads.take()}


def _with_last_uses(tape: Tape) -> Iterator[tuple[Entry, list[int]]]:
    """Each entry, with the storages that no later one touches."""
    last = {place.storage: index for index, entry in enumerate(tape.entries) for place in (*entry.inputs, entry.output)}
    finished = defaultdict(list)
    for storage, index in last.items():
        finished[index].append(storage)
    return ((entry, finished[index]) for index, entry in enumerate(tape.entries))


def _run(entry: Entry, mirrors: dict[int, Tensor], threads: TileThreads, width: int) -> None:
    def argument(operand: Operand) -> rules.Dual | Tensor:
        if operand.place is None:
            return operand.value
        return rules.Dual(operand.value, operand.place.within(mirrors[operand.place.storage]))

    args, kwargs = tree_map_only(Operand, argument, (entry.args, entry.kwargs))
    output = entry.output
    if output.storage not in mirrors:
        mirrors[output.storage] = threads.buffers.empty(output.capacity, width)
        if entry.in_place:  # the rest of a storage that held only constants until now
            mirrors[output.storage].zero_()
    destination = output.within(mirrors[output.storage])
    out = threads.buffers.empty(*destination.shape) if entry.in_place else destination
    entry.rule.apply(rules.Operation(entry.function, args, kwargs, out, entry.adjoint, threads))
    if entry.in_place:
        copy_rows(threads, *as_rows(destination), *as_rows(out))


def _effort(entry: Entry) -> int:
    """Roughly in proportion to its time, for the progress bar."""
    weight = {"attention": 100, "": 2}.get(entry.rule.kind or "", 10)
    return weight * prod(entry.output.shape)


class Needs:
    """The memory that a sweep takes. Counts are of elements until `of` turns them into bytes."""

    def __init__(self, tape: Tape, by_site: bool) -> None:
        self._like = tape.gradients
        self._threads, self._tile = thread_count(self._like), tile_elements(self._like)
        self._values = sum(entry.output.capacity for entry in tape.entries if not entry.in_place)
        curved = [entry for entry in tape.entries if entry.is_curved]
        self._adjoints = sum(prod(entry.output.shape) for entry in curved)
        self._parts = len({entry.site for entry in curved}) if by_site else 1
        # A network repeats its layers, so there are few kinds of entry.
        self._kinds = {(entry.rule, entry.in_place, *_shapes(entry)): entry for entry in tape.entries}
        held: dict[int, int] = {}
        self._tangents = 0
        for entry, finished in _with_last_uses(tape):
            held[entry.output.storage] = entry.output.capacity
            self._tangents = max(self._tangents, sum(held.values()) + entry.in_place * prod(entry.output.shape))
            for storage in finished:
                held.pop(storage, None)

    def of(self, group: int, width: int) -> int:
        """Bytes, with `group` queries and `width` directions in each sweep. Allocators waste as much as buffers do."""
        queries, n = self._like.shape
        recorded = self._values + (group + 1) * self._adjoints
        sums = (self._parts + 1) * queries * n * n + (3 * self._threads + 2 + self._parts) * group * width * width
        scratch = max((self._scratch(entry, group, width) for entry in self._kinds.values()), default=0)
        return int(SLACK * self._like.element_size() * (recorded + sums + self._tangents * width + scratch))

    def _scratch(self, entry: Entry, group: int, width: int) -> int:
        """What a rule holds besides its tangents."""
        sizes = [prod(shape) for shape in _shapes(entry)]
        tile = min(self._tile, max(sizes) * width)
        # Partial derivatives, indices and weighted adjoints have the size of the values.
        common = (12 + 3 * group * entry.is_curved) * max(sizes) + TILES_IN_A_RULE * self._threads * tile
        if entry.rule is attention.ATTENTION:
            return common + self._attention_scratch(entry, group, width)
        if entry.rule.apply is rules.general:
            batched = min(max(sizes) * width, max(rules.TILES_AT_ONCE * self._tile, max(sizes)))
            return common + 2 * sum(sizes) * width + TILES_IN_A_RULE * batched
        return common

    def _attention_scratch(self, entry: Entry, group: int, width: int) -> int:
        *batch, rows, value_features = entry.output.shape
        keys, features = entry.operands[1].value.shape[-2:]
        features = max(features, value_features)
        heads = min(prod(batch), self._threads * attention.heads_together(self._tile, rows, keys, features, width))
        tangents, weights = 4 * (rows + keys) * features * width, 4 * group * rows * keys
        if attention.has_many_rows(rows, features):
            by_query = (rows + 2 * keys) * features * (width + 2 * features)
            return heads * (tangents + weights + group * by_query)
        return heads * (tangents + weights + rows * (2 * keys + group) * width)


def _shapes(entry: Entry) -> list[tuple[int, ...]]:
    return [place.shape for place in (*entry.inputs, entry.output)]
